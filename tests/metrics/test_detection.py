"""Mean average precision, against COCO's own evaluator and in each form that detectors have."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from normcheck.datasets.base import Item
from normcheck.metrics import Answer, load_metric
from support.boxes import scenes

# As COCO's numbers do, these have gaps.
CLASSES = ["", "cat", "dog", "", "bird"]
USED, FILE, FED = np.array([1, 2, 4]), (200, 100), (64, 64)


def value(outputs, labels):
    answers = [Answer(x, Item(at, labels[at], file_size=FILE, fed_size=FED)) for at, x in enumerate(outputs)]
    metric = load_metric("map")(CLASSES, load_metric("map").study(answers[:12], CLASSES))
    for answer in answers:
        metric.update(metric.predict(answer), answer.item.label, 0)
    return metric.result()


def cocos(found, labels):
    def entry(at, row, number):
        return {"image_id": at, "bbox": [*row[:2], *(row[2:4] - row[:2])], "category_id": int(number)}

    truth = COCO()
    objects = [entry(at, x, x[4]) | {"iscrowd": int(x[5]), "area": 1} for at, xs in enumerate(labels) for x in xs]
    truth.dataset = {
        "images": [{"id": at} for at in range(len(labels))],
        "categories": [{"id": int(number)} for number in USED],
        "annotations": [one | {"id": at + 1} for at, one in enumerate(objects)],
    }
    truth.createIndex()
    results = truth.loadRes([entry(at, x, x[5]) | {"score": x[4]} for at, xs in enumerate(found) for x in xs])
    evaluation = COCOeval(truth, results, "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return evaluation.stats[0]


def fed(rows):
    return rows[:, :4] * np.tile(np.divide(FED, FILE), 2)


def centres(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def places(rows):
    return np.searchsorted(USED, rows[:, 5])


def padded(rows, fill, size=40):
    return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), fill)])


def detr(rows):
    odds = np.full((40, 4), 1e-30)
    odds[:, 3] = padded(1 - rows[:, 4], 1)
    odds[np.arange(len(rows)), places(rows)] = rows[:, 4]
    return {"logits": np.log(odds), "pred_boxes": padded(centres(fed(rows)) / 64, 0.01)}


FORMS = {
    "torchvision": lambda x: {"boxes": fed(x), "labels": x[:, 5].astype(int), "scores": x[:, 4]},
    "yolo rows": lambda x: {"output0": padded(np.column_stack([fed(x), x[:, 4], places(x)]), 0)},
    "paddle": lambda x: {"y": np.column_stack([places(x), x[:, 4], fed(x)])},
    "ssd": lambda x: {"y": padded(np.column_stack([0 * x[:, 4], places(x) + 1, x[:, 4], fed(x) / 64]), -1)[None]},
    "mmdetection": lambda x: {"dets": np.column_stack([fed(x), x[:, 4]]), "labels": places(x)},
    "tensorflow": lambda x: {
        "a": padded(fed(x)[:, [1, 0, 3, 2]] / 64, 0.5),
        "b": padded(x[:, 5] - 1, 0),
        "c": padded(x[:, 4], 0.9),
        "num_detections": np.array(float(len(x))),
    },
    "detr": detr,
}


@pytest.mark.parametrize("seed", range(3))
def test_it_is_cocos_with_crowds_ties_and_many_boxes(seed):
    random = np.random.default_rng(seed)
    found, labels = scenes(random, 25, USED)
    for rows, objects in zip(found, labels, strict=True):
        rows[:, 4] = rows[:, 4].round(1).clip(0.1)
        objects[:, 5] = random.random(len(objects)) < 0.2
    found[0] = np.repeat(found[0], 60, 0)
    assert value(map(FORMS["torchvision"], found), labels) == pytest.approx(cocos(found, labels), abs=1e-15)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_value_in_any_order(form):
    random = np.random.default_rng(5)
    found, labels = scenes(random, 20, USED)
    shuffled = [FORMS[form](random.permutation(rows)) for rows in found]
    assert value(shuffled, labels) == pytest.approx(cocos(found, labels), abs=1e-12)


@pytest.mark.parametrize("has_objectness", [False, True])
def test_a_yolos_grid_loses_its_overlapping_boxes(has_objectness):
    def grid(rows):
        twice = np.vstack([rows, rows * [1, 1, 1, 1, 0.99, 1]])
        table = np.column_stack([centres(fed(twice)), np.eye(3)[places(twice)] * twice[:, 4:5]])
        return {"y": padded(np.insert(table, 4, 1, axis=1), 0, 60) if has_objectness else padded(table, 0, 60).T}

    found, labels = scenes(np.random.default_rng(6), 20, USED)
    assert value(map(grid, found), labels) == pytest.approx(cocos(found, labels), abs=0.005)
