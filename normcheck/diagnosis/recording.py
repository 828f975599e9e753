"""A recording: the layers of one model in the order in which they ran, with every tensor that they made."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from normcheck.diagnosis.activations import Activations
from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.trust import FindingError
from normcheck.formats import onnx
from normcheck.formats.onnx.cuts import Graph
from normcheck.plan.model import Model, stage, stage_unwritten
from normcheck.runtimes.layers import Layer
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import BlamedNode
from normcheck.signature import COMPARABLE, Array, TensorInfo, Tensors

_SHAPE_ONLY = {"Shape", "Size", "ShapeOf", "SHAPE", "RANK"}
# Each batch of tensors costs a whole call, and for most runtimes a compilation.
_BATCH_BYTES, _FIRST_BATCH = 2**28, 32


@dataclass
class Recording:
    """It has only the layers that depend on the inputs' values. The others make weights and shapes."""

    inputs: Sequence[str]
    values: Mapping[str, Array]
    layers: list[Layer] = field(default_factory=list)
    # The layer at which the runtime raised an error.
    stopped_at: Layer | None = None
    # Whether a converter keeps these names. PyTorch's exporters give the same ones to other tensors.
    has_lasting_names: bool = True
    graph: Graph | None = None

    def tensors(self) -> list[str]:
        return [
            name for name in (*self.inputs, *(n for one in self.layers for n in one.outputs)) if name in self.values
        ]

    def overflows(self, layer: Layer) -> bool:
        return _overflows(layer, self.values)

    def describe(self, layer: Layer) -> BlamedNode:
        for place in range(len(self.graph)) if self.graph else ():
            if self.graph and self.graph.layer(place).outputs == layer.outputs:
                return self.graph.describe(place)
        return BlamedNode(name=layer.name, operator=layer.operator, domain="", attributes={})

    def leading_to(self, outputs: Iterable[str]) -> "Recording":
        """The recording without the layers on which none of these tensors depends, if it has them all."""
        wanted, kept = set(outputs), []
        if not wanted <= {name for layer in self.layers for name in layer.outputs}:
            return self
        for layer in reversed(self.layers):
            if not wanted.isdisjoint(layer.outputs):
                wanted.update(layer.inputs)
                kept.append(layer)
        return replace(self, layers=kept[::-1])


@contextmanager
def record(side: Side, inputs: Tensors, budget: Budget) -> Iterator[Recording]:
    """Record a side on the job's inputs. The tensors lie on disk until the block ends."""
    model, inputs = side.as_run_by(budget), side.plan.to_reference(inputs)
    with tempfile.TemporaryDirectory(prefix="normcheck-") as folder:
        values = Activations(Path(folder), inputs)
        recording = Recording(list(inputs), values)
        if model.format is onnx.FORMAT:
            with stage(model) as staged, stage_unwritten(staged) as scratch:
                recording.graph = Graph(staged.path, model.outputs)
                _Cutter(recording, values, side, scratch, budget).run()
        elif model.format.layers:
            layers = _varying(model.format.layers(model.path), inputs)
            if side.failure:
                named = [layer for layer in layers if f"'{layer.name}'" in side.failure]
                recording.stopped_at = next(iter(named), None)
            else:
                _expose(layers, values, side, model, inputs, budget)
            recording.layers = layers
        elif model.format.is_pytorch:
            recording.has_lasting_names = False
            for layer, tensors in budget.record(model, side.target, inputs):
                recording.layers.append(layer)
                values.keep(tensors)
        else:
            raise FindingError("unknown", f"The inner tensors of {model.format.title} models are not compared.")
        yield recording


class _StoppedError(Exception):
    pass


class _Cutter:
    """Computes an ONNX model in stretches, up to any node that fails."""

    def __init__(self, recording: Recording, values: Activations, side: Side, scratch: Model, budget: Budget) -> None:
        assert recording.graph is not None
        self._recording, self._graph, self._values = recording, recording.graph, values
        self._side, self._scratch, self._budget = side, scratch, budget

    def run(self) -> None:
        graph, recording = self._graph, self._recording
        recording.layers = _varying(map(graph.layer, range(len(graph))), recording.inputs)
        try:
            for _ in self._values.compute(graph, lambda places, names: self._stretch(places)):
                pass
        except _StoppedError:
            recording.layers = [one for one in recording.layers if any(name in self._values for name in one.outputs)]

    def _stretch(self, places: range) -> Tensors:
        graph, values = self._graph, self._values
        if not (names := graph.made_by(places)):
            return {}
        try:
            outputs = self._budget.cut(self._scratch, self._side.target, graph.cut(places, names, values).runnable())
        except RunError:
            if not self._side.failure:
                raise
            if len(places) == 1:
                self._recording.stopped_at = graph.layer(places[0])
                raise _StoppedError from None
            return self._stretch(places[: len(places) // 2]) | self._stretch(places[len(places) // 2 :])
        values.keep(outputs)
        # Inside a stretch, a runtime may go on from the float32 value that it had before it rounded.
        for number, place in enumerate(places[:-1]):
            if _overflows(graph.layer(place), values):
                return outputs | self._stretch(places[number + 1 :])
        return outputs


def _expose(
    layers: list[Layer], values: Activations, side: Side, model: Model, inputs: Tensors, budget: Budget
) -> None:
    """Have the runtime return the layers' outputs, a batch at a time."""
    known = model.info.inner
    made = dict.fromkeys(name for layer in layers for name in layer.outputs if name not in inputs)
    waiting = [name for name in made if known.get(name, TensorInfo(name)).as_held().dtype in COMPARABLE]
    count = _FIRST_BATCH
    while waiting:
        batch, waiting = waiting[:count], waiting[count:]
        outputs = _returned(batch, side, model, inputs, budget)
        values.keep(outputs)
        size = sum(value.nbytes for value in outputs.values())
        count = max(1, min(count * _BATCH_BYTES // (size + 1), 8 * count))
    if made and not any(name in values for name in made):
        raise FindingError("unknown", f"{side.target} returns no inner tensor of {model.filename}.")


def _returned(names: list[str], side: Side, model: Model, inputs: Tensors, budget: Budget) -> Tensors:
    """Those of these tensors that the runtime can return. It may have dropped some as it read the model."""
    try:
        return budget.whole(model.returning(names), side.target, inputs)[0]
    except RunError:
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if names[1:] else ()
        return {name: x for half in halves for name, x in _returned(half, side, model, inputs, budget).items()}


def _varying(layers: Iterable[Layer], inputs: Iterable[str]) -> list[Layer]:
    varying, found = set(inputs), []
    for layer in layers:
        if layer.operator not in _SHAPE_ONLY and not varying.isdisjoint(layer.inputs):
            varying.update(layer.outputs)
            found.append(layer)
    return found


def _overflows(layer: Layer, values: Mapping[str, Array]) -> bool:
    """Whether a layer makes an infinity in float16 from finite values."""
    made, read = ((values[name] for name in side if name in values) for side in (layer.outputs, layer.inputs))
    if not any(x.dtype == np.float16 and np.isinf(x).any() for x in made):
        return False
    return all(x.dtype.kind != "f" or math.isfinite(np.abs(x).max(initial=0)) for x in read)
