"""Code that was written against the release: its documented adapter, and its library.

`adapter/acme_normcheck.py` is the example of the release's docs/adapters.md, and must not be edited.
"""

import json
from pathlib import Path

import pytest

from support import models
from support.running import cli

ADAPTER = Path(__file__).with_name("adapter")


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "net.onnx")


def run_on_acme(model, **environment):
    environment["PYTHONPATH"] = str(ADAPTER)
    done = cli("run", model, "--target", "acme:npu", "--time", 0.01, "--json", "-", **environment)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)["runs"][0]


def test_the_adapter_passes(model):
    code, run = run_on_acme(model)
    assert (code, run["outcome"]) == (0, "pass"), run["message"]
    told = {"device_name": "Acme One", "driver_version": "7.0", "runtime_version": "3.1", "precision": "f16"}
    assert run["environment"].items() >= told.items()
    assert run["latency"]["p50_ms"] > 0


@pytest.mark.parametrize(("fault", "expected"), [("no card", (3, "unavailable")), ("on the cpu", (1, "fallback"))])
def test_what_the_adapter_reports_is_heeded(model, fault, expected):
    code, run = run_on_acme(model, ACME_FAULT=fault)
    assert (code, run["outcome"]) == expected


def test_the_other_names_for_adapters():
    from normcheck.runtimes.base import Option, Setup
    from normcheck.signature import Array, Dimension, TensorInfo, Tensors  # noqa: F401 - only for annotations

    setup = Setup("npu", "onnx", "net.onnx", {"x": [2, 4]}, ["y"])
    assert (setup.threads, setup.optimize, setup.options, setup.custom_ops) == (None, True, {}, {})
    assert (setup.config, setup.external_data, setup.profile, setup.timed) == (None, [], False, True)
    assert Option(choices=("a", "b"), default="a", probed=True, check_file=None).choices == ("a", "b")
    assert TensorInfo.of("x", models.X) == TensorInfo("x", "float32", (2, 4), None)


def test_the_library(model):
    from normcheck import InputError, Job, Limits, Options, Rule, Run, verify
    from normcheck.testing import assert_passes

    def verify_with(limits_of_z):
        options = Options(rule=Rule(linf=1e-4, outputs={"z": limits_of_z}), time=0, diagnose=False)
        expected = models.ANSWER | {"z": models.ANSWER["z"] + 0.25}
        return verify(model, ["onnxruntime:cpu"], inputs={"x": models.X}, expected=expected, options=options)

    job = verify_with(Limits(linf=0.5))
    assert (type(job), type(job.runs[0]), job.verdict) == (Job, Run, "pass")
    assert assert_passes(job) is job
    with pytest.raises(AssertionError, match="mismatch"):
        assert_passes(verify_with(Limits(linf=0.1)))
    with pytest.raises(InputError, match="absent"):
        verify(model.with_name("absent.onnx"), "onnxruntime:cpu")
    with pytest.raises(ValueError, match="time"):
        Options(time=-1)
    assert issubclass(InputError, ValueError)
