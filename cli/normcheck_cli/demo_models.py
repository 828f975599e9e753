"""The demo's models, built here so that it needs no download."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from normcheck.signature import Tensors

_IMAGE: list[int | str] = ["batch", 3, 32, 32]


def classifier(folder: Path, layers: int) -> Path:
    """A small convolutional net that every runtime gets right. Each layer makes it slower."""
    random = np.random.default_rng(0)
    nodes, weights, last = [], {"dense": random.normal(0, 0.3, (32, 10))}, "image"
    for layer in range(1, layers + 1):
        weights[f"kernel{layer}"] = random.normal(0, 0.1, (32, 3 if layer == 1 else 32, 3, 3))
        nodes += [
            helper.make_node("Conv", [last, f"kernel{layer}"], [f"features{layer}"], f"conv{layer}", pads=[1] * 4),
            helper.make_node("Relu", [f"features{layer}"], [last := f"active{layer}"], f"relu{layer}"),
        ]
    nodes += [
        helper.make_node("GlobalMaxPool", [last], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "dense"], ["logits"], "classify"),
    ]
    return _save(folder / f"{layers}-layers" / "classifier.onnx", nodes, weights, _IMAGE, ["batch", 10])


def upscaler(folder: Path, mode: str) -> Path:
    """In the mode "cubic" it must ignore pixels outside the image. OpenVINO 2026.5 does not, at the borders."""
    cubic = {"cubic_coeff_a": -0.5, "exclude_outside": 1} if mode == "cubic" else {}
    resize = helper.make_node("Resize", ["mixed", "", "scales"], ["large"], "upscale", mode=mode)
    resize.attribute.extend(helper.make_attribute(name, value) for name, value in cubic.items())
    nodes = [
        helper.make_node("Conv", ["image", "widen"], ["features"], "widen", pads=[1] * 4),
        helper.make_node("Sigmoid", ["features"], ["active"], "activate"),
        helper.make_node("Conv", ["active", "mix"], ["mixed"], "mix"),
        resize,
        helper.make_node("Conv", ["large", "sharpen"], ["sharp"], "sharpen", pads=[1] * 4),
        helper.make_node("Tanh", ["sharp"], ["picture"], "squash"),
    ]
    random = np.random.default_rng(1)
    shapes = {"widen": (8, 3, 3, 3), "mix": (3, 8, 1, 1), "sharpen": (3, 3, 3, 3)}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights["scales"] = np.array([1, 1, 2, 2])
    return _save(folder / mode / "upscaler.onnx", nodes, weights, [1, 3, 16, 16], [1, 3, 32, 32])


def attention(folder: Path) -> Path:
    """One head of self-attention."""
    nodes = [
        *(helper.make_node("MatMul", ["tokens", f"to_{part}"], [part], part) for part in ("query", "key", "value")),
        helper.make_node("Transpose", ["key"], ["keys"], "transpose", perm=[0, 2, 1]),
        helper.make_node("MatMul", ["query", "keys"], ["scores"], "score"),
        helper.make_node("Softmax", ["scores"], ["shares"], "softmax", axis=2),
        helper.make_node("MatMul", ["shares", "value"], ["context"], "gather"),
    ]
    random = np.random.default_rng(2)
    weights = {f"to_{part}": random.normal(0, 0.05, (128, 128)) for part in ("query", "key", "value")}
    return _save(folder / "attention.onnx", nodes, weights, [1, 128, 128], [1, 128, 128])


def _save(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    weights: Tensors,
    input_shape: Sequence[int | str],
    output_shape: Sequence[int | str],
) -> Path:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path
