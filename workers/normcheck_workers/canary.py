"""The canary: a model whose answer is known, when a worker runs it on its device, and what counts as a failure.

It is a 64 by 64 product of small whole numbers, on two sets of inputs in a fresh process, and is not stored as a job.
It runs:
- at start and after a drain, before the first run, on the device's first runtime. The others follow once the worker has
  been idle for 10 s, and a software device waits for that moment or for its first run;
- at the service's interval, between runs, on all runtimes;
- after a crash or a timeout, before that result is reported, on the runtimes used since the last good canary;
- on the same after a mismatch, a refusal, a fallback or an absent device, at most once a minute;
- on a board, on the same after every run that ends as `error` or `unavailable`.

The device is quarantined if it gives a wrong answer on any runtime; if it crashes, hangs for 120 s or finds no device
twice in a row; or if every runtime refuses it, or one that has run it before. If it cannot be set up, `passed` is
null. Where the machine is the reason, as with a full disk, the worker is `unfit` until a canary can run again.
"""

import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from normcheck.errors import InputError
from normcheck.plan import make_plan
from normcheck.plan.request import JobRequest, make_request
from normcheck.sandbox.boards.transport import is_board_failure
from normcheck.schema.fleet import CanaryResult, Standing
from normcheck.schema.options import Options, Rule
from normcheck.schema.results import Outcome, RunResult
from normcheck.schema.spec import JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck_workers.checkup import Checkup
from normcheck_workers.engine_process import EngineProcess

if TYPE_CHECKING:  # the engine runs in its own process
    from normcheck_workers.device_engine import DeviceEngine

# In quarantine, and between canaries that wrong answers prompt.
_SOON_SECONDS = 60
# While the machine cannot run a canary. Finding that out costs next to nothing.
_UNFIT_SECONDS = 5
# Files up to this size are kept in memory, so that a temporary folder that was emptied takes no canary along.
_SMALL_BYTES = 2**20
# A quiet spell, in which the runtimes that the first canary left out get theirs.
_QUIET_SECONDS = 10
# For a driver to clear up after the process that a bad model took down.
_SETTLE_SECONDS = 1
_REFUSALS = ("unsupported", "fallback")
_SIDE = 64
_OPTIONS = Options(
    checks=["first_run", "changed_input", "repeat"], time=0, timeout=120, diagnose=False, allow_fallback=True
)


