"""A job's limits hold for the engine's own work too, and what cannot fit is refused at once."""

import threading
from contextlib import closing, contextmanager, nullcontext

import psutil
import pytest

from normcheck import InputError, Options, verify
from normcheck.client import OutageError
from normcheck.plan.request import make_request
from normcheck.schema.fleet import Device
from normcheck_api.access.limits import bounded_plan
from normcheck_api.settings import Settings
from normcheck_workers import engine_process
from normcheck_workers.engine_process import EngineProcess
from normcheck_workers.offers import NativeCode, make_offers
from support import models

TARGET = "onnxruntime:cpu"


@pytest.fixture(scope="module")
def engine():
    [offer] = make_offers([Device(target=TARGET, kind="cpu", available=True, id="cpu")], NativeCode())
    with closing(EngineProcess(offer, NativeCode())) as engine:
        yield engine


def summing(folder, count):
    return models.save(folder / "m.onnx", f"(float[{count}] x) => (float[1] y) {{ y = ReduceSum(x) }}")


def run(engine, model, lend=None, **options):
    """Give the result, and whether the lab was blamed for it."""
    job, blamed = make_request(model, [TARGET], Options(time=0, **options)), threading.Event()
    lend = lend or (lambda spec: nullcontext(job.locate))
    return engine.run(job.spec, lend, TARGET, threading.Event(), TARGET, on_lab_failure=blamed.set), blamed.is_set()


def test_what_cannot_fit_is_refused_here_by_the_service_and_by_a_worker(engine, tmp_path):
    model, options = summing(tmp_path, 400_000_000), Options(memory_mb=500, timeout=5)
    with pytest.raises(InputError, match="--memory"):
        verify(model, TARGET, options=options)
    job = make_request(model, [TARGET], options)
    with pytest.raises(InputError, match="--memory"):
        bounded_plan(job.spec, job.locate, Settings())
    result, blamed = run(engine, model, memory_mb=500)
    assert (result.outcome, "at least" in result.message, blamed) == ("error", True, False)


def test_an_outage_passes_through_and_a_full_disk_is_the_labs(engine, tmp_path):
    def failing(error):
        @contextmanager
        def lend(spec):
            raise error
            yield

        return lend

    with pytest.raises(OutageError):
        run(engine, summing(tmp_path, 4), failing(OutageError("away")))
    result, blamed = run(engine, summing(tmp_path, 4), failing(OSError(28, "full")))
    assert (result.outcome, blamed) == ("error", True)


@pytest.mark.parametrize(("limit", "flag"), [({"memory_mb": 250}, "--memory"), ({"timeout": 0.05}, "--timeout")])
def test_the_engine_is_stopped_at_a_limit_and_the_next_run_is_done(engine, tmp_path, monkeypatch, limit, flag):
    if flag == "--timeout":  # the worker is then quicker than the engine's own meter
        monkeypatch.setattr(engine_process, "_SPARE_SECONDS", -2)
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    # Two sets of its inputs fit in that memory, but not all that drawing them takes.
    result, blamed = run(engine, summing(tmp_path, 32_000_000), **limit)
    assert (result.outcome, "own work" in result.message, flag in result.message) == ("error", True, True), result
    assert (blamed, list(scratch.iterdir())) == (False, [])
    assert not [one for one in psutil.Process().children() if "normcheck_workers.engine_server" in one.cmdline()]
    if flag == "--timeout":
        monkeypatch.undo()
        assert run(engine, summing(tmp_path, 4), checks=[])[0].outcome == "measured"
