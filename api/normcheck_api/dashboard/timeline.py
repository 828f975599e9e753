"""History's charts. They share one axis of commits, on which a branch stands apart from its base."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from normcheck.reports.metrics import amount
from normcheck.schema.service import MetricSummary
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.accuracy_charts import drawn, metric_axis
from normcheck_api.dashboard.charts import (
    SERIES_COLOURS,
    SERIES_SYMBOLS,
    ErrorScale,
    Json,
    figure,
    labels,
    text,
    title,
    tooltip,
)
from normcheck_api.history import History, Point, Shift, by_name, series_target_of
from normcheck_api.store.states import Ended

_MOST_TICKS, _MOST_NOTES = 12, 6
_ROW_PIXELS = 38
# A run's colour and symbol. Those of no other standing left the question open.
_MARKS = {
    "pass": ("--pass", "circle"),
    "measured": ("--accent", "circle-open"),
    "mismatch": ("--fail", "x"),
    "slower": ("--fail", "triangle-up"),
    "crash": ("--fail", "star"),
    "timeout": ("--fail", "hourglass"),
    "unsupported": ("--fail", "square"),
    "fallback": ("--fail", "triangle-down"),
    "suspect": ("--warn", "triangle-up-open"),
}
_OPEN = ("--warn", "diamond-open")


class Strand(NamedTuple):
    """What one branch has of a model. A series has the same name in a branch and in its base."""

    branch: str
    runs: list[Ended]
    histories: Mapping[str, History]


class _Line(NamedTuple):
    trace: Json
    # None where the line breaks.
    points: list[Point | None]


class Timeline:
    """The places of runs along the charts. The first strand is the page's own, and a second is its base.

    Runs of one commit share a place, whichever job or target they belong to. Commits are in the store's order.
    """

    def __init__(self, strands: Sequence[Strand], most: int, head: Ended) -> None:
        """`head` is a run of the model's newest commit on the page's branch, on any target."""
        self._strands, self._head = strands, head
        commits = {(run.place, strand.branch): run for strand in strands for run in strand.runs}
        kept = [key for strand in strands for key in sorted(one for one in commits if one[1] == strand.branch)[-most:]]
        places = {key: place for place, key in enumerate(sorted(kept))}
        keys = {run.id: (run.place, strand.branch) for strand in strands for run in strand.runs}
        self._places = {run_id: places[key] for run_id, key in keys.items() if key in places}
        self._runs = {run.id: run for strand in strands for run in strand.runs}
        self._names = [wording.commit_of(commits[key]) for key in places]
        self._points = [p for strand in strands for each in strand.histories.values() for p in self.shown(each)]
        self.metrics = by_name(metric for point in self._points for metric in point.metrics)
        self.generates = any(point.first_token_ms for point in self._points)
        self.base = strands[1].branch if len(strands) > 1 else None

    def shown(self, history: History) -> list[Point]:
        return [point for point in history.points if point.run_id in self._places]

    def is_current(self, history: History) -> bool:
        """Tell whether a series is still run. It is not if its target is not, or has since measured only others."""
        last = self._runs.get(history.points[-1].run_id)
        own = [run for run in self._strands[0].runs if series_target_of(run.target) == history.target]
        measured = [run for run in own if run.outcome in ("pass", "measured", "mismatch", "slower")]
        return bool(last and not last.is_behind(max(measured, default=last)) and not max(own).is_behind(self._head))

    def shifts(self) -> list[tuple[str, Shift]]:
        """List the shifts of the page's own branch with their series' names, the newest first."""
        found = ((name, shift) for name, each in self._strands[0].histories.items() for shift in each.shifts)
        return sorted((x for x in found if x[1].run_id in self._places), key=lambda x: -self._places[x[1].run_id])

    def outcomes(self) -> Json:
        """Draw a mark for every run, whether or not it measured anything, in a row for each target and branch."""
        rows: dict[tuple[str, str], dict[int, list[Ended]]] = defaultdict(lambda: defaultdict(list))
        for strand in self._strands:
            for run in sorted(run for run in strand.runs if run.id in self._places):
                rows[run.target, strand.branch][self._places[run.id]].append(run)
        data, notes = [], []
        for y, (target, branch) in enumerate(sorted(rows, key=lambda row: row[0])):
            # The runs of one commit stand side by side.
            marks = [
                (x + (n - (len(alike) - 1) / 2) * min(0.25, 0.8 / len(alike)), run)
                for x, alike in rows[target, branch].items()
                for n, run in enumerate(alike)
            ]
            colours, symbols = zip(*(_mark(run) for _, run in marks), strict=True)
            name = f"{target} on {branch}" if self.base else target
            said = ((self._names[round(x)], _outcome(run)) for x, run in marks)
            data.append(
                {
                    "name": text(name),
                    "mode": "markers",
                    "x": [x for x, _ in marks],
                    "y": [y] * len(marks),
                    "marker": {"color": colours, "symbol": symbols, "size": self._size + 4, "opacity": 1},
                    "customdata": [run.id for _, run in marks],
                    "hovertext": [tooltip(name, f"{commit}: {outcome}") for commit, outcome in said],
                }
            )
            at = {"x": 0, "xref": "paper", "xanchor": "left", "y": y, "yshift": 16, "showarrow": False}
            notes.append(at | {"text": text(name, 90)})
        y_axis = {"tickvals": list(range(len(rows))), "showticklabels": False, "range": [len(rows) - 0.6, -0.7]}
        made = self._figure(data, y_axis, None)
        made["layout"] |= {"annotations": notes, "height": len(rows) * _ROW_PIXELS + 80}
        return made

    def latency(self) -> Json | None:
        values = [point.p50_ms for point in self._points if point.p50_ms]
        if not values:
            return None
        data = []
        for trace, points in self._lines(
            attrgetter("p50_ms"),
            lambda p: f"p50 {wording.milliseconds(p.p50_ms)}, p90 {wording.milliseconds(p.p90_ms)}",
        ):
            # The band from p50 to p90, as one stroke for each point: it may be missing at any of them.
            above = [p.p90_ms - p.p50_ms if p and p.p50_ms and p.p90_ms else None for p in points]
            colour = trace["line"]["color"]
            spread = {"array": above, "arrayminus": [0] * len(points), "color": f"{colour}/35", "width": 0}
            data.append(trace | {"error_y": spread | {"thickness": self._size}})
        wide = max(values) > 12 * min(values)
        y = {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if wide else {"rangemode": "tozero"}
        return self._figure(data, title("ms") | y, "latency")

    def speed(self, name: str) -> Json:
        """A generation's `tokens_per_s` or `first_token_ms`."""
        unit = "ms" if name.endswith("ms") else "tokens/s"
        lines = self._lines(attrgetter(name), lambda point: f"{wording.figure(getattr(point, name))} {unit}")
        return self._figure([line.trace for line in lines], title(unit) | {"rangemode": "tozero"}, name)

    def error(self) -> Json | None:
        ended = [self._runs[point.run_id] for point in self._points]
        values = [math.nan if run.nonfinite else run.l2_rel for run in ended]
        if all(value is None for value in values):
            return None
        scale = ErrorScale(values)
        places = {run.id: scale.place(value) for run, value in zip(ended, values, strict=True)}
        lines = self._lines(lambda p: places[p.run_id], lambda p: f"l2_rel {wording.error(self._runs[p.run_id])}")
        return self._figure([line.trace for line in lines], scale.axis("l2_rel"), "error")

    def metric(self, metric: MetricSummary) -> Json:
        def value(point: Point) -> float | None:
            own = by_name(point.metrics).get(metric.name)
            return own.value if own else None

        def place(point: Point) -> float | None:
            return None if (own := value(point)) is None else drawn(metric, own)

        lines = self._lines(place, lambda point: f"{text(metric.name)} {amount(metric, value(point))}")
        return self._figure([line.trace for line in lines], metric_axis(metric), metric.name)

    @property
    def _size(self) -> int:
        return 7 if len(self._names) < 60 else 4

    def _lines(self, value: Callable[[Point], float | None], tip: Callable[[Point], str]) -> Iterator[_Line]:
        styles = dict(zip(self._strands[0].histories, zip(SERIES_COLOURS, SERIES_SYMBOLS, strict=True), strict=False))
        for strand in self._strands:
            look = {"opacity": 0.45} if strand.branch == self.base else {}
            for name, history in strand.histories.items():
                places, points = self._with_breaks(strand, history)
                colour, symbol = styles[name]
                ended = [point and self._runs[point.run_id] for point in points]
                odd = [run and wording.trusted(run) not in ("pass", "measured") and _mark(run) for run in ended]
                marker: Json = {"color": colour, "symbol": symbol, "size": self._size}
                if any(odd):
                    marker = {
                        "color": [mark[0] if mark else colour for mark in odd],
                        "symbol": [mark[1] if mark else symbol for mark in odd],
                        "size": [11 if mark else self._size for mark in odd],
                        "opacity": 1,
                        "line": {"width": [int(not mark or "open" in mark[1]) for mark in odd], "color": colour},
                    }
                said = (run and _outcome(run) for run in ended)
                trace = {
                    "name": text(f"{name} on {strand.branch}"),
                    "mode": "lines+markers",
                    "x": places,
                    "y": [point and value(point) for point in points],
                    "line": {"color": colour, "width": 1.8, "dash": "dash" if look else "solid"},
                    "marker": marker,
                    "customdata": [point and point.run_id for point in points],
                    "text": [point and tip(point) for point in points],
                    "hovertext": [f"{text(self._names[x])}: {words}" for x, words in zip(places, said, strict=True)],
                    "hovertemplate": "%{fullData.name}<br>%{hovertext}<br>%{text}<extra></extra>",
                }
                yield _Line(trace | look, points)

    def _with_breaks(self, strand: Strand, history: History) -> tuple[list[int], list[Point | None]]:
        """Give a series' places and points. It breaks at a commit where a run of its target ended too early for one."""
        steps: list[tuple[int, Point | None]] = [(self._places[p.run_id], p) for p in self.shown(history)]
        troubled = (run for run in strand.runs if run.outcome not in ("pass", "measured") and run.id in self._places)
        breaks = {self._places[run.id] for run in troubled if series_target_of(run.target) == history.target}
        steps += [(place, None) for place in breaks - {place for place, _ in steps}]
        steps.sort(key=lambda step: step[0])
        return [place for place, _ in steps], [point for _, point in steps]

    def _figure(self, data: list[Json], y: Json, shifted: str | None) -> Json:
        """Make a chart, with the shifts of the figure that `shifted` names."""
        changed: dict[int, set[str]] = {}
        for shift in (shift for _, shift in self.shifts() if shift.metric == shifted):
            changed.setdefault(self._places[shift.run_id], set()).update(change.what for change in shift.changes)
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        style = {"line": {"color": "--warn", "width": 1.5, "dash": "dot"}}
        notes, noted_at, count = [], math.inf, len(self._names)
        for place in sorted(changed, reverse=True):
            if noted_at - place > count / _MOST_NOTES:
                words = " and ".join(sorted(changed[place])) + " changed" if changed[place] else "shift"
                noted_at = place
                at = {"x": place, "y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
                notes.append(at | {"text": words, "font": {"color": "--warn", "size": 11}})
        places = list(range(count - 1, -1, -math.ceil(count / _MOST_TICKS)))
        x = {"tickvals": places, "ticktext": labels([self._names[at] for at in places], 18), "showgrid": False}
        return figure(
            data,
            x | {"range": [-0.6, count - 0.4]},
            y,
            shapes=[line | style | {"x0": place, "x1": place} for place in changed],
            annotations=notes,
            # The same in all charts, so that commits line up.
            margin={"l": 84 if self.metrics else 66, "r": 30, "t": 24, "b": 8},
        )


def _outcome(run: Ended) -> str:
    return f"{run.outcome}, suspect" if run.suspect else run.outcome


def _mark(run: Ended) -> tuple[str, str]:
    return _MARKS.get(wording.trusted(run), _OPEN)
