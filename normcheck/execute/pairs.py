"""Timing one pair: a fresh process for the base and one for the candidate, which take turns.

Each goes first equally often, and in random order. The idle one is stopped with SIGSTOP, because runtimes' threads spin
while they wait. A block's value is its median call, without its first unless that alone takes 100 ms. The pair's ratio
is the median over the rounds, so a burst of load on one block does not count.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from time import monotonic
from typing import NamedTuple, Self

from normcheck.execute.generation import open_generator
from normcheck.execute.placement import observe_fallback, stage_for
from normcheck.plan import Plan
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import ReusedChildren, RunError, Supervision
from normcheck.schema.results import Outcome
from normcheck.schema.targets import Target

# Short enough that both sides of a round meet the same neighbours and the same clock speed.
_BLOCK_SECONDS = 0.02
_LEAST_ROUNDS = 4
_WARMUP_SHARE = 0.1
# The turns in which a generation is timed, and the share of a pair's time that goes to its first token.
_TURNS, _FIRST_TOKEN_SHARE = 16, 0.4


@dataclass(frozen=True)
class Pair:
    """What one process of each side measured."""

    ratio: float
    base_ms: float
    candidate_ms: float
    base_runtime_version: str | None = None
    # For a generation, whose own figures are of the time per token.
    first_token: "Pair | None" = None


def take_turns(
    base: Callable[[], float], candidate: Callable[[], float], seconds: float, clock: Callable[[], float] = monotonic
) -> Pair:
    """Time two sides in rounds, each of which is one block of each. A side is a call that times one block."""
    started = clock()
    while True:
        _round(base, candidate, random.random() < 0.5)
        if clock() - started >= seconds * _WARMUP_SHARE:
            break
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _LEAST_ROUNDS or clock() - started < seconds:
        # Each side goes first equally often, in an order that no periodic disturbance can follow.
        rounds += [_round(base, candidate, base_first) for base_first in random.sample([True, False], 2)]
    base_ms, candidate_ms = map(median, zip(*rounds, strict=True))
    return Pair(median(new / old for old, new in rounds), base_ms, candidate_ms)


def _round(base: Callable[[], float], candidate: Callable[[], float], base_first: bool) -> tuple[float, float]:
    if base_first:
        return base(), candidate()
    new = candidate()
    return base(), new


class Side(NamedTuple):
    """One side of a comparison. It is timed on its plan's first sample."""

    plan: Plan
    target: Target


def time_pair(base: Side, candidate: Side, supervision: Supervision) -> Pair:
    """Time both sides for the candidate's `time`. A side that fails, or runs elsewhere, raises `RunError`."""
    quiet = replace(supervision.within(candidate.plan.spec), progress=lambda step: None)
    with ExitStack() as stack:
        kind = _GeneratingSide if candidate.plan.language else _TimedSide
        old, new = kind(base, quiet, as_base), kind(candidate, quiet, nullcontext)
        order = random.sample([old, new], 2)
        for side in order:
            side.launch(stack)
        for side in order:
            side.open(stack)
        with quiet.alone(base.target, candidate.target):
            pair = new.time_against(old)
        for side in order:
            side.close()
    return replace(pair, base_runtime_version=old.session.environment.runtime_version)


@contextmanager
def as_base() -> Iterator[None]:
    """Turn a `RunError` of the base into one that says nothing against the candidate."""
    try:
        yield
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        outcome: Outcome = "unavailable" if error.outcome == "unavailable" else "error"
        raise RunError(outcome, f"No comparison, as the base failed: {error.message}", error.log) from None


class _TimedSide:
    """One side's process. Between its blocks it is stopped, since an idle runtime's threads spin."""

    def __init__(self, side: Side, supervision: Supervision, blame: Callable[[], AbstractContextManager[None]]) -> None:
        self._plan, self._target, self._blame = side.plan, side.target, blame
        self._own = ReusedChildren()
        self._supervision = replace(supervision, reuse=self._own)
        self.session = Session(side.target, self._supervision, timed=True)

    def launch(self, stack: ExitStack) -> None:
        """Start the child without waiting for it, so that both sides import their runtimes at once."""
        stack.enter_context(self._own).child(self._target, self._supervision, timed=True)

    def open(self, stack: ExitStack) -> None:
        self._model = stack.enter_context(stage_for(self._plan, self._target))
        inputs = self._plan.first_sample().inputs
        with self._blame():
            stack.enter_context(self.session.started())
            self.session.open(self._model.setup(self._target, inputs))
            self.session.infer(inputs)
            self._confirm_placement()
        self.session.pause()

    def time_against(self, base: Self) -> Pair:
        return take_turns(base.time_block, self.time_block, self._plan.spec.time)

    def time_block(self) -> float:
        with self._blame():
            return self.session.time_block(_BLOCK_SECONDS)

    def close(self) -> None:
        with self._blame():
            self._confirm_placement()
            self.session.close()

    def _confirm_placement(self) -> None:
        if reason := observe_fallback(self.session, self._model, self._plan.spec.fallback):
            raise RunError("fallback", reason, self.session.log_tail())


class _GeneratingSide(_TimedSide):
    """A language model's process. Its block is of first tokens."""

    def open(self, stack: ExitStack) -> None:
        assert self._plan.language
        self._prompt, self._steps = self._plan.language.prompts[0].tokens, self._plan.language.steps
        with self._blame():
            self._generator = stack.enter_context(open_generator(self._plan, self.session))
            # A runtime prepares each new length of the cache once.
            for _ in self._generator.freely(self._prompt, self._steps):
                pass
            self._confirm_placement()
        self.session.pause()

    def time_against(self, base: Self) -> Pair:
        """Both sides go through whole generations in turns, so that each turn has the same cache length on both."""
        seconds, later = self._plan.spec.time, self._steps - 1
        first = take_turns(base.time_block, self.time_block, seconds * (_FIRST_TOKEN_SHARE if later else 1))
        if not later:
            return first
        size, started = -(-later // _TURNS), monotonic()
        turns: dict[int, list[tuple[float, float]]] = {start: [] for start in range(0, later, size)}
        while True:
            for start, rounds in turns.items():
                its, ours = (partial(side.time_steps, min(size, later - start)) for side in (base, self))
                rounds.append(_round(its, ours, random.random() < 0.5))
            if monotonic() - started >= seconds * (1 - _FIRST_TOKEN_SHARE):
                break
            for side in (base, self):
                side.time_block(0)
        old, new = (sum(median(one[side] for one in rounds) for rounds in turns.values()) / later for side in (0, 1))
        return Pair(new / old, old, new, first_token=first)

    def time_block(self, seconds: float = _BLOCK_SECONDS) -> float:
        with self._blame():
            return self._generator.time_first_tokens(self._prompt, seconds)

    def time_steps(self, steps: int) -> float:
        with self._blame():
            return self._generator.time_next_tokens(steps)

    def _confirm_placement(self) -> None:
        self._generator.confirm_placement()
