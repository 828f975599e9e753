import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from normcheck.runtimes.onnxruntime.sizes import with_fixed_sizes


def saved(path, shapes):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    weight = onnx.numpy_helper.from_array(np.arange(300, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("Sum", [*shapes, "w"], ["y"])], "g", inputs, [], [weight])
    onnx.save(helper.make_model(graph), path)
    return path


@pytest.mark.parametrize(
    ("declared", "fixed"),
    [(["n", 4], [2, 4]), (["?", "?"], [2, 300]), ([None, -1], [2, 300]), ([0, "n"], [0, 300]), (None, [2, 300])],
)
def test_only_the_free_sizes_change(declared, fixed, tmp_path):
    model = saved(tmp_path / "free.onnx", {"first": [1], "é": declared, "not given": ["n"]})
    wanted = saved(tmp_path / "fixed.onnx", {"first": [1], "é": fixed, "not given": ["n"]})
    assert onnx.load_from_string(with_fixed_sizes(model, {"first": [1], "é": [2, 300]})) == onnx.load(wanted)


@pytest.mark.parametrize("declared", [[2, 300], [5, 5], ["n"], []])
def test_a_model_with_nothing_to_fix_is_not_copied(declared, tmp_path):
    assert with_fixed_sizes(saved(tmp_path / "m.onnx", {"x": declared}), {"x": [2, 300]}) is None
