"""Each way in which a run can be wrong or prove little, and the outcome that it must get."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from normcheck import InputError
from normcheck.judge import judge
from normcheck.judge.checks import hints_for
from normcheck.judge.outcome import agrees_but_proves_little, weigh
from normcheck.records.floor import Floor
from normcheck.records.trace import Call, Failure
from normcheck.schema.options import Declared
from normcheck.schema.results import RunResult
from normcheck.signature import Signature, TensorInfo
from normcheck.tensors.sets import Unshaped
from support.records import TARGET, Y, changing, expected, expecting, judged, tracing
from support.running import check_named, failed_checks


def test_right_answers_pass_every_check_that_had_a_call():
    run = judged(expecting())
    assert (run.outcome, run.warnings) == ("pass", [])
    assert [(check.passed, check.skipped) for check in run.checks] == [(True, False)] * 4 + [(None, True)] * 2


def test_judging_changes_neither_record_and_gives_the_same_run_again():
    expectation = expecting(reference_version="1.0")
    trace = tracing(expectation, changing(lambda y: y + 1, only="repeat"))
    before = repr(copy.deepcopy((expectation, trace)))
    first = judge(expectation, trace)
    assert (first.outcome, first.environment.reference_version) == ("mismatch", "1.0")
    first.warnings.append("the caller's own")
    assert repr((expectation, trace)) == before
    assert judge(expectation, trace).checks == first.checks


def test_records_that_do_not_belong_together_are_refused():
    with pytest.raises(InputError, match="bf16"):
        judge(expecting(target_precision="bf16"), tracing(expecting()))
    with pytest.raises(InputError, match="'2'"):
        judge(expecting(Y, -Y), tracing(expecting(Y, -Y, 2 * Y)))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda y: y + 0.01, "linf"),
        (lambda y: np.where(y == 8, np.nan, y), "NaN"),
        (lambda y: y.reshape(-1), "shape"),
        (lambda y: y.astype(np.float64), "float64"),
    ],
)
def test_one_wrong_output_beside_a_right_one(change, word):
    run = judged(expecting({"y": Y, "z": Y}), changing(change, "z"))
    assert run.outcome == "mismatch"
    assert [output.passed for output in check_named(run, "first_run").outputs] == [True, False]
    assert "'z'" in run.message
    assert word in run.message


def test_an_output_that_is_missing():
    run = judged(expecting({"y": Y, "z": Y}), lambda check, label, right: {"y": right["y"]})
    assert (run.outcome, "missing" in run.message) == ("mismatch", True)


def test_a_loose_runtime_is_forgiven_its_types_and_axes_of_one_but_not_its_values():
    loose = replace(TARGET, loose_tensors=True)
    outcomes = [
        judged(expecting(), changing(lambda y, by=by: y[None].astype(np.float64) + by), target=loose).outcome
        for by in (0, 1)
    ]
    assert outcomes == ["pass", "mismatch"]


@pytest.mark.parametrize("rule", [{"l1": 1e9}, {"linf": 1e9}, {"rel_max": 1e9}, {"rtol": 1e9, "atol": 1e9}])
def test_nan_fails_under_the_loosest_rule(rule):
    assert judged(expecting(rule=rule), changing(lambda y: y * np.nan)).outcome == "mismatch"


def test_limits_for_one_output_leave_the_others_alone():
    def outcome(**rule):
        return judged(expecting({"y": Y, "z": Y}, rule=rule), changing(lambda z: z + 0.01, "z")).outcome

    assert outcome(outputs={"z": {"linf": 0.02}}) == "pass"
    assert outcome(outputs={"y": {"linf": 0.02}}) == "mismatch"
    assert outcome(linf=1, outputs={"z": {"linf": 1e-3}}) == "mismatch"


@pytest.mark.parametrize(("error", "outcome"), [(0.009, "pass"), (0.011, "mismatch")])
def test_a_floor_sets_the_limit(error, outcome):
    run = judged(expecting(expected("0", Y, floors={"y": Floor(1e-4, 1e-4, 100)})), changing(lambda y: y + error))
    assert (run.outcome, run.worst_norms().floors) == (outcome, pytest.approx(error / 1e-4, rel=1e-3))


@pytest.mark.parametrize("check", ["first_run", "changed_input", "repeat"])
def test_a_wrong_call_fails_its_own_check_and_no_other(check):
    assert failed_checks(judged(expecting(), changing(lambda y: y + 1, only=check))) == [check]


def test_only_the_cold_call_and_failures_get_a_histogram():
    run = judged(expecting(), changing(lambda y: y + 1, only="repeat"))
    counts = [[sum(one.count for one in output.histogram) for output in check.outputs] for check in run.checks[1:4]]
    assert counts == [[8, 0], [0, 0], [8]]


def test_of_many_samples_the_first_that_can_show_a_stale_answer_is_chosen():
    assert [hints_for(expecting(*answers)).telling for answers in ((Y, Y, -Y, 2 * Y), (Y, Y))] == ["2", None]


def test_a_telling_sample_that_the_target_was_not_given_checks_nothing():
    assert check_named(judged(expecting(Y, Y, -Y)), "changed_input").skipped


def test_a_changed_input_with_the_same_answer_is_no_check():
    run = judged(expecting(Y, Y))
    assert (run.outcome, check_named(run, "changed_input").skipped) == ("pass", True)


def test_a_derived_sample_with_no_finite_answer_says_nothing():
    run = judged(expecting(Y, expected("scaled", Y * np.nan, derived=True), expected("shifted", -Y, derived=True)))
    assert (run.outcome, [one.input_set for one in check_named(run, "changed_input").outputs]) == ("pass", ["shifted"])


@pytest.mark.parametrize(("answer", "outcome", "repeated"), [({}, "pass", True), ({"y": -Y}, "crash", None)])
def test_an_exception_on_derived_inputs_counts_only_if_the_reference_took_them(answer, outcome, repeated):
    expectation = expecting(Y, expected("scaled", answer, derived=True))
    trace = tracing(expectation)
    trace.calls[1] = Call("changed_input", "scaled", failure=Failure("crash", "It raised.", "its log", "scaled"))
    run = judge(expectation, trace)
    assert (run.outcome, check_named(run, "repeat").passed) == (outcome, repeated)


def test_a_crash_keeps_what_was_finished_before_it():
    run = judged(expecting(), finished=["first_run"], failure=Failure("crash", "It died.", "last words"))
    assert (run.outcome, run.message, run.log) == ("crash", "It died.", "last words")
    assert [check.passed for check in run.checks] == [True, True, None, None, None, None]


@pytest.mark.parametrize(
    "seen",
    [{"device": "cpu"}, {"device": None}, {"placement": {"cpu": 3}}, {"precision": "f16"}],
    ids=str,
)
def test_right_answers_from_another_device_or_precision(seen):
    assert judged(expecting(), seen=seen).outcome == "fallback"


def test_partial_fallback_is_reported_and_fails_on_request():
    seen = {"placement": {"npu": 3, "cpu": 1}, "fallback_nodes": ["stray"]}
    allowed, forbidden = (judged(expecting(fallback=allow), seen=seen) for allow in ("shapes", "none"))
    assert (allowed.outcome, forbidden.outcome) == ("pass", "fallback")
    assert "'stray'" in allowed.warnings[0]


@pytest.mark.parametrize(("seen", "word"), [({"software_device": True}, "software"), ({"precision": None}, "assumed")])
def test_what_is_doubtful_about_the_device_is_said(seen, word):
    [warning] = judged(expecting(), seen=seen).warnings
    assert word in warning


def test_a_failure_names_its_input_set_and_that_sets_files():
    expectation = expecting(Y, expected("1", -Y, files=("night.npz",)))
    wrong = judged(expectation, changing(lambda y: y + 1, only="1"))
    crashed = judged(expectation, failure=Failure("crash", "It died.", sample="1"))
    assert all("set 1" in run.message and "night.npz" in run.message for run in (wrong, crashed))
    assert "generated" in judged(expecting(expected("generated", Y)), changing(np.negative)).message


def test_a_runtime_that_sees_another_signature():
    expectation = expecting()
    seen = Signature((TensorInfo("x", "float32", (7, 4)),), expectation.signature.outputs)
    run = judged(expectation, signature=seen)
    assert (run.outcome, failed_checks(run), "[7,4]" in run.message) == ("mismatch", ["signature"], True)


def test_a_model_that_is_not_as_declared():
    declared = Declared(inputs=[TensorInfo("x", "float32", ("batch", 4))])
    assert failed_checks(judged(expecting(declared=declared))) == ["signature"]


def test_a_target_that_is_its_own_reference_passes_only_against_something_else():
    outcomes = [
        judged(expecting(reference=TARGET, **more)).outcome for more in ({}, {"stored": True}, {"original": "a.onnx"})
    ]
    assert outcomes == ["inconclusive", "pass", "pass"]


@pytest.mark.parametrize("checks", [["signature"], ["swap_backends"], ["after_timing"]])
def test_checks_that_compare_nothing(checks):
    assert judged(expecting(checks=checks)).outcome == "inconclusive"


def test_a_stored_set_that_no_selected_check_compares():
    assert judged(expecting(stored=True, checks=["repeat"])).outcome == "inconclusive"


def test_no_checks_only_measures():
    assert judged(expecting(checks=[]), changing(lambda y: y * np.nan)).outcome == "measured"


@pytest.mark.parametrize("answer", [Y * np.nan, Y[:0]], ids=["NaN", "empty"])
def test_an_output_with_no_finite_value_proves_nothing_of_a_model(answer):
    run = judged(expecting(answer))
    assert (run.outcome, agrees_but_proves_little(run)) == ("inconclusive", True)
    assert not agrees_but_proves_little(judged(expecting(answer), changing(lambda y: Y)))


def test_stored_values_with_no_shape_take_the_targets():
    flat = expected("0", Y.reshape(-1), stored=True, unshaped={"y": Unshaped()})
    expectation = expecting(flat, outputs={"y": TensorInfo("y", "float32")}, checks=["first_run"])
    assert [judged(expectation, lambda *_, y=y: {"y": y}).outcome for y in (Y, Y.T)] == ["pass", "mismatch"]


@pytest.mark.parametrize(("wrong", "outcome"), [("z", "inconclusive"), ("y", "mismatch")])
def test_a_random_output_excuses_only_itself(wrong, outcome):
    expectation = expecting({"y": Y, "z": Y}, random=frozenset("z"))
    assert judged(expectation, changing(np.negative, wrong)).outcome == outcome


@pytest.mark.parametrize(
    ("before", "finding", "after"),
    [
        ("pass", "pass", "pass"),
        ("pass", "inconclusive", "inconclusive"),
        ("inconclusive", "pass", "inconclusive"),
        ("inconclusive", "slower", "slower"),
        ("measured", "pass", "measured"),
    ],
)
def test_a_later_finding_never_makes_an_outcome_better(before, finding, after):
    weigh(run := RunResult(outcome=before, message="First."), finding, "Then.")
    assert (run.outcome, "Then." in run.message) == (after, True)
