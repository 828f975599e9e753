"""Runs on a data set, from the files to the verdict."""

import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from normcheck import InputError, Options, verify
from normcheck.sandbox.session import Session
from support import digits, models, quantising
from support.boxes import scenes

PICTURES, LABELS = digits.held_out()
CPU = "onnxruntime:cpu"


def run(model, dataset, original=None, target="openvino:cpu", base=None, **options):
    options = Options(**{"time": 0, "diagnose": False} | options)
    return verify(model, target, dataset=dataset, reference_model=original, base_model=base, options=options).runs[0]


def accuracy(weights=None):
    return np.mean(digits.logits(PICTURES, weights).argmax(1) == LABELS)


def without_sevens():
    weights = digits.weights()
    weights["b3"][7] -= 100
    return weights


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    digits.class_folders(folder / "val")
    digits.npz(folder / "val.npz")
    digits.npz(folder / "unlabelled.npz", labelled=False)
    digits.model(folder / "float.onnx", None)
    digits.model(folder / "fixed.onnx", 7)
    digits.model(folder / "worse.onnx", 1, without_sevens())
    # Other answers, and the same classes.
    digits.model(folder / "retrained.onnx", None, {k: x * (2 if "3" in k else 1) for k, x in digits.weights().items()})
    return folder


def test_a_fixed_batch_with_a_short_end_gets_the_accuracy_of_its_original(files):
    result = run(files / "fixed.onnx", files / "val", files / "float.onnx", metrics=["top1", "top5"])
    top1, top5 = result.metrics
    assert (result.outcome, result.device_check.outcome) == ("pass", "pass"), result.message
    assert (top1.value, top1.reference, top1.drop, top1.samples) == (accuracy(), accuracy(), 0, 540)
    assert top1.interval[0] < 0 < top1.interval[1] < top1.max_drop == pytest.approx(accuracy() / 100)
    assert top5.value > top1.value
    assert (result.dataset.batch_size, result.dataset.timed_batch_size) == (7, 7)


def test_a_drop_fails_and_shows_its_class_while_the_device_passes(files):
    result = run(files / "worse.onnx", files / "val", files / "float.onnx", max_drop=0.01)
    [top1] = result.metrics
    assert (result.outcome, result.device_check.outcome, top1.passed) == ("mismatch", "pass", False)
    assert top1.drop == pytest.approx(accuracy() - accuracy(without_sevens()))
    assert (top1.classes[0].name, top1.classes[0].value) == ("7", 0)
    first = top1.flipped[0]
    assert (first.label, first.reference_answer, first.name[:2], first.picture[:11]) == ("7", "7", "7/", "data:image/")


def test_a_wrong_device_fails_although_its_metric_passes(files):
    result = run(files / "fixed.onnx", files / "val.npz", files / "float.onnx", "faulty:cpu,fault=wrong_last")
    assert (result.outcome, result.device_check.outcome, result.metrics[0].passed) == ("mismatch", "mismatch", True)


def test_too_few_samples_say_how_many_would_decide(files):
    result = run(files / "float.onnx", files / "val.npz", limit=100, max_drop=0.01)
    assert (result.outcome, result.dataset.samples, result.dataset.total) == ("inconclusive", 100, 540)
    # With no flip at all, 0.99 ** 368 is the first power under 0.025.
    assert 368 <= result.metrics[0].samples_needed <= 390


@pytest.mark.parametrize(("model", "outcome"), [("retrained", "pass"), ("worse", "mismatch")])
def test_the_base_gives_the_reference_value(files, model, outcome):
    result = run(files / f"{model}.onnx", files / "val.npz", base=files / "fixed.onnx")
    assert (result.outcome, result.metrics[0].reference) == (outcome, accuracy()), result.message
    assert "fixed.onnx" in result.metrics[0].against


def test_without_labels_it_is_the_agreement_with_the_original(files):
    metrics = ["top1", "error_rate"]
    labelled, added = run(
        files / "worse.onnx", files / "val.npz", files / "float.onnx", metrics=metrics, checks=[]
    ).metrics
    [agreement] = run(files / "worse.onnx", files / "unlabelled.npz", files / "float.onnx", checks=[]).metrics
    assert (agreement.name, agreement.reference, agreement.labelled, labelled.labelled) == ("agreement", 1, False, True)
    assert agreement.value == np.mean(digits.logits(PICTURES).argmax(1) != 7)
    assert (added.value, added.drop, added.interval) == (
        pytest.approx(1 - labelled.value),
        pytest.approx(labelled.drop),
        labelled.interval,
    )


