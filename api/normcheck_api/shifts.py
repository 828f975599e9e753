"""Find where a series moved to a new level and stayed there, and say what changed at that run.

With few runs, the noise is taken to be near 16%, the spread between processes on a shared machine. Each level is held
against the last marked one, so slow creep adds up.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from operator import attrgetter
from statistics import median
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from normcheck.reports.metrics import amount
from normcheck.schema.service import MetricSummary
from normcheck_api.history import FACTS, Change, Fact, Point, RunStamp, Shift, by_name

_Values: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class _Measure:
    """One figure of the points, and how its levels are told apart."""

    name: str
    read: Callable[[Point], float | None]
    # Smaller values count as this one.
    least: float
    # Puts values on the scale on which noise is the same at every level.
    scale: Callable[[_Values], _Values]
    # A level is worth a mark when it lies this far on that scale from the last marked one.
    smallest: float
    # Gives the standard deviation from run to run, from the steps between neighbours on that scale.
    noise: Callable[[_Values], float]
    # One of the points' `metrics`, if that is the figure.
    metric: MetricSummary | None = None


@dataclass
class _Level:
    points: list[Point]
    value: float
    # As it began.
    changed: list[Fact]


# The smallest shifts: factors of latency and of error, and a share of a metric's range or, if it has none, its value.
_LATENCY_FACTOR, _ERROR_FACTOR, _METRIC_SHARE = 1.05, 2, 0.001
# What each figure of speed is called, and its unit.
_SPEEDS = {
    "latency": ("Latency", " ms"),
    "first_token_ms": ("The time to the first token", " ms"),
    "tokens_per_s": ("Speed", " tokens/s"),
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
    """Find the shifts of each branch apart, since a pull request's level is no shift of its base."""
    branches: dict[str | None, list[Point]] = {}
    for point in points:
        branches.setdefault(point.branch, []).append(point)
    found = [shift for own in branches.values() for measure in _measures(own) for shift in _shifts(own, measure)]
    order = {point.run_id: place for place, point in enumerate(points)}
    return sorted(found, key=lambda shift: order[shift.run_id])


def error_growth(shifts: Sequence[Shift], points: Sequence[Point]) -> float | None:
    """Give the last point's level of error over its branch's lowest, if that is growth and the runs still pass."""
    counted = _counted(points)
    if not counted or counted[-1].outcome == "mismatch":
        return None
    own = (shift for shift in shifts if shift.branch == counted[-1].branch)
    of_error = [shift for shift in own if shift.metric == "error" and shift.drop is None]
    if not of_error:
        return None
    growth = of_error[-1].after / min(shift.before for shift in of_error)
    return growth if growth >= _ERROR_FACTOR else None


def _measures(points: Sequence[Point]) -> Iterator[_Measure]:
    # A generation's latency is its time per token, so a shift of that would be told twice.
    generates = any(point.tokens_per_s for point in points)
    speeds = {name: name for name in ("tokens_per_s", "first_token_ms")} if generates else {"latency": "p50_ms"}
    for name, column in speeds.items():
        yield _Measure(name, attrgetter(column), 1e-6, np.log, math.log(_LATENCY_FACTOR), _machine_noise)
    # The least is one rounding of a float32.
    yield _Measure("error", attrgetter("l2_rel"), 2**-24, np.log, math.log(_ERROR_FACTOR), _machine_noise)
    for metric in by_name(metric for point in points for metric in point.metrics).values():
        yield _metric_measure(metric, points)


def _metric_measure(metric: MetricSummary, points: Sequence[Point]) -> _Measure:
    values = {point.run_id: own.value for point in points if (own := by_name(point.metrics).get(metric.name))}
    size = 1 if metric.bounded else max(median(map(abs, values.values())), 1 / _LARGEST)
    return _Measure(
        metric.name,
        read=lambda point: values.get(point.run_id),
        least=-_LARGEST,
        scale=lambda found: np.clip(found / size, -_LARGEST, _LARGEST),
        smallest=_METRIC_SHARE,
        noise=_metric_noise,
        metric=metric,
    )


def _counted(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if point.outcome in _COUNTED and not point.suspect]


