"""Run cases in a few long-lived processes, so that no case is blamed for what an earlier one left behind."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from normcheck.conformance.baseline import is_worse
from normcheck.conformance.judging import Settings, options_for, reason_to_skip, result_of
from normcheck.conformance.report import CaseResult, Status
from normcheck.conformance.suite import NodeCase, Suite
from normcheck.engine.local import prepare
from normcheck.errors import InputError
from normcheck.plan.request import make_request
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.process import Child, ReusedChildren, RunError, Supervision
from normcheck.schema.results import Environment
from normcheck.schema.targets import Target

# A kernel that reads memory which it never wrote can be right once by luck.
_FRESH_TRIES = 2


class _Lane(ReusedChildren):
    """One thread's process."""

    def __init__(self, cancel: threading.Event) -> None:
        super().__init__()
        self._cancel = cancel
        self.used = False
        self.last_passed: NodeCase | None = None

    def child(self, label: str, supervision: Supervision, launch: Launch) -> Child:
        self.used = True
        return super().child(label, replace(supervision, cancel=self._cancel), launch)

    def dismiss(self) -> None:
        self.used = False
        super().dismiss()


@dataclass
class Runner:
    suite: Suite
    target: Target
    settings: Settings
    # The baseline's status of each case.
    earlier: Mapping[str, Status]
    # Replaced by that of a case that passed, which also names the device.
    environment: Environment
    _cancel: threading.Event = field(default_factory=threading.Event)

    def run(self, processes: int, tell: Callable[[Sequence[CaseResult]], None]) -> list[CaseResult]:
        """`tell` gets the results so far, from one thread at a time. No process outlives this call."""
        waiting, lock = iter(self.suite.cases), threading.Lock()
        done: list[CaseResult] = []
        tell(done)

        def take() -> NodeCase | None:
            with lock:
                return None if self._cancel.is_set() else next(waiting, None)

        def work() -> None:
            with _Lane(self._cancel) as lane:
                while case := take():
                    result = self._settle(case, lane)
                    with lock:
                        done.append(result)
                        tell(done)

        with ThreadPoolExecutor(processes) as pool:
            try:
                for ended in wait([pool.submit(work) for _ in range(processes)], return_when=FIRST_EXCEPTION).done:
                    ended.result()
            finally:
                self._cancel.set()
        results = {result.name: result for result in done}
        return [results[case.name] for case in self.suite.cases]

    def _settle(self, case: NodeCase, lane: _Lane) -> CaseResult:
        if reason := reason_to_skip(case):
            return CaseResult(name=case.name, operator=case.operator, status="skipped", message=reason)
        shared = lane.used
        result = self._try(case, lane)
        if shared and self._in_doubt(result, lane):
            result = self._confirm(case, lane, result)
        if result.outcome == "unavailable":
            raise RunError("unavailable", result.message or "")
        if result.status == "crash":
            lane.dismiss()
        elif result.status == "pass":
            lane.last_passed = case
        return result

    def _confirm(self, case: NodeCase, lane: _Lane, first: CaseResult) -> CaseResult:
        for _ in range(_FRESH_TRIES):
            lane.dismiss()
            result = self._try(case, lane)
            if not is_worse(result.status, first.status):
                return result
        return result.model_copy(update={"unconfirmed": f"{first.outcome}: {first.message}"})

    def _in_doubt(self, result: CaseResult, lane: _Lane) -> bool:
        if result.status == "pass" or result.outcome is None:
            return False
        if result.status != "unsupported" or is_worse(self.earlier.get(result.name, "crash"), result.status):
            return True
        # Refusals are too many for a process each. But a wedged runtime, as after a CUDA fault, refuses everything.
        return lane.last_passed is not None and self._try(lane.last_passed, lane).status != "pass"

    def _try(self, case: NodeCase, lane: _Lane) -> CaseResult:
        folder = self.suite.folder / case.name
        options = options_for(case, self.target.precision, self.settings)
        try:
            job = prepare(make_request(folder, [str(self.target)], options, expected=[folder]))
        except InputError as error:
            return CaseResult(name=case.name, operator=case.operator, status="skipped", message=str(error))
        run = job.run(reuse=lane).runs[0]
        if run.outcome == "cancelled":
            raise RunError("cancelled", run.message or "")
        if run.outcome == "pass" and run.environment:
            self.environment = run.environment.model_copy(update={"placement": {}, "fallback_nodes": []})
        return result_of(case, run)
