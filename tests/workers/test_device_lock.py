"""A worker holds its device while something executes there, and never while a reference runs."""

import fcntl
import threading
from contextlib import nullcontext, suppress

import pytest

from normcheck import Options
from normcheck.cache import cache_folder
from normcheck.engine import comparison
from normcheck.engine.local import plan_here
from normcheck.execute.pairs import Pair
from normcheck.plan.request import make_request
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.supervision import Child
from normcheck.schema.fleet import Device
from normcheck.schema.targets import Target
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode, make_offers
from support import decoders, digits, models


def is_held(device):
    """Whether another process would have to wait for the device."""
    with suppress(FileNotFoundError), (cache_folder("locks") / f"{device}.lock").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.fixture
def work(tmp_path, monkeypatch, forks):
    """Does a job's run, and checks at each request to a child that the lock is held if and only if it is the target."""
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    ask = Child.ask

    def run(job, device="npu.0"):
        [text], reference, seen = job.spec.targets, plan_here(job).reference, []
        target = Target.parse(text)

        def noted(child, do, step, **arguments):
            seen.append((child._label.startswith(f"{target.runtime}:"), is_held(device)))
            return ask(child, do, step, **arguments)

        monkeypatch.setattr(Child, "ask", noted)
        own = Device(target=str(target.as_probed()), kind=device.partition(".")[0], available=True, id=device)
        engine = DeviceEngine(make_offers([own], NativeCode())[0], NativeCode(), LocalTransport(forks))
        result = engine.run(job.spec, lambda spec: nullcontext(job.locate), text, threading.Event(), str(reference))
        assert set(seen) == {(True, True), (False, False)}
        assert not is_held(device)
        return result

    return run


def relu(path):
    return models.save(path, "(float[n,4] x) => (float[n,4] y) { r = Relu(x) \n y = Softmax(r) }")


@pytest.mark.parametrize("device", ["npu.0", "cpu"])
def test_in_a_closer_look_and_a_diagnosis(work, tmp_path, device):
    result = work(
        make_request(relu(tmp_path / "m.onnx"), ["faulty:cpu,fault=relu_is_identity"], Options(time=0)), device
    )
    assert (result.outcome, result.diagnosis.details[0].operator) == ("mismatch", "Relu")


def test_in_a_chain(work, tmp_path):
    model, between, original = (models.scaled(tmp_path / f"{n}.onnx", factor) for n, factor in enumerate((3, 3, 2)))
    result = work(make_request(model, ["faulty:cpu"], Options(time=0), reference_model=[between, original]))
    assert (result.outcome, result.diagnosis.step) == ("mismatch", between.name)


def test_on_a_data_set(work, tmp_path):
    model, dataset = digits.model(tmp_path / "m.onnx", "n"), digits.npz(tmp_path / "d.npz", 60)
    assert work(make_request(model, ["faulty:cpu"], Options(time=0), dataset=dataset)).metrics[0].drop == 0


def test_in_a_generation(work, tmp_path):
    model = decoders.decoder(tmp_path / "m.onnx", fault="position")
    result = work(make_request(model, ["planted:cpu"], Options(time=0, generate=3)))
    assert (result.outcome, result.diagnosis.step) == ("mismatch", model.name)


def test_a_gate_keeps_the_device_from_its_first_pair_to_its_last(work, tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr(comparison, "time_pair", lambda *sides: held.append(is_held("npu.0")) or Pair(1, 1, 1))
    model, base = (models.scaled(tmp_path / f"{rows}.onnx", factor) for rows, factor in enumerate((2, 3)))
    result = work(make_request(model, ["faulty:cpu,fault=says_1"], Options(time=0.01), base_model=base))
    assert (result.comparison.answers.changed, len(held) > 1, all(held)) == (True, True, True)
