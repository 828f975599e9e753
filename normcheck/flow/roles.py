"""The values that are valid for an input, from the steps that use it.

- An index into a weight or another input gets any place in it; for a scatter, each place once.
- A mask gets ones and then some zeros, or the inverse if its name has `padding`.
- Lengths of sequences get the full length, and then shorter ones.
- A shape, scales, pads, axes, a count or a threshold gets values that its operator takes, and that give the declared
  output.
- What reaches Log, Sqrt, Pow, Acos or a divisor gets values in that function's domain.
- What an encoder looks up gets the strings or numbers that it lists, and what feeds trees gets values around each
  feature's thresholds.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from onnx import TensorProto

from normcheck.flow.parameters import parameter
from normcheck.flow.rehearsal import Rehearsal
from normcheck.flow.uses import Links, Use
from normcheck.formats.base import InputRole
from normcheck.formats.sketch import Known, Sizes, Step

# Operators that look their second input up in their first.
_LOOKUPS = {"Gather", "GatherBlockQuantized", "GatherElements", "Scatter", "ScatterElements"}
# For each other input that holds indices, the input that is its table, and the axis.
_TABLES = {
    ("EmbedLayerNormalization", 0): (2, 0), ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0), ("RoiAlign", 2): (0, 0), ("ArrayFeatureExtractor", 1): (0, -1),
    ("NegativeLogLikelihoodLoss", 1): (0, 1), ("SoftmaxCrossEntropyLoss", 1): (0, 1),
}  # fmt: skip
# The inputs of fused attention that take a cache, and its axis of time.
_PAST_AXES = {("GroupQueryAttention", 3): 2, ("MultiHeadAttention", 6): 2, ("Attention", 4): -2}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# Far enough from 0 that rounding is not magnified without bound.
_POSITIVE = (0.1, 2.0)
_FACTOR = (0.5, 1.0)
_BOUNDS: dict[tuple[str, int], tuple[float, float]] = {
    **dict.fromkeys([("Log", 0), ("Sqrt", 0), ("ReduceLogSum", 0), ("Reciprocal", 0), ("Div", 1)], _POSITIVE),
    **dict.fromkeys([("Acos", 0), ("Asin", 0), ("Atanh", 0)], (-0.9, 0.9)),
    **dict.fromkeys([("QuantizeLinear", 1), ("DequantizeLinear", 1)], (0.02, 0.1)),
    **dict.fromkeys([("Resize", 2), ("Upsample", 1)], (1, 2)),
    ("Acosh", 0): (1.1, 4), ("BatchNormalization", 4): _POSITIVE, ("Bernoulli", 0): (0.1, 0.9), ("Mod", 1): (1, 8),
    ("Clip", 1): (-1, -0.25), ("Clip", 2): (0.25, 1), ("Dropout", 1): (0.1, 0.5), ("Range", 1): (4, 12),
    ("NonMaxSuppression", 2): (4, 12), ("NonMaxSuppression", 3): (0.3, 0.7), ("NonMaxSuppression", 4): (0.01, 0.1),
}  # fmt: skip
_LISTS = (
    "keys_strings", "keys_int64s", "keys_floats", "classes_strings", "cats_strings", "cats_int64s", "pool_strings",
    "pool_int64s",
)  # fmt: skip
# A float input with no more elements, beside larger ones, is a setting such as a speed or a threshold.
MOST_SETTINGS = 8


class Roles:
    """Finds each input's role. Tables, lengths and parameters depend on sizes, which a rehearsal gives."""

    def __init__(self, links: Links) -> None:
        self._links, self._sketch = links, links.sketch
        self._uses: dict[str, list[Use]] = {}

    def of(self, name: str, inputs: dict[str, Known], rehearsal: Rehearsal, *, silent: bool = False) -> InputRole:
        """The role of one of `inputs`, which are the model's, in that rehearsal. `silent` turns noise off."""
        shape: Any = inputs[name].shape
        if name not in self._uses:
            self._uses[name] = self._links.uses(self._sketch.inputs.get(name, ""), len(shape))
        has_data = any(len(one.shape or ()) > 1 for one in inputs.values())
        reader = _Reader(self._links, rehearsal, inputs[name], has_data and len(shape) <= 1)
        found: dict[int | None, list[InputRole]] = defaultdict(list)
        for use in self._uses[name]:
            for role in [InputRole(values=(0,))] if silent and reader.scales_noise(use) else reader.roles(use):
                found[None if use.column is None or not shape[-1] else use.column % shape[-1]].append(role)
        common = found.pop(None, [])
        whole = _joined(common)
        return replace(
            whole,
            columns={**whole.columns, **{at: _joined(common + own) for at, own in found.items() if at is not None}},
        )

    def cache_axis(self, name: str, rank: int, free: Sequence[int]) -> int | None:
        """The axis along which an input is a decoder's cache: new values are appended, and the whole is returned.

        Where the input is taken apart or transposed first, that is the last of its `free` axes.
        """
        tensor = self._sketch.inputs.get(name, "")
        for use in self._links.uses(tensor, 0):
            step, axis = use.step, _PAST_AXES.get((use.step.operator, use.position))
            if step.operator == "Concat" and use.position == 0 and len(step.inputs) == 2 and step.outputs:
                along, result = int(step.attributes.get("axis", 0)), step.outputs[0]
                named = any(word in name.lower() for word in ("past", "cache"))
                if named or (along and self._links.readers[result] and self._is_returned(result)):
                    axis = along
            if axis is not None and not (use.mixed or use.offset):
                is_direct = step.inputs[use.position] == tensor and -rank <= axis < rank
                return axis % rank if is_direct else free[-1] if free else None
        return None

    def _is_returned(self, name: str) -> bool:
        copies = [use.step.outputs[0] for use in self._links.uses(name, 0) if use.step.operator in ("Identity", "Cast")]
        bodies = [self._sketch.body, *(body for step in self._sketch.steps() for body in step.bodies)]
        return any(output in (name, *copies) for body in bodies for output in body.outputs)


