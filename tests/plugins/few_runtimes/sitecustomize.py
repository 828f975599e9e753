"""On the path of a service or worker, this makes its machine one that has only ONNX Runtime, OpenVINO and ONNX."""

import sys

# Python then reports each of these as not installed.
sys.modules.update(dict.fromkeys(("ai_edge_litert", "cv2", "MNN", "onert", "playwright", "torch")))
