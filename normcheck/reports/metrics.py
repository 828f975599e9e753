"""What is said about a run on a data set, and about the layers that hurt, as plain text."""

import json
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from normcheck.schema.results import (
    ClassDrop,
    DataSetUse,
    Diagnosis,
    FlippedSample,
    Job,
    LayerError,
    MetricResult,
    Remedy,
    Run,
    Verdict,
)
from normcheck.schema.service import MetricSummary

AnyMetric: TypeAlias = MetricResult | MetricSummary
_UNITS = {"psnr": " dB"}
BEFORE_EXCLUSION = "Keep in float:"
_MOST_NAMED, _MOST_FLIPPED, _LONGEST_TEXT = 5, 3, 60


class Scale(Protocol):
    """What decides how a metric's values are written."""

    @property
    def name(self) -> str: ...
    @property
    def bounded(self) -> bool: ...


def amount(metric: Scale, value: float | None) -> str:
    """Write a value of the metric: as a percentage if it runs from 0 to 1."""
    if value is None:
        return "-"
    if not metric.bounded:
        return f"{value:.5g}{_UNITS.get(metric.name, '')}"
    # What is not perfect must not look it.
    return f"{value:.4%}" if 0.9999 < value < 1 else f"{value:.2%}"


def unit(metric: Scale) -> str:
    """Give what follows a difference between two values of the metric."""
    return " points" if metric.bounded else _UNITS.get(metric.name, "")


def difference(metric: Scale, value: float | None, *, with_unit: bool = True) -> str:
    """Write a difference between two values of the metric, such as its drop."""
    if value is None:
        return "-"
    value = (value * 100 if metric.bounded else value) or 0.0  # never -0
    least = 0.01 if metric.bounded else 0.1
    number = f"{value:.2f}" if value == 0 or least <= abs(value) < 1e6 else f"{value:.2g}"
    return number + (unit(metric) if with_unit else "")


def interval(metric: AnyMetric) -> str:
    return " to ".join(difference(metric, end, with_unit=False) for end in metric.interval or ()) or "-"


def metric_standing(metric: AnyMetric) -> Verdict:
    if metric.passed is None:
        return "measured" if metric.reference is None else "inconclusive"
    return "pass" if metric.passed else "fail"


def metric_figures(metric: MetricResult) -> dict[str, str]:
    """A metric's row, by heading."""
    return {
        "metric": metric.name,
        "value": amount(metric, metric.value),
        "reference": amount(metric, metric.reference),
        "drop": difference(metric, metric.drop),
        "95% interval": interval(metric),
        "allowed": difference(metric, metric.max_drop, with_unit=False),
        "result": metric_standing(metric),
        "against": metric.against or "-",
    }


def metric_line(metric: MetricResult) -> str:
    """The same row, where there is no table."""
    row = metric_figures(metric)
    known = (
        f"{heading} {cell}" for heading, cell in row.items() if heading not in ("metric", "result") and cell != "-"
    )
    return f"{metric.name}: {row['result']}, {', '.join(known)}"


def worst_metric(metrics: Iterable[MetricResult]) -> MetricResult | None:
    """Give the first that failed, or else the first that is not decided, or else the first."""
    return min(metrics, key=lambda metric: (False, None, True).index(metric.passed), default=None)


def most_telling(metrics: Iterable[MetricResult]) -> MetricResult | None:
    """Choose the metric whose classes and samples are shown."""
    return worst_metric(metric for metric in metrics if metric.classes or metric.flipped)


def dataset_notes(job: Job) -> list[str]:
    """Say how the data set was read. Runs that say the same are told once."""
    uses = [run.dataset for run in job.runs if run.dataset]
    return list(dict.fromkeys(line for use in uses for line in _dataset_lines(use)))


def samples_of(use: DataSetUse) -> str:
    return f"{use.samples:,}{f' of {use.total:,}' if use.total != use.samples else ''} samples"