def test_an_unreadable_picture_is_named_and_withholds_the_pass(files, tmp_path):
    shutil.copytree(files / "val", tmp_path / "val")
    (tmp_path / "val/3/torn.png").write_bytes(next((files / "val/3").iterdir()).read_bytes()[:50])
    result = run(files / "retrained.onnx", tmp_path / "val", files / "float.onnx", checks=[])
    assert (result.outcome, result.metrics[0].passed, result.dataset.unreadable_count) == ("inconclusive", True, 1)
    assert "3/torn.png" in result.message


def test_classes_in_the_wrong_order_are_no_pass(tmp_path, files):
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    digits.class_folders(tmp_path / "val", names=[f"{(number + 1) % 10}{name}" for number, name in enumerate(names)])
    result = run(files / "retrained.onnx", tmp_path / "val", files / "float.onnx", checks=[], max_drop=0.01)
    assert result.outcome == "inconclusive"
    assert "order of classes" in result.message


def test_the_references_predictions_are_cached_and_a_damaged_file_is_made_anew(files, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path))
    opened, open_model = [], Session.open
    monkeypatch.setattr(Session, "open", lambda self, setup: (opened.append(setup.model), open_model(self, setup)))

    def asks_the_original(**options):
        opened.clear()
        result = run(files / "worse.onnx", files / "val", files / "float.onnx", CPU, checks=[], **options)
        assert options or result.metrics[0].reference == accuracy()
        return str(files / "float.onnx") in opened

    assert [asks_the_original(), asks_the_original()] == [True, False]
    [kept] = tmp_path.glob("references/*.zip")
    content = bytearray(kept.read_bytes())
    content[len(content) // 2] ^= 1
    kept.write_bytes(content)
    assert [asks_the_original(), asks_the_original(image={"mean": [9]}), asks_the_original(limit=500)] == [True] * 3


def test_an_ir_that_no_other_runtime_reads_is_judged_by_its_metric(files, tmp_path):
    import openvino

    openvino.save_model(openvino.convert_model(files / "float.onnx"), tmp_path / "net.xml")
    result = run(tmp_path / "net.xml", files / "val.npz", files / "float.onnx")
    assert (result.outcome, result.device_check.outcome) == ("pass", "measured"), result.message


@pytest.mark.parametrize(("original", "outcome"), [("float.onnx", "pass"), (None, "inconclusive")])
def test_checks_with_no_verdict_are_covered_only_by_a_metric_against_the_original(files, original, outcome):
    result = run(files / "fixed.onnx", files / "val.npz", original and files / original, rule={"linf": 1000})
    assert (result.outcome, result.metrics[0].passed) == (outcome, True)
    assert result.device_check.outcome != "pass"


@pytest.mark.parametrize("model", ["float.onnx", "worse.onnx"])
@pytest.mark.parametrize("count", [1, 540])
def test_samples_and_labels_as_inputs_and_expected_point_to_a_data_set(files, model, count):
    inputs, labels = {"pixels": PICTURES[:count, None].astype(np.float32)}, {"logits": LABELS[:count]}
    with pytest.raises(InputError, match="--dataset"):
        verify(files / model, CPU, inputs=inputs, expected=labels)


@pytest.mark.parametrize("scale", [1, 20])
def test_inputs_beyond_the_calibration_are_named_before_any_layer_is_kept(tmp_path, scale):
    original = quantising.net(tmp_path / "float.onnx", quantising.with_outlier())
    np.savez(tmp_path / "val.npz", x=quantising.SAMPLES * scale)
    quantised = quantising.static(original, tmp_path / "int8.onnx")
    result = run(quantised, tmp_path / "val.npz", original, CPU, diagnose=True, metrics=["cosine"])
    assert result.diagnosis.layers
    assert ("input 'x'" in result.diagnosis.message) == (scale > 1)


def test_a_metric_that_does_not_suit_is_bad_input(files):
    with pytest.raises(InputError, match="masks"):
        run(files / "float.onnx", files / "val", metrics=["miou"])


def detector(path, table, order):
    """It looks its boxes up by the picture's grey level."""
    text = """(float[1,3,8,8] x) => (float[1,7,6] y) { level = ReduceMax<axes=[1,2,3], keepdims=0>(x)
        at = Cast<to=7>(level) \n y = Gather(table, at) }"""
    return models.save(path, text, {"table": table[:, order].astype(np.float32)})


@pytest.mark.parametrize("labelled", [True, False])
def test_a_detector_passes_in_any_order_and_fails_with_moved_boxes(tmp_path, labelled):
    found, labels = scenes(np.random.default_rng(0), 40, [1, 3])
    table = np.zeros((256, 7, 6))
    (tmp_path / "val").mkdir()
    for at, rows in enumerate(found):
        table[at, : len(rows)] = rows * [8 / 200, 8 / 100, 8 / 200, 8 / 100, 1, 1]
        Image.new("L", (200, 100), at).save(tmp_path / f"val/{at}.png")
    objects = [(at, box) for at, boxes in enumerate(labels) for box in boxes.tolist()]
    coco = {
        "images": [{"id": at, "file_name": f"{at}.png", "width": 200, "height": 100} for at in range(40)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}],
        "annotations": [
            {"id": n, "image_id": at, "category_id": int(x[4]), "bbox": [x[0], x[1], x[2] - x[0], x[3] - x[1]]}
            for n, (at, x) in enumerate(objects)
        ],
    }
    (tmp_path / "instances_val.json").write_text(json.dumps(coco))
    dataset = tmp_path / ("instances_val.json" if labelled else "val")
    original, order = detector(tmp_path / "a.onnx", table, slice(None)), [6, 2, 0, 1, 5, 4, 3]
    same = run(detector(tmp_path / "b.onnx", table, order), dataset, original, checks=[])
    assert (same.outcome, same.metrics[0].name, same.metrics[0].drop) == ("pass", "map", 0), same.message
    assert same.metrics[0].value == 1 if not labelled else 0.4 < same.metrics[0].value < 0.9
    moved = detector(tmp_path / "c.onnx", table + [0.2, 0, 0.2, 0, 0, 0], order)  # noqa: RUF005
    assert run(moved, dataset, original, checks=[]).outcome == "mismatch"
    if not labelled:
        inputs = [{"x": np.full((1, 3, 8, 8), level, np.float32)} for level in (3, 4)]
        job = verify(
            tmp_path / "b.onnx", "openvino:cpu", inputs=inputs, reference_model=original, options=Options(time=0)
        )
        assert job.verdict == "pass", job.runs[0].message


