"""The checks. All of them use one open session, because most are about what one call leaves for the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from normcheck.cases import Case
from normcheck.judge.histogram import histogram
from normcheck.judging import Judge
from normcheck.plan import Plan
from normcheck.sandbox.process import RuntimeRaisedError
from normcheck.sandbox.session import Session
from normcheck.schema.results import Check, OutputResult
from normcheck.schema.spec import CHECKS, CheckName
from normcheck.signature import Array, Signature, TensorInfo, Tensors
from normcheck.signature_check import runtime_problems


class Failure(NamedTuple):
    """A wrong output, kept as evidence."""

    case: Case
    got: Array | None
    result: OutputResult


class Checker:
    def __init__(self, session: Session, plan: Plan, cases: Sequence[Case], judge: Judge) -> None:
        self._session, self._plan, self.judge = session, plan, judge
        self._given = [case for case in cases if not case.derived]
        self._derived = [case for case in cases if case.derived]
        self.checks = {
            name: Check(name=name, skipped=True, message="not reached" if name in plan.spec.checks else "not selected")
            for name in CHECKS
        }
        self.failures: list[Failure] = []
        self.warnings: list[str] = []
        # The inputs that the runtime had last, for when it crashes.
        self.last_case = self._given[0]

    def signature(self, seen: Signature) -> None:
        loose = self._session.target.adapter.loose_tensors
        # Files often declare their outputs' shapes wrongly. Where the expected output says so, it is no fault here.
        expected, plan = self._given[0].expected, self._plan
        stale = {
            name: replace(info, shape=None)
            for name, info in plan.outputs.items()
            if name in expected
            and name not in plan.unshaped
            and not TensorInfo(name, shape=info.shape).fits(TensorInfo.of(name, expected[name]), loose=True)
        }
        self.warnings += (
            f"The file declares {name!r} as {plan.outputs[name]}, unlike its expected output." for name in stale
        )
        problems = dict.fromkeys(runtime_problems(replace(plan, outputs=plan.outputs | stale), seen, loose=loose))
        self.checks["signature"] = Check(name="signature", passed=not problems, message="; ".join(problems) or None)

    def first_run(self, cold_outputs: Tensors) -> None:
        first, *others = self._given
        results = self._judge(first, cold_outputs, histograms=True)
        self._record("first_run", results + [result for case in others for result in self._infer(case)])

    def changed_input(self) -> None:
        first = self._given[0]
        # The first set goes before the others, so that the call before each had other inputs.
        changed = self._derived or self._given[1:]
        results = self._infer(first) if len(self._given) > 1 else []
        telling = [case for case in changed if self._would_show_a_stale_answer(case)]
        for case in self._derived or (telling or changed)[:1]:
            try:
                results += self._infer(case)
            except RuntimeRaisedError:
                if case.expected:
                    raise
        # A derived set that leaves an output with no finite value says nothing against the job's own.
        results = [result for result in results if result.passed is not None]
        check = self.checks["changed_input"]
        if telling or not all(result.passed for result in results):
            self._record("changed_input", results)
        elif not changed:
            check.message = "the model has no input that can be changed"
        elif not any(case.expected for case in changed) and not self._plan.needs_reference:
            check.message = "inferred but not judged: give a second set or a --reference"
        else:
            check.message = "the rule cannot tell apart the answers to the inputs that were tried"
            self.warnings.append(f"A stale answer would go unnoticed: {check.message}. Give a second set of inputs.")

    def _would_show_a_stale_answer(self, case: Case) -> bool:
        stale = self._given[0].expected
        return any(
            self.judge.output(case, name, stale[name], loose=True).passed is False
            for name in case.expected
            if name in stale
        )

    def repeat(self) -> None:
        self._record("repeat", self._infer(self._given[0]))

    def swap_backends(self) -> None:
        first = self.last_case = self._given[0]
        if answers := self._session.infer_swapped(first.inputs):
            self._record("swap_backends", [result for outputs in answers for result in self._judge(first, outputs)])
        else:
            self.checks["swap_backends"].message = "this target has no back end to swap with"

    def after_timing(self) -> None:
        if self._session.latency.samples_ms:
            self._record("after_timing", self._infer(self._given[0]))
        else:
            self.checks["after_timing"].message = "nothing was timed"

    def settle(self) -> None:
        """Bring the checks in line with their outputs, after some of those were excused."""
        self.failures = [failure for failure in self.failures if failure.result.passed is False]
        for name, check in self.checks.items():
            if check.outputs:
                self._record(name, check.outputs)

    def _infer(self, case: Case) -> list[OutputResult]:
        self.last_case = case
        return self._judge(case, self._session.infer(case.inputs))

    def _judge(self, case: Case, outputs: Tensors, *, histograms: bool = False) -> list[OutputResult]:
        results = [self.judge.output(case, name, outputs.get(name)) for name in case.expected]
        for result in results:
            if result.l1 is not None and (histograms or result.passed is False):
                result.histogram = histogram(
                    outputs[result.name], self.judge.expected(case, result.name, outputs[result.name])
                )
        for result in (result for result in results if result.passed is False):
            got = outputs.get(result.name)
            # Later checks mostly get the same wrong answer, which is then kept once.
            earlier = (f.got for f in self.failures if f.case is case and f.result.name == result.name)
            got = next((x for x in earlier if x is not None and got is not None and np.array_equal(x, got)), got)
            self.failures.append(Failure(case, got, result))
        return results

    def _record(self, name: CheckName, results: list[OutputResult]) -> None:
        check = self.checks[name] = Check(name=name, passed=True if results else None, outputs=results)
        worst = next((r for r in results if r.passed is False), None) or next(
            (r for r in results if not r.passed), None
        )
        if worst:
            where = f" of input set {worst.input_set}" if len({result.input_set for result in results}) > 1 else ""
            check.passed, check.message = worst.passed, f"output {worst.name!r}{where} {worst.message}"
