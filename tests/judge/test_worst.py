"""A run's message, norms and report lead with its worst output."""

import numpy as np
import pytest

from normcheck import Run
from normcheck.reports.wording import details, figures
from support.records import Y, expecting, judged


def reported(changes, **more):
    expectation = expecting(*(dict.fromkeys("abcd", y) for y in (Y, -Y)), **more)
    found = judged(expectation, lambda _, __, right: right | {k: change(right[k]) for k, change in changes.items()})
    return Run(**dict(found), id="r", target="acme:npu", state="finished")


@pytest.mark.parametrize("rule", [None, {"linf": 1e-3}, {"rtol": 1e-4}, {"cosine": 0.99999999}, {"linf": 0}])
def test_the_largest_error_comes_first_with_a_count(rule):
    run = reported({"a": lambda y: y + 0.01, "c": lambda y: y + 500, "d": lambda y: y + 1}, rule=rule)
    assert all(part in run.message for part in ("'c'", " 3 ", " 4"))
    assert [line[1] for line in details(run) if line.startswith("'")] == ["c", "d", "a"]


def test_an_error_is_held_against_its_own_limit():
    rule = {"linf": 1e-6, "outputs": {"c": {"linf": 400}}}
    assert "'a'" in reported({"a": lambda y: y + 0.01, "c": lambda y: y + 500}, rule=rule).message


@pytest.mark.parametrize(
    ("broken", "linf"), [(lambda y: np.where(y == 1, np.nan, y), "NaN"), (lambda y: y[:, :1], "-")]
)
def test_what_no_norm_shows_is_worst_and_leaves_the_run_no_norms(broken, linf):
    run = reported({"a": lambda y: y + 500, "d": broken}, checks=["first_run"])
    assert "'d'" in run.message
    assert (run.worst_norms().l2_rel, figures(run)["linf"]) == (None, linf)
