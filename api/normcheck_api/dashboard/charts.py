"""Plotly figures as plain JSON. A colour is the name of a CSS variable, which the browser looks up for its theme."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from normcheck.schema.results import Comparison, Diagnosis, Latency, OutputResult, Run, SweepPoint
from normcheck_api.dashboard import wording

Json: TypeAlias = dict[str, Any]
SERIES_COLOURS = [f"--series-{number}" for number in range(10)]
# The style sheet's legend has the same, in the same order.
SERIES_SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star"]
SERIES_SYMBOLS += [f"{symbol}-open" for symbol in SERIES_SYMBOLS[:4]]
_MOST_NODES = 2000


def text(value: str, longest: int = 60) -> str:
    """Escape a label, since Plotly reads tags and entities in every one."""
    return html.escape(value if len(value) <= longest else wording.shortened([value], longest)[value], quote=False)


def labels(names: Sequence[str], longest: int) -> list[str]:
    """Do the same for labels that stand together, and must still differ."""
    short = wording.shortened(names, longest)
    return [html.escape(short[name], quote=False) for name in names]


def tooltip(*parts: str | None) -> str:
    return "<br>".join(text(part, 90) for part in parts if part)


def figure(data: list[Json], x: Json, y: Json, **layout: object) -> Json:
    return {"data": [{"hoverinfo": "text"} | trace for trace in data], "layout": {"xaxis": x, "yaxis": y, **layout}}


def title(words: str) -> Json:
    return {"title": {"text": words, "standoff": 10}}


def rule(axis: str, at: float, label: str, colour: str = "--muted", dash: str = "dash") -> Json:
    """A labelled line across the plot, at a value of `axis`."""
    other = "y" if axis == "x" else "x"
    ends = {f"{axis}0": at, f"{axis}1": at, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    words = {"text": label, "textposition": "end", "textangle": 0, "xanchor": "center", "yanchor": "bottom"}
    return {
        "type": "line",
        "line": {"color": colour, "width": 1.5, "dash": dash},
        "label": words | {"font": {"color": colour, "size": 11}},
        **ends,
    }


class ErrorScale:
    """A logarithmic scale of errors, with a row of its own for exact results, and one for NaN.

    Plotly's would drop them, as if they were missing.
    """

    def __init__(self, values: Iterable[float | None]) -> None:
        known = [value for value in values if value is not None]
        powers = [math.log10(value) for value in known if value > 0]
        low, high = math.floor(min(powers, default=-7)), math.floor(max(powers, default=-7)) + 1
        step = math.ceil((high - low) / 6)
        self._ticks = {power: f"1e{power}" if power else "1" for power in range(low, high + step, step)}
        self._zero = low - step
        self.top = max(self._ticks)
        if 0 in known:
            self._ticks[self._zero] = "exact"
        if any(map(math.isnan, known)):
            self.top += step
            self._ticks[self.top] = "NaN"

    def place(self, value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            return self.top
        return None if value is None else round(math.log10(value), 4) if value > 0 else self._zero

    def axis(self, words: str) -> Json:
        low = min(self._ticks)
        room = (self.top - low) * 0.08
        ticks = {"tickvals": list(self._ticks), "ticktext": list(self._ticks.values())}
        return title(words) | ticks | {"range": [low - room, self.top + room]}


def errors(output: OutputResult) -> Json:
    """Draw the histogram of an output's errors.

    Each power of ten is one step, so that a limit can be drawn among the bars.
    """
    filled = [each for each in output.histogram if each.count > 0]
    counts = {round(math.log10(each.up_to)): each.count for each in filled if each.up_to > 0}
    exact = sum(each.count for each in filled if each.up_to <= 0)
    limit = _limit_on_elements(output)
    powers = [*counts, *([math.ceil(math.log10(limit))] if limit else [])] or [0]
    low, high = min(powers) - 1, max(powers)
    step = math.ceil((high - low) / 7)
    ticks = {float(power): f"1e{power}" if power else "1" for power in range(low, high + 1, step)}
    bars = [(power - 0.5, count, f"1e{power - 1} to 1e{power}") for power, count in counts.items()]
    if exact:
        ticks[low - step * 1.0] = "exact"
        bars.append((low - step, exact, "exact"))
    beyond = math.log10(limit) if limit else math.inf
    if output.nonfinite_mismatches > 0:
        high += step
        ticks[high - 0.3] = "NaN or inf"
        bars.append((high - 0.3, output.nonfinite_mismatches, "NaN or infinity"))
        beyond = min(beyond, high - 0.3)
    trace = {
        "type": "bar",
        "x": [place for place, _, _ in bars],
        "y": [count for _, count, _ in bars],
        "width": 0.9,
        "hovertext": [tooltip(f"{count:,} elements", words) for _, count, words in bars],
        "marker": {"color": ["--fail" if place >= beyond else "--bar" for place, _, _ in bars]},
    }
    x = {"tickvals": list(ticks), "ticktext": list(ticks.values()), "range": [min(ticks) - 0.6, high + 0.4]}
    # Logarithmic, or the few wrong elements would vanish beside the many right ones.
    tallest = math.log10(max((count for _, count, _ in bars), default=1))
    y = {"type": "log", "dtick": max(1, tallest // 4), "range": [-0.3, tallest + 0.3]}
    shapes = [rule("x", math.log10(limit), "limit", "--fail")] if limit else []
    return figure([trace], title("absolute error") | x | {"showgrid": False}, title("elements") | y, shapes=shapes)


def _limit_on_elements(output: OutputResult) -> float | None:
    limits = output.limits
    scaled = limits["rel_max"] * (output.max_expected or 0) if "rel_max" in limits else None
    limit = min(filter(None, (limits.get("linf"), scaled)), default=None)
    return limit if limit and 0 < limit < math.inf else None


def latency(measured: Latency) -> Json:
    """Draw the histogram of a run's timed calls."""
    samples = np.clip(measured.samples_ms, 1e-9, 1e12)
    # A few stalls would squeeze all else into one bar.
    cut = np.percentile(samples, 99) * 1.02 if len(samples) >= 100 else samples.max()
    span = (samples.min() * 0.99, max(cut, samples.min() * 1.01))
    counts, edges = np.histogram(samples, bins=min(60, max(12, len(samples) // 4)), range=span)
    trace = {
        "type": "bar",
        "x": ((edges[:-1] + edges[1:]) / 2).tolist(),
        "y": counts.tolist(),
        "hovertext": [
            tooltip(f"{count:,} calls", f"from {wording.milliseconds(edge)}")
            for count, edge in zip(counts, edges, strict=False)
        ],
        "marker": {"color": "--bar"},
    }
    shapes, labelled_at = [], -math.inf
    for name, value in (("p50", measured.p50_ms), ("p90", measured.p90_ms), ("p99", measured.p99_ms)):
        if value is not None and value - labelled_at > (edges[-1] - edges[0]) * 0.07:
            shapes.append(rule("x", labelled_at := value, name, "--text"))
    beyond = len(samples) - int(counts.sum())
    words = "ms per call" + (f" ({beyond:,} slower, up to {wording.figure(samples.max())})" if beyond else "")
    room = (edges[-1] - edges[0]) * 0.06
    x = title(words) | {"showgrid": False, "range": [edges[0] - room, max(edges[-1], labelled_at) + room]}
    y = title("calls") | ({"dtick": 1} if counts.max() < 5 else {})
    return figure([trace], x, y, shapes=shapes, bargap=0.08)


def nodes(diagnosis: Diagnosis) -> Json:
    """Draw the error after each node, with the culprit marked."""
    blamed = set(diagnosis.nodes)
    stride = math.ceil(len(diagnosis.errors_by_node) / _MOST_NODES)
    shown = [(n, node) for n, node in enumerate(diagnosis.errors_by_node) if n % stride == 0 or node.node in blamed]
    scale = ErrorScale(node.l2_rel for _, node in shown)

    def trace(name: str, chosen: list[int], **style: object) -> Json:
        points = [shown[position] for position in chosen]
        return {
            "name": name,
            "mode": "markers",
            "x": [n for n, _ in points],
            "y": [scale.top if node.problem else scale.place(node.l2_rel) for _, node in points],
            "hovertext": [
                tooltip(node.node, node.operator, node.problem or f"l2_rel {wording.figure(node.l2_rel)}")
                for _, node in points
            ],
            **style,
        }

    culprits = [position for position, (_, node) in enumerate(shown) if node.node in blamed]
    broken = [position for position, (_, node) in enumerate(shown) if node.problem]
    dots = {"color": "--accent", "size": 7 if len(shown) < 80 else 3}
    data = [
        trace("node", list(range(len(shown))), mode="lines+markers", marker=dots, line={"color": "--accent"}),
        trace("culprit", culprits, marker={"color": "--fail", "size": 14, "symbol": "diamond"}),
        trace("no norm applies", broken, marker={"color": "--warn", "size": 10, "symbol": "x"}),
    ]
    notes = [
        {"x": x, "y": y, "text": f"culprit: {text(shown[culprits[0]][1].node, 30)}", "font": {"color": "--fail"}}
        | {"showarrow": False, "yshift": 20}
        for x, y in zip(data[1]["x"][:1], data[1]["y"][:1], strict=True)
        if y is not None
    ]
    named = shown[:: math.ceil(len(shown) / 12)]
    x = {"tickvals": [n for n, _ in named], "ticktext": labels([node.node for _, node in named], 16), "showgrid": False}
    return figure(data, title("nodes, in graph order") | x, scale.axis("l2_rel"), annotations=notes)


def sweep(points: list[SweepPoint]) -> Json:
    trace = {
        "mode": "lines+markers",
        "x": [point.p50_ms for point in points],
        "y": [point.items_per_second for point in points],
        "hovertext": [
            tooltip(
                f"batch {point.batch_size}",
                f"p50 {wording.milliseconds(point.p50_ms)}",
                f"{wording.figure(point.items_per_second)} items/s",
            )
            for point in points
        ],
        "marker": {"color": "--accent", "size": 8},
        "line": {"color": "--accent"},
    }
    return figure([trace], title("p50, ms") | {"rangemode": "tozero"}, title("items/s") | {"rangemode": "tozero"})


def paired(comparison: Comparison) -> Json:
    """Draw a comparison's interval against the margin, above the pairs that it comes from."""
    ratio, low, high = (100 * (each - 1) for each in (comparison.ratio, comparison.low, comparison.high))
    margin = 100 * comparison.margin
    colour = "--fail" if low > margin else "--pass" if high < margin else "--warn"
    interval = f"{wording.change(comparison.low)} to {wording.change(comparison.high)}"
    data: list[Json] = [
        {
            "mode": "markers",
            "x": [ratio],
            "y": [1],
            "error_x": {
                "array": [high - ratio],
                "arrayminus": [ratio - low],
                "color": colour,
                "thickness": 3,
                "width": 8,
            },
            "marker": {"color": colour, "size": 14, "symbol": "diamond"},
            "hovertext": [tooltip(wording.change(comparison.ratio), interval)],
        },
        {
            "mode": "markers",
            "x": [100 * (each - 1) for each in comparison.ratios],
            "y": [0] * len(comparison.ratios),
            "marker": {"color": "--accent", "size": 8, "opacity": 0.6},
            "hovertext": [f"pair {n}: {wording.change(each)}" for n, each in enumerate(comparison.ratios, 1)],
        },
    ]
    places = [0, margin, low, high, *data[1]["x"]]
    room = (max(places) - min(places)) * 0.12
    left, right = min(places) - room, max(places) + room
    too_slow = {"type": "rect", "x0": margin, "x1": right, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    # The two labels would overprint each other when the margin is a sliver of the axis.
    base = "base" if margin > (right - left) * 0.15 else ""
    shapes = [
        too_slow | {"fillcolor": "--fail-soft", "line": {"width": 0}},
        rule("x", 0, base, dash="solid"),
        rule("x", margin, f"margin {margin:g}%", "--fail"),
    ]
    x = title("candidate's latency against the base's") | {"ticksuffix": "%", "range": [left, right], "showgrid": False}
    y = {"tickvals": [0, 1], "ticktext": ["pairs", "interval"], "range": [-0.7, 1.7], "showgrid": False}
    return figure(data, x, y, shapes=shapes)


def spreads(targets: Sequence[str], sides: Mapping[str, Mapping[str, Run]]) -> Json | None:
    """Draw each side's calls on each target: the quartiles, with whiskers at 5 and 95 in a hundred."""
    data: list[Json] = []
    for (side, runs), colour in zip(sides.items(), ("--muted", "--accent"), strict=True):
        marks = {
            targets.index(target): np.percentile(run.latency.samples_ms, [5, 25, 50, 75, 95]).tolist()
            for target, run in runs.items()
            if run.latency and run.latency.samples_ms
        }
        if marks:
            columns = zip(*marks.values(), strict=True)
            box: Json = dict(zip(("lowerfence", "q1", "median", "q3", "upperfence"), columns, strict=True))
            style = {"name": side, "line": {"color": colour, "width": 1.5}, "hoverinfo": "x+name", "offsetgroup": side}
            data.append({"type": "box", "orientation": "h", "y": list(marks), **box, **style})
    y = {
        "tickvals": list(range(len(targets))),
        "ticktext": [label.replace(",", ",<br>", 1) for label in labels(targets, 40)],
    }
    y_range = {"range": [len(targets) - 0.5, -0.5], "showgrid": False}
    x = title("ms per call") | {"rangemode": "tozero"}
    return figure(data, x, y | y_range, boxmode="group", showlegend=True) if data else None
