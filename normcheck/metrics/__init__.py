"""Metrics: what a model scores on a data set. They get arrays, and run nothing."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from importlib.metadata import entry_points

from normcheck.datasets.base import LabelKind
from normcheck.errors import InputError, suggest
from normcheck.metrics.base import Answer, MeanMetric, Metric
from normcheck.metrics.classes import Agreement, Top1, Top5
from normcheck.metrics.dense import Cosine, MeanIou, Psnr
from normcheck.metrics.detection import MeanAveragePrecision
from normcheck.metrics.perplexity import Perplexity
from normcheck.signature import TensorInfo

__all__ = ["Answer", "MeanMetric", "Metric", "choose_metrics", "load_metric"]

_BUILT_IN: dict[str, type[Metric]] = {
    "top1": Top1,
    "top5": Top5,
    "agreement": Agreement,
    "map": MeanAveragePrecision,
    "miou": MeanIou,
    "psnr": Psnr,
    "cosine": Cosine,
    "perplexity": Perplexity,
}
_SPELLINGS = {"accuracy": "top1", "cocomap": "map", "meaniou": "miou", "meancosine": "cosine"}
_BY_LABELS: dict[LabelKind, str] = {"class": "top1", "mask": "miou", "boxes": "map"}
_LABELS_IN_WORDS = {"class": "classes", "mask": "masks", "boxes": "boxes", "values": "arrays"}


@cache
def load_metric(name: str) -> type[Metric]:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    added = {point.name.lower(): point for point in entry_points(group="normcheck.metrics")}
    if name not in added:
        raise InputError(f"--metric: unknown metric {name!r}: {suggest(name, [*_BUILT_IN, *added])}")
    try:
        metric: type[Metric] = added[name].load()
    except Exception as error:  # another package's code
        raise InputError(f"the metric {name!r} does not load from {added[name].value}: {error!r}") from None
    return metric


def choose_metrics(asked: Sequence[str], labels: LabelKind | None, outputs: Collection[TensorInfo]) -> list[str]:
    """The names of a job's metrics: those that it asks for, or the one that suits its labels and its outputs."""
    names = [_canonical(name) for name in asked] or [_usual(labels, outputs)]
    if labels is None:
        names = ["agreement" if name == "top1" else name for name in names]
        # The reference's PSNR against itself is infinite, so no drop from it can be judged.
        names += ["cosine"] * (set(names) == {"psnr"})
    for name in names:
        kinds = load_metric(name).label_kinds
        if labels and not uses_labels(name, labels) and name not in ("agreement", "cosine"):
            wanted = " or ".join(sorted(_LABELS_IN_WORDS[kind] for kind in kinds or ()))
            raise InputError(f"{name} takes {wanted} as labels, and the data set's are {_LABELS_IN_WORDS[labels]}.")
    return list(dict.fromkeys(names))


def uses_labels(name: str, labels: LabelKind | None) -> bool:
    """Whether a metric goes by a data set's labels. If not, the reference's answers stand in for them."""
    metric = load_metric(name)
    return bool(labels) and not metric.ignores_labels and (metric.label_kinds is None or labels in metric.label_kinds)


def _canonical(typed: str) -> str:
    plain = re.sub(r"[-_ ]", "", typed.lower())
    return _SPELLINGS.get(plain) or (plain if plain in _BUILT_IN else typed.lower())


def _usual(labels: LabelKind | None, outputs: Collection[TensorInfo]) -> str:
    if labels in _BY_LABELS:
        return _BY_LABELS[labels]
    names = " ".join(info.name for info in outputs).lower()
    shapes = [[size for size in (info.shape or ())[1:] if size != 1] for info in outputs]
    first = next(iter(shapes), [])
    if labels == "values":
        return "psnr" if len(first) > 1 else "cosine"
    has_boxes = any(shape[-1:] == [4] for shape in shapes) and len(shapes) > 1 and max(map(len, shapes)) == 2
    if has_boxes or re.search("box|detection", names) or (len(first) == 2 and first[1] in (6, 7)):
        return "map"
    return "cosine" if len(first) > 1 or re.search("embed|hidden|feature|pool", names) else "agreement"
