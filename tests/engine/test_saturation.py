"""On a processor without VNNI, saturation gives no verdict, and a wrong kernel still fails."""

import numpy as np
import pytest

from normcheck import execute
from support import models
from support.running import run_one


@pytest.mark.parametrize(
    ("fault", "lacks_vnni", "outcome"),
    [("saturates", True, "inconclusive"), ("saturates", False, "mismatch"), ("cold", True, "mismatch")],
)
def test_halved_weights_tell_saturation_from_a_fault(fault, lacks_vnni, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "lacks_vnni", lambda: lacks_vnni)
    text = "(float[1,2] x) => (float[1,2] y) { weights = Cast<to=1>(w) \n y = MatMul(x, weights) }"
    model = models.save(tmp_path / "m.onnx", text, {"w": np.int8([[127, 120], [125, -9]])})
    inputs = [{"x": np.float32([[250, value]])} for value in (240, 200)]
    run = run_one(model, f"faulty:cpu,fault={fault}", inputs, reference="onnx:cpu")
    assert run.outcome == outcome, run.message
    assert ("reduce_range" in run.message) == (outcome == "inconclusive")
