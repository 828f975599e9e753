"""Which limits hold for outputs that are no floats."""

import numpy as np
import pytest

from support.records import Y, changing, expecting, judged

LABELS = np.arange(100, 120)
FLIP_ONE = changing(lambda labels: np.concatenate([labels[1:2], labels[1:]]), "labels")


@pytest.mark.parametrize("rule", [{"cosine": 0.99}, {"linf": 1}, {"rel_max": 0.1}, {"top_k": 1}], ids=str)
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_labels_stay_exact_under_a_plain_limit(rule, dtype):
    expectation = expecting({"y": Y, "labels": LABELS.astype(dtype)}, rule=rule)
    assert [judged(expectation, *answer).outcome for answer in ([], [FLIP_ONE])] == ["pass", "mismatch"]


def test_a_limit_that_names_them_holds():
    rule = {"cosine": 0.99, "outputs": {"labels": {"linf": 1}}}
    assert judged(expecting({"y": Y, "labels": LABELS}, rule=rule), FLIP_ONE).outcome == "pass"


@pytest.mark.parametrize(("share", "outcome"), [(0.95, "pass"), (0.96, "mismatch")])
@pytest.mark.parametrize("dtype", [np.int64, str])
def test_agreement_is_the_share_of_labels_that_are_equal(share, outcome, dtype):
    expectation = expecting({"y": Y, "labels": LABELS.astype(dtype)}, rule={"agreement": share})
    assert judged(expectation, FLIP_ONE).outcome == outcome


@pytest.mark.parametrize(
    ("dtype", "indices", "outcome"), [(np.uint8, "", "pass"), (np.uint8, "y", "mismatch"), (np.int64, "", "mismatch")]
)
def test_with_no_float_output_a_plain_limit_is_for_quantised_amounts(dtype, indices, outcome):
    expectation = expecting(LABELS.astype(dtype), rule={"linf": 1}, indices=frozenset(indices))
    assert judged(expectation, changing(lambda y: y + 1)).outcome == outcome
