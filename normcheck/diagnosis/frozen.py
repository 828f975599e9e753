"""A size that tracing froze: the model is right at one size, and a constant in it equals that size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple, TypeAlias

import numpy as np

from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.incident import Incident, distance
from normcheck.diagnosis.recording import Recording
from normcheck.diagnosis.side import Side
from normcheck.formats.sketch import Known, Sketch
from normcheck.runtimes.layers import Layer
from normcheck.sandbox.supervision import RunError
from normcheck.signature import Tensors

_MOST_TRIES, _MOST_GUESSES, _LARGEST, _MOST_VALUES = 16, 4, 4096, 8
_GROWTH, _LEAST_SECONDS = 32, 15
# The inputs of an operator that may hold a size, where the others hold axes or indices.
_SIZE_INPUTS = {"Gather": [0], "Shape": [], "Size": [], "Slice": [0, 1, 2], "Squeeze": [0], "Unsqueeze": [0]}
_Sizes: TypeAlias = Mapping[str, int]


class Constant(NamedTuple):
    name: str
    known: Known
    reader: Layer
    # Whether the two models part at its reader.
    is_suspect: bool

    @property
    def sizes(self) -> list[int]:
        """The sizes that it may stand for: its values, those by which it divides, or else its own shape."""
        if self._values is None:
            return [size for size in self.known.shape or () if size and size > 1]
        return _whole(self._numbers())

    @property
    def derived_sizes(self) -> list[int]:
        """The sizes of which it may be the last index or the square root."""
        is_near = self.is_suspect or self.reader.operator == "Gather"
        return _whole(size for x in self._numbers() for size in (x + 1, x * x)) if is_near else []

    @property
    def _values(self) -> list[float] | None:
        value = self.known.value
        if value is None or value.size > _MOST_VALUES or value.dtype.kind not in "iuf":
            return None
        return list(value.ravel().tolist())

    def _numbers(self) -> list[float]:
        return [x if x >= 1 else 1 / x for x in self._values or () if 1 / _LARGEST <= x <= _LARGEST]

    def __str__(self) -> str:
        if not (values := self._values):
            return f"{self.name!r}, of shape {list(self.known.shape or ())}"
        listed = ", ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in values)
        return f"{self.name!r} = {f'[{listed}]' if values[1:] else listed}"


@dataclass(frozen=True)
class Frozen:
    # The free sizes that matter, where the model is right and where it is wrong.
    right: _Sizes
    wrong: _Sizes
    constant: Constant | None


class SizeSearch:
    """Tries the input set that failed at other sizes. Answers agree if they are nearer than `bar`."""

    def __init__(self, incident: Incident, ours: Side, theirs: Side, budget: Budget, bar: float) -> None:
        self._incident, self._ours, self._theirs, self._budget, self._bar = incident, ours, theirs, budget, bar
        # The inputs' axes that have each free size. Those with no name go together if they are alike.
        self._axes: dict[str, list[tuple[str, int]]] = {}
        unnamed: dict[tuple[int, int], str] = {}
        for info in incident.plan.model.info.signature.inputs:
            shape = incident.sample.inputs[info.name].shape
            for axis, size in enumerate(info.shape or ()):
                if not isinstance(size, int):
                    name = size or unnamed.setdefault((axis, shape[axis]), f"axis {axis} of {info.name!r}")
                    self._axes.setdefault(name, []).append((info.name, axis))

    def find(self, recording: Recording, suspects: Sequence[Layer]) -> Frozen | None:
        """The frozen sizes, if there are any. `suspects` are the layers at which the two models part."""
        inputs, sketch = self._incident.sample.inputs, self._ours.model.info.sketch
        constants = list(_constants(sketch, recording, suspects)) if sketch else []
        wrong = self._sizes(inputs)
        samples = (sample for sample in self._incident.plan.samples if sample.label not in self._incident.failed)
        tried = [(self._sizes(sample.inputs), sample.inputs) for sample in samples]
        right: list[_Sizes] = []
        for change in islice(self._changes(wrong, [sizes for sizes, _ in tried], constants), _MOST_TRIES):
            # A cut may have left out the values that matter, such as padding. Those are wrong at any size.
            if all(self._is_right(self._resized(inputs, change, from_end=end)) for end in (False, True)):
                others = [its for sizes, its in tried if sizes == {**wrong, **change}]
                if any(self._is_right(self._resized(its, wrong)) for its in others[:2]):
                    return None
                # Repeated values can be right by chance, as where a fixed index meets a copy of the last one.
                if others and not self._is_right(others[0]):
                    continue
                right.append(change)
                constant = self._constant_for(change, constants)
                if constant or others:
                    # An input set may differ in more sizes than matter.
                    least = change if constant else next(one for one in right if one.items() <= change.items())
                    return Frozen(least, {name: wrong[name] for name in least}, constant)
        return None

    def _constant_for(self, right: _Sizes, constants: list[Constant]) -> Constant | None:
        """The constant that equals a size at which the model is right, if it is wrong one further on."""
        got, expected = self._ours.outputs or {}, self._incident.expected.outputs
        is_misshapen = any(name not in got or got[name].shape != expected[name].shape for name in self._incident.judged)
        for constant, sizes in _candidates(constants):
            # Many faults vanish at a size of 1, as all of attention's do, and many constants are 1.
            if names := [name for name, size in right.items() if size in sizes and (size > 1 or is_misshapen)]:
                further = {**right, names[0]: right[names[0]] + 1}
                return None if self._is_right(self._resized(self._incident.sample.inputs, further)) else constant
        return None

    def _changes(self, wrong: _Sizes, tried: list[_Sizes], constants: list[Constant]) -> Iterator[_Sizes]:
        """Other sizes, with few changes first: those of the job's input sets, then the export's, then constants."""
        plan, seen = self._incident.plan, list[_Sizes]([{}])
        traced = [size for model in (plan.reference_model, *plan.between) for size in model.info.traced_sizes.values()]
        held = list(dict.fromkeys(size for _, sizes in _candidates(constants) for size in sizes))
        rounds = [{name: [sizes[name]] for name in wrong} for sizes in tried]
        rounds.append({name: [size for size in traced if size in held] for name in wrong})
        # A constant is as likely a number of channels, which as a batch would make a call very slow.
        rounds.append({name: [n for n in held if n <= _GROWTH * size][:_MOST_GUESSES] for name, size in wrong.items()})
        # Mere guesses may take half as long as the diagnosis has so far.
        deadline = max(1.5 * self._budget.elapsed, _LEAST_SECONDS)
        for choices in rounds:
            every = islice(product(*(dict.fromkeys([size, *choices[name]]) for name, size in wrong.items())), 1024)
            changes = [{name: n for name, n in zip(wrong, one, strict=True) if n != wrong[name]} for one in every]
            for change in sorted(changes, key=len):
                if choices is rounds[-1] and self._budget.elapsed > deadline:
                    return
                if change not in seen and all(wrong[name] and size for name, size in change.items()):
                    seen.append(change)
                    yield change

    def _sizes(self, inputs: Tensors) -> _Sizes:
        return {name: inputs[places[0][0]].shape[places[0][1]] for name, places in self._axes.items()}

    def _resized(self, inputs: Tensors, sizes: _Sizes, *, from_end: bool = False) -> Tensors:
        """The inputs cut short or repeated, so that their values stay valid."""
        resized = dict(inputs)
        for name, size in sizes.items():
            for tensor, axis in self._axes[name]:
                resized[tensor] = resized[tensor].take(np.arange(size) - size * from_end, axis, mode="wrap")
        return resized

    def _is_right(self, inputs: Tensors) -> bool:
        with suppress(RunError):
            got = self._ours.answer(inputs, self._budget)
            right = self._theirs.answer(inputs, self._budget)
            return distance(got, {name: right[name] for name in self._incident.judged}) <= self._bar
        return False


def _constants(sketch: Sketch, recording: Recording, suspects: Sequence[Layer]) -> Iterator[Constant]:
    """The constants that the suspects read, and then the integers that the layers before them do, nearest first."""
    makers = {name: step for step in sketch.body.steps for name in step.outputs}
    varying = {*recording.inputs, *(name for layer in recording.layers for name in layer.outputs)}
    last = next((n for n, layer in enumerate(recording.layers) if layer in suspects), len(recording.layers))
    seen: set[str] = set()
    for layer in (*suspects, *reversed(recording.layers[:last])):
        # An index into data, unlike one into a shape, may come from a size.
        waiting = list(layer.inputs[:2]) if layer.operator == "Gather" else _holding_sizes(layer.operator, layer.inputs)
        while waiting:
            if (name := waiting.pop(0)) in seen or name in varying:
                continue
            seen.add(name)
            if known := sketch.constants.get(name):
                if layer in suspects or (known.value is not None and known.value.dtype.kind == "i"):
                    yield Constant(name.lstrip("\0"), known, layer, layer in suspects)
            elif step := makers.get(name):
                waiting += _holding_sizes(step.operator, step.inputs)


def _candidates(constants: Sequence[Constant]) -> Iterator[tuple[Constant, list[int]]]:
    """Each constant with the sizes that it may stand for, the likeliest first."""
    yield from ((one, one.sizes) for one in constants if one.is_suspect)
    yield from ((one, one.derived_sizes) for one in constants)
    yield from ((one, one.sizes) for one in constants if not one.is_suspect)


def _whole(numbers: Iterable[float]) -> list[int]:
    return [round(x) for x in numbers if x <= _LARGEST and abs(x - round(x)) < min(1e-3 * x, 0.3)]


def _holding_sizes(operator: str, inputs: Sequence[str]) -> list[str]:
    places = [0] if operator.startswith("Reduce") else _SIZE_INPUTS.get(operator, range(len(inputs)))
    return [inputs[place] for place in places if place < len(inputs)]
