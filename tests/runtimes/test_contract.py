"""What every adapter must do, on every device that opens here."""

import re
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

from normcheck import Rule
from normcheck.sandbox.local import LocalTransport
from normcheck.schema.targets import Target
from support import models, running
from support.devices import probe_once, start_as_fork
from support.running import check_named

# On PoCL, some of OpenCV's kernels do not compile, and run on the CPU.
run_one = partial(running.run_one, allow_fallback=True)


class OnnxModels:
    """`support.tflite_models` and `support.pt2_models` have the same models under the same names."""

    two_outputs = staticmethod(models.two_outputs)

    @staticmethod
    def difference(path):
        # OpenCV has no OpenCL kernel for Sub, and a model of which nothing runs on the device is a fallback.
        text = "(float[n,4] b, float[n,4] a) => (float[n,4] y) { d = Sub(b, a) \n y = MatMul(d, same) }"
        return models.save(path, text, {"same": np.eye(4, dtype=np.float32)})

    @staticmethod
    def unknown_operator(path):
        return models.save(path, "(float[2,4] x) => (float[2,4] y) { y = Frobnicate(x) }")

    @staticmethod
    def product(path, weights):
        tensor = f"float{list(weights.shape)}"
        return models.save(path, f"({tensor} x) => ({tensor} y) {{ y = MatMul(x, w) }}", {"w": weights})


def format_for(target):
    """None for an adapter that reads no format that can be built here. Its own tests must stand in."""
    return next((name for name in ("onnx", "tflite", "pt2") if name in Target.parse(target).adapter.formats), None)


@pytest.fixture
def build(target, tmp_path):
    """Writes a model, by its name, in a format that the target reads."""
    suffix = format_for(target)
    source = OnnxModels if suffix == "onnx" else import_module(f"support.{suffix}_models")
    return lambda name, *arguments: getattr(source, name)(tmp_path / f"m.{suffix}", *arguments)


# Halide has too few operators for these models, and has its own tests.
DEVICES = [
    found for found in probe_once() if not re.search("^faulty|halide", found.target) and format_for(found.target)
]
PRESENT = [str(Target.parse(device.target).at_index(device.index)) for device in DEVICES if device.available]
ABSENT = [device.target for device in DEVICES if not device.available and device.runtime_version]
each_target = pytest.mark.parametrize("target", PRESENT)
in_a_kept_child = pytest.mark.usefixtures("kept_children")


def test_the_runtimes_that_need_no_accelerator_are_present():
    assert {"onnxruntime:cpu", "openvino:cpu", "onnx:cpu"} <= set(PRESENT)
    optional = ("one:cpu", "litert:cpu", "torch:cpu")
    assert {target for target in optional if find_spec(Target.parse(target).adapter.module)} <= set(PRESENT)


@each_target
def test_gives_every_output_and_says_where_and_how_fast(target, build, forks, monkeypatch):
    monkeypatch.setattr(LocalTransport, "start", start_as_fork(forks, unless_timed=True))  # as the product does
    other = models.X[::-1] * 3
    answer = {"y": np.maximum(other, 0), "z": np.maximum(other, 0) * 2 + other}
    model = build("two_outputs")
    run = run_one(model, target, [{"x": models.X}, {"x": other}], [models.ANSWER, answer], time=0.05)

    assert run.outcome == "pass", run.message
    assert [(output.input_set, output.name) for output in check_named(run, "first_run").outputs] == [
        ("0", "y"), ("0", "z"), ("1", "y"), ("1", "z"),
    ]  # fmt: skip
    assert all(check.passed for check in run.checks if check.name != "swap_backends")
    asked, seen, latency = Target.parse(target), run.environment, run.latency
    assert (seen.device, seen.precision) == (asked.device, asked.precision)
    assert seen.placement[asked.device] >= 1
    assert all([seen.runtime_version, seen.device_name, seen.host.cpu])
    assert [(info.name, info.shape) for info in run.signature.inputs] in ([("x", (2, 4))], [("x", None)])
    assert min(latency.load_ms, latency.prepare_ms, latency.first_ms, latency.p50_ms, latency.peak_memory_mb) > 0


@each_target
@in_a_kept_child
def test_a_wrong_expectation_fails(target, build):
    wrong = models.ANSWER | {"z": models.ANSWER["z"] + 1}
    run = run_one(build("two_outputs"), target, {"x": models.X}, wrong)
    assert run.outcome == "mismatch"
    assert [output.linf for output in check_named(run, "first_run").outputs] == pytest.approx([0, 1], abs=0.01)


@each_target
@in_a_kept_child
def test_gives_an_inner_tensor(target, build):
    model = build("two_outputs")
    run = run_one(model, target, {"x": models.X}, {"twice": models.ANSWER["y"] * 2}, outputs=["twice"])
    assert run.outcome == "pass", run.message


@each_target
@in_a_kept_child
def test_takes_inputs_by_name_and_shapes_that_change(target, build):
    model = build("difference")
    sets = [{"a": x, "b": x * 3} for x in (models.X, np.tile(models.X, (3, 1)))]
    run = run_one(model, target, sets, [{"y": tensors["a"] * 2} for tensors in sets])
    assert run.outcome == "pass", run.message


@each_target
@in_a_kept_child
def test_refuses_an_unknown_operator_in_its_own_words(target, build):
    model = build("unknown_operator")
    run = run_one(model, target, {"x": models.X}, {"y": models.X})
    assert run.outcome == "unsupported", run.message
    assert "Frobnicate" in run.message + run.log


@each_target
@in_a_kept_child
def test_never_passes_at_a_precision_that_it_did_not_use(target, build):
    """x + 2**-12 is x in f16 and bf16, so an exact answer proves that the work was done in f32."""
    model = build("product", np.eye(64, dtype=np.float32) * (1 + 2**-12))
    asked = Target.parse(target).without("precision")
    inputs, answer = {"x": np.ones((64, 64), np.float32)}, {"y": np.full((64, 64), 1 + 2**-12, np.float32)}
    run = run_one(model, f"{asked},precision=f16", inputs, answer, rule=Rule(linf=0))
    assert run.outcome in ("fallback", "unsupported", "mismatch"), run.message


@each_target
@in_a_kept_child
def test_an_index_that_is_not_there_is_unavailable(target, build):
    model = build("two_outputs")
    run = run_one(model, str(Target.parse(target).at_index(99)), checks=[])
    assert run.outcome == "unavailable"


@pytest.mark.parametrize("target", ABSENT)
def test_an_absent_device_is_unavailable_with_a_reason(target, build):
    run = run_one(build("two_outputs"), target, {"x": models.X}, models.ANSWER)
    assert run.outcome == "unavailable"
    assert run.latency is None
    assert len(run.message) > len(f"{target} is not available: ")