class Canary:
    """A worker's check of its own device, on a model whose answer is known.

    Only the known answer judges a device. A user's model can prompt a canary, but never fail one.
    """

    def __init__(self, engine: "DeviceEngine | EngineProcess", jobs: Sequence[JobRequest]) -> None:
        self.checkup, self._engine = Checkup(), engine
        paths = {sha256: path for job in jobs for sha256, path in job.paths.items()}
        self._kept = {key: path.read_bytes() for key, path in paths.items() if path.stat().st_size <= _SMALL_BYTES}
        self._jobs: dict[str, JobRequest] = {}
        for job in jobs:
            model_format = make_plan(job.spec, job.locate).model.format.name
            for device in engine.offer.devices:
                if model_format in Target.parse(device.target).adapter.formats:
                    self._jobs.setdefault(device.target, job)
        self._tried: set[str] = set()
        self._proven: set[str] = set()
        # A good canary vouches for the runs before it, so it must cover their runtimes.
        self._used: set[str] = set()
        self._has_run = self._is_unfit = self._is_quarantined = False
        self._checked_at = self._all_checked_at = self._active_at = time.monotonic()

    def due(self, standing: Standing, period: float, *, work_waits: bool) -> list[str] | None:
        """Give the targets to check now, or None if it is not time."""
        moment = time.monotonic()
        # A quarantine that the service has imposed would otherwise end at once, with the first canary.
        if standing.quarantined and not self._is_quarantined:
            self._all_checked_at = moment
        self._is_quarantined = standing.quarantined
        if standing.drained:
            # Someone may be at work on the device. It is checked when it returns, as at a start.
            self._has_run = False
            return None
        if standing.quarantined:
            soon = _UNFIT_SECONDS if self._is_unfit else _SOON_SECONDS
            period = min(period, soon) if self._has_run else 0
        quiet = not work_waits and moment - self._active_at > _QUIET_SECONDS
        left_out = not self._has_run or self._jobs.keys() - self._tried
        if standing.canary_wanted or moment - self._all_checked_at >= period or (quiet and left_out):
            return list(self._jobs)
        # Software devices share the CPU, and would hold up its first run.
        own = self._engine.offer.devices[0]
        if not self._has_run and (work_waits or own.board or not own.software):
            return list(self._jobs)[:1]
        return None

    def after_run(self, target: str, outcome: Outcome | None) -> list[str] | None:
        """Give the targets to check before that run is reported, if its outcome casts doubt on the device."""
        self._active_at, runtime = time.monotonic(), str(Target.parse(target).as_probed())
        self._used.add(runtime)
        lately = runtime in self._tried and self._active_at - self._checked_at < _SOON_SECONDS
        doubt = outcome in ("crash", "timeout") or (outcome in ("mismatch", "unavailable", *_REFUSALS) and not lately)
        # A board that is gone would end every queued run in moments.
        doubt |= bool(self._engine.offer.devices[0].board) and outcome in ("error", "unavailable")
        return ([one for one in self._jobs if one in self._used] or list(self._jobs)[:1]) if doubt else None

    def check(self, targets: Sequence[str], cancel: threading.Event) -> CanaryResult:
        result = self._judge(targets, cancel)
        self._has_run, self._is_unfit, self._checked_at = True, result.unfit, time.monotonic()
        if result.passed is False or result.unfit or len(targets) == len(self._jobs):
            self._all_checked_at = self._checked_at
        self._tried.update(targets)
        if result.passed:
            self._used.clear()
        return result

    def _judge(self, targets: Sequence[str], cancel: threading.Event) -> CanaryResult:
        if self.checkup.keeps_failing and (trouble := self.checkup.find_trouble()):
            return _result(None, trouble, unfit=True)
        if not self._jobs:
            return _result(None, "No runtime of this device reads the canary's model. Give one with --canary.")
        right: list[str] = []
        refusal = ""
        for target in (*targets, *(other for other in self._jobs if other not in targets)):
            # The others stand in only while every runtime so far has refused the model.
            if right and target not in targets:
                break
            lab_failed = threading.Event()
            run = self._try(target, cancel, lab_failed)
            if run.outcome == "pass":
                right.append(target)
                self._proven.add(target)
            elif run.outcome in ("error", "cancelled", "inconclusive") and not is_board_failure(run.message):
                trouble = self.checkup.find_trouble() if run.outcome == "error" else None
                unfit = bool(trouble) or (run.outcome == "error" and lab_failed.is_set())
                return _result(None, trouble or f"The canary could not be run on {target}: {run.message}", unfit=unfit)
            elif run.outcome in _REFUSALS and target not in self._proven:
                # A back end may lack an operator. One that has run the model before has no such excuse.
                refusal = refusal or f"{target} refused the canary: {run.message}"
            else:
                return _result(False, f"{target} failed the canary ({run.outcome}): {run.message}")
        return _result(True, f"Right on {', '.join(right)}.") if right else _result(False, refusal)

    def _try(self, target: str, cancel: threading.Event, lab_failed: threading.Event) -> RunResult:
        job = self._jobs[target]
        # A worker that offers a real device fails its canary when a software one has taken that one's place.
        offered = next(device for device in self._engine.offer.devices if device.target == target)
        spec = job.spec.model_copy(update={"allow_software": offered.software})
        attempt = partial(
            self._engine.run, spec, partial(self._lend, job), target, cancel, on_lab_failure=lab_failed.set
        )
        run = attempt()
        # A wrong answer gets no second chance. A device that was only out of breath does.
        faltered = run.outcome in ("crash", "timeout", "unavailable") or is_board_failure(run.message)
        if faltered or (run.outcome in _REFUSALS and target in self._proven):
            cancel.wait(_SETTLE_SECONDS)
            run = attempt()
        return run

    @contextmanager
    def _lend(self, job: JobRequest, spec: JobSpec) -> Iterator[Locate]:
        with tempfile.TemporaryDirectory(prefix="normcheck-canary-", ignore_cleanup_errors=True) as scratch:
            copies = {key: Path(scratch, key) for key in job.paths if key in self._kept}
            for key, path in copies.items():
                path.write_bytes(self._kept[key])
            yield lambda file: copies.get(file.sha256) or job.locate(file)


def _result(passed: bool | None, message: str, *, unfit: bool = False) -> CanaryResult:
    return CanaryResult(passed=passed, message=message[:2000], unfit=unfit)


def built_in_job(folder: Path, target: str) -> JobRequest:
    """Make the usual canary's job: Relu(x @ w + b) on whole numbers below 256.

    Every precision holds those exactly, in any order of summing.
    """
    random = np.random.default_rng(0)
    weights, bias = (random.integers(-1, 2, shape).astype(np.float32) for shape in ((_SIDE, _SIDE), (_SIDE,)))
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [_SIDE, _SIDE]) for name in "xy")
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["sum"]), helper.make_node("Relu", ["sum"], ["y"])]
    constants = [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")]
    graph = helper.make_graph(nodes, "canary", [first], [last], constants)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), folder / "model.onnx"
    )
    for number in range(2):
        x = random.integers(-3, 4, (_SIDE, _SIDE)).astype(np.float32)
        (data := folder / f"test_data_set_{number}").mkdir()
        onnx.save_tensor(numpy_helper.from_array(x, "x"), data / "input_0.pb")
        onnx.save_tensor(numpy_helper.from_array(np.maximum(x @ weights + bias, 0), "y"), data / "output_0.pb")
    return make_request(folder, [target], _OPTIONS.model_copy(update={"rule": Rule(linf=1e-3)}))


def job_from_file(model: Path, target: str) -> JobRequest:
    """Read an operator's own canary, with its tensors beside it in ONNX's test layout.

    It is judged by the default rule.
    """
    folder = model.absolute().parent
    if model.is_file() and any(folder.glob("test_data_set_*/output_*")):
        job = make_request(model, [target], _OPTIONS, inputs=[folder], expected=[folder])
        if not make_plan(job.spec, job.locate).needs_reference:
            return job
    raise InputError(f"--canary {model} must be a model, with its inputs and outputs beside it in test_data_set_0/.")
