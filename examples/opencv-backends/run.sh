#!/usr/bin/env bash
# OpenCV's OpenCL and fused CPU paths against its plain CPU path.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
command=${NORMCHECK_COMMAND:-run}
# Without a GPU, OpenCL is PoCL, on which some of OpenCV's kernels do not compile.
emulated=(--allow-software --allow-fallback)

# A net with no learned layer needs no weights.
normcheck "$command" "$here/softmax.prototxt" --target opencv:opencl --l1 1e-5 --linf 1e-4 --time 0.1 "${emulated[@]}"

# The prototxt's batch of 10 is only a default. `pool1` is an inner layer.
python "$here/seeded_weights.py" "$here/small.prototxt" "$work/small.caffemodel"
normcheck "$command" "$work/small.caffemodel" --config "$here/small.prototxt" \
    --target opencv:cpu --target opencv:opencl \
    --shape data=1x3x32x32 --output pool1 --output prob --l1 1e-5 --linf 1e-4 --time 0.1 "${emulated[@]}"
