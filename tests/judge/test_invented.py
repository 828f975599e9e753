"""Invented inputs under the user's limits: what they may prove, and what not."""

import numpy as np
import pytest

from normcheck.records.floor import Floor, Jumps
from support.records import Y, changing, expected, expecting, judged
from support.running import check_named, failed_checks

NOISE = np.float32([[1, 1, -1, 1], [-1, 1, 1, -1]]) / 5


def quantised(label, answer, rule=None):
    sample = expected(label, answer, derived=True)
    return expecting(Y, sample, rule=rule or {"cosine": 0.99}, original="float.onnx")


@pytest.mark.parametrize("label", ["scaled", "resized"])
def test_noise_that_does_not_shrink_with_the_inputs_is_no_failure(label):
    run = judged(quantised(label, Y / 10), changing(lambda y: y + NOISE))
    assert (run.outcome, check_named(run, "changed_input").passed) == ("pass", True)
    assert run.worst_norms().cosine > 0.99


def test_inputs_that_quantise_to_nothing_are_no_failure():
    assert judged(quantised("scaled", Y / 10), changing(np.zeros_like, only="scaled")).outcome == "pass"


@pytest.mark.parametrize("rule", [{"cosine": 0.99}, {"linf": 0.3}, {"top_k": 1}], ids=str)
def test_a_stale_answer_fails_even_where_the_limits_would_accept_it(rule):
    run = judged(quantised("scaled", Y / 10, rule), lambda *_: {"y": Y + NOISE})
    assert (failed_checks(run), "stale" in run.message) == (["changed_input"], True)


def test_an_answer_that_moves_less_than_the_quantisers_step_is_not_stale():
    assert judged(quantised("shifted", Y - NOISE, {"linf": 0.3}), lambda *_: {"y": Y + NOISE}).outcome == "pass"


def test_a_wrong_shape_fails():
    assert judged(quantised("scaled", Y / 10), changing(lambda y: y[:1], only="scaled")).outcome == "mismatch"


@pytest.mark.parametrize("change", [np.negative, lambda y: y * np.float32(1.5), lambda y: y * np.nan])
def test_a_frozen_size_or_a_wrong_branch_fails_under_a_cosine(change):
    run = judged(quantised("resized", Y[::-1]), changing(change, only="resized"))
    assert (run.outcome, "resized" in run.message) == ("mismatch", True)


@pytest.mark.parametrize(("rule", "outcome"), [({"cosine": 0.99}, "pass"), ({}, "mismatch")])
def test_labels_may_flip_on_invented_inputs_if_the_models_are_meant_to_differ(rule, outcome):
    labels = np.int64([3, 1])
    scaled = expected("scaled", {"y": -Y, "labels": labels}, derived=True)
    expectation = expecting({"y": Y, "labels": labels}, scaled, rule=rule, original="float.onnx")
    assert judged(expectation, changing(np.flip, "labels", only="scaled")).outcome == outcome


def test_a_jump_on_invented_inputs_withholds_no_pass():
    jumps = {"y": Jumps(np.ones(Y.shape, bool), 0, 1, 1)}
    expectation = expecting(Y, expected("scaled", -Y, derived=True, jumps=jumps))
    assert judged(expectation, changing(lambda y: y + 1, only="scaled")).outcome == "pass"


@pytest.mark.parametrize(("error", "outcome"), [(NOISE / 10, "pass"), (Y, "mismatch")])
def test_a_sample_that_has_no_floor_is_not_held_to_the_simple_rule(error, outcome):
    first = expected("0", Y, floors={"y": Floor(0.02, 0.02, 3)})
    expectation = expecting(first, expected("resized", -Y, derived=True))
    assert judged(expectation, changing(lambda y: y + error, only="resized")).outcome == outcome


@pytest.mark.parametrize(("generated", "outcome"), [(True, "mismatch"), (False, "pass")])
def test_limits_that_were_given_for_generated_inputs_hold_on_another_branch(generated, outcome):
    branch = expected("else branch", -Y, derived=True)
    expectation = expecting(Y, branch, rule={"linf": 1e-3}, generated=generated)
    assert judged(expectation, changing(lambda y: y * np.float32(1.01), only="else branch")).outcome == outcome
