"""The charts of one run."""

import math

import numpy as np

from normcheck.schema.results import Diagnosis, Latency, OutputResult, SweepPoint
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.charts import ErrorScale, Json, figure, lines, rule, text, title

_MOST_NODES = 2000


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
    trace = {
        "type": "bar",
        "x": [place for place, _, _ in bars],
        "y": [count for _, count, _ in bars],
        "width": 0.9,
        "hovertext": [lines(f"{count:,} elements", words) for _, count, words in bars],
        "marker": {"color": ["--fail" if place >= beyond else "--bar" for place, _, _ in bars]},
    }
    x = {"tickvals": list(ticks), "ticktext": list(ticks.values()), "range": [min(ticks) - 0.6, high + 0.3]}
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
            lines(f"{count:,} calls", f"from {wording.milliseconds(edge)}")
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
                lines(node.node, node.operator, node.problem or f"l2_rel {wording.figure(node.l2_rel)}")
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
    x = {"tickvals": [n for n, _ in named], "ticktext": [text(node.node, 16) for _, node in named], "showgrid": False}
    return figure(data, title("nodes, in graph order") | x, scale.axis("l2_rel"), annotations=notes)


def sweep(points: list[SweepPoint]) -> Json:
    trace = {
        "mode": "lines+markers",
        "x": [point.p50_ms for point in points],
        "y": [point.items_per_second for point in points],
        "hovertext": [
            lines(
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
