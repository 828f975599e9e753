"""The layers that OpenCV's OpenCL path computes on the CPU. It labels them OpenCL, so this is from 4.14's source."""

from typing import Any

_WITHOUT_KERNEL = {
    "Accum", "Arg", "Attention", "Compare", "Correlation", "CropAndResize", "CumSum", "DataAugmentation",
    "DequantizeDynamic", "Einsum", "Expand", "FlowWarp", "Gather", "GatherElements", "Gemm", "GRU", "Interp", "LSTM",
    "MaxUnpool", "NaryEltwise", "Padding", "PSROIPooling", "QuantizeDynamic", "RandomNormalLike", "Reduce",
    "Requantize", "Resize", "ROIPooling", "Scale", "Scatter", "ScatterND", "Shift", "Tile", "TopK",
}  # fmt: skip


def has_kernel(layer: Any, *, half: bool) -> bool:
    if layer.type == "Convolution":  # only in two dimensions
        return all(weights.ndim == 4 for weights in layer.blobs[:1])
    if layer.type == "Deconvolution":
        return not half
    return layer.type not in _WITHOUT_KERNEL and not layer.type.endswith("Int8")
