"""Shifts in seeded series with the noise of a shared machine."""

import numpy as np
import pytest

from normcheck_api.history import Point
from normcheck_api.shifts import error_growth, find_shifts

USUAL = {
    "job_id": "j",
    "finished_at": "2026-01-01T00:00:00Z",
    "branch": "main",
    "commit": None,
    "outcome": "pass",
    "model": "a",
    "runtime": "1.0",
    "driver": None,
    "host": "lab-1",
    "os": "Linux",
    "reference": None,
    "suspect": False,
    "p50_ms": None,
    "p90_ms": None,
    "p99_ms": None,
}


def points(**columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    return [Point(**USUAL | dict(zip(columns, row, strict=True)), run_id=str(n)) for n, row in rows]


def shifts(**columns):
    return find_shifts(points(**columns))


def growth_of(found, last="pass"):
    return error_growth(found, points(outcome=[last]))


def places(found):
    return [int(shift.run_id) for shift in found]


def noisy(levels, seed, noise=0.16, outliers=0.0):
    chance = np.random.default_rng(seed)
    spikes = np.where(chance.random(len(levels)) < outliers, chance.uniform(2, 10, len(levels)), 1)
    return np.array(levels) * np.exp(chance.normal(0, noise, len(levels))) * spikes


@pytest.mark.parametrize("count", [8, 30, 200])
@pytest.mark.parametrize("new_model_each_time", [False, True])
def test_noise_and_outliers_are_no_shift(count, new_model_each_time):
    models = [str(n * new_model_each_time) for n in range(count)]
    assert sum(bool(shifts(p50_ms=noisy([5] * count, seed, outliers=0.03), model=models)) for seed in range(50)) <= 2


@pytest.mark.parametrize("spikes", [[0], [10], [19], [18, 19], [7, 8], [3, 9, 15]])
def test_one_or_two_slow_runs_do_not_last(spikes):
    assert shifts(p50_ms=[500 if n in spikes else 5 for n in range(20)], model=list(map(str, range(20)))) == []


def test_a_shift_is_put_at_the_upgrade_that_caused_it():
    versions = ["1.0"] * 30 + ["2.0"] * 30
    found = [shifts(p50_ms=noisy([10] * 30 + [13] * 30, seed, outliers=0.03), runtime=versions) for seed in range(50)]
    exact = [one[0] for one in found if places(one) == [30]]
    assert len(exact) >= 45
    assert [change.model_dump() for change in exact[0].changes] == [
        {"what": "runtime", "before": "1.0", "after": "2.0"}
    ]
    assert np.median([shift.ratio for shift in exact]) == pytest.approx(1.3, abs=0.04)


def test_a_shift_with_no_known_cause_and_its_end_are_both_found():
    found = [shifts(p50_ms=noisy([10] * 60 + [17] * 15 + [10] * 60, seed)) for seed in range(30)]
    assert sum(places(one) == pytest.approx([60, 75], abs=2) for one in found) >= 27
    assert found[0][0].changes == []


def test_a_quiet_machine_shows_a_small_shift_and_three_runs_show_a_large_one():
    assert places(shifts(p50_ms=noisy([10] * 40 + [11] * 40, 0, noise=0.01))) == [40]
    assert shifts(p50_ms=noisy([10] * 100 + [10.3] * 100, 0, noise=0.005)) == []
    assert places(shifts(p50_ms=noisy([1] * 3 + [3] * 3, 0), model="aaabbb")) == [3]


@pytest.mark.parametrize("start", [0, 10, 20])
def test_a_short_spell_with_no_cause_is_a_busy_machine(start):
    assert shifts(p50_ms=noisy([1] * start + [3] * 4 + [1] * (20 - start), 0)) == []


def test_hosts_that_take_turns_are_not_blamed():
    [shift] = shifts(p50_ms=[1] * 10 + [2] * 10, host="ab" * 10, driver="1" * 10 + "2" * 10)
    assert (shift.before, shift.after, [change.what for change in shift.changes]) == (1, 2, ["driver"])
    assert ("driver" in shift.message, "host" in shift.message) == (True, False)


def test_runs_that_cannot_be_trusted_or_were_not_timed_are_left_out():
    later = [False] * 10 + [True] * 10
    assert shifts(p50_ms=[1] * 10 + [9] * 10, suspect=later) == []
    assert shifts(p50_ms=[1] * 10 + [9] * 10, outcome=["fallback" if x else "pass" for x in later]) == []
    assert places(shifts(p50_ms=[1, None] * 6 + [9, None] * 6)) == [12]


@pytest.mark.parametrize(
    ("errors", "growth"),
    [
        ([2e-7] * 10 + [4e-6] * 10, 20),
        ([0] * 10 + [2**-20] * 10, 16),
        ([0] * 10 + [3e-8] * 10, None),
        ([4e-6] * 10 + [2e-7] * 10, None),
        ([2e-7] * 10 + [4e-6] * 10 + [2e-7] * 10, None),
    ],
)
def test_growth_of_error_within_tolerance(errors, growth):
    assert growth_of(shifts(l2_rel=errors)) == pytest.approx(growth)


def test_creeping_error_adds_up_and_a_mismatch_is_not_within_tolerance():
    creeping = shifts(l2_rel=noisy(1e-6 * 1.03 ** np.arange(80), 0, noise=0.05))
    assert growth_of(creeping) > 3
    assert creeping[0].within_tolerance
    [broken] = shifts(l2_rel=[1e-6] * 8 + [0.1] * 8, outcome=["pass"] * 8 + ["mismatch"] * 8)
    assert (broken.metric, broken.within_tolerance, growth_of([broken], "mismatch")) == ("error", False, None)


def test_a_later_failure_leaves_a_shift_within_tolerance_but_ends_the_growth():
    [shift] = shifts(l2_rel=[1e-7] * 8 + [1e-5] * 8 + [0.1], outcome=["pass"] * 16 + ["mismatch"])
    assert (shift.within_tolerance, growth_of([shift], "mismatch")) == (True, None)


def top1(values, name="top1", **more):
    return [[{"name": name, "value": value, "samples": 540, **more}] for value in values]


@pytest.mark.parametrize(("before", "after"), [(0.975, 0.9), (526 / 540, 525 / 540), (0.701, 0.7), (0, 0.5)])
@pytest.mark.parametrize("length", [3, 40])
def test_one_lasting_step_of_a_constant_metric_is_a_shift(before, after, length):
    [shift] = shifts(metrics=top1([before] * length + [after] * length), model="a" * length + "b" * length)
    assert (shift.metric, shift.run_id, shift.drop) == ("top1", str(length), pytest.approx(before - after))


def test_a_broken_commit_is_no_shift_of_a_metric_and_hides_none():
    values = [0.975] * 5 + [0.1] + [0.975] * 5 + [0.97] * 5
    assert places(shifts(metrics=top1(values), model=list(map(str, range(16))))) == [11]
    assert shifts(metrics=top1([0.975] * 20 + [0.9745] * 20)) == []


@pytest.mark.parametrize("count", [8, 30, 100])
@pytest.mark.parametrize("kind", ["retrained", "flickering", "rarely flickering"])
def test_the_noise_of_a_metric_is_no_shift(kind, count):
    def marked(seed):
        chance = np.random.default_rng(seed)
        wrong = chance.binomial(*{"retrained": (540, 0.03), "flickering": (1, 0.3)}.get(kind, (2, 0.05)), count)
        return bool(shifts(metrics=top1(1 - wrong / 540), model=list(map(str, range(count)))))

    assert sum(map(marked, range(40))) <= 2


def test_a_step_is_found_among_retrained_models_and_in_any_unit():
    def found(seed):
        values = np.random.default_rng(seed).normal([20] * 15 + [21] * 15, 0.25)
        lower = top1(values, "error", bounded=False, higher_is_better=False)
        return shifts(metrics=lower, model=list(map(str, range(30))))

    exact = [one for one in map(found, range(30)) if places(one) == pytest.approx([15], abs=1)]
    assert len(exact) >= 27
    assert (exact[0][0].drop, growth_of(exact[0])) == (pytest.approx(1, abs=0.3), None)
