"""Rank layers by how much the error grows in each, for models whose layers cannot be switched one by one."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.counterparts import Counterparts
from normcheck.diagnosis.recording import Recording, record
from normcheck.diagnosis.subject import Subject
from normcheck.plan.model import Model
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.tflite_file import read_graph
from normcheck.schema.results import LayerError
from normcheck.signature import Array, Tensors

_HAS_WEIGHTS = re.compile(r"(?i)conv(?!ert)|matmul|gemm|fully|lstm|gru")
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
            for layer, square in _growth(ours, paired).items()
        ]
    return sorted(found, key=lambda layer: -layer.l2_rel)


def _growth(ours: Recording, paired: Counterparts) -> dict[Layer, float]:
    """The squared error that each layer adds. An activation or a quantiser counts for the layer before it."""
    errors: dict[str, float] = defaultdict(float)
    owners: dict[str, Layer] = {}
    counterparts = {name: pair.theirs for name, pair in paired.pairs.items() if name in ours.inputs}
    added: dict[Layer, float] = defaultdict(float)
    for layer in (layer for layer in ours.layers if layer.outputs):
        sources = [name for name in layer.inputs if name in owners]
        is_own = len(sources) != 1 or _HAS_WEIGHTS.search(layer.operator)
        owner, result = layer if is_own else owners[sources[0]], layer.outputs[0]
        error = inherited = max((errors[name] for name in sources), default=0)
        if _QUANTISER.search(layer.operator) and layer.inputs[0] in counterparts:
            counterparts[result] = counterparts[layer.inputs[0]]
        elif result in paired.pairs:
            counterparts[result] = paired.pairs[result].theirs
        if result in counterparts and result in ours.values and ours.values[result].dtype.kind == "f":
            # An error that is not finite is as wrong as a value can be.
            error = min(paired.error(result, counterparts[result]), max(inherited, 1))
            added[owner] += max(error**2 - inherited**2, 0)
        owners |= dict.fromkeys(layer.outputs, owner)
        errors |= dict.fromkeys(layer.outputs, error)
    return added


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
