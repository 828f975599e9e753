"""An expectation that one worker makes, and that others with empty caches and other processors use."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from normcheck import Options, execute
from normcheck.engine import comparison, evaluation
from normcheck.engine.generation import findings
from normcheck.engine.local import plan_here
from normcheck.execute.pairs import Pair
from normcheck.expect import cache, sharing
from normcheck.plan.request import make_request
from normcheck.sandbox.host import this_host
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.session import Session
from normcheck.schema.fleet import CloserLook, Device
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode, make_offers
from support import decoders, digits, models


@pytest.fixture
def lab(tmp_path, monkeypatch, forks):
    """Gives a job's runs, and for each what else than its target has loaded a model on its worker."""
    loads, start, open_model = [], Session._start, Session.open
    monkeypatch.setattr(Session, "open", lambda self, setup: loads.append(str(self.target)) or open_model(self, setup))

    def on_machine(name):
        def started_there(session):
            start(session)
            session.environment.host, session.environment.runtime_version = host, name

        host = this_host().model_copy(update={"cpu": name})
        monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / name))
        monkeypatch.setattr(Session, "_start", started_there)
        for module in (cache, evaluation):
            monkeypatch.setattr(module, "this_host", lambda: host)
        loads.clear()
        device = Device(target="onnxruntime:cpu", kind="cpu", available=True, id="cpu")
        return DeviceEngine(make_offers([device], NativeCode(), host_name=name)[0], NativeCode(), LocalTransport(forks))

    def run(job, spoil=lambda file: None, *, answers=True):
        file, found, reference = tmp_path / "expectation.zip", [], plan_here(job).reference
        lend, go_on, reference = lambda spec: nullcontext(job.locate), threading.Event(), reference and str(reference)
        on_machine("maker").make_expectation(job.spec, lend, reference, go_on, file)
        assert not set(loads) & set(job.spec.targets)
        spoil(file)

        def ask(question):
            before, answer = list(loads), tmp_path / "closer.zip"
            question = CloserLook.model_validate_json(question.model_dump_json())
            # In a thread, as if on its own worker, whose place among the turns is another.
            with ThreadPoolExecutor(1) as pool:
                make = on_machine("maker").make_expectation
                pool.submit(make, job.spec, lend, reference, go_on, answer, question).result()
            on_machine(f"user{number}")
            loads[:] = before
            return answer if answers else None

        for number, target in enumerate(job.spec.targets):
            engine = on_machine(f"user{number}")
            result = engine.run(job.spec, lend, target, go_on, reference, expectation=file, ask_maker=ask)
            found.append((result, [one for one in loads if one != target]))
        return found

    return run


def options(**given):
    return Options(**{"time": 0, "diagnose": False} | given)


def test_no_reference_floor_or_witness_runs_again_on_eight_targets(lab, tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) { y = Softmax(x) }")
    targets = [f"onnxruntime:cpu,threads={n}" for n in range(1, 9)]
    for result, others in lab(make_request(model, targets, options())):
        seen = result.environment
        assert (result.outcome, others, "confirms" in result.message) == ("pass", [], True)
        assert (seen.expectation_from, seen.reference_version) == ("maker/cpu", "maker")
    assert not list(tmp_path.glob("user*/references/*"))


def test_a_wrong_target_still_fails_and_a_damaged_file_only_costs_time(lab, tmp_path):
    job = make_request(models.two_outputs(tmp_path / "m.onnx"), ["faulty:cpu,fault=wrong_last"], options())
    [(result, others)] = lab(job, answers=False)
    assert (result.outcome, result.environment.expectation_from, bool(others)) == ("mismatch", "maker/cpu", True)
    job = make_request(tmp_path / "m.onnx", ["onnx:cpu"], options(seed=1))
    [(result, others)] = lab(job, spoil=lambda file: file.write_bytes(file.read_bytes()[:-30]))
    assert (result.outcome, result.environment.expectation_from, bool(others)) == ("pass", None, True)


@pytest.mark.parametrize(("lacks_vnni", "outcome"), [(True, "inconclusive"), (False, "mismatch")])
def test_a_reference_that_saturates_on_the_makers_processor_fails_no_target(
    lab, tmp_path, monkeypatch, lacks_vnni, outcome
):
    monkeypatch.setattr(sharing, "lacks_vnni", lambda: lacks_vnni)
    monkeypatch.setattr(execute, "lacks_vnni", lambda: False)
    text = "(uint8[1,2] x) => (int32[1,2] y) { y = MatMulInteger(x, w) }"
    model = models.save(tmp_path / "m.onnx", text, {"w": np.int8([[127, 120], [125, -9]])})
    inputs = [models.npz(tmp_path / f"{value}.npz", x=np.uint8([[250, value]])) for value in (240, 200)]
    asked = options(reference="faulty:cpu,fault=saturates")
    [(result, _)] = lab(make_request(model, ["onnx:cpu"], asked, inputs=inputs))
    assert result.outcome == outcome, result.message


@pytest.mark.parametrize(
    ("body", "fault", "sweep"),
    [
        ("y = Softmax(x)", "wrong_last", []),
        ("s = Softmax(x) \n f = Floor(x) \n y = Max(s, f)", "wrong_last", []),  # it has jumps too
        ("y = Softmax(x)", "wrong_for_three", [{"x": [3, 4]}]),
    ],
)
def test_the_maker_takes_the_closer_look_at_what_failed(lab, tmp_path, body, fault, sweep):
    model = models.save(tmp_path / "m.onnx", f"(float[n,4] x) => (float[n,4] y) {{ {body} }}")
    asked = options(sweep=sweep, checks=["first_run"])
    [(result, others)] = lab(make_request(model, [f"faulty:cpu,fault={fault}"], asked))
    assert (result.outcome, others) == ("mismatch", [])


def test_it_takes_that_of_a_generation_too(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "_is_far_beyond", lambda finding: False)
    model = decoders.decoder(tmp_path / "m.onnx", fault="position")
    job = make_request(model, ["planted:cpu"], options(generate=3))
    assert [(result.outcome, others) for result, others in lab(job)] == [("mismatch", [])]


def test_it_covers_a_data_set(lab, tmp_path):
    model, dataset = digits.model(tmp_path / "m.onnx", "n"), digits.npz(tmp_path / "d.npz", 60)
    [(result, others)] = lab(make_request(model, ["onnxruntime:cpu"], options(), dataset=dataset))
    assert (result.metrics[0].drop, others) == (0, [])


def test_it_covers_a_sweep_a_base_and_f16(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "time_pair", lambda *sides: Pair(1, 1, 1))  # its processes are dear
    text = "(float16[n,4] x) => (float16[n,n] y) {{ t = Transpose(x) \n p = MatMul(x, t) \n y = {}(p) }}"
    model, base = (models.save(tmp_path / f"{op}.onnx", text.format(op)) for op in ("Identity", "Dropout"))
    target = "faulty:cpu,fault=says_1"
    job = make_request(model, [target], options(time=0.01, sweep=[{"x": [5, 4]}]), base_model=base)
    [(result, others)] = lab(job)
    assert (result.outcome, [point.outcome for point in result.sweep]) == ("pass", ["pass"]), result.message
    assert (result.comparison.answers.changed, others) == (False, [])
