"""What went wrong in a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from normcheck.cases import Case
from normcheck.checks import Failure
from normcheck.judging import Judge
from normcheck.reference import Truth
from normcheck.schema.targets import Target
from normcheck.signature import Array, Tensors
from normcheck.staging import StagedModel
from normcheck.tensors.norms import mask_bar, measure


@dataclass(frozen=True)
class Incident:
    staged: StagedModel
    truth: Truth
    target: Target
    judge: Judge
    case: Case
    # None of them after a crash.
    failures: list[Failure]

    @property
    def crashed(self) -> bool:
        return not self.failures

    @property
    def wrong(self) -> list[str]:
        """The model's outputs that failed."""
        return list(dict.fromkeys(f.result.name for f in self.failures if f.result.name in self.truth.names))

    @property
    def got(self) -> Tensors:
        """The target's first wrong answers."""
        return {f.result.name: f.got for f in reversed(self.failures) if f.got is not None}

    @property
    def against_stored(self) -> bool:
        return not self.case.derived and any(
            name in stored for stored in self.staged.plan.stored for name in self.wrong
        )

    def expected_like(self, outputs: Tensors) -> Tensors:
        return {name: self.judge.expected(self.case, name, outputs.get(name)) for name in self.wrong}

    def passes(self, outputs: Tensors, expected: Tensors | None = None) -> bool:
        """Under the job's rule, against the job's expected outputs or others."""
        expected = self.expected_like(outputs) if expected is None else expected
        results = (self.judge.output(self.case, name, outputs.get(name), right) for name, right in expected.items())
        return all(result.passed is not False for result in results)


def distance(outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """One number for how far apart two answers are. A wrong shape or a NaN is infinitely far."""
    total = 0.0
    for name, right in expected.items():
        got = outputs.get(name)
        if got is None or got.squeeze().shape != right.squeeze().shape:
            return math.inf
        if "U" in (got.dtype.kind, right.dtype.kind):
            total += float(np.mean(got != right))
            continue
        found = measure(got.reshape(right.shape), right, masks=mask_bar(right))
        if found.nonfinite_mismatches:
            return math.inf
        total += found.l2_rel if math.isfinite(found.l2_rel) else found.rms
    return total