def _dataset_lines(use: DataSetUse) -> list[str]:
    lines = [f"data set: {use.name}, {samples_of(use)}, {use.batch_size:,} to a call"]
    known = {"order of classes": use.class_order, "preprocessing": use.preprocessing}
    lines += [f"{heading}: {text}" for heading, text in known.items() if text]
    if use.unreadable_count:
        named = use.unreadable[:_MOST_NAMED]
        lines += [f"unreadable: {use.unreadable_count:,} of these samples", *(f"  {each}" for each in named)]
        if use.unreadable_count > len(named):
            lines.append(f"  and {use.unreadable_count - len(named):,} more; the JSON names {len(use.unreadable)}")
    return lines


def metric_details(metric: MetricResult) -> list[str]:
    """Say where a metric was lost: in which classes, and on which samples."""
    lines = []
    if metric.classes:
        classes = (
            f"{each.name!r} {amount(metric, each.reference)} to {amount(metric, each.value)} (of {each.samples:,})"
            for each in metric.classes[:_MOST_NAMED]
        )
        lines.append(f"classes that lost most in {metric.name}: {', '.join(classes)}")
    if metric.flipped:
        counts = f": {flips(metric)}" if flips(metric) else ""
        lines += [f"flipped samples{counts}, such as", *(f"  {_flip(one)}" for one in metric.flipped[:_MOST_FLIPPED])]
    return lines


def class_drop(metric: MetricResult, one: ClassDrop) -> float:
    return one.reference - one.value if metric.higher_is_better else one.value - one.reference


def flips(metric: MetricResult) -> str:
    counts = {"lost": metric.lost, "gained": metric.gained}
    return " and ".join(f"{count:,} {word}" for word, count in counts.items() if count is not None)


def _flip(sample: FlippedSample) -> str:
    text = sample.text or ""
    text = f" {text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + '...'!r}" if text else ""
    label = "" if sample.label is None else f", labelled {sample.label!r}"
    return f"{sample.name}{text}{label}: {sample.answer!r}, where the reference has {sample.reference_answer!r}"


def layer_lines(run: Run, diagnosis: Diagnosis) -> list[str]:
    lines = ["layers that hurt, with the error that each adds:"] if diagnosis.layers else []
    for layer in diagnosis.layers[:_MOST_NAMED]:
        known = (f"{heading} {cell}" for heading, cell in layer_figures(layer).items() if cell != "-")
        lines.append(f"  {layer.node} ({layer.operator}): {', '.join(known)}")
    if diagnosis.remedy:
        lines += [
            f"remedy: {remedy_figures(run, diagnosis.remedy)}. {BEFORE_EXCLUSION}",
            f"  {exclusion(diagnosis.remedy)}",
        ]
    return lines


def layer_figures(layer: LayerError) -> dict[str, str]:
    return {
        "l2_rel": f"{layer.l2_rel:.3g}",
        "SNR": "-" if layer.snr_db is None else f"{layer.snr_db:.1f} dB",
        "clipped": "-" if layer.clipped is None else f"{layer.clipped * 100:.3g}%",
    }


def remedy_figures(run: Run, remedy: Remedy) -> str:
    """Say what keeping some layers in float gained. The diagnosis's message has the same as a sentence."""
    if metric := next((each for each in run.metrics if each.name == remedy.metric), None):
        before, after = difference(metric, remedy.drop_before, with_unit=False), difference(metric, remedy.drop_after)
        effect = f"drop in {metric.name} from {before} to {after}"
    else:
        effect = f"{remedy.metric} from {remedy.drop_before:.3g} to {remedy.drop_after:.3g}"
    samples = f"{remedy.samples:,} sample{'s' * (remedy.samples != 1)}"
    return f"{effect} on {samples}, {'enough' if remedy.enough else 'not enough'}"


def exclusion(remedy: Remedy) -> str:
    """Write the layers as a list, for `nodes_to_exclude` or, in 16 bits, for `node_block_list`."""
    return json.dumps(remedy.nodes_to_exclude, ensure_ascii=False)
