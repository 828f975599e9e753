"""The checks: the calls of a trace, each judged for the check that it was made for."""

from collections.abc import Collection, Iterable
from itertools import takewhile

from normcheck.judge.answers import Answer, AppliedRule
from normcheck.judge.invented import InventedRule
from normcheck.judge.jumps import excuse_jumps
from normcheck.judge.rules import histogram
from normcheck.judge.signature import check_signature
from normcheck.records.expectation import Expectation, Expected, input_set
from normcheck.records.trace import Call, Hints, Trace
from normcheck.schema.options import CHECKS, CheckName
from normcheck.schema.results import Check
from normcheck.schema.worst import badness

# Why a check that was selected has had no call.
_NO_CALLS = {"swap_backends": "this target has no back end to swap with", "after_timing": "nothing was timed"}


def unreached(selected: Collection[CheckName]) -> list[Check]:
    """Every check, as it stands before a run has come to it."""
    return [
        Check(name=name, skipped=True, message="not reached" if name in selected else "not selected") for name in CHECKS
    ]


def hints_for(expectation: Expectation) -> Hints:
    """Which calls judging by this expectation needs, and when it needs no more."""
    if "changed_input" not in expectation.checks:
        return Hints()
    (first, *others), rule = expectation.samples, AppliedRule(expectation)
    telling = (one.label for one in others if not one.derived and _would_show_a_stale_answer(one, first, rule))
    return Hints(next(telling, None), frozenset(one.label for one in others if one.derived and one.outputs))


class Checks:
    """The checks of one trace, judged."""

    def __init__(self, expectation: Expectation, trace: Trace) -> None:
        self._expectation, self._rule = expectation, AppliedRule(expectation, trace.target.loose_tensors)
        self._invented = InventedRule(self._rule, trace)
        self._samples = {sample.label: sample for sample in expectation.samples}
        self._checks = {check.name: check for check in unreached(expectation.checks)}
        self._answers: dict[CheckName, list[Answer]] = {}
        self.warnings: list[str] = []
        # An exception counts where the sample has expected outputs, for then its inputs were valid.
        raised = next((call for call in trace.calls if call.failure and self._samples[call.sample].outputs), None)
        # What ended the run early.
        self.failure = raised.failure if raised else trace.failure
        # Also after a crash, which a wrong signature may explain.
        if trace.signature and "signature" in expectation.checks:
            self._checks["signature"], self.warnings = check_signature(expectation, trace)
        for name in takewhile(lambda name: not raised or name != raised.check, trace.finished):
            calls = [call for call in trace.calls if call.check == name and not call.failure]
            if name == "changed_input":
                self._changed_input(calls)
            elif calls:
                self._answers[name] = self._judged(calls, cold=trace.calls[0])
            else:
                self._checks[name].message = _NO_CALLS.get(name, "not reached")
        if not self.failure:
            excuse_jumps(self.wrong_answers(), expectation, trace)

    def results(self) -> list[Check]:
        judged = {name: self._check(name, answers) for name, answers in self._answers.items()}
        return list((self._checks | judged).values())

    def wrong_answers(self) -> list[Answer]:
        """The outputs that failed, in the order of their calls."""
        return [answer for answers in self._answers.values() for answer in answers if answer.result.passed is False]

    def _changed_input(self, calls: list[Call]) -> None:
        first, called = self._expectation.samples[0], {call.sample for call in calls}
        changed = [sample for sample in self._expectation.samples[1:] if sample.derived or sample.label in called]
        telling = any(self._invented.tells_apart(sample, name) for sample in changed for name in first.outputs)
        answers = [answer for answer in self._judged(calls) if answer.result.passed is not None]
        check = self._checks["changed_input"]
        if telling or not all(answer.result.passed for answer in answers):
            self._answers["changed_input"] = answers
        elif not changed:
            check.message = "the model has no input that can be changed"
        elif not (self._expectation.reference or any(sample.outputs for sample in changed)):
            check.message = "inferred but not judged: give a second set or a --reference"
        else:
            check.message = "the rule cannot tell apart the answers to the inputs that were tried"

    def _judged(self, calls: Iterable[Call], cold: Call | None = None) -> list[Answer]:
        """Every expected output of these calls. The cold call's get a histogram, and so do those that fail."""
        answers = []
        for call in calls:
            sample = self._samples[call.sample]
            for name in sample.outputs:
                got = call.outputs.get(name)
                result = self._invented.judge(sample, name, got)
                if got is not None and result.l1 is not None and (call is cold or result.passed is False):
                    result.histogram = histogram(got, sample.output_like(name, got))
                answers.append(Answer(sample, got, result))
        for answer in answers:
            if answer.result.passed is None and self._is_rightly_empty(answer):
                answer.result.passed = True
        return answers

    def _is_rightly_empty(self, answer: Answer) -> bool:
        """Whether an output is empty as expected, beside others that are not. A detector must find something once."""
        name, samples = answer.result.name, self._expectation.samples
        if answer.sample.outputs[name].size:
            return False
        if any(sample.outputs[name].size for sample in samples if name in sample.outputs and not sample.derived):
            return True
        return name not in self._expectation.sized_by_values and any(x.size for x in answer.sample.outputs.values())

    def _check(self, name: CheckName, answers: list[Answer]) -> Check:
        """A check by its answers. One that gives no verdict counts only if it is to the job's own inputs."""
        answers = [one for one in answers if one.result.passed is not None or not one.sample.derived]
        check = Check(name=name, passed=True if answers else None, outputs=[answer.result for answer in answers])
        if not answers:
            check.skipped, check.message = True, "the inputs that were tried give no verdict"
        unpassed = (answer for answer in answers if not answer.result.passed)
        if worst := max(unpassed, key=lambda answer: badness(answer.result), default=None):
            result = worst.result
            check.passed = result.passed
            check.message = f"output {result.name!r} of {input_set(worst.sample)} {result.message}"
        return check


def _would_show_a_stale_answer(sample: Expected, before: Expected, rule: AppliedRule) -> bool:
    shared = sample.outputs.keys() & before.outputs.keys()
    return any(rule.judge(sample, name, before.outputs[name], loose=True).passed is False for name in shared)
