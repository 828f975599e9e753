"""The fewest layers that must stay in float, found by running the model with them so."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.ranking import Source

# Advice that names more nodes than this is no longer about a few layers.
_MOST_NAMES = 16
# Where nothing is enough, fewer layers are preferred if they bring this share of the best gain.
_NEARLY = 0.8


class Score(NamedTuple):
    drop: float
    is_enough: bool


class Attempt(NamedTuple):
    names: list[str]
    # The share of the squared error that is left with them in float, if the sources add up.
    left: float


def attempts(sources: Sequence[Source]) -> list[Attempt]:
    """Ever longer lists of nodes. Each removes the largest error that the one before has left."""
    total, found = sum(source.error**2 for source in sources), [Attempt([], 1)]
    everything = {name for source in sources for name in source.names}
    for source in sorted((source for source in sources if source.error), key=lambda source: -source.error):
        before = found[-1]
        fewer, names = (list(dict.fromkeys((*before.names, *more))) for more in (source.fewer, source.names))
        # To round nothing at all is no advice, unless nothing less helps.
        if (before.names and len(names) > _MOST_NAMES) or (everything == {*names} and before.left < 1 - _NEARLY):
            break
        if len(before.names) < len(fewer) < len(names):
            found.append(Attempt(fewer, before.left))
        if len(before.names) < len(names):
            found.append(Attempt(names, sum(one.error**2 for one in sources if not {*one.names} <= {*names}) / total))
    return found[1:]


def find_remedy(
    ladder: Sequence[Attempt], before: float, allowed: float, run: Callable[[list[str]], Score], budget: Budget
) -> tuple[list[str], Score] | None:
    """The shortest list that is enough, or else the best few. None if the time allows no run.

    A search by halves, which starts where a drop that follows the squared error would be within `allowed`.
    """
    scores: dict[int, Score] = {}
    low, high, slowest = 0, len(ladder) - 1, 0.0
    place = next((at for at, one in enumerate(ladder) if one.left * before <= allowed), None)
    place = _knee(ladder) if place is None else place
    with suppress(OutOfTimeError):
        while low <= high and budget.seconds_left() > slowest:
            started = budget.clock()
            scores[place] = run(ladder[place].names)
            slowest = max(slowest, budget.clock() - started)
            low, high = (low, place - 1) if scores[place].is_enough else (place + 1, high)
            place = (low + high) // 2
    if not scores:
        return None
    gain = before - min(score.drop for score in scores.values())
    enough = [at for at, score in scores.items() if score.is_enough]
    best = min(enough or [at for at, score in scores.items() if before - score.drop >= min(gain, _NEARLY * gain)])
    return ladder[best].names, scores[best]


def _knee(ladder: Sequence[Attempt]) -> int:
    """The first attempt that is expected to bring most of what the last one does."""
    return next(at for at, one in enumerate(ladder) if 1 - one.left >= _NEARLY * (1 - ladder[-1].left))
