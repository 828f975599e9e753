import re
from pathlib import Path

import numpy as np
import pytest

from normcheck import InputError
from normcheck.plan.jobfile import read_job_file
from support import models


def jobs_of(folder, text, overrides=None, only=()):
    (folder / "normcheck.yaml").write_bytes(text.encode())
    return [job.spec for job in read_job_file(folder / "normcheck.yaml", overrides or {}, only)]


@pytest.fixture
def documented(tmp_path):
    models.two_outputs(tmp_path / "models/classifier.onnx")
    text = "(float[2,4] image) => (float[2,4] boxes, float[2,4] scores) { boxes = Neg(image) \n scores = Abs(image) }"
    models.save(tmp_path / "models/detector.onnx", text)
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/street.npy", models.X)
    return re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/job-files.md").read_text(), re.S)[1]


def test_the_documented_file_however_it_is_saved(documented, tmp_path):
    specs = jobs_of(tmp_path, documented)
    assert [(spec.name, spec.targets, spec.rule.limits_for("boxes")) for spec in specs] == [
        ("classifier.onnx", ["onnxruntime:cpu", "openvino:cpu"], {"l1": 1e-5}),
        ("detector", ["onnxruntime:cpu,threads=1"], {"l1": 1e-5, "linf": 1e-3}),
        ("detector", ["openvino:npu"], {"l1": 1e-2, "linf": 0.5}),
    ]
    assert jobs_of(tmp_path, "\ufeff---\r\n" + documented.replace("\n", "\r\n\r\n").replace("l1:", "L1:")) == specs


def test_flags_override_and_only_selects(documented, tmp_path):
    specs = jobs_of(tmp_path, documented, {"l1": ["1"], "label": ["ci=yes"]}, ["detector"])
    assert [(spec.rule.l1, spec.labels) for spec in specs] == [(1, {"team": "vision", "ci": "yes"})] * 2
    with pytest.raises(InputError, match="mean 'detector'"):
        jobs_of(tmp_path, documented, only=["detecter"])


def test_values_mean_what_they_say(documented, tmp_path):
    text = """
model: models/classifier.onnx
target: onnx:cpu
range: 0:59
commit: 0123
branch: no
shape: {x: [2, 4]}
checks: []
no-fallback: yes"""
    [spec] = jobs_of(tmp_path, text)
    assert (spec.ranges, spec.commit, spec.branch, spec.shapes) == ({"*": (0, 59)}, "0123", "no", {"x": [2, 4]})
    assert (spec.checks, spec.allow_fallback) == ([], False)


@pytest.mark.parametrize(
    ("old", "new", "line", "word"),
    [
        ("l1: 1e-5", "linff: 1e-5", 2, "mean 'linf'"),
        ("        l1: 1e-2", "        tolerance: 1", 14, "'tolerance'"),
        ("l1: 1e-5", "l1: 1e-5\nl1: 1", 3, "twice"),
        ("l1: 1e-5", "l1: 0,001", 6, "0,001"),
        ("l1: 1e-5", "model: models/classifier.onnx", 2, "beside"),
        ("l1: 1e-5", "<<: &a {<<: *a}", None, "itself"),
        ("l1: 1e-5", "l1:", 6, "--l1"),
        ("l1: 1e-5", "\tl1: 1", 2, "YAML"),
        ("    model: models/detector.onnx\n", "", 7, "no model"),
        ("classifier.onnx", "absent.onnx", 6, "absent.onnx"),
        ("targets: [onnxruntime:cpu, openvino:cpu]", "", 6, "--target"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, line, word, documented, tmp_path):
    with pytest.raises(InputError, match=re.escape(word)) as caught:
        jobs_of(tmp_path, documented.replace(old, new))
    assert re.findall(r"line (\d+):", str(caught.value)) == ([str(line)] if line else [])


@pytest.mark.parametrize("text", ["", "models: []", "models:", "- a\n- b", "\0"])
def test_a_file_with_no_job_is_no_pass(text, tmp_path):
    with pytest.raises(InputError):
        jobs_of(tmp_path, text)


def test_one_targets_limits_never_reach_another(documented, tmp_path):
    def limits(**overrides):
        specs = jobs_of(tmp_path, documented, overrides, ["detector"])
        return [(spec.targets, spec.rule.limits_for("boxes")["linf"]) for spec in specs]

    assert limits(target=["onnx:cpu"]) == [(["onnx:cpu"], 1e-3)]
    assert limits(target=["OpenVINO:npu"]) == [(["openvino:npu"], 0.5)]
    assert limits(target=["openvino:npu"], linf=["1e-9"]) == [(["openvino:npu"], 1e-9)]
