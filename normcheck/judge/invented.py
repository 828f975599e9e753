"""Judging invented inputs where the user's limits, which are meant for real data, would otherwise decide.

A quantised model may be far off on its inputs times 0.1. So such an answer fails only if it is stale, has a wrong
shape or type or, on a path through the model that the job's own inputs do not take, is plainly wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from normcheck.judge.answers import AppliedRule
from normcheck.judge.rules import SIZE_LIMITS
from normcheck.records.expectation import Expected
from normcheck.records.trace import Trace
from normcheck.schema.results import OutputResult
from normcheck.signature import Array
from normcheck.tensors.norms import measure

# These samples change only values. The others change a size or a branch.
_SAME_PATH = ("scaled", "shifted", "redrawn")
# An error is plain if it is this many times the one that the job accepted, and this share of the output.
_TIMES, _PLAIN, _PLAIN_FOR_LABELS = 5, 0.1, 0.5
# No error that small is plain.
_ROUNDING = 1e-4
# Fewer labels than this may all flip on near ties.
_LEAST_LABELS = 8


@dataclass(frozen=True)
class InventedRule:
    """The rule for one trace's answers to derived samples."""

    rule: AppliedRule
    trace: Trace

    def judge(self, sample: Expected, name: str, got: Array | None) -> OutputResult:
        """One output's result. On the job's own samples, and under the default rule, it is the job's rule's."""
        result = self.rule.judge(sample, name, got)
        if got is None or not result.rule or result.passed is None or not self._is_lenient(sample, name):
            return result
        if self._is_stale(sample, name, got, accepted=result.passed):
            failed = self._within(sample, name, got, self._error(sample, name, got) / 2)
            failed.message = "is stale: it is the answer to an earlier input set"
            return failed
        if sample.label not in _SAME_PATH and not (result.passed and result.limits.keys() & SIZE_LIMITS):
            least = _PLAIN_FOR_LABELS if self.rule.expectation.holds_labels(name) else _PLAIN
            # Where all inputs are generated, the limits were meant for such as these.
            if self.rule.expectation.generated and not result.passed and least == _PLAIN:
                least = _ROUNDING
            if self._error(sample, name, got) > (most := max(least, _TIMES * self._usual_error(name))):
                failed = self._within(sample, name, got, most)
                failed.message = f"is far more wrong than on the job's own inputs: it {failed.message}"
                return failed
        # Quantisation can turn odd inputs into NaN, but one model must give the same NaN everywhere.
        if result.passed or (result.nonfinite_mismatches and not self.rule.expectation.original):
            return result
        # With no norms, since the worst of a run's norms are read against the user's limits.
        note = "is not stale; invented inputs are not held to the limits"
        return OutputResult(name=name, input_set=sample.label, passed=True, rule=result.rule, message=note)

    def tells_apart(self, sample: Expected, name: str) -> bool:
        """Whether an output would fail on this sample if the target only repeated its first answer."""
        first = self.rule.expectation.samples[0]
        if name not in sample.outputs or name not in first.outputs:
            return False
        if self._is_lenient(sample, name):
            return self.judge(sample, name, self.trace.calls[0].outputs.get(name)).passed is False
        return self.rule.judge(sample, name, first.outputs[name], loose=True).passed is False

    def _is_lenient(self, sample: Expected, name: str) -> bool:
        expectation = self.rule.expectation
        if not sample.derived:
            return False
        # Rounding changed this sample's shape, so it has no floor, and the simple rule is far too strict for the model.
        if name in expectation.samples[0].floors and name not in sample.floors and sample.outputs[name].size:
            return True
        # Limits against an original say that the two models differ, and then so may the labels that they choose.
        differ = expectation.original and not all(map(expectation.has_default_rule, expectation.outputs))
        return not expectation.has_default_rule(name) or bool(differ and expectation.holds_labels(name))

    def _is_stale(self, sample: Expected, name: str, got: Array, *, accepted: bool) -> bool:
        """Whether it is the very answer to an earlier sample, which it suited far better."""
        order = [call.sample for call in self.trace.calls]
        earlier = order[: order.index(sample.label)] if sample.label in order else order
        for other, answer in self._answers(name):
            if other.label in earlier and np.array_equal(answer, got):
                least = max(_TIMES * self._error(other, name, answer), _PLAIN if accepted else 0)
                if self._error(sample, name, got) > least:
                    return True
        return False

    def _usual_error(self, name: str) -> float:
        """The error that the job accepted. One sample's may be small by chance, so the best invented one counts too."""
        errors = [(sample, self._error(sample, name, got)) for sample, got in self._answers(name)]
        own = max((error for sample, error in errors if not sample.derived), default=0)
        return max(own, min((error for sample, error in errors if sample.label in _SAME_PATH), default=0))

    def _answers(self, name: str) -> Iterator[tuple[Expected, Array]]:
        """The target's first answer to each sample that has an expected one."""
        first = {call.sample: call.outputs for call in reversed(self.trace.calls)}
        for sample in self.rule.expectation.samples:
            if name in sample.outputs and name in first.get(sample.label, ()):
                yield sample, first[sample.label][name]

    def _error(self, sample: Expected, name: str, got: Array) -> float:
        """The share of labels that differ, or else the error's size over the output's."""
        expected = sample.output_like(name, got)
        if got.size != expected.size:
            return 0
        if self.rule.expectation.holds_labels(name):
            return float(np.mean(got.ravel() != expected.ravel())) if got.size >= _LEAST_LABELS else 0
        found = measure(got, expected)
        if found.nonfinite_mismatches and sample.label not in _SAME_PATH:
            return np.inf
        return found.rms / self._size(sample, name)

    def _size(self, sample: Expected, name: str) -> float:
        """The output's RMS here or on the first sample. Quantisation noise does not shrink with the inputs."""
        both = (one.outputs[name] for one in (sample, self.rule.expectation.samples[0]))
        return max(measure(x, x).expected_rms for x in both) or 1

    def _within(self, sample: Expected, name: str, got: Array, error: float) -> OutputResult:
        """The result under a limit on `_error`, by which a diagnosis can then judge too."""
        labels = self.rule.expectation.holds_labels(name)
        limits = {"equal": 1 - error} if labels else {"rms": min(error, 1e30) * self._size(sample, name)}
        return replace(self.rule, limits={name: limits}).judge(sample, name, got)