def _shifts(points: Sequence[Point], measure: _Measure) -> Iterator[Shift]:
    levels = _levels([point for point in _counted(points) if measure.read(point) is not None], measure)
    # Each is held against the last marked level, not its neighbour, so that small steps add up.
    marked = levels[:1]
    for level in levels[1:]:
        # A step of exactly the smallest size, such as one sample in a thousand, may be rounded to a little less.
        if np.ptp(measure.scale(np.array([level.value, marked[-1].value]))) >= measure.smallest * (1 - 1e-9):
            marked.append(level)
        else:
            marked[-1].points += level.points
    for old, new in pairwise(marked):
        last, first, rose = old.points[-1], new.points[0], new.value > old.value
        changes = [Change(what=fact, before=getattr(last, fact), after=getattr(first, fact)) for fact in new.changed]
        # A later failure, or one among passes, has another cause.
        tolerated = 2 * sum(point.outcome == "mismatch" for point in new.points[:_SHORTEST]) < _SHORTEST
        verb, drop = "rose" if rose else "fell", None
        if metric := measure.metric:
            moved = f"{metric.name} {verb} from {amount(metric, old.value)} to {amount(metric, new.value)}"
            drop = old.value - new.value if metric.higher_is_better else new.value - old.value
        else:
            words, note = _SPEEDS.get(measure.name, ("Error", ", still within tolerance" * (rose and tolerated)))
            moved = f"{words} {verb} from {old.value:.3g} to {new.value:.3g}{note}"
        cause = f"Changed: {', '.join(map(_in_words, changes))}" if changes else "Nothing that is recorded changed"
        yield Shift(
            **first.model_dump(include=set(RunStamp.model_fields)),
            metric=measure.name,
            before=old.value,
            after=new.value,
            ratio=None if metric else new.value / old.value,
            drop=drop,
            within_tolerance=tolerated,
            changes=changes,
            message=f"{moved}. {cause}.",
        )


def _levels(points: list[Point], measure: _Measure) -> list[_Level]:
    while len(points) >= 2 * _SHORTEST:
        values = np.clip(np.array(list(map(measure.read, points)), float), measure.least, _LARGEST)
        changed = np.array([_changes_of(fact, points) for fact in FACTS])
        levels = [
            _Level(points[start:end], median(values[start:end].tolist()), list(compress(FACTS, changed[:, start])))
            for start, end in pairwise(_edges(measure.scale(values), changed, measure))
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


def _edges(values: _Values, changed: NDArray[np.bool_], measure: _Measure) -> list[int]:
    """Where each level begins, and the end: the split with the least squared error plus a price for each shift."""
    # Differences of neighbours do not see the levels.
    count, noise = len(values), measure.noise(np.abs(np.diff(values)) / math.sqrt(2))
    # A median of five keeps a step, and is unmoved by one or two outliers.
    middles = np.minimum(np.maximum(np.arange(count), 2), count - 3)
    usual = np.sort(values[middles[:, None] + np.arange(-2, 3)])[:, 2]
    tamed = np.where(np.abs(values - usual) > 3 * noise, usual, values)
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


def _machine_noise(steps: _Values) -> float:
    # The median of a normal variable's size is 0.6745 standard deviations. Beyond 4 lie shifts and outliers.
    return _pooled(steps[steps <= 4 * max(median(steps.tolist()) / 0.6745, 0.02)], _USUAL_NOISE)


def _metric_noise(steps: _Values) -> float:
    """Estimate the noise of a metric. On the same samples it has none, until retraining or a device brings some.

    So no usual noise can be assumed. Twice the series' own stands in, which keeps a few lucky runs from making a shift.
    """
    # Most steps may be 0 while a few samples flicker, so the median would take all of that for outliers.
    ordinary = steps[steps <= 4 * max(float(np.quantile(steps, 0.8, method="lower")), _METRIC_SHARE)]
    return _pooled(ordinary, max(2 * median(steps.tolist()) / 0.6745, _METRIC_SHARE / 10))


def _pooled(steps: _Values, usual: float) -> float:
    return math.sqrt((float(steps @ steps) + _USUAL_WEIGHT * usual**2) / (len(steps) + _USUAL_WEIGHT))
