"""Judging answers: a job's rule as it applies to one target's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from normcheck.judge.rules import judge_output
from normcheck.records.expectation import Expectation, Expected
from normcheck.schema.results import OutputResult
from normcheck.signature import CONTAINERS, Array, TensorInfo
from normcheck.tensors.norms import in_order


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
    # Limits by output that hold in place of the job's.
    limits: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def judge(
        self, sample: Expected, name: str, got: Array | None, expected: Array | None = None, *, loose: bool = False
    ) -> OutputResult:
        """One output's result, against the sample's own expected output unless another is given."""
        expectation = self.expectation
        expected = sample.output_like(name, got) if expected is None else expected
        info = expectation.outputs.get(name, TensorInfo(name))
        # Users store outputs in whatever type they had. Only a reference's type is evidence, and not for a container's
        # elements, which it may have widened.
        if info.dtype in CONTAINERS:
            info = info.as_held()
        elif info.dtype is None and name not in sample.stored | expectation.samples[0].stored:
            info = replace(info, dtype=TensorInfo.of(name, expected).dtype)
        loose = loose or self.loose_target or bool(expectation.reference and expectation.reference.loose_tensors)
        limits, floor = self.limits.get(name) or expectation.limits_for(name), sample.floors.get(name)
        if got is not None and got.shape == expected.shape:
            got, expected = (in_order(x, expectation.unordered.get(name)) for x in (got, expected))
        precision = expectation.precision_of(name)
        return judge_output(info, sample.label, got, expected, limits, precision, floor=floor, loose=loose)
