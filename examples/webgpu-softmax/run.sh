#!/usr/bin/env bash
# A softmax, fetched by URL, on the CPU and on WebGPU both natively and in a browser.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python - "$work/softmax.onnx" <<'PYTHON'
import sys

import onnx.parser

text = """
<ir_version: 10, opset_import: ["" : 17]>
softmax (float[2,6,75,113] x) => (float[2,6,75,113] y) { y = Softmax(x) }
"""
onnx.save(onnx.parser.parse_model(text), sys.argv[1])
PYTHON

# The server picks a free port and says which: "Serving HTTP on 127.0.0.1 port N ...".
exec 3< <(exec python -u -m http.server --bind 127.0.0.1 --directory "$work" 0 2>/dev/null)
server=$!
trap 'kill "$server"; rm -rf "$work"' EXIT
read -r _ _ _ _ _ port _ <&3

normcheck "${NORMCHECK_COMMAND:-run}" "http://127.0.0.1:$port/softmax.onnx" --l1 1e-5 --no-fallback --time 0.5 \
    --target onnxruntime:cpu --target onnxruntime:webgpu --target browser:webgpu --allow-software
