"""The paired gate: is the candidate slower than the base? The sample is a pair of fresh processes."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from statistics import median
from time import monotonic

from normcheck.sandbox.launch import Launch
from normcheck.sandbox.process import ReusedChildren, RunError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.results import Comparison, Outcome
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.staging import StagedModel
from normcheck.timing.pairing import BLOCK_SECONDS, Pair, measure_pairs, take_turns
from normcheck.timing.statistics import CONFIDENCE, Interval


@dataclass(frozen=True)
class Side:
    staged: StagedModel
    target: Target
    inputs: Tensors


def compare(base: Side, candidate: Side, supervision: Supervision) -> Comparison:
    spec, started = candidate.staged.plan.spec, monotonic()
    # Forks of one process would share its memory layout, which is part of what differs between processes.
    quiet = replace(supervision, forks=None, progress=lambda step: None)
    versions: list[str | None] = []

    def measure(earlier: Sequence[Pair]) -> Pair:
        supervision.progress(f"{candidate.target}: timing pair {len(earlier) + 1} against the base")
        with ExitStack() as stack:
            old, new = _Contender(base, quiet, is_base=True), _Contender(candidate, quiet, is_base=False)
            order = random.sample([old, new], 2)
            for contender in order:
                contender.launch(stack)
            for contender in order:
                contender.open(stack)
            with quiet.turns.alone():
                pair = take_turns(old.time_block, new.time_block, spec.time)
            for contender in order:
                contender.close()
            versions.append(old.session.environment.runtime_version)
        return pair

    pairs, interval = measure_pairs(measure, spec.margin, spec.compare_time)
    return Comparison(
        ratio=interval.ratio,
        low=interval.low,
        high=interval.high,
        confidence=CONFIDENCE,
        margin=spec.margin,
        ratios=[pair.ratio for pair in pairs],
        base_p50_ms=median(pair.base_ms for pair in pairs),
        candidate_p50_ms=median(pair.candidate_ms for pair in pairs),
        base_model=base.staged.plan.spec.model.filename,
        base_target=str(base.target),
        base_runtime_version=versions[-1],
        seconds=round(monotonic() - started, 3),
    )


def conclude(comparison: Comparison) -> tuple[Outcome, str]:
    outcome = Interval(comparison.ratio, comparison.low, comparison.high).verdict(comparison.margin)
    found = (
        f"Latency is {comparison.ratio:.3f} times the base's "
        f"({comparison.low:.3f} to {comparison.high:.3f}, {len(comparison.ratios)} pairs)"
    )
    margin = f"the margin of {comparison.margin * 100:g}%"
    if outcome == "inconclusive":
        return outcome, f"{found}, which may lie on either side of {margin}. Raise --compare-time."
    return outcome, f"{found}, {'beyond' if outcome == 'slower' else 'within'} {margin}."


@contextmanager
def as_base() -> Iterator[None]:
    """Whatever goes wrong with the base says nothing against the candidate."""
    try:
        yield
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        outcome: Outcome = "unavailable" if error.outcome == "unavailable" else "error"
        raise RunError(outcome, f"No comparison, as the base failed: {error.message}", error.log) from None


class _Contender:
    """One side's process. Between its blocks it is stopped, since an idle runtime's threads spin."""

    def __init__(self, side: Side, supervision: Supervision, *, is_base: bool) -> None:
        self._side, self._reuse, self._blame = side, ReusedChildren(), as_base if is_base else ExitStack
        self._supervision = replace(supervision, reuse=self._reuse)
        self.session = Session(side.target, self._supervision)

    def launch(self, stack: ExitStack) -> None:
        """Without waiting, so that both sides import their runtimes at once."""
        stack.enter_context(self._reuse).child(str(self._side.target), self._supervision, Launch(self._side.target))

    def open(self, stack: ExitStack) -> None:
        side = self._side
        with self._blame():
            stack.enter_context(self.session.started())
            self.session.open(side.staged.setup(side.target, timed=True))
            self.session.infer(side.inputs)
            self.session.confirm_placement(allow_partial=side.staged.plan.spec.allow_fallback)
        self.session.pause()

    def time_block(self) -> float:
        with self._blame():
            return self.session.time_block(BLOCK_SECONDS)

    def close(self) -> None:
        with self._blame():
            self.session.confirm_placement(allow_partial=self._side.staged.plan.spec.allow_fallback)
            self.session.close()
