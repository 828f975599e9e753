"""The charts of a run on a data set: a drop against what is allowed, the layers that hurt, and a model's variants."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from normcheck.reports.metrics import AnyMetric, amount, difference, interval, layer_figures, metric_standing, unit
from normcheck.schema.results import Diagnosis, MetricResult
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.charts import (
    SERIES_COLOURS,
    SERIES_SYMBOLS,
    Json,
    figure,
    labels,
    rule,
    text,
    title,
    tooltip,
)
from normcheck_api.store.metrics import Variant

MOST_LAYERS = 10
_COLOURS = {"pass": "--pass", "fail": "--fail", "inconclusive": "--warn", "measured": "--accent"}
_LONGEST_NODE = 24


class Choice(NamedTuple):
    """A variant as the page offers it."""

    variant: Variant
    label: str
    ms: float | None
    failed: bool
    # No other that did not fail is both as fast and as good, and better in one of the two.
    best: bool = False


def drawn(metric: AnyMetric, value: float) -> float:
    """Give a value of the metric, or a difference of two, in the unit that the pages write."""
    return value * 100 if metric.bounded else value


def metric_axis(metric: AnyMetric) -> Json:
    return title(text(metric.name)) | {"ticksuffix": "%" if metric.bounded else unit(metric)}


def drop(metric: MetricResult) -> Json:
    """Draw the drop with its interval, against the drop that is allowed."""
    assert metric.drop is not None
    at, low, high = (drawn(metric, each) for each in (metric.drop, *(metric.interval or (metric.drop,) * 2)))
    colour = _COLOURS[metric_standing(metric)]
    whiskers = {"array": [high - at], "arrayminus": [at - low], "color": colour, "thickness": 3, "width": 8}
    trace = {
        "mode": "markers",
        "x": [at],
        "y": [0],
        "error_x": whiskers,
        "marker": {"color": colour, "size": 14, "symbol": "diamond"},
        "hovertext": [tooltip(difference(metric, metric.drop), metric.interval and interval(metric))],
    }
    allowed = drawn(metric, metric.max_drop or 0)
    places = [0, allowed, at, low, high]
    room = (max(places) - min(places)) * 0.15 or 1
    left, right = min(places) - room, max(places) + room
    # The two labels would overprint each other when the allowance is a sliver of the axis.
    shapes = [rule("x", 0, "no drop" if allowed > (right - left) * 0.25 else "", dash="solid")]
    if metric.max_drop is not None:
        too_much = {"type": "rect", "x0": allowed, "x1": right, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        words = f"allowed {difference(metric, metric.max_drop, with_unit=False)}"
        shapes += [too_much | {"fillcolor": "--fail-soft", "line": {"width": 0}}, rule("x", allowed, words, "--fail")]
    x = title(f"drop{unit(metric) and ', in'}{unit(metric)}") | {"range": [left, right], "showgrid": False}
    return figure([trace], x, {"visible": False, "range": [-1, 1]}, shapes=shapes)


def layers(diagnosis: Diagnosis) -> Json:
    """Draw the error that each of the worst layers adds. Those that the remedy keeps in float stand out."""
    shown = diagnosis.layers[:MOST_LAYERS]
    kept = diagnosis.remedy.nodes_to_exclude if diagnosis.remedy else []
    places = list(range(len(shown)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [layer.l2_rel for layer in shown],
        "y": places,
        "marker": {"color": ["--fail" if layer.node in kept else "--bar" for layer in shown]},
        "hovertext": [
            tooltip(layer.node, layer.operator, *(f"{key} {cell}" for key, cell in layer_figures(layer).items()))
            for layer in shown
        ],
    }
    y = {"tickvals": places, "ticktext": _shortened([layer.node for layer in shown]), "showgrid": False}
    x = title("added l2_rel") | {"rangemode": "tozero", "exponentformat": "e"}
    return figure([trace], x, y | {"range": [max(len(shown), 4) - 0.5, -0.5]}, bargap=0.3)


def _shortened(nodes: Sequence[str]) -> list[str]:
    """Label layers by their rank and a part of their names. Exporters write paths, whose start all layers share."""
    folders = zip(*(node.split("/")[:-1] for node in nodes), strict=False)
    shared = len(list(takewhile(lambda alike: len(set(alike)) == 1, folders)))
    short = labels([node.split("/", shared)[-1] for node in nodes], _LONGEST_NODE)
    return [f"{rank}. {name}" for rank, name in enumerate(short, 1)]


def trade_offs(choices: Sequence[Choice], targets: Sequence[str], latency_words: str) -> Json | None:
    """Draw each variant's metric against its latency, in its target's colour, with a line through the best."""
    timed = [choice for choice in choices if choice.ms]
    if not timed:
        return None
    metric, times = timed[0].variant.metric, [choice.ms for choice in timed if choice.ms]

    def places(chosen: Sequence[Choice]) -> Json:
        return {"x": [one.ms for one in chosen], "y": [drawn(metric, one.variant.metric.value) for one in chosen]}

    short = dict(zip(names := [one.label for one in timed], labels(names, 28), strict=True))
    best = sorted((choice for choice in timed if choice.best), key=lambda choice: choice.ms or 0)
    ring = {"color": "--pass", "size": 22, "symbol": "circle-open", "line": {"width": 1.5}}
    frontier = {
        "mode": "lines+markers+text",
        "marker": ring,
        "line": {"color": "--pass", "width": 1.5, "dash": "dot"},
        "text": [short[one.label] for one in best],
        "textposition": "top left",
        "textfont": {"color": "--text"},
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    styles = [targets.index(choice.variant.target) % len(SERIES_COLOURS) for choice in timed]
    marker = {
        "color": ["--fail" if one.failed else SERIES_COLOURS[n] for one, n in zip(timed, styles, strict=True)],
        "symbol": ["x" if one.failed else SERIES_SYMBOLS[n] for one, n in zip(timed, styles, strict=True)],
        "size": 11,
        "opacity": 1,
    }
    points = {
        "mode": "markers+text",
        "marker": marker,
        # Among many, only the best can be named without overprinting.
        "text": [short[one.label] if len(timed) <= 12 and not one.best else "" for one in timed],
        "textposition": "bottom center",
        "cliponaxis": False,
        "customdata": [one.variant.run_id for one in timed],
        "hovertext": [
            tooltip(
                one.label,
                f"{one.variant.target}: {one.variant.outcome}",
                f"{amount(metric, one.variant.metric.value)} at {wording.milliseconds(one.ms)}",
            )
            for one in timed
        ],
    }
    wide = max(times) > 12 * min(times)
    x = {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if wide else {"range": [0, max(times) * 1.2]}
    y = metric_axis(metric) | ({} if metric.higher_is_better else {"autorange": "reversed"})
    data = [frontier | places(best), points | places(timed)]
    return figure(data, title(latency_words) | x, y)