class _Reader:
    """Reads what single uses say of one input."""

    def __init__(self, links: Links, rehearsal: Rehearsal, known: Known, beside_data: bool) -> None:
        self._links, self._rehearsal = links, rehearsal
        self._shape = tuple(size or 0 for size in known.shape or ())
        self._count = math.prod(self._shape)
        self._is_text = known.dtype == TensorProto.STRING
        self._is_float = "FLOAT" in (name := TensorProto.DataType.Name(known.dtype)) or name == "DOUBLE"
        self._is_setting = self._is_float and beside_data and self._count <= MOST_SETTINGS

    def roles(self, use: Use) -> Iterator[InputRole]:
        if bounds := self._bounds(use):
            low, high = sorted((end - use.offset) / use.scale for end in bounds)
            compares = use.step.operator in _COMPARISONS or (use.step.operator, use.position) == (
                "NonMaxSuppression",
                4,
            )
            yield InputRole(bounds=(low, high), threshold=compares)
        if use.mixed:
            if use.step.operator == "GroupQueryAttention" and use.position == 5:
                # The mask's sum is taken for the length, and what lies beyond that in the cache is left open.
                yield InputRole(values=(1,))
            return
        is_few = use.whole and self._count <= 2 * MOST_SETTINGS
        if is_few and (values := parameter(use, self._count, self._shape_of, self._links.sketch.declared)):
            yield InputRole(values=tuple((value - use.offset) / use.scale for value in values))
        if use.scale > 0:
            yield from self._indices(use)
        if (use.scale, use.offset) == (1, 0):
            yield from self._lengths_and_masks(use)
            yield from self._listed(use)

    def scales_noise(self, use: Use) -> bool:
        """Whether the input is a setting that multiplies a random operator's result."""
        if not (self._is_setting and use.step.operator == "Mul") or use.offset or use.mixed:
            return False
        factors = [name for position, name in enumerate(use.step.inputs) if position != use.position]
        for name in islice(factors, 8):
            source = self._links.source(name)
            if source and source.operator.startswith("Random"):
                return True
            factors += source.inputs if source and source.operator == "Mul" else ()
        return False

    def _bounds(self, use: Use) -> tuple[float, float] | None:
        step, operator = use.step, use.step.operator
        bounds = _BOUNDS.get((operator, use.position))
        if operator == "Pow" and len(step.inputs) == 2:
            exponent = self._links.number(step.inputs[1])
            bounds = None if exponent is not None and exponent >= 0 and exponent.is_integer() else (0.5, 2)
        if bounds is _POSITIVE:
            if not self._is_float:
                return None if use.mixed or use.offset > 0 or use.scale != 1 else (1, 8)
            # Where an offset keeps the values valid far below 0, the usual signed ones will do.
            return None if use.offset > 6 * abs(use.scale) else self._positive(use)
        if use.mixed and not self._is_setting:
            return None
        if bounds is None and self._is_setting and operator in ("Mul", *_COMPARISONS):
            return (_FACTOR if operator == "Mul" else (0.2, 0.5)) if (use.scale, use.offset) == (1, 0) else None
        return None if use.mixed else bounds

    def _positive(self, use: Use) -> tuple[float, float]:
        if self._is_setting and use.scale > 0 and use.offset >= 0:
            return _FACTOR[0] * use.scale + use.offset, _FACTOR[1] * use.scale + use.offset
        return _POSITIVE[0] * abs(use.scale), _POSITIVE[1] * abs(use.scale)

    def _indices(self, use: Use) -> Iterator[InputRole]:
        step, key = use.step, (use.step.operator, use.position)
        size, writes = None, step.operator.startswith("Scatter")
        writes = writes and step.attributes.get("reduction", b"none") == b"none"
        if step.operator in _LOOKUPS and use.position == 1:
            size = self._size(step, 0, step.attributes.get("gather_axis", step.attributes.get("axis", 0)))
        elif key in _TABLES:
            size = self._size(step, *_TABLES[key])
        elif key == ("RotaryEmbedding", 1 if step.domain else 3):
            size = self._size(step, 2, 0)
        elif key == ("TensorScatter", 2):
            room, written = (self._size(step, position, step.attributes.get("axis", -2)) for position in (0, 1))
            size = max(room - written + 1, 1) if room and written else None
        elif key == ("OneHot", 0) and len(step.inputs) > 1:
            size = int(self._links.number(step.inputs[1]) or 0)
        elif key in (("GatherND", 1), ("ScatterND", 1)) and self._shape:
            skipped, indices = step.attributes.get("batch_dims", 0), self._shape_of(step.inputs[1]) or self._shape
            sizes = [self._size(step, 0, skipped + axis) for axis in range(min(indices[-1] or 1, 8))]
            if use.whole and use.offset == 0 and all(sizes) and len(sizes) == self._shape[-1] > 1:
                yield InputRole(columns={at: InputRole(table_size=n) for at, n in enumerate(sizes)}, distinct=writes)
                return
            size = min(filter(None, sizes), default=None)
        if size:
            if use.offset < 0:
                yield InputRole(bounds=(-use.offset / use.scale, (size - 1 - use.offset) / use.scale))
            yield InputRole(table_size=max(1, int((size - 1 - use.offset) // use.scale) + 1), distinct=writes)

    def _lengths_and_masks(self, use: Use) -> Iterator[InputRole]:
        step, position, attributes = use.step, use.position, use.step.attributes
        if self._is_float or self._is_text:
            return
        match step.operator, position:
            case "GRU" | "LSTM" | "RNN" | "DynamicQuantizeLSTM", 4:
                yield InputRole(length=self._size(step, 0, attributes.get("layout", 0)) or 0)
            case "ReverseSequence", 1:
                yield InputRole(length=self._size(step, 0, attributes.get("time_axis", 0)) or 0)
            case "Attention", 6 if not step.domain:
                yield InputRole(length=self._size(step, 1, -2) or 0)
            case ("Attention" | "QAttention", 3) | ("MultiHeadAttention", 4) | ("EmbedLayerNormalization", 7):
                is_length = step.domain and len(self._shape) == 1
                yield InputRole(length=self._size(step, 0, 1) or 0) if is_length else InputRole(mask=True)
            case "Sub", 1 if self._links.number(step.inputs[0]) == 1:
                yield InputRole(mask=True)
            case "Cast", 0 if attributes.get("to") == TensorProto.BOOL:
                yield InputRole(mask=True)
            case operator, _ if operator in _COMPARISONS and len(step.inputs) == 2 and len(self._shape) <= 1:
                other = step.inputs[1 - position]
                places, source = self._known(other), self._links.source(other)
                if places.value is not None and places.value.size > 1 and places.value.min() in (0, 1):
                    yield InputRole(length=len(np.unique(places.value)))
                elif source and source.operator == "Range":
                    yield InputRole(length=self._size_of(source.outputs[0], 0) or 0)

    def _listed(self, use: Use) -> Iterator[InputRole]:
        """The values that an encoder lists or that the input is compared to, and the ranges of boxes and features."""
        step, attributes = use.step, use.step.attributes
        listed = [attributes[name] for name in _LISTS if isinstance(attributes.get(name), list)]
        if isinstance(keys := attributes.get("keys_tensor"), Known) and keys.value is not None:
            listed.append(keys.value.ravel().tolist())
        if step.operator == "Equal" and len(step.inputs) == 2:
            other = self._links.constant(step.inputs[1 - use.position]).value
            # One number is a special value, such as padding, unless it is a switch: a single number for an If.
            readers = {reader.operator for name in step.outputs for reader, _ in self._links.readers[name]}
            is_switch = self._count == 1 and "Where" not in readers
            if other is not None and (is_switch or self._is_text or len(np.unique(other)) > 2):
                listed.append(other.ravel().tolist())
        if step.operator == "Cast" and self._is_text:
            listed.append(list("123456789"))
        for values in listed:
            decoded = (value.decode(errors="replace") if isinstance(value, bytes) else value for value in values)
            if choices := tuple(dict.fromkeys(one for one in decoded if isinstance(one, str) == self._is_text)):
                yield InputRole(choices=choices)
        if (step.operator, use.position) == ("RoiAlign", 1) and use.whole and self._shape[-1:] == (4,):
            side = min(self._size(step, 0, axis) or 2 for axis in (2, 3)) / (attributes.get("spatial_scale") or 1)
            near, far = InputRole(bounds=(0, 0.4 * side)), InputRole(bounds=(0.5 * side, 0.9 * side))
            yield InputRole(columns=dict(enumerate([near, near, far, far])))
        if step.operator.startswith("TreeEnsemble") and use.whole and self._is_float:
            yield InputRole(columns=dict(_between_thresholds(step)))

    def _known(self, name: str) -> Known:
        found = self._rehearsal.tensors.get(name, Known())
        options = (found, self._links.constant(name), self._links.sketch.declared.get(name, found))
        return next((one for one in options if one.shape is not None), found)

    def _shape_of(self, name: str) -> Sizes | None:
        return self._known(name).shape if name else None

    def _size_of(self, name: str, axis: int) -> int | None:
        shape = self._shape_of(name) or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def _size(self, step: Step, position: int, axis: int) -> int | None:
        return self._size_of(step.inputs[position], axis) if position < len(step.inputs) else None


def _between_thresholds(tree: Step) -> Iterator[tuple[int, InputRole]]:
    """For each feature, a range a little wider than the thresholds that trees compare it to."""
    lists = (tree.attributes.get(f"nodes_{part}", ()) for part in ("featureids", "values", "modes"))
    thresholds = defaultdict(list)
    for feature, value, mode in zip(*lists, strict=False):
        if mode != b"LEAF" and abs(value) < 1e30:
            thresholds[feature].append(value)
    for feature, values in thresholds.items():
        margin = (max(values) - min(values)) / 4 or abs(values[0]) / 2 or 1
        yield feature, InputRole(bounds=(min(values) - margin, max(values) + margin))


def _joined(roles: Sequence[InputRole]) -> InputRole:
    """One role that satisfies all. Where two cannot both hold, the nearer use wins."""
    bounds = None
    for low, high in (role.bounds for role in roles if role.bounds):
        shared = (max(low, bounds[0]), min(high, bounds[1])) if bounds else (low, high)
        bounds = shared if shared[0] < shared[1] else bounds
    table_size, lengths = _least(role.table_size for role in roles), [r.length for r in roles if r.length is not None]
    return InputRole(
        table_size=table_size,
        mask=not table_size and any(role.mask for role in roles),
        bounds=bounds,
        threshold=all(role.threshold for role in roles if role.bounds) and bounds is not None,
        length=(_least(lengths) or 0) if lengths else None,
        choices=tuple(dict.fromkeys(choice for role in roles for choice in role.choices)),
        values=next((role.values for role in roles if role.values), ()),
        distinct=any(role.distinct for role in roles),
        columns={at: column for role in roles for at, column in role.columns.items()},
    )


def _least(sizes: Iterable[int | None]) -> int | None:
    return min(filter(None, sizes), default=None)
