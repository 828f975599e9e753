"""Find where a series moved to a new level and stayed there, and say what changed at that run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import attrgetter
from statistics import median

import numpy as np
from numpy.typing import NDArray

from normcheck_api.history import FACTS, Change, Fact, Metric, Point, RunStamp, Shift


@dataclass(frozen=True)
class _Measure:
    column: str
    unit: str
    # Smaller values count as this one.
    least: float
    # A level is worth a mark when it differs by this factor from the last marked one.
    factor: float


@dataclass
class _Level:
    points: list[Point]
    value: float
    # As it began.
    changed: list[Fact]


_MEASURES: dict[Metric, _Measure] = {
    "latency": _Measure("p50_ms", " ms", least=1e-6, factor=1.05),
    "error": _Measure("l2_rel", "", least=2**-24, factor=2),  # one rounding of a float32
}
# Other outcomes were measured on another device, or not to the end.
_COUNTED = ("pass", "measured", "mismatch", "slower", "inconclusive")
# Runs that a level must last: where something changed as it began, and where nothing did.
_SHORTEST, _LASTING = 3, 5
# A few runs can agree by luck, so the noise of a shared machine counts as this many more observations.
_USUAL_NOISE, _USUAL_WEIGHT = 0.16, 2
# The price of a shift, in variances, beside that of choosing its place.
_PRICE = 9
# Larger values count as this one, so that every ratio is finite.
_LARGEST = 1e100


def find_shifts(points: Sequence[Point]) -> list[Shift]:
    found = [shift for metric in _MEASURES for shift in _shifts(points, metric)]
    order = {point.run_id: place for place, point in enumerate(points)}
    return sorted(found, key=lambda shift: order[shift.run_id])


def error_growth(shifts: Sequence[Shift]) -> float | None:
    """Give the present level of error over the lowest earlier one, if that is growth and the runs still pass."""
    of_error = [shift for shift in shifts if shift.metric == "error"]
    if not (of_error and of_error[-1].within_tolerance):
        return None
    growth = of_error[-1].after / min(shift.before for shift in of_error)
    return growth if growth >= _MEASURES["error"].factor else None


def _shifts(points: Sequence[Point], metric: Metric) -> Iterator[Shift]:
    measure = _MEASURES[metric]
    counted = (point for point in points if point.outcome in _COUNTED and not point.suspect)
    levels = _levels([point for point in counted if getattr(point, measure.column) is not None], measure)
    # Each is held against the last marked level, not its neighbour, so that small steps add up.
    marked = levels[:1]
    for level in levels[1:]:
        if max(level.value / marked[-1].value, marked[-1].value / level.value) >= measure.factor:
            marked.append(level)
        else:
            marked[-1].points += level.points
    for old, new in pairwise(marked):
        last, first, rose = old.points[-1], new.points[0], new.value > old.value
        changes = [Change(what=fact, before=getattr(last, fact), after=getattr(first, fact)) for fact in new.changed]
        tolerated = all(point.outcome != "mismatch" for point in new.points)
        moved = f"{'rose' if rose else 'fell'} from {old.value:.3g} to {new.value:.3g}{measure.unit}"
        still = ", still within tolerance" if metric == "error" and rose and tolerated else ""
        cause = f"Changed: {', '.join(map(_in_words, changes))}" if changes else "Nothing that is recorded changed"
        yield Shift(
            **first.model_dump(include=set(RunStamp.model_fields)),
            metric=metric,
            before=old.value,
            after=new.value,
            ratio=new.value / old.value,
            within_tolerance=tolerated,
            changes=changes,
            message=f"{metric.capitalize()} {moved}{still}. {cause}.",
        )


def _levels(points: list[Point], measure: _Measure) -> list[_Level]:
    while len(points) >= 2 * _SHORTEST:
        values = np.clip(list(map(attrgetter(measure.column), points)), measure.least, _LARGEST)
        changed = np.array([_changes_of(fact, points) for fact in FACTS])
        levels = [
            _Level(points[start:end], median(values[start:end].tolist()), list(compress(FACTS, changed[:, start])))
            for start, end in pairwise(_edges(np.log(values), changed))
        ]
        # The first level has no beginning, so its end stands in.
        explained = [bool(level.changed) for level in (levels[1:2] or levels) + levels[1:]]
        lasting = [x for x, known in zip(levels, explained, strict=True) if known or len(x.points) >= _LASTING]
        if len(lasting) == len(levels):
            return levels
        # Without a short spell of a busy machine, the runs on both sides of it may be one level.
        points = [point for level in lasting for point in level.points]
    return []


def _changes_of(fact: Fact, points: Sequence[Point]) -> list[bool]:
    """Tell at which points a fact changed. Machines of a pool that take turns are no change."""
    values, near = list(map(attrgetter(fact), points)), _LASTING
    if len(set(values)) == 1:
        return [False] * len(values)
    return [False] + [
        old != new and (new not in values[max(at - near, 0) : at] or old not in values[at : at + near])
        for at, (old, new) in enumerate(pairwise(values), 1)
    ]


def _in_words(change: Change) -> str:
    before, after = (
        (value or "none")[: 12 if change.what == "model" else None] for value in (change.before, change.after)
    )
    return f"{change.what} from {before} to {after}"


def _edges(logs: NDArray[np.float64], changed: NDArray[np.bool_]) -> list[int]:
    """Where each level begins, and the end: the split with the least squared error plus a price for each shift."""
    count, noise = len(logs), _noise(logs)
    # A median of five keeps a step, and is unmoved by one or two outliers.
    middles = np.minimum(np.maximum(np.arange(count), 2), count - 3)
    usual = np.sort(logs[middles[:, None] + np.arange(-2, 3)])[:, 2]
    tamed = np.where(np.abs(logs - usual) > 3 * noise, usual, logs)
    sums = np.concatenate([[0], np.cumsum((tamed - tamed.mean()) / noise)])
    # A shift is likelier where a fact changed, the more so the rarer that is. This also settles its exact place.
    odds = 1 / count + (changed / np.maximum(changed.sum(axis=1, keepdims=True), 1)).max(axis=0)
    # The cost of the best split up to each point, with the price of a new level there.
    opening, start_of = np.full(count + 1, math.inf), [0] * (count + 1)
    opening[0], prices = 0, [*(_PRICE - 2 * np.log(odds)).tolist(), 0]
    weights = 1 / np.arange(count, _SHORTEST - 1, -1)
    for end in range(_SHORTEST, count + 1):
        starts = end - _SHORTEST + 1
        costs = opening[:starts] - np.square(sums[end] - sums[:starts]) * weights[-starts:]
        start_of[end] = start = int(costs.argmin())
        opening[end] = costs[start] + prices[end]
    edges = [count]
    while edges[0]:
        edges.insert(0, start_of[edges[0]])
    return edges


def _noise(logs: NDArray[np.float64]) -> float:
    """Estimate the standard deviation from run to run.

    It uses differences of neighbours, which do not see the levels.
    """
    steps = np.abs(np.diff(logs)) / math.sqrt(2)
    # The median of a normal variable's size is 0.6745 standard deviations. Beyond 4 lie shifts and outliers.
    ordinary = steps[steps <= 4 * max(median(steps.tolist()) / 0.6745, 0.02)]
    return math.sqrt((float(ordinary @ ordinary) + _USUAL_WEIGHT * _USUAL_NOISE**2) / (len(ordinary) + _USUAL_WEIGHT))
