"""A batch: many small plans on one target, in a few long-lived processes.

No plan is blamed for what an earlier one left behind: a failure in a used process must repeat in a fresh one.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from normcheck.engine.run import run_targets
from normcheck.judge.outcome import agrees_but_proves_little
from normcheck.plan import Plan
from normcheck.sandbox.boards.transport import is_board_failure
from normcheck.sandbox.supervision import ReusedChildren, RunError, Supervision
from normcheck.schema.results import RunResult
from normcheck.schema.targets import Target

# A kernel that reads memory which it never wrote can be right once by luck.
_FRESH_TRIES = 2
_REFUSALS = ("unsupported", "fallback")
_CRASHES = ("crash", "timeout")


class Settled(NamedTuple):
    """The result that counts for one plan of a batch."""

    name: str
    result: RunResult
    # A failure that a fresh process did not repeat.
    unconfirmed: RunResult | None = None


def run_batch(
    plans: Iterable[Plan],
    target: Target,
    processes: int,
    passed_before: Collection[str],
    tell: Callable[[Settled], None],
) -> None:
    """Run each plan, and tell its result from one thread at a time. No process outlives this call.

    Plans go by their model's name. A refusal is doubted too if that is among `passed_before`.
    """
    waiting, lock, cancel = iter(plans), threading.Lock(), threading.Event()
    supervision = Supervision(cancel=cancel)  # one for all, so that they share a board

    def take() -> Plan | None:
        with lock:
            return None if cancel.is_set() else next(waiting, None)

    def work() -> None:
        with ReusedChildren() as reuse:
            process = _Process(target, reuse, supervision)
            while plan := take():
                settled = process.settle(plan, passed_before=plan.spec.model_name in passed_before)
                with lock:
                    tell(settled)

    with ThreadPoolExecutor(processes) as pool:
        try:
            for ended in wait([pool.submit(work) for _ in range(processes)], return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            cancel.set()


def _badness(result: RunResult) -> int:
    """0 for a right answer, and then ever more for none, for a wrong one, and for taking the process down."""
    if result.outcome == "pass" or agrees_but_proves_little(result):
        return 0
    return 3 if result.outcome in _CRASHES else 2 if result.outcome == "mismatch" else 1


class _Process:
    """One thread's child, which is replaced whenever it is in doubt."""

    def __init__(self, target: Target, reuse: ReusedChildren, supervision: Supervision) -> None:
        self._target, self._reuse, self._supervision = target, reuse, replace(supervision, reuse=reuse)
        self._used = False
        self._last_passed: Plan | None = None

    def settle(self, plan: Plan, *, passed_before: bool) -> Settled:
        was_used = self._used
        result = first = self._run(plan)
        if was_used and self._in_doubt(first, passed_before):
            for _ in range(_FRESH_TRIES):
                self._replace()
                if _badness(result := self._run(plan)) >= _badness(first):
                    break
        if result.outcome == "unavailable":
            raise RunError("unavailable", result.message or "")
        if result.outcome in _CRASHES:
            self._replace()
        elif not _badness(result):
            self._last_passed = plan
        return Settled(plan.spec.model_name, result, first if _badness(result) < _badness(first) else None)

    def _in_doubt(self, result: RunResult, passed_before: bool) -> bool:
        if result.outcome not in _REFUSALS or passed_before:
            return _badness(result) > 0
        # Refusals are too many for a process each. But a wedged runtime, as after a CUDA fault, refuses everything.
        return self._last_passed is not None and _badness(self._run(self._last_passed)) > 0

    def _run(self, plan: Plan) -> RunResult:
        self._used = True
        [result] = run_targets(plan, [self._target], self._supervision)
        if result.outcome == "cancelled":
            raise RunError("cancelled", result.message or "")
        if is_board_failure(result.message):  # or the case would be skipped, and the batch might pass without it
            raise RunError("error", result.message or "")
        return result

    def _replace(self) -> None:
        self._used = False
        self._reuse.dismiss()
