"""A job's rule as it applies to one target, and the proof that it can fail."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from normcheck.cases import Case
from normcheck.judge.rules import coarsest, judge_output
from normcheck.plan import Plan
from normcheck.schema.results import OutputResult
from normcheck.schema.targets import Target
from normcheck.signature import Array, TensorInfo


class Judge:
    def __init__(self, plan: Plan, target: Target, reference: Target | None) -> None:
        sides = (target, reference or target)
        self._plan = plan
        self.precision = coarsest(plan.model.precision, *(side.precision for side in sides))
        self._loose = any(side.adapter.loose_tensors for side in sides)

    def output(
        self, case: Case, name: str, got: Array | None, expected: Array | None = None, *, loose: bool = False
    ) -> OutputResult:
        """Against the case's own expected output, unless another is given."""
        expected = self.expected(case, name, got) if expected is None else expected
        info = self._plan.outputs.get(name, TensorInfo(name))
        # Users store outputs in whatever type they had. Only a reference's type is evidence.
        if info.dtype is None and not any(name in stored for stored in self._plan.stored):
            info = replace(info, dtype=TensorInfo.of(name, expected).dtype)
        limits, floor = self._plan.spec.rule.limits_for(name), case.floors.get(self.precision, {}).get(name)
        return judge_output(
            info, case.label, got, expected, limits, self.precision, floor=floor, loose=loose or self._loose
        )

    def expected(self, case: Case, name: str, got: Array | None) -> Array:
        return self._plan.shaped(name, case.expected[name], got)

    def derives_rule_for(self, name: str) -> bool:
        return not self._plan.spec.rule.limits_for(name)

    def accepted_decoys(self, cases: Sequence[Case]) -> Iterator[tuple[str, str]]:
        """Each output whose rule accepts a wrong answer, and what that answer is."""
        first = cases[0]
        for name, expected in first.expected.items():
            if name not in self._plan.outputs or expected.dtype.kind == "U":
                continue
            others = (case.expected.get(name) for case in cases[1:3])
            decoys = [("all zeros", np.broadcast_to(np.zeros((), expected.dtype), expected.shape))]
            decoys += [("another input's output", x) for x in others if x is not None and x.shape == expected.shape]
            for what, decoy in decoys:
                # A constant output or an unchanged ArgMax is no wrong answer.
                if (
                    self.output(first, name, decoy, expected, loose=True).passed
                    and not judge_output(TensorInfo(name), "", decoy, expected, {}, "f32").passed
                ):
                    yield name, what
                    break
