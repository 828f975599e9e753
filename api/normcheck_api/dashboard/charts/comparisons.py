"""The charts that set one thing against another."""

from collections.abc import Mapping, Sequence

import numpy as np

from normcheck.schema.results import Comparison, Run
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.charts import Json, figure, lines, rule, text, title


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
            "hovertext": [lines(wording.change(comparison.ratio), interval)],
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
        "ticktext": [text(target, 40).replace(",", ",<br>", 1) for target in targets],
    }
    y_range = {"range": [len(targets) - 0.5, -0.5], "showgrid": False}
    x = title("ms per call") | {"rangemode": "tozero"}
    return figure(data, x, y | y_range, boxmode="group", showlegend=True) if data else None
