"""Floors for quantised TFLite models, whose kernels round a step apart here and there."""

import numpy as np
import pytest

from normcheck import Options, verify
from support import tflite_models as models
from support.running import run_one


@pytest.mark.parametrize(("depth", "floats"), [(1, False), (3, True), (12, False)])
def test_right_kernels_pass(depth, floats, tmp_path):
    # Seven bits, so that no processor's kernels saturate.
    model = models.quantised_convolutions(tmp_path / "m.tflite", depth, floats=floats, largest_weight=63)
    runs = verify(model, ["litert:cpu", "openvino:cpu"], options=Options(time=0)).runs
    assert [run.outcome for run in runs] == ["pass", "pass"]


@pytest.mark.parametrize("depth", [1, 3])
def test_one_wrong_bias_fails(depth, tmp_path):
    right = models.quantised_convolutions(tmp_path / "a.tflite", depth)
    wrong = models.quantised_convolutions(tmp_path / "b.tflite", depth, bias=0.5)
    assert verify(wrong, "litert:cpu", reference_model=right, options=Options(time=0)).runs[0].outcome == "mismatch"


def test_one_value_may_be_a_step_off_but_not_all(tmp_path):
    model, a = models.quantised_sum(tmp_path / "m.tflite", "int8"), np.arange(8, dtype="int8").reshape(2, 4)

    def outcome(error):
        return run_one(model, "litert:cpu", {"a": a, "b": a * 3}, {"y": a * 4 + 2 + np.int8(error)}).outcome

    assert (outcome(a == 3), outcome(1)) == ("pass", "mismatch")
