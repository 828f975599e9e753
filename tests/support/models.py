"""Tiny ONNX models, and tensor files for them."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

X = np.array([[-2, -1, 0.5, 3], [4, -0.25, 1, -6]], np.float32)
ANSWER = {"y": np.maximum(X, 0), "z": np.maximum(X, 0) * 2 + X}


def save(path, text, weights=None, opset=17, **options):
    """`text` is a graph in ONNX's text syntax, without its name."""
    contributed = ', "com.microsoft" : 1' if "com.microsoft" in text else ""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{contributed}]> graph {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items())
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def two_outputs(path):
    """For X it gives ANSWER."""
    return save(
        path,
        "(float[2,4] x) => (float[2,4] y, float[2,4] z) { y = Relu(x) \n twice = Add(y, y) \n z = Add(twice, x) }",
    )


def with_external_data(path, location="weights.bin"):
    """y = x @ w. Returns w."""
    weights = np.arange(4 * 300, dtype=np.float32).reshape(4, 300) / 100
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    text = "(float[2,4] x) => (float[2,300] y) { inner = MatMul(x, w) \n y = Identity(inner) }"
    save(path, text, {"w": weights}, save_as_external_data=True, location=location)
    return weights


def scaled(path, factor, rows=2):
    """y = x @ (factor * I), with the weights in `NAME.data`."""
    text = f"(float[{rows},32] x) => (float[{rows},32] y) {{ y = MatMul(x, w) }}"
    weights = {"w": np.eye(32, dtype=np.float32) * factor}
    return save(path, text, weights, save_as_external_data=True, location=f"{path.name}.data")


def npz(path, **arrays):
    np.savez(path, **arrays)
    return path


def data_set(folder, number, inputs, outputs=()):
    """One `test_data_set_N` of ONNX's test layout. Its tensors have no names, as in the model zoo."""
    folder = folder / f"test_data_set_{number}"
    folder.mkdir(parents=True)
    for side, arrays in (("input", inputs), ("output", outputs)):
        for position, array in enumerate(arrays):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"{side}_{position}.pb")
