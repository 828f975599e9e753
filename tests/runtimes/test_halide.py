"""The check of a Halide schedule, and the back end itself on a build that has it."""

import os

import pytest

from normcheck import InputError, Rule
from normcheck.formats import read_model
from normcheck.runtimes.opencv.halide_schedule import check_file
from support import classic_models as classic
from support import models
from support.classic_models import EXAMPLE
from support.running import check_named, cli, run_one

RULE = Rule(l1=1e-5, linf=1e-4)
SOFTMAX = EXAMPLE / "softmax.prototxt"
SCHEDULE = "%YAML:1.0\npatterns:\n  rows:\n    parallel: y\nscheduling:\n  prob:\n    pattern: rows\n"
SQUEEZENET = {"cpu": "halide_scheduler_squeezenet_v1_1.yml", "opencl": "halide_scheduler_opencl_squeezenet_v1_1.yml"}


def on_the_halide_build(test):
    absent = not os.environ.get("NORMCHECK_ENV_HALIDE")
    skip = pytest.mark.skipif(absent, reason="NORMCHECK_ENV_HALIDE names no build of scripts/build-opencv-halide.sh")
    return pytest.mark.may_skip_in_ci(skip(test))


def schedule_file(folder, text):
    (folder / "schedule.yml").write_bytes(text.encode())
    return folder / "schedule.yml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCHEDULE.replace("prob:", "probs:"), "'probs'.*'prob'"),
        (SCHEDULE.replace("pattern: rows", "pattern: row"), "pattern 'row'"),
        (SCHEDULE.replace("parallel", "paralel"), "'paralel'"),
        (SCHEDULE.replace("parallel", "gpu_blocks"), r"\[y\]"),
        (SCHEDULE.replace("scheduling", "schedule"), "'scheduling'"),
        (SCHEDULE + "  [", "YAML .*line 8"),
    ],
)
def test_a_bad_schedule_is_refused_before_any_run(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_one(SOFTMAX, f"opencv:cpu,backend=halide,schedule={schedule_file(tmp_path, text)}")


def test_a_missing_schedule_is_bad_usage():
    done = cli("run", SOFTMAX, "--target", "opencv:cpu,backend=halide,schedule=absent.yml")
    assert done.returncode == 2
    assert "absent.yml" in done.stderr


def test_a_schedule_without_halide_is_not_ignored(tmp_path):
    run = run_one(SOFTMAX, f"opencv:cpu,schedule={schedule_file(tmp_path, SCHEDULE)}", checks=[])
    assert run.outcome == "error"
    assert "backend=halide" in run.message


def test_the_published_schedules_are_checked(shared, tmp_path):
    prototxt, schedules = shared / "public/prototxt/squeezenet_v1_1.prototxt", shared / "public/halide"
    layers = read_model(prototxt.name, prototxt, classic.seeded_caffemodel(prototxt, tmp_path))[1].inner
    check_file(schedules / SQUEEZENET["cpu"], "caffe", layers)
    with pytest.raises(InputError, match=r"\[co\]"):
        check_file(schedules / SQUEEZENET["opencl"], "caffe", layers)
    with pytest.raises(InputError, match="'pool1'"):
        run_one(SOFTMAX, f"opencv:cpu,backend=halide,schedule={schedules / SQUEEZENET['cpu']}")


@on_the_halide_build
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_squeezenet_with_its_published_schedule(device, shared, tmp_path):
    prototxt = shared / "public/prototxt/squeezenet_v1_1.prototxt"
    text = (shared / "public/halide" / SQUEEZENET[device]).read_text()
    schedule = schedule_file(tmp_path, text.replace("gpu_blocks: co", "gpu_blocks: [co]"))
    run = run_one(
        classic.seeded_caffemodel(prototxt, tmp_path),
        f"opencv:{device},backend=halide,env=halide,schedule={schedule}",
        config=prototxt,
        shapes={"data": [1, 3, 227, 227]},
        rule=RULE,
        timeout=600,
    )
    assert run.outcome == "pass", run.message
    assert all(check_named(run, name).passed for name in ("first_run", "changed_input", "swap_backends"))
    # 26 convolutions, 4 poolings, 8 concatenations and the softmax. Each ReLU is fused.
    assert run.environment.placement == {device: 39}


@on_the_halide_build
def test_halide_follows_the_schedule(tmp_path):
    """It can only object to a variable that does not exist if it reads the entry."""
    prototxt = tmp_path / "relu.prototxt"
    prototxt.write_text(SOFTMAX.read_text().replace("Softmax", "ReLU"))
    saved_on_windows = "\ufeff" + SCHEDULE.removeprefix("%YAML:1.0\n").replace("\n", "  # why\r\n")
    target = f"opencv:cpu,backend=halide,env=halide,schedule={schedule_file(tmp_path, saved_on_windows)}"
    assert run_one(prototxt, target, rule=RULE).outcome == "pass"
    schedule_file(tmp_path, SCHEDULE.replace("parallel: y", "parallel: nowhere"))
    run = run_one(prototxt, target, rule=RULE)
    assert run.outcome in ("unsupported", "crash")
    assert "nowhere" in run.message + run.log


@on_the_halide_build
def test_a_schedule_for_another_onnx_net_is_an_error(tmp_path):
    target = f"opencv:cpu,backend=halide,env=halide,schedule={schedule_file(tmp_path, SCHEDULE)}"
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), target, checks=[])
    assert run.outcome == "error"
    assert "'prob'" in run.message


@on_the_halide_build
@pytest.mark.parametrize(("device", "elsewhere"), [("cpu", "OpenCV's own back end"), ("opencl", "cpu")])
def test_layers_that_halide_leaves_are_reported(device, elsewhere, tmp_path):
    target = f"opencv:{device},backend=halide,env=halide"
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), target, {"x": models.X}, models.ANSWER)
    assert run.outcome == "fallback", run.message
    assert run.environment.placement == {device: 1, elsewhere: 2}
    assert run.environment.fallback_nodes == ["n1", "n2"]
    only_sums = models.save(tmp_path / "sum.onnx", "(float[2,4] x) => (float[2,4] y) { y = Add(x, x) }")
    assert run_one(only_sums, target, {"x": models.X}, {"y": models.X * 2}).outcome == "fallback"
