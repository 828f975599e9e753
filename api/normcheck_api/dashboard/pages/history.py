"""One model's metrics, latency and error over commits, with a line for each series."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from normcheck.reports.metrics import amount
from normcheck.schema.service import MetricSummary
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.accuracy_charts import drawn, metric_axis
from normcheck_api.dashboard.charts import SERIES_COLOURS, SERIES_SYMBOLS, ErrorScale, Json, figure, text, title
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.switch import TheProject
from normcheck_api.history import History, Point, RunStamp, Shift, by_name
from normcheck_api.routes import TheService
from normcheck_api.store import matrix, overview, series

router = APIRouter(route_class=PageRoute)
_MOST_TICKS, _MOST_NOTES = 12, 6


@router.get("/ui/history")
def history_page(
    request: Request,
    service: TheService,
    project: TheProject,
    name: str = "",
    branch: str = "",
    target: str = "",
    series_id: Annotated[str, Query(alias="series")] = "",
    runs: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    tag = unless_unchanged(request, service)
    with service.database.snapshot() as database:
        known = series.page(database, name=name, limit=500, within=[project]).series if name else []
        waiting = [each for each in known if target in ("", each.target) and series_id in ("", each.id)]
        histories: list[History] = []
        # The series that began last come first: old hardware and old inputs are the first to be left out.
        while waiting and len(histories) < len(SERIES_COLOURS):
            history = series.history(database, waiting.pop().id, branch or None, limit=runs)
            histories += [history] if history and history.points else []
        choices = overview.choices(database, project)
        models = [] if name else sorted({cell.name for cell in matrix.cells(database, None, [], project).finished})
    named = _named(sorted(histories, key=lambda history: history.target))
    shifts = [(label, shift) for label, history in named.items() for shift in history.shifts]
    return render(
        request,
        "history.html",
        tag=tag,
        filters={"name": name, "branch": branch, "target": target, "runs": runs},
        choices=choices,
        models=models,
        targets=sorted({(each.target, each.target) for each in known}),
        histories=named,
        others=waiting,
        shifts=sorted(shifts, key=lambda pair: pair[1].finished_at, reverse=True),
        timeline=Timeline(named),
        since=_since,
    )


def _since(history: History) -> Point:
    """Find the first of the latest runs that all ended alike."""
    *_, first = takewhile(lambda point: point.outcome == history.points[-1].outcome, reversed(history.points))
    return first


def _named(histories: list[History]) -> dict[str, History]:
    """Name each history by its target, with whatever else tells two series apart."""
    named: dict[str, History] = {}
    seen: Counter[str] = Counter()
    for history in histories:
        alike = [other for other in histories if other.target == history.target]
        parts = [history.target]
        parts += [history.hardware] if len({other.hardware for other in alike}) > 1 else []
        parts += [history.inputs] if len({other.inputs for other in alike}) > 1 else []
        seen[name := " · ".join(parts)] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = history
    return named


class Timeline:
    """The places of runs along a history chart.

    Runs of one commit share a place, whichever job or target they belong to. Commits are in the store's order.
    """

    def __init__(self, histories: Mapping[str, History]) -> None:
        self._histories = histories
        self.metrics = by_name(one for each in histories.values() for point in each.points for one in point.metrics)
        self.generates = any(point.first_token_ms for each in histories.values() for point in each.points)
        self._places: dict[str, int] = {}
        self._ticks: list[str] = []
        for point in sorted((p for each in histories.values() for p in each.points), key=attrgetter("commit_order")):
            if (key := point.commit or point.job_id) not in self._places:
                self._places[key] = len(self._places)
                self._ticks.append(text(wording.short(point.commit), 14) or f"{point.finished_at:%b %d %H:%M}")

    def latency(self) -> Json | None:
        values = [point.p50_ms for each in self._histories.values() for point in each.points if point.p50_ms]
        if not values:
            return None
        data = []
        for points, line in self._lines(lambda point: point.p50_ms):
            # The band from p50 to p90, as one stroke for each point: it may be missing at any of them.
            above = [p.p90_ms - p.p50_ms if p.p50_ms and p.p90_ms else None for p in points]
            colour = line["line"]["color"]
            spread = {"array": above, "arrayminus": [0] * len(points), "color": f"{colour}/35", "width": 0}
            tips = [f"p50 {wording.milliseconds(p.p50_ms)}, p90 {wording.milliseconds(p.p90_ms)}" for p in points]
            thickness = {"thickness": 7 if len(self._places) < 60 else 3}
            data.append(line | {"error_y": spread | thickness, "text": tips})
        wide = max(values) > 12 * min(values)
        y = {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if wide else {"rangemode": "tozero"}
        return self._figure(data, title("ms") | y, self._shifts("latency"))

    def speed(self, name: str) -> Json:
        """A generation's `tokens_per_s` or `first_token_ms`."""
        unit = "ms" if name.endswith("ms") else "tokens/s"
        data = [
            line | {"text": [f"{wording.figure(getattr(point, name))} {unit}" for point in points]}
            for points, line in self._lines(attrgetter(name))
        ]
        return self._figure(data, title(unit) | {"rangemode": "tozero"}, self._shifts(name))

    def error(self) -> Json | None:
        values = [point.l2_rel for each in self._histories.values() for point in each.points]
        if all(value is None for value in values):
            return None
        scale = ErrorScale(values)
        data = [
            line | {"text": [f"l2_rel {wording.figure(point.l2_rel)}" for point in points]}
            for points, line in self._lines(lambda point: scale.place(point.l2_rel))
        ]
        return self._figure(data, scale.axis("l2_rel"), self._shifts("error"))

    def metric(self, metric: MetricSummary) -> Json:
        def value(point: Point) -> float | None:
            own = by_name(point.metrics).get(metric.name)
            return own.value if own else None

        def place(point: Point) -> float | None:
            return None if (own := value(point)) is None else drawn(metric, own)

        data = [
            line | {"text": [f"{text(metric.name)} {amount(metric, value(point))}" for point in points]}
            for points, line in self._lines(place)
        ]
        return self._figure(data, metric_axis(metric), self._shifts(metric.name))

    def _shifts(self, name: str) -> list[Shift]:
        return [shift for each in self._histories.values() for shift in each.shifts if shift.metric == name]

    def _place(self, stamp: RunStamp) -> int:
        return self._places[stamp.commit or stamp.job_id]

    def _lines(self, value: Callable[[Point], float | None]) -> Iterator[tuple[list[Point], Json]]:
        size = 7 if len(self._places) < 60 else 4
        styles = zip(SERIES_COLOURS, SERIES_SYMBOLS, strict=True)
        for (name, history), (colour, symbol) in zip(self._histories.items(), styles, strict=False):
            points = sorted(history.points, key=self._place)
            good = [point.outcome in ("pass", "measured") for point in points]
            marker = {
                "color": [colour if each else "--fail" for each in good],
                "symbol": [symbol if each else "x" for each in good],
                "size": [size if each else 11 for each in good],
                "opacity": 1,
                "line": {"width": [int(each) for each in good], "color": colour},
            }
            yield (
                points,
                {
                    "name": text(name),
                    "mode": "lines+markers",
                    "x": [self._place(point) for point in points],
                    "y": [value(point) for point in points],
                    "line": {"color": colour, "width": 1.8},
                    "marker": {"color": colour, "symbol": symbol, "size": size} if all(good) else marker,
                    "customdata": [point.run_id for point in points],
                    "hovertext": [self._ticks[self._place(point)] + f": {point.outcome}" for point in points],
                    "hovertemplate": "%{fullData.name}<br>%{hovertext}<br>%{text}<extra></extra>",
                },
            )

    def _figure(self, data: list[Json], y: Json, shifts: list[Shift]) -> Json:
        changed: dict[int, set[str]] = {}
        for shift in shifts:
            changed.setdefault(self._place(shift), set()).update(change.what for change in shift.changes)
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        style = {"line": {"color": "--warn", "width": 1.5, "dash": "dot"}}
        notes, noted_at = [], math.inf
        for place in sorted(changed, reverse=True):
            if noted_at - place > len(self._places) / _MOST_NOTES:
                words = " and ".join(sorted(changed[place])) + " changed" if changed[place] else "shift"
                noted_at = place
                at = {"x": place, "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
                notes.append(at | {"text": words, "font": {"color": "--warn", "size": 11}})
        places = list(range(len(self._ticks) - 1, -1, -math.ceil(len(self._ticks) / _MOST_TICKS)))
        x = {"tickvals": places, "ticktext": [self._ticks[place] for place in places], "showgrid": False}
        return figure(
            data,
            x | {"range": [-0.6, len(self._ticks) - 0.4]},
            y,
            shapes=[line | style | {"x0": place, "x1": place} for place in changed],
            annotations=notes,
            # The same in all charts, so that commits line up.
            margin={"l": 84 if self.metrics else 66, "r": 30, "t": 24, "b": 8},
        )
