"""Each metric against the library that people know it from."""

import numpy as np
import pytest
from sklearn import metrics as theirs

from normcheck.datasets.base import Item
from normcheck.errors import InputError
from normcheck.metrics import Answer, choose_metrics, load_metric
from normcheck.metrics.base import GROUPS
from normcheck.signature import TensorInfo

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(8, size=300)
SCORES = RANDOM.normal(size=(300, 8)) + 1.5 * np.eye(8)[LABELS]


def measured(name, outputs, labels, classes=()):
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    answers = [
        Answer({key: np.asarray(x[at]) for key, x in outputs.items()}, Item(at, np.asarray(label)))
        for at, label in enumerate(labels)
    ]
    metric = load_metric(name)(classes, load_metric(name).study(answers[:32], classes))
    for at, answer in enumerate(answers):
        metric.update(metric.predict(answer), answer.item.label, at % GROUPS)
    return metric


def test_top1_and_top5_are_scikit_learns():
    top1 = measured("top1", SCORES, LABELS)
    assert top1.result() == theirs.accuracy_score(LABELS, SCORES.argmax(1))
    assert measured("top5", SCORES, LABELS).result() == theirs.top_k_accuracy_score(LABELS, SCORES, k=5)
    recalls = [score.value for _, score in sorted(top1.by_class().items())]
    assert recalls == theirs.recall_score(LABELS, SCORES.argmax(1), average=None).tolist()


def test_a_classifier_is_read_in_each_of_its_forms():
    right, names = theirs.accuracy_score(LABELS, SCORES.argmax(1)), list("abcdefgh")
    forms = [
        SCORES[:, :, None, None],
        {"features": RANDOM.normal(size=(300, 20)), "logits": SCORES},
        {"label": SCORES.argmax(1), "probabilities": SCORES[:, ::-1]},
        np.array(names)[SCORES.argmax(1)],
        (SCORES.argsort(1).argsort(1) * 30).astype(np.uint8),
    ]
    assert [measured("top1", form, LABELS, names).result() for form in forms] == [right] * len(forms)
    logit, is_zero = SCORES[:, :1] - 0.7, (LABELS == 0).astype(int)
    for one_score in (logit, 1 / (1 + np.exp(-logit))):
        assert measured("top1", one_score, is_zero).result() == theirs.accuracy_score(is_zero, logit > 0)


def test_names_that_are_no_classes_are_told_apart_alike_on_both_sides():
    one, other = (load_metric("agreement")((), {"output": "y", "form": "class"}) for _ in range(2))
    cat, dog = (Answer({"y": np.array(name)}, Item(0)) for name in ("cat", "dog"))
    assert one.predict(cat) != other.predict(dog) == one.predict(dog)


def test_nan_is_no_answer():
    assert measured("top1", np.full((4, 3), np.nan), [0] * 4).result() == 0
    assert measured("cosine", np.full((4, 3), np.nan), np.ones((4, 3))).result() == 0


@pytest.mark.parametrize(
    ("name", "outputs", "labels", "word"),
    [
        ("top5", SCORES[:, :5], LABELS % 5, "more than 5"),
        ("top1", SCORES, LABELS + 1, "label 8"),
        ("top1", np.ones((4, 3, 5)), [0] * 4, r"\[3, 5\]"),
        ("map", SCORES, LABELS, "boxes"),
    ],
)
def test_a_metric_that_cannot_apply_says_why(name, outputs, labels, word):
    with pytest.raises(InputError, match=word):
        measured(name, outputs, labels)


def test_mean_iou_is_scikit_learns_without_the_void():
    masks = RANDOM.integers(4, size=(60, 6, 10))
    scores = RANDOM.normal(size=(60, 6, 10, 5)) + 2 * np.eye(5)[masks]
    masks[:, 0, :3], got = 255, scores.argmax(3)
    right = theirs.jaccard_score(masks[masks != 255], got[masks != 255], average="macro")
    for form in (scores, scores.transpose(0, 3, 1, 2), got[:, None]):
        assert measured("miou", form, masks).result() == pytest.approx(right, abs=1e-15)
    finer = masks.repeat(2, 1).repeat(2, 2)
    assert measured("miou", got, finer).result() == pytest.approx(right, abs=1e-15)
    rest = np.arange(60) % GROUPS != 3
    assert measured("miou", got, masks).result(3) == measured("miou", got[rest], masks[rest]).result()


def test_psnr_and_cosine_are_scikit_learns():
    clean = RANDOM.integers(256, size=(40, 6, 5, 3), dtype=np.uint8)
    got = clean + RANDOM.normal(0, 4, clean.shape)
    errors = theirs.mean_squared_error(clean.reshape(40, -1).T, got.reshape(40, -1).T, multioutput="raw_values")
    for form in (got, got.transpose(0, 3, 1, 2) / 255, got / 127.5 - 1):
        assert measured("psnr", form, clean).result() == pytest.approx(np.mean(10 * np.log10(255**2 / errors)), 1e-13)
    distances = theirs.pairwise.paired_cosine_distances(SCORES, np.eye(8)[LABELS])
    assert measured("cosine", SCORES, np.eye(8)[LABELS]).result() == pytest.approx(1 - distances.mean(), abs=1e-15)


@pytest.mark.parametrize(
    ("asked", "labels", "outputs", "chosen"),
    [
        ([], "class", {"y": (1, 10)}, ["top1"]),
        (["Top-1", "TOP_5", "accuracy"], "class", {"y": (1, 10)}, ["top1", "top5"]),
        (["top1"], None, {"y": (1, 10)}, ["agreement"]),
        ([], None, {"y": (1, 10)}, ["agreement"]),
        ([], None, {"sentence_embedding": ("n", 384)}, ["cosine"]),
        ([], None, {"y": ("n", "t", 384)}, ["cosine"]),
        ([], None, {"y": (1, 300, 6)}, ["map"]),
        ([], "values", {"y": (1, 3, 8, 8)}, ["psnr"]),
        (["psnr"], None, {"y": (1, 3, 8, 8)}, ["psnr", "cosine"]),
    ],
)
def test_the_metric_follows_the_labels_and_the_outputs(asked, labels, outputs, chosen):
    assert choose_metrics(asked, labels, [TensorInfo(name, "float32", x) for name, x in outputs.items()]) == chosen


@pytest.mark.parametrize(("asked", "word"), [("tpo1", "top1"), ("map", "boxes")])
def test_a_wrong_metric_is_refused(asked, word):
    with pytest.raises(InputError, match=word):
        choose_metrics([asked], "class", [])
