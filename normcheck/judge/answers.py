"""Judging answers: a job's rule as it applies to one target's outputs, and the proof that it can fail."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from normcheck.judge.rules import judge_output
from normcheck.records.expectation import Expectation, Expected
from normcheck.schema.results import OutputResult
from normcheck.signature import Array, TensorInfo


class Answer(NamedTuple):
    """One output of one call, with its result."""

    sample: Expected
    got: Array | None
    result: OutputResult


@dataclass(frozen=True)
class AppliedRule:
    """An expectation's rule for the outputs of one target."""

    expectation: Expectation
    # Whether the target's runtime has few types, and adds or drops axes of size 1.
    loose_target: bool = False

    def judge(
        self, sample: Expected, name: str, got: Array | None, expected: Array | None = None, *, loose: bool = False
    ) -> OutputResult:
        """One output's result, against the sample's own expected output unless another is given."""
        expectation = self.expectation
        expected = sample.output_like(name, got) if expected is None else expected
        info = expectation.outputs.get(name, TensorInfo(name))
        # Users store outputs in whatever type they had. Only a reference's type is evidence.
        if info.dtype is None and name not in sample.stored | expectation.samples[0].stored:
            info = replace(info, dtype=TensorInfo.of(name, expected).dtype)
        loose = loose or self.loose_target or bool(expectation.reference and expectation.reference.loose_tensors)
        limits, floor = expectation.rule.limits_for(name), sample.floors.get(name)
        return judge_output(info, sample.label, got, expected, limits, expectation.precision, floor=floor, loose=loose)

    def accepted_decoys(self) -> Iterator[tuple[str, str]]:
        """Each output whose rule accepts a decoy, which is an answer known to be wrong, and what that decoy is."""
        first, *others = self.expectation.samples[:3]
        for name, expected in first.outputs.items():
            if name not in self.expectation.outputs or expected.dtype.kind == "U":
                continue
            theirs = (sample.outputs.get(name) for sample in others)
            decoys = [("all zeros", np.broadcast_to(np.zeros((), expected.dtype), expected.shape))]
            decoys += [("another input's output", x) for x in theirs if x is not None and x.shape == expected.shape]
            for what, decoy in decoys:
                # A constant output or an unchanged ArgMax is no wrong answer.
                if (
                    self.judge(first, name, decoy, expected, loose=True).passed
                    and not judge_output(TensorInfo(name), "", decoy, expected, {}, "f32").passed
                ):
                    yield name, what
                    break