def test_a_diagnosis_matches_boxes_too(tmp_path):
    rows = np.array([[n, n, n + 0.9, n + 0.9, 0.9 - n / 10, n % 2] for n in range(7)])
    table = np.broadcast_to(rows, (256, 7, 6)).copy()
    original = detector(tmp_path / "a.onnx", table, slice(None))
    table[:, 3, 0] += 0.25
    model, inputs = detector(tmp_path / "b.onnx", table, [6, 2, 0, 1, 5, 4, 3]), {"x": np.ones((1, 3, 8, 8), "f")}
    [result] = verify(model, CPU, inputs=inputs, reference_model=original, options=Options(time=0)).runs
    assert result.diagnosis.step == "b.onnx"
    assert [step.linf for step in result.diagnosis.steps[1:]] == [pytest.approx(0.25)] * 2


def with_second_head(path, factor):
    model = onnx.load(digits.model(path))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["hidden2", "factor"], ["second"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("second", onnx.TensorProto.FLOAT, [1, 32]))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("factor", "options", "outcome"),
    [
        (1.02, {}, "pass"),
        (-7, {}, "inconclusive"),
        (-7, {"outputs": ["logits"]}, "pass"),
        (1.02, {"rule": {"outputs": {"second": {"linf": 0.001}}}}, "mismatch"),
        (None, {}, "mismatch"),
    ],
)
def test_a_metric_vouches_only_for_the_output_that_it_reads(files, tmp_path, factor, options, outcome):
    model = with_second_head(tmp_path / "b.onnx", factor) if factor else files / "float.onnx"
    result = run(model, files / "val.npz", with_second_head(tmp_path / "a.onnx", 1), **options)
    assert (result.outcome, result.metrics[0].passed) == (outcome, True), result.message
    assert ("'second'" in result.message) == (outcome != "pass")


def test_a_plug_in_that_raises_is_named_with_its_sample(files):
    with pytest.raises(InputError, match=r"error_rate.*sample 0"):
        run(files / "worse.onnx", files / "unlabelled.npz", files / "float.onnx", metrics=["error_rate"], checks=[])
