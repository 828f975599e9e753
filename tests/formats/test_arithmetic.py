"""Which nodes may leave a device by default."""

import numpy as np
import onnx
import pytest

from normcheck.formats.onnx.arithmetic import light_nodes
from support import models

WEIGHTS = {"w": np.ones((4, 4), np.float32), "q": np.ones((4, 4), np.uint8), "one": np.int64(1), "s": np.float32(0.5)}


@pytest.mark.parametrize(
    ("inputs", "body", "arithmetic"),
    [
        ("", "n = Shape(x) \n f = Cast<to=1>(n) \n r = Sqrt(f) \n y = Div(x, r)", ["y"]),
        (", int64[2] i", "j = Add(i, one) \n g = Gather(x, j) \n t = Transpose(g) \n y = Relu(t)", ["y"]),
        (", int64[2] i", "j = Add(i, one) \n y = Gather(x, j)", ["j"]),
        ("", "m = MatMul(w, w) \n y = Add(x, m)", ["m", "y"]),
        ("", "b = Greater(x, s) \n c = Not(b) \n y = Where(c, x, w)", ["b"]),
        (
            "",
            "a = QuantizeLinear(x, s) \n m = MatMulInteger(a, q) \n t = Add(m, m) \n y = DequantizeLinear(t, s)",
            "mt",
        ),
        ("", "r = Relu(x) \n a = QuantizeLinear(r, s) \n d = DequantizeLinear(a, s) \n y = Neg(d)", "rady"),
        (", int64[4,4] i", 'c = ScatterElements(x, i, w) \n y = ScatterElements<reduction="add">(c, i, w)', ["y"]),
    ],
)
def test_real_arithmetic(inputs, body, arithmetic, tmp_path):
    model = onnx.load(
        models.save(tmp_path / "m.onnx", f"(float[4,4] x{inputs}) => (float[?,?] y) {{ {body} }}", WEIGHTS)
    )
    light = light_nodes(model, ())
    assert [node.output[0] for node in model.graph.node if node.name not in light] == list(arithmetic)


def test_a_branch_stands_for_a_body_that_the_runtime_does_not_report(tmp_path):
    text = """(float[4] x, bool c) => (float[4] y) { y = If(c) <
        then_branch = a () => (float[4] u) { [inner] u = Exp(x) },
        else_branch = b () => (float[4] v) { v = Identity(x) }> }"""
    model = onnx.load(models.save(tmp_path / "m.onnx", text))
    assert "n0" not in light_nodes(model, {"n0"})
    assert light_nodes(model, {"n0", "inner"}).keys() & {"n0", "inner"} == {"n0"}
