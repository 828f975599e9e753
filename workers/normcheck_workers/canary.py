"""When a worker checks its device against a known answer, with which runtimes, and what counts as a failure."""

import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext

from normcheck.cache.blobs import Lend
from normcheck.plan import make_plan
from normcheck.plan.request import JobRequest
from normcheck.schema.fleet import CanaryResult, Standing
from normcheck.schema.results import Outcome, RunResult
from normcheck.schema.spec import Locate
from normcheck.schema.targets import Target
from normcheck_workers.runner import Runner, Task

# In quarantine, and between canaries that wrong answers prompt.
_SOON_SECONDS = 60
# A quiet spell, in which the runtimes that the first canary left out get theirs.
_QUIET_SECONDS = 10
# For a driver to clear up after the process that a bad model took down.
_SETTLE_SECONDS = 1
_REFUSALS = ("unsupported", "fallback")


class Canary:
    """A worker's check of its own device, on a model whose answer is known.

    Only the known answer judges a device. A user's model can prompt a canary, but never fail one.
    """

    def __init__(self, runner: Runner, answers: Sequence[JobRequest]) -> None:
        self._runner = runner
        self._tasks: dict[str, Task] = {}
        for job in answers:
            model_format = make_plan(job.spec, job.locate).model.format.name
            for device in runner.offer.devices:
                if model_format in Target.parse(device.target).adapter.formats:
                    self._tasks.setdefault(device.target, Task(job.spec, _lending(job.locate), device.target))
        self._tried: set[str] = set()
        self._proven: set[str] = set()
        # A good canary vouches for the runs before it, so it must cover their runtimes.
        self._used: set[str] = set()
        self._has_run = False
        self._checked_at = self._all_checked_at = self._active_at = time.monotonic()

    def due(self, standing: Standing, period: float, *, work_waits: bool) -> list[str] | None:
        """Give the targets to check now, or None if it is not time."""
        moment = time.monotonic()
        if standing.drained:
            # Someone may be at work on the device. It is checked when it returns, as at a start.
            self._has_run = False
            return None
        if standing.quarantined:
            period = min(period, _SOON_SECONDS) if self._has_run else 0
        quiet = not work_waits and moment - self._active_at > _QUIET_SECONDS
        left_out = not self._has_run or self._tasks.keys() - self._tried
        if standing.canary_wanted or moment - self._all_checked_at >= period or (quiet and left_out):
            return list(self._tasks)
        # Software devices share the CPU, and would hold up its first run.
        if not self._has_run and (work_waits or not self._runner.offer.devices[0].software):
            return list(self._tasks)[:1]
        return None

    def after_run(self, target: str, outcome: Outcome | None) -> list[str] | None:
        """The targets to check before that run is reported, if its outcome casts doubt on the device."""
        self._active_at, runtime = time.monotonic(), str(Target.parse(target).as_probed())
        self._used.add(runtime)
        lately = runtime in self._tried and self._active_at - self._checked_at < _SOON_SECONDS
        doubt = outcome in ("crash", "timeout") or (outcome in ("mismatch", "unavailable", *_REFUSALS) and not lately)
        return ([one for one in self._tasks if one in self._used] or list(self._tasks)[:1]) if doubt else None

    def check(self, targets: Sequence[str], cancel: threading.Event) -> CanaryResult:
        result = self._judge(targets, cancel)
        self._has_run, self._checked_at = True, time.monotonic()
        if result.passed is False or len(targets) == len(self._tasks):
            self._all_checked_at = self._checked_at
        self._tried.update(targets)
        if result.passed:
            self._used.clear()
        return result

    def _judge(self, targets: Sequence[str], cancel: threading.Event) -> CanaryResult:
        if not self._tasks:
            return _result(None, "No runtime of this device reads the canary's model. Give one with --canary.")
        right: list[str] = []
        refusal = ""
        for target in (*targets, *(other for other in self._tasks if other not in targets)):
            # The others stand in only while every runtime so far has refused the model.
            if right and target not in targets:
                break
            run = self._try(target, cancel)
            if run.outcome == "pass":
                right.append(target)
                self._proven.add(target)
            elif run.outcome in ("error", "cancelled", "inconclusive"):
                return _result(None, f"The canary could not be run on {target}: {run.message}")
            elif run.outcome in _REFUSALS and target not in self._proven:
                # A back end may lack an operator. One that has run the model before has no such excuse.
                refusal = refusal or f"{target} refused the canary: {run.message}"
            else:
                return _result(False, f"{target} failed the canary ({run.outcome}): {run.message}")
        return _result(True, f"Right on {', '.join(right)}.") if right else _result(False, refusal)

    def _try(self, target: str, cancel: threading.Event) -> RunResult:
        run = self._runner.run(self._tasks[target], cancel)
        # A wrong answer gets no second chance. A device that was only out of breath does.
        if run.outcome in ("crash", "timeout", "unavailable") or (run.outcome in _REFUSALS and target in self._proven):
            cancel.wait(_SETTLE_SECONDS)
            run = self._runner.run(self._tasks[target], cancel)
        return run


def _result(passed: bool | None, message: str) -> CanaryResult:
    return CanaryResult(passed=passed, message=message[:2000])


def _lending(locate: Locate) -> Lend:
    return lambda spec: nullcontext(locate)
