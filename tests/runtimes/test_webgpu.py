"""WebGPU, natively and in a browser, beyond what the contract asks of every adapter."""

import os
import signal
import subprocess
from functools import cache

import numpy as np
import onnx
import psutil
import pytest
from onnxruntime.capi import _pybind_state as native

from normcheck import Options, verify
from normcheck.runtimes.base import Setup
from normcheck.runtimes.onnxruntime import OnnxRuntime
from normcheck.runtimes.onnxruntime.builds import placement_in
from normcheck.sandbox.sampling import sample
from support import models
from support.devices import probe_once
from support.running import NORMCHECK, cli, eventually, is_gone, run_one

NATIVE, BROWSER = "onnxruntime:webgpu", "browser:webgpu"
MATRIX = np.array([[2, -1], [1, 3]], np.float32)
RELU_THEN_DET = "(float[2,2] x) => (float y) { r = Relu(x) \n y = Det(r) }"


@cache
def devices():
    return {device.target: device for device in probe_once(["webgpu"])}


def present(target):
    return target if devices()[target].available else pytest.skip(devices()[target].reason)


@pytest.mark.parametrize(("target", "rest"), [(NATIVE, "cpu"), (BROWSER, "wasm")])
@pytest.mark.usefixtures("kept_children")
def test_a_node_that_webgpu_lacks_is_named(target, rest, tmp_path):
    model = models.save(tmp_path / "m.onnx", RELU_THEN_DET)
    run = run_one(model, present(target), {"x": MATRIX}, {"y": np.float32(6)})
    assert run.outcome == "fallback", run.message
    assert (run.environment.placement, run.environment.fallback_nodes) == ({"webgpu": 1, rest: 1}, ["n1"])
    assert "--allow-fallback" in run.message


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.usefixtures("kept_children")
def test_shape_arithmetic_may_leave_the_device_and_the_same_operator_on_data_may_not(named, tmp_path):
    def outcomes(text, *options):
        model = onnx.load(models.save(tmp_path / "m.onnx", text, {"two": np.int64([2]), "rest": np.int64([-1])}))
        for node in model.graph.node:
            node.name = node.name if named else ""
        onnx.save(model, tmp_path / "m.onnx")
        return [run_one(tmp_path / "m.onnx", present(NATIVE), **one).outcome for one in options]

    reshaped = """s = Shape<end=1>(x) \n rows = Mul(s, two) \n to = Concat<axis=0>(rows, rest) \n r = Reshape(x, to)
        y = Mul(r, r)"""
    light = f"(float[n,4] x) => (float[?,?] y) {{ {reshaped} }}"
    assert outcomes(light, {}, {"allow_fallback": False}) == ["pass", "fallback"]
    heavy = f"(float[n,4] x, double[3] d) => (float[?,?] y, double[3] e) {{ {reshaped} \n e = Mul(d, d) }}"
    assert outcomes(heavy, {}, {"allow_fallback": True}) == ["fallback", "pass"]


def test_a_software_device_needs_its_flag_in_every_role(tmp_path):
    if not devices()[present(NATIVE)].software:
        pytest.skip("this is a real GPU")
    model = models.two_outputs(tmp_path / "m.onnx")
    roles = [["--target", NATIVE], ["--target", "onnx:cpu", "--reference", NATIVE]]
    for role in roles:
        # The second run finds the first one's outputs in the cache.
        assert cli("run", model, *role, "--time", 0, "--allow-software").returncode == 0
        done = cli("run", model, *role, "--time", 0)
        assert (done.returncode, "--allow-software" in done.stdout) == (3, True)
    based = verify(model, "onnxruntime:cpu", base_target=NATIVE, options=Options(time=0.01))
    assert based.runs[0].outcome == "unavailable"
    refused = cli("conformance", "--target", NATIVE, "--op", "Relu")
    assert (refused.returncode, "--allow-software" in refused.stderr) == (3, True)
    assert cli("conformance", "--target", NATIVE, "--op", "Relu", "--allow-software").returncode == 0


@pytest.mark.parametrize("target", [NATIVE, BROWSER])
@pytest.mark.usefixtures("kept_children")
def test_a_right_answer_with_no_node_on_webgpu_is_no_pass(target, tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,2] x) => (float y) { y = Det(x) }")
    run = run_one(model, present(target), {"x": MATRIX}, {"y": np.float32(7)})
    assert run.outcome == "fallback", run.message
    assert "webgpu" not in run.environment.placement


