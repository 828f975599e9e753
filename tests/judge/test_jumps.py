"""Which failures a jump excuses, and which jumps are worth measuring."""

from dataclasses import replace

import numpy as np
import pytest

from normcheck.judge import judge
from normcheck.judge.jumps import worth_a_closer_look
from normcheck.records.floor import Floor, Jumps
from support.records import Y, changing, expected, expecting, tracing

CLASSES = np.int64([3, 1, 4, 1])
FIRST_CAN_TIP = Jumps(np.array([True, False, False, False]), limit=0, rms=0.5, linf=1)


def judged(error, jumps=FIRST_CAN_TIP, **changes):
    expectation = expecting(expected("0", CLASSES, jumps={"y": jumps}), **changes)
    return judge(expectation, tracing(expectation, changing(lambda y: y + error)))


@pytest.mark.parametrize(
    ("error", "outcome"), [([1, 0, 0, 0], "inconclusive"), ([0, 1, 0, 0], "mismatch"), ([5, 0, 0, 0], "mismatch")]
)
def test_a_jump_excuses_only_the_elements_that_it_moved_and_about_as_far(error, outcome):
    assert judged(error).outcome == outcome


@pytest.mark.parametrize(
    ("error", "rms", "quantised", "outcome"),
    [
        (4.7, 0.22, True, "inconclusive"),
        (6, 0.22, True, "mismatch"),
        (np.where(np.arange(1000) % 2, 0.4, -0.4), 0.22, True, "mismatch"),
        (4.7, 0.22, False, "mismatch"),
        (4.7, 0.33, True, "mismatch"),
    ],
)
def test_where_any_error_sets_off_far_steps_they_may_lie_at_other_elements(error, rms, quantised, outcome):
    right = np.linspace(-20, 20, 1000, dtype=np.float32)
    floor = Floor(0.21, 2.7, 1.5, "tf32", quantised=quantised)
    jumps = Jumps(np.zeros(right.shape, bool), limit=4.05, rms=rms, linf=2.7)
    expectation = expecting(expected("0", right, floors={"y": floor}, jumps={"y": jumps}))
    wrong = changing(lambda y: y + np.float32(error if np.ndim(error) else error * (np.arange(1000) == 7)))
    assert judge(expectation, tracing(expectation, wrong)).outcome == outcome


def test_nothing_is_excused_where_nothing_can_jump_or_the_user_set_the_limit():
    assert judged([1, 0, 0, 0], jumps=None).outcome == "mismatch"
    assert judged([1, 0, 0, 0], rule={"outputs": {"y": {"linf": 0}}}).outcome == "mismatch"


@pytest.mark.parametrize(("reshaped", "outcome"), [(True, "inconclusive"), (False, "mismatch")])
def test_a_count_of_elements_may_jump(reshaped, outcome):
    expectation = expecting(expected("0", CLASSES, jumps={"y": replace(FIRST_CAN_TIP, reshaped=reshaped)}))
    assert judge(expectation, tracing(expectation, changing(lambda y: y[:3]))).outcome == outcome


@pytest.mark.parametrize(
    ("kernels", "model", "factor", "outcome"),
    [
        (True, True, 1.05, "inconclusive"),
        (False, True, 1.05, "mismatch"),
        (True, False, 1.05, "mismatch"),
        (True, True, 1.5, "mismatch"),
    ],
)
def test_saturation_needs_such_kernels_such_a_model_and_a_small_error(kernels, model, factor, outcome):
    still = Jumps(np.zeros(Y.shape, bool), 0, 0, 0, may_saturate=model)
    expectation = expecting(expected("0", Y, jumps={"y": still}))
    trace = tracing(expectation, changing(lambda y: y * np.float32(factor)), saturating_kernels=kernels)
    assert judge(expectation, trace).outcome == outcome


def test_the_other_samples_are_measured_only_once_the_first_is_excused():
    def wanted(*jumps, error=(1, 0, 0, 0), **changes):
        samples = [expected(str(n), CLASSES * (n + 1), jumps={"y": jumps[n]} if jumps[n:] else {}) for n in range(3)]
        expectation = expecting(*samples, **changes)
        result = judge(expectation, tracing(expectation, changing(lambda y: y + error)))
        return list(worth_a_closer_look(expectation, result))

    assert wanted() == ["0"]
    assert wanted(FIRST_CAN_TIP) == ["1", "2"]
    assert wanted(None) == wanted(FIRST_CAN_TIP, None, None) == wanted(FIRST_CAN_TIP, error=(0, 1, 0, 0)) == []
    assert wanted(error=0) == wanted(rule={"outputs": {"y": {"linf": 0}}}) == []
