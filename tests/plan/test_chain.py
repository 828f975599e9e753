"""A chain of originals: how it is written in a job, and what planning makes of it."""

import numpy as np
import pytest

from normcheck import InputError, Options, verify
from normcheck.plan import make_plan
from normcheck.plan.jobfile import read_job_file
from normcheck.plan.request import make_request
from support.models import scaled

ORT = "onnxruntime:cpu"


def planned(model, *originals):
    job = make_request(model, [ORT], Options(), reference_model=originals)
    return make_plan(job.spec, job.locate)


def test_models_with_one_name_keep_their_own_weights_and_are_told_apart(tmp_path):
    folders = ["int8", "a/opt", "b/opt", "export"]
    plan = planned(*(scaled(tmp_path / folder / "model.onnx", factor) for factor, folder in enumerate(folders, 1)))
    chain = [plan.model, *plan.between, plan.original]
    assert [model.filename for model in chain] == [f"{folder}/model.onnx" for folder in folders]
    assert [np.fromfile(model.external_data["model.onnx.data"], np.float32)[0] for model in chain] == [1, 2, 3, 4]
    assert plan.spec.model_name == "model.onnx"
    assert plan.spec.reference_model.filename == "export/model.onnx"
    with plan.staged() as staged:
        assert [model.staged for model in staged.between] == [False, False]


def test_the_last_original_is_the_truth(tmp_path):
    model, same, other = (
        scaled(tmp_path / f"{name}.onnx", factor) for name, factor in zip("abc", (1, 1, 2), strict=True)
    )
    options = Options(time=0, diagnose=False)
    assert verify(model, ORT, reference_model=[other, same], options=options).runs[0].outcome == "pass"
    assert verify(model, ORT, reference_model=[same, other], options=options).runs[0].outcome == "mismatch"


def test_a_sweep_and_a_base_leave_the_truth_as_it_is(tmp_path):
    model, middle, truth = (scaled(tmp_path / f"{factor}.onnx", factor, rows="n") for factor in (1, 2, 3))
    options = Options(sweep=[{"n": [5]}])
    job = make_request(model, [ORT], options, reference_model=[middle, truth], base_model=middle)
    plan = make_plan(job.spec, job.locate)
    assert (plan.sweep[0].original.filename, plan.sweep[0].shapes) == ("3.onnx", {"x": (5, 32)})
    assert ([one.filename for one in plan.between], plan.base.original, plan.base.between) == (["2.onnx"], None, ())


def test_a_chain_that_makes_no_sense_is_refused(tmp_path):
    model, truth = scaled(tmp_path / "model.onnx", 1), scaled(tmp_path / "truth.onnx", 2)
    with pytest.raises(InputError, match=r"tall\.onnx must take the same inputs"):
        planned(model, scaled(tmp_path / "tall.onnx", 1, rows=3), truth)
    with pytest.raises(InputError, match="twice"):
        planned(model, truth, truth)
    with pytest.raises(InputError, match=r"model\.onnx is the model itself"):
        planned(model, model, truth)


def test_a_job_file_takes_one_original_or_a_list(tmp_path):
    for factor, name in enumerate("abc", 1):
        scaled(tmp_path / f"{name}.onnx", factor)
    (tmp_path / "job.yaml").write_text(
        f"target: {ORT}\nreference_model: c.onnx\nmodels:\n"
        "- b.onnx\n- {model: a.onnx, reference_model: [b.onnx, c.onnx]}\n"
    )
    jobs = read_job_file(tmp_path / "job.yaml", {})
    assert [job.spec.chain_names() for job in jobs] == [["b.onnx", "c.onnx"], ["a.onnx", "b.onnx", "c.onnx"]]