@pytest.mark.parametrize("target", [NATIVE, BROWSER])
@pytest.mark.usefixtures("kept_children")
def test_each_kind_of_tensor_with_external_data_and_what_the_result_says(target, tmp_path):
    text = """(float[2,4] x, int64[2] i, bool[2] b, float16[2] h, string[2] s)
        => (float[2,300] y, int64[2] j, bool[2] c, float16[2] g, string[2] t)
        { y = MatMul(x, w) \n j = Neg(i) \n c = Not(b) \n g = Mod<fmod=1>(h, one) \n t = Identity(s) }"""
    weights = np.arange(1200, dtype=np.float32).reshape(4, 300)
    (tmp_path / "a b").mkdir()
    location = f"a b/{'w' * 130}#1.bin"
    model = models.save(
        tmp_path / "m.onnx", text, {"w": weights, "one": np.float16(1)}, save_as_external_data=True, location=location
    )
    i, b, h, s = np.array([2**60 + 1, -3]), np.array([True, False]), np.float16([0.1, -7.5]), np.array(["é", ""])
    inputs = {"x": np.asfortranarray(models.X), "i": i, "b": b, "h": h, "s": s}
    run = run_one(
        model,
        present(target),
        inputs,
        {"y": models.X @ weights, "j": -i, "c": ~b, "g": np.fmod(h, 1), "t": s},
        time=0.01,
        allow_fallback=True,
    )
    assert run.outcome == "pass", run.message
    seen = run.environment
    assert seen.software_device == any(name in seen.device_name for name in ("llvmpipe", "SwiftShader"))
    assert seen.software_device == any("software device" in warning for warning in run.warnings)
    assert ("Chromium" in seen.driver_version) == (target == BROWSER)
    # Only the page's clock ticks in steps of 5 microseconds.
    ticks = np.array([run.latency.first_ms, *run.latency.samples_ms]) / 0.005
    assert np.allclose(ticks, ticks.round(), rtol=0, atol=0.01) == (target == BROWSER)


def test_a_device_that_is_listed_with_no_driver_is_unavailable(tmp_path, monkeypatch):
    present(NATIVE)
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "none.json"))
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), NATIVE, checks=[])
    assert run.outcome == "unavailable"
    assert "mesa-lavapipe" in run.message


def test_chromiums_software_driver_serves_when_none_is_chosen(tmp_path, monkeypatch):
    present(BROWSER)
    monkeypatch.delenv("VK_ICD_FILENAMES", raising=False)
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), NATIVE, {"x": models.X}, models.ANSWER)
    assert run.outcome == "pass", run.message
    assert run.environment.software_device == ("SwiftShader" in run.environment.device_name)


@pytest.mark.parametrize("setting", ["NORMCHECK_ORT_WEB", "NORMCHECK_CHROMIUM"])
def test_a_wrong_setting_is_named(setting, tmp_path, monkeypatch):
    present(BROWSER)
    monkeypatch.setenv(setting, str(tmp_path))
    run = run_one(models.two_outputs(tmp_path / "m.onnx"), BROWSER, checks=[])
    assert run.outcome == "unavailable"
    assert setting in run.message
    assert str(tmp_path) in run.message


def test_no_browser_outlives_a_killed_run(tmp_path):
    model = models.two_outputs(tmp_path / "m.onnx")
    command = [*NORMCHECK, "run", model, "--target", present(BROWSER), "--checks", "none", "--time", "200"]
    command.append("--allow-software")

    def family_with_a_page():
        family = run.children(recursive=True)
        return any("--type=renderer" in " ".join(one.info["cmdline"] or ()) for one in living(family)) and family

    def living(family):
        return [one for one in psutil.process_iter(["cmdline"]) if one in family]

    # A killed run cannot remove its scratch folder.
    scratch = {"TMPDIR": os.environ["NORMCHECK_CACHE_DIR"].removesuffix("cache")}
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | scratch) as run:
        try:
            family = eventually(family_with_a_page)
        finally:
            run.send_signal(signal.SIGKILL)
    eventually(lambda: all(is_gone(one.pid) for one in family))


def test_a_runtimes_own_clock_gives_the_samples():
    assert set(sample(lambda: None, 0, lambda: 12.5)[1]) == {12.5}


def test_versions_without_the_placement_call_are_read_from_their_log(tmp_path, monkeypatch):
    monkeypatch.delattr(native.InferenceSession, "get_provider_graph_assignment_info")
    adapter = OnnxRuntime(Setup("cpu", "onnx", str(models.save(tmp_path / "m.onnx", RELU_THEN_DET)), {}, ["y"]))
    adapter.load()
    adapter.prepare()
    assert {device: len(nodes) for device, nodes in adapter.observe().placement.items()} == {"cpu": 2}


def test_a_log_with_no_placement_is_no_evidence():
    with pytest.raises(RuntimeError, match="placed"):
        placement_in("[I:onnxruntime:, inference_session.cc:1 Initialize] Session successfully initialized.")
