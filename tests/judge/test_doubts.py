"""Right answers that prove little, and their near neighbours that prove enough."""

import numpy as np
import pytest

from normcheck.records.floor import Floor
from support.records import Y, changing, expected, expecting, judged

LOGITS = np.random.default_rng(0).standard_normal((2, 1, 100), np.float32)


@pytest.mark.parametrize(
    ("rule", "decoy"),
    [
        ({"rtol": 1}, "zeros"),
        ({"linf": 99}, "zeros"),
        ({"cosine": 0.5}, "input"),
        ({"top_k": 4}, "negated"),
        ({"top_k": 9}, "negated"),
        ({"top_k": 3, "agreement": 0.6}, "negated"),
    ],
)
def test_limits_that_accept_a_decoy(rule, decoy):
    run = judged(expecting(Y, 2 * Y, rule=rule, checks=["first_run"]))
    assert (run.outcome, decoy in run.message) == ("inconclusive", True)


@pytest.mark.parametrize(
    "rule", [{"cosine": 0.99}, {"top_k": 5}, {"top_k": 1}, {"top_k": 100, "cosine": 0.99}], ids=str
)
def test_a_cosine_or_a_ranking_can_pass_a_classifier(rule):
    first = LOGITS[0].copy()
    first[0, 0] = 9  # the class that a row of zeros would seem to choose
    # Shifting a picture by a pixel hardly moves its logits.
    for other in (LOGITS[1], expected("shifted", first * 1.001, derived=True)):
        run = judged(expecting(first, other, rule=rule), changing(lambda y: y * np.float32(1.01)))
        assert (run.outcome, run.warnings) == ("pass", [])


def test_a_ranking_of_quantised_scores_with_many_ties_can_fail():
    scores = np.uint8([[0, 200, 0, 0, 40, 0, 0, 0, 15, 0, 0, 0]])
    expectation = expecting(scores, rule={"top_k": 5})
    outcomes = [judged(expectation, changing(change)).outcome for change in (np.copy, lambda y: np.roll(y, 1))]
    assert outcomes == ["pass", "mismatch"]


def test_one_input_set_that_refuses_the_decoy_is_enough():
    assert judged(expecting(Y / 100, Y, rule={"linf": 1})).outcome == "pass"


def test_a_constant_output_is_no_decoy():
    run = judged(expecting({"y": Y, "z": 0 * Y}, {"y": -Y, "z": 0 * Y}))
    assert (run.outcome, run.warnings) == ("pass", [])


def test_nothing_but_zeros():
    assert judged(expecting(0 * Y, 0 * Y)).outcome == "inconclusive"


@pytest.mark.parametrize(("generated", "outcome"), [(True, "inconclusive"), (False, "pass")])
@pytest.mark.parametrize("response", [0, 0.01])
def test_invented_inputs_that_show_nothing_count_only_against_generated_ones(generated, outcome, response):
    floors = {"y": Floor(0.01, 0.01, 4)}
    samples = [expected("0", Y, floors=floors), expected("scaled", Y + response, derived=True, floors=floors)]
    assert judged(expecting(*samples, generated=generated)).outcome == outcome


@pytest.mark.parametrize("generated", [True, False])
@pytest.mark.parametrize(
    "sample",
    [
        expected("0", Y, floors={"y": Floor(1, 1, 100)}),
        expected("0", Y, floors={"y": Floor(0.5, 0.5, 4)}),
        expected("0", Y * np.nan),
    ],
    ids=["accepts zeros", "loose", "NaN"],
)
def test_real_inputs_are_advised_only_in_place_of_generated_ones(sample, generated):
    run = judged(expecting(sample, generated=generated))
    assert (run.outcome, "--inputs" in run.message) == ("inconclusive", generated)
    assert generated or "--range" not in run.message


@pytest.mark.parametrize(("rule", "outcome"), [({}, "inconclusive"), ({"rel_max": 0.9}, "pass")])
def test_an_output_of_another_size_under_a_cosine(rule, outcome):
    assert judged(expecting(rule={"cosine": 0.99} | rule), changing(lambda y: y * np.float32(1.8))).outcome == outcome


@pytest.mark.parametrize("checks", [["repeat"], ["changed_input"]])
def test_a_given_set_that_no_selected_check_compares(checks):
    run = judged(expecting(Y, -Y, 2 * Y, checks=checks))
    assert (run.outcome, "first_run" in run.message) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("filler", "finite", "outcome"),
    [
        (np.nan, 3, "inconclusive"),
        (np.nan, 400, "inconclusive"),
        (np.inf, 3, "inconclusive"),
        (-np.inf, 3, "inconclusive"),
        (-np.inf, 40, "pass"),
        (np.nan, 4000, "pass"),
    ],
)
def test_an_output_with_few_finite_values(filler, finite, outcome):
    answer = np.arange(1, 4097, dtype=np.float32)
    answer[finite:] = filler
    assert judged(expecting(answer)).outcome == outcome


def test_an_empty_output_beside_others_passes_unless_it_should_have_found_something():
    empty, found = {"y": Y, "boxes": Y[:0]}, {"y": -Y, "boxes": Y}
    detector = {"sized_by_values": frozenset(["boxes"]), "checks": ["first_run"]}
    runs = [judged(expecting(empty)), judged(expecting(empty, **detector)), judged(expecting(empty, found, **detector))]
    assert [run.outcome for run in runs] == ["pass", "inconclusive", "pass"]


@pytest.mark.parametrize(("fed", "outcome"), [((1,), "pass"), ((2,), "inconclusive")])
def test_another_length_is_another_answer_if_values_decided_it(fed, outcome):
    counts = np.arange(1, 9, dtype=np.float32)
    samples = [
        expected("generated", counts[:5], shapes={"x": (1,)}),
        expected("scaled", counts[:5], shapes={"x": (1,)}, derived=True),
        expected("redrawn", counts, shapes={"x": fed}, derived=True),
    ]
    assert judged(expecting(*samples, generated=True)).outcome == outcome


@pytest.mark.parametrize(("factor", "outcome"), [(1, "pass"), (1.01, "mismatch")])
def test_a_large_positive_fill_hides_no_error_in_the_rest(factor, outcome):
    distances = np.where(LOGITS > 0, np.float32(1e9), LOGITS)
    run = judged(expecting(*distances), changing(lambda y: np.where(y > 0, y, y * np.float32(factor))))
    assert run.outcome == outcome


@pytest.mark.parametrize(
    ("values", "error", "outcome"), [(4, 0.15, "inconclusive"), (4, 0.05, "pass"), (100, 0.15, "pass")]
)
def test_a_large_error_in_few_quantised_values_is_not_taken_for_noise(values, error, outcome):
    floors = {"y": Floor(0.2, 0.4, 1.5, "tf32", quantised=True)}
    samples = [expected(str(n), one[:, :values], floors=floors) for n, one in enumerate(LOGITS)]
    assert judged(expecting(*samples), changing(lambda y: y * np.float32(1 + error))).outcome == outcome
