import numpy as np
import pytest

from normcheck.plan.flags import JobFlags
from support import models
from support.running import check_named, cli, run_one, strict_json


@pytest.fixture
def model(tmp_path):
    text = "(float[4,8,w_,3] image) => (float[4,2,8,w_] y) { t = Transpose<perm=[0,3,1,2]>(image) \n y = Conv(t, w) }"
    return models.save(tmp_path / "m.onnx", text, {"w": np.ones((2, 3, 1, 1), np.float32)})


def test_shows_the_signature_and_each_runtimes_view(model, tmp_path):
    done = cli("inspect", model, "--target", "openvino:cpu", "--json", tmp_path / "found.json")
    assert done.returncode == 0
    assert [line.split() for line in done.stdout.splitlines()[2:4]] == [
        ["input", "image", "float32[4,8,w_,3]", "NHWC"],
        ["output", "y", "float32[4,2,8,w_]", "NCHW"],
    ]
    assert "batch size 4" in done.stdout
    assert strict_json((tmp_path / "found.json").read_text())["runtimes"][0]["agrees"]


def test_exit_codes(model):
    other = cli("inspect", model, "--target", "faulty:cpu,fault=other_batch")
    assert (other.returncode, "float32[7,8,w_,3]" in other.stdout) == (1, True)
    assert cli("inspect", model, "--declare-output", "y=int8").returncode == 1
    assert cli("inspect", model, "--target", "openvino:cpu,index=9").returncode == 3


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        (["image=float32[4,8,width,3]:nhwc"], None),
        (["image=[?,?,?,3]"], None),
        (["image=float32[1,8,?,3]"], "float32[1,8,?,3]"),
        (["image=float32[batch,8,?,3]"], "batch"),
        (["image=uint8"], "uint8"),
        (["image=:NCHW"], "NCHW"),
        (["picture=float32"], "'picture'"),
    ],
)
def test_a_declared_signature(inputs, problem, model):
    declared = JobFlags(declare_input=inputs).options().declared
    run = run_one(model, "onnxruntime:cpu", declared=declared)
    assert run.outcome == ("mismatch" if problem else "pass")
    assert (problem or "") in (check_named(run, "signature").message or "")


def test_what_the_file_leaves_unsaid_comes_from_a_runtime(shared):
    found = strict_json(cli("inspect", shared / "public/trained/hello_world_float.tflite", "--json", "-").stdout)
    assert [info["shape"] for info in (*found["inputs"], *found["outputs"])] == [[None, 1], [None, 1]]
    flags = ["--shape", "IteratorGetNext=1x8x8x1", "--target", "openvino:cpu", "--json", "-"]
    found = strict_json(cli("inspect", shared / "public/trained/ESPCN_x2.pb", *flags).stdout)
    assert (found["outputs"][0]["dtype"], found["outputs"][0]["shape"][1]) == ("float32", 1)


def test_a_prototxt_needs_no_weights_to_be_inspected(shared):
    done = cli("inspect", shared / "public/prototxt/bvlc_alexnet.prototxt")
    assert (done.returncode, "float32[10,3,227,227]" in done.stdout) == (0, True)
