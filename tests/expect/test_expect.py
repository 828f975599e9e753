"""Expected outputs: where they come from, and how often the reference is asked."""

import numpy as np
import pytest

from normcheck import Options, verify
from normcheck.expect import expect
from normcheck.sandbox.supervision import RunError
from support import models
from support.running import pids_in, plan_of, run_one


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def test_stored_outputs_win_and_the_reference_gives_the_rest(model, supervision, tmp_path):
    files = {
        "inputs": [models.npz(tmp_path / "x.npz", x=models.X)],
        "expected": [models.npz(tmp_path / "y.npz", y=models.X)],
    }
    expectation = expect(plan_of(model, "openvino:cpu", files, reference="onnx:cpu"), "f32", supervision)
    given, *derived = expectation.samples
    assert (given.stored, [one.label for one in derived if one.outputs]) == ({"y"}, ["scaled", "shifted"])
    assert [given.outputs[name].tolist() for name in "yz"] == [models.X.tolist(), models.ANSWER["z"].tolist()]
    assert (expectation.reference.name, bool(expectation.reference_version)) == ("onnx:cpu", True)


def test_a_coarser_precision_has_a_higher_floor(model, supervision):
    plan = plan_of(model, "openvino:cpu")
    fine, half, coarse = (expect(plan, name, supervision).samples[0].floors["z"].rms for name in ("f32", "f16", "bf16"))
    assert fine * 1000 < half < coarse


@pytest.mark.parametrize(("fault", "word"), [("segfault", "SIGSEGV"), ("missing", "'z'"), ("elsewhere", "dsp")])
def test_a_failing_reference_is_the_labs_error(fault, word, model, supervision):
    with pytest.raises(RunError, match=word) as caught:
        expect(plan_of(model, "onnxruntime:cpu", reference=f"faulty:cpu,fault={fault}"), "f32", supervision)
    assert caught.value.outcome == "error"


def test_a_reference_that_hangs_is_waited_for_once_in_a_job(model, pid_dir):
    options = Options(reference="faulty:cpu,fault=hangs", timeout=2, time=0)
    job = verify(model, ["onnxruntime:cpu", "openvino:cpu"], options=options)
    assert ([run.outcome for run in job.runs], len(pids_in(pid_dir))) == (["error", "error"], 1)


def test_the_reference_runs_once_for_the_same_model_and_inputs(tmp_path, pid_dir):
    model = tmp_path / "m.onnx"
    models.with_external_data(model)

    def reference_ran(**options):
        for path in pid_dir.iterdir():
            path.unlink()
        (pid_dir / "go").touch()
        assert run_one(model, "onnxruntime:cpu", reference="faulty:cpu,fault=gated", **options).outcome == "pass"
        return len(list(pid_dir.iterdir())) > 1

    assert [reference_ran(), reference_ran(), reference_ran(seed=1)] == [True, False, True]
    (tmp_path / "weights.bin").write_bytes(np.ones(1200, np.float32).tobytes())
    assert reference_ran()
