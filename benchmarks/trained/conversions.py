"""A model in 16 and 8 bits, and as OpenVINO's IR, made by the usual tools at their usual settings."""

import tempfile
from pathlib import Path

import onnx

from trained.examples import Feed


def to_f16(source: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(onnx.load(source), keep_io_types=True)
    # The converter appends its casts, and ONNX wants the nodes in order.
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, path)


def to_dynamic_int8(source: Path, path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, path, extra_options={"EnableSubgraph": True})


def to_static_int8(source: Path, path: Path, examples: list[Feed]) -> None:
    """QDQ, with a scale for each channel of a weight. Weights get 7 bits, as is advised for x86 without VNNI."""
    from onnxruntime.quantization import CalibrationDataReader, quant_pre_process, quantize_static

    feeds = iter(examples)

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    model = onnx.load(source)
    # Earlier operator sets have no scales for channels.
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    with tempfile.TemporaryDirectory() as folder:
        upgraded, folded = Path(folder, "upgraded.onnx"), Path(folder, "folded.onnx")
        onnx.save(model, upgraded)
        quant_pre_process(upgraded, folded, skip_symbolic_shape=True)
        quantize_static(folded, path, Reader(), per_channel=True, reduce_range=True)


def to_ir(source: Path, path: Path) -> None:
    """OpenVINO stores the weights in f16 by default."""
    import openvino

    openvino.save_model(openvino.convert_model(source), path)
