"""Rank layers by how much the error grows in each, for models whose layers cannot be switched one by one."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.counterparts import Counterparts
from normcheck.diagnosis.incident import distance
from normcheck.diagnosis.recording import Recording, record
from normcheck.diagnosis.subject import Subject
from normcheck.plan.model import Model
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.tflite_file import read_graph
from normcheck.schema.results import LayerError
from normcheck.signature import Array, Tensors

_HAS_WEIGHTS = re.compile(r"(?i)conv(?!ert)|matmul|gemm|fully|lstm|gru")
_CLAMP = re.compile(r"(?i)^(relu6?|clip|clamp)")
_QUANTISER = re.compile(r"(?i)quantize(linear)?$|^(cast|convert|fakeconvert)$")


def rank_by_growth(subject: Subject, inputs: Tensors, budget: Budget) -> list[LayerError]:
    """The worst first. Each has the error that it adds at its own output, and not at the model's."""
    with record(subject.exact, inputs, budget) as theirs, record(subject.rounded, inputs, budget) as stored:
        values = _Dequantised(stored.values, subject.rounded.model)
        ours = replace(stored, values=values)
        paired = Counterparts(ours, theirs, budget.seconds_left, same_file=bool(subject.simulated))
        found = [
            LayerError(
                node=layer.name,
                operator=layer.operator,
                l2_rel=math.sqrt(square),
                snr_db=round(-10 * math.log10(square), 2) if square else None,
                clipped=values.clipped(layer.outputs[0]),
            )
            for layer, square in _growth(ours, theirs, paired).items()
        ]
    return sorted(found, key=lambda layer: -layer.l2_rel)


def _growth(ours: Recording, theirs: Recording, paired: Counterparts) -> dict[Layer, float]:
    """The squared error that each layer adds. An activation or a quantiser counts for the layer before it."""
    errors: dict[str, float] = defaultdict(float)
    owners: dict[str, Layer] = {}
    counterparts = {name: pair.theirs for name, pair in paired.pairs.items()}
    clamped = {one.inputs[0]: one.outputs[0] for one in theirs.layers if one.outputs and _CLAMP.search(one.operator)}
    # The error of what each layer reads, and of the last tensor that counts for it.
    before: dict[Layer, float] = {}
    after: dict[Layer, float] = {}
    for layer in (layer for layer in ours.layers if layer.outputs):
        sources = [name for name in layer.inputs if name in owners]
        is_own = len(sources) != 1 or _HAS_WEIGHTS.search(layer.operator)
        owner, result = layer if is_own else owners[sources[0]], layer.outputs[0]
        error = max((errors[name] for name in sources), default=0)
        before.setdefault(owner, error)
        others = [counterparts.get(result)]
        # A quantiser's result stands for what its input does, or for the Relu whose place it takes.
        if _QUANTISER.search(layer.operator) and (same := counterparts.get(layer.inputs[0])):
            others += [counterparts.setdefault(result, same), same, clamped.get(same)]
        if any(others) and result in ours.values and ours.values[result].dtype.kind == "f":
            found, counterparts[result] = min((paired.error(result, other), other) for other in {*others} if other)
            found = max(found, _evened(ours.values[result], theirs.values.get(counterparts[result]), found))
            # An error that is not finite is as wrong as a value can be.
            error = after[owner] = min(found, max(error, 1))
        owners |= dict.fromkeys(layer.outputs, owner)
        errors |= dict.fromkeys(layer.outputs, error)
    return {layer: max(error**2 - before[layer] ** 2, 0) for layer, error in after.items()}


def _evened(got: Array, right: Array | None, plain: float) -> float:
    """The l2_rel with no channel weighing more than the median one. `plain` is that of the tensors as they are.

    An outlier channel hides what its range does to the others, which would then be put down to the next layer.
    """
    if right is None or got.ndim < 2 or got.ndim != right.ndim or not 0 < plain < math.inf:
        return 0
    found = [0.0]
    for turned in (got, np.moveaxis(got, -1, 1), np.moveaxis(got, 1, -1)):
        # Only the layout that the pairing took has that error.
        if turned.shape != right.shape or not math.isclose(distance({"": turned}, {"": right}), plain, rel_tol=0.01):
            continue
        for axis in {1, right.ndim - 1}:
            ours, theirs = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1).astype(float) for x in (turned, right))
            sizes, off = np.linalg.norm(theirs, axis=1), np.linalg.norm(ours - theirs, axis=1)
            if np.isfinite(off).all() and sizes.any():
                weights = 1 / np.maximum(sizes, np.median(sizes[sizes > 0]))
                found.append(float(np.linalg.norm(off * weights) / np.linalg.norm(sizes * weights)))
    return max(found)


class _Dequantised(Mapping[str, Array]):
    """A model's tensors, with the integers of TFLite and Circle as the floats that they stand for."""

    def __init__(self, values: Mapping[str, Array], model: Model) -> None:
        self._values, self._grids = values, dict[str, tuple[float, int]]()
        if model.format.name in ("tflite", "circle"):
            graph = read_graph(model.path, model.format.name)
            for place, scale in graph.scales.items():
                if "int" in (graph.tensors[place].dtype or ""):
                    self._grids[graph.tensors[place].name] = scale, graph.zero_points.get(place, 0)

    def clipped(self, name: str) -> float | None:
        """The share of values at the ends of their range. At a lower end of zero, that is a Relu's work."""
        if name not in self._grids or name not in self._values or not (value := self._values[name]).size:
            return None
        limits = np.iinfo(value.dtype)
        return float(np.mean((value == limits.max) | ((value == limits.min) & (self._grids[name][1] != limits.min))))

    def __getitem__(self, name: str) -> Array:
        if name not in self._grids:
            return self._values[name]
        scale, zero = self._grids[name]
        return (self._values[name].astype(np.float32) - zero) * np.float32(scale)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
