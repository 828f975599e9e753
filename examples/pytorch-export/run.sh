#!/usr/bin/env bash
set -euo pipefail
work=$(mktemp -d)
trap "rm -rf '$work'" EXIT
cp "$(dirname "$0")"/*.py "$work"
cd "$work"

python export.py
python -m pytest -q test_export.py

check=(normcheck run --target openvino:cpu --time 0)
"${check[@]}" net.xml --reference-model net.onnx --reference-model net.pt2

status=0
"${check[@]}" traced.xml --reference-model traced.onnx --reference-model net.pt2 || status=$?
[ "$status" = 1 ]
