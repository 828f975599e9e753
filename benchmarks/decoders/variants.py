"""An Optimum export in 16, 8 and 4 bits, and with a fault planted in its cache."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from trained.conversions import to_dynamic_int8, to_f16

# A planted fault sets in when the cache holds this many tokens.
ONSET = 14


def to_few_bits(source: Path, path: Path, bits: int) -> None:
    """Weights only, in blocks of 32, rounded to the nearest."""
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    model = onnx.load(source)
    _without_gemm(model.graph)
    quantiser = MatMulNBitsQuantizer(model, algo_config=DefaultWeightOnlyQuantConfig(32, True, bits=bits))
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _without_gemm(graph: onnx.GraphProto) -> None:
    """The quantiser takes only MatMul, and GPT-2's layers are Gemm."""
    nodes = []
    for node in graph.node:
        if node.op_type == "Gemm":
            nodes.append(helper.make_node("MatMul", node.input[:2], [f"{node.name}/product"], node.name))
            node = helper.make_node("Add", [f"{node.name}/product", node.input[2]], node.output, f"{node.name}/bias")
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def planted(source: Path, path: Path, fault: str) -> None:
    """The node that does the harm is called `planted`."""
    model = onnx.load(source)
    graph, nodes = model.graph, list[onnx.NodeProto]()

    def add(operator: str, *inputs: object, out: str = "", name: str = "", **attributes: object) -> str:
        names = [one if isinstance(one, str) else constant(one) for one in inputs]
        nodes.append(helper.make_node(operator, names, [out or f"fault{len(nodes)}"], name, **attributes))
        return nodes[-1].output[0]

    def constant(value: object) -> str:
        return add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def places(tensor: str, axis: int) -> str:
        return add("Range", 0, add("Gather", add("Shape", tensor), axis), 1)

    past = add("Gather", add("Shape", "past_key_values.0.key"), 2)
    is_late = add("GreaterOrEqual", past, ONSET)
    if fault == "update":
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = ["whole" if name == "present.2.value" else name for name in names]
        is_new = add("Unsqueeze", add("GreaterOrEqual", places("whole", 2), past), [1])
        add("Where", add("And", is_late, is_new), np.float32(0), "whole", out="present.2.value", name="planted")
        nodes[:0] = graph.node
    else:
        changed = "position_ids" if fault == "position" else "attention_mask"
        for node in graph.node:
            node.input[:] = ["changed" if name == changed else name for name in node.input]
        if fault == "position":
            add("Add", changed, add("Cast", is_late, to=TensorProto.INT64), out="changed", name="planted")
        else:
            is_hidden = add("And", is_late, add("Equal", places(changed, 1), 2), name="planted")
            add("Where", is_hidden, 0, changed, out="changed")
        nodes += graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
    onnx.save(model, path)


MAKERS: dict[str, Callable[[Path, Path], None]] = {
    "f16": to_f16,
    "w8": partial(to_few_bits, bits=8),
    "w4": partial(to_few_bits, bits=4),
    "int8": to_dynamic_int8,
    **{fault: partial(planted, fault=fault) for fault in ("position", "update", "mask")},
}


def variant(original: Path, name: str) -> Path:
    if not (path := original.with_name(f"model_{name}.onnx")).exists():
        MAKERS[name](original, path)
    return path
