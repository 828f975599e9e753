"""What went wrong in a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from normcheck.diagnosis.budget import Budget
from normcheck.judge.answers import Answer, AppliedRule
from normcheck.judge.checks import Checks
from normcheck.judge.detections import in_expected_order
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.floor import masks_in
from normcheck.records.trace import Trace
from normcheck.runtimes.values import structure_difference
from normcheck.schema.targets import Target
from normcheck.signature import Array, Tensors
from normcheck.tensors.norms import measure


@dataclass(frozen=True)
class Incident:
    """A crash or a wrong answer, on the first sample that showed it."""

    plan: Plan
    target: Target
    rule: AppliedRule
    sample: Sample
    expected: Expected
    # The sample's outputs that failed. None of them after a crash.
    answers: list[Answer]
    # Whether the runtime raised an error before its first answer.
    refused: bool = False
    # The labels of all samples that got a wrong answer.
    failed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, plan: Plan, target: Target, expectation: Expectation, trace: Trace) -> "Incident | None":
        """The incident that a trace shows. None if it has none, as when only the signature is wrong."""
        checks = Checks(expectation, trace)
        wrong = [] if checks.failure else checks.wrong_answers()
        label = checks.failure.sample if checks.failure else wrong[0].sample.label if wrong else None
        refused = bool(checks.failure and checks.failure.outcome == "unsupported")
        failed = frozenset(answer.sample.label for answer in wrong)
        for sample, expected in zip(plan.samples, expectation.samples, strict=True):
            if sample.label == label:
                answers = [answer for answer in wrong if answer.sample is expected]
                # Invented inputs have limits of their own, in place of the user's.
                limits = {one.result.name: one.result.limits for one in answers if one.result.rule == "explicit"}
                rule = AppliedRule(expectation, trace.target.loose_tensors, limits)
                return cls(plan, target, rule, sample, expected, answers, refused, failed)
        return None

    @property
    def crashed(self) -> bool:
        return not self.answers

    @property
    def wrong(self) -> list[str]:
        """The model's outputs that failed."""
        return list(
            dict.fromkeys(one.result.name for one in self.answers if one.result.name in self.plan.model.outputs)
        )

    @property
    def got(self) -> Tensors:
        """The target's first wrong answers."""
        return {one.result.name: one.got for one in reversed(self.answers) if one.got is not None}

    @property
    def against_stored(self) -> bool:
        return not self.expected.stored.isdisjoint(self.wrong)

    def matched(self, outputs: Tensors) -> Tensors:
        """Another answer with its detections in the order that the target's own were given."""
        return in_expected_order(outputs, self.expected)

    def rerun(self, model: Model, target: Target, budget: Budget, *, twice: bool = False) -> list[Tensors]:
        """A model's answers to the sample, ready to be judged."""
        return [self.matched(answer) for answer in budget.whole(model, target, self.sample.inputs, twice=twice)]

    def expected_like(self, outputs: Tensors) -> Tensors:
        return {name: self.expected.output_like(name, outputs.get(name)) for name in self.wrong}

    def passes(self, outputs: Tensors, expected: Tensors | None = None) -> bool:
        """Whether the job's rule accepts these outputs, against the job's expected ones or others."""
        expected = self.expected_like(outputs) if expected is None else expected
        results = (self.rule.judge(self.expected, name, outputs.get(name), right) for name, right in expected.items())
        return all(result.passed is not False for result in results)

    @property
    def judged(self) -> list[str]:
        """The outputs by which another answer is right or wrong: those that failed or, after a crash, all."""
        return self.wrong or [name for name in self.expected.outputs if name in self.plan.model.outputs]

    def accepts(self, outputs: Tensors) -> bool:
        """Whether the job's rule accepts the outputs of another model, whose types may differ."""
        results = (self.rule.judge(self.expected, name, outputs.get(name), loose=True) for name in self.judged)
        return all(result.passed is not False for result in results)


def distance(outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """One number for how far apart two answers are. A wrong shape or a NaN is infinitely far."""
    total = 0.0
    for name, right in expected.items():
        got = outputs.get(name)
        if got is None or got.squeeze().shape != right.squeeze().shape or structure_difference(got, right):
            return math.inf
        if "U" in (got.dtype.kind, right.dtype.kind):
            total += float(np.mean(got != right))
            continue
        found = measure(got.reshape(right.shape), right, masks=masks_in(right, "f16"))
        if found.nonfinite_mismatches:
            return math.inf
        total += found.l2_rel if math.isfinite(found.l2_rel) else found.rms
    return total
