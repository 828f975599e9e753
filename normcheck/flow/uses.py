"""Following an input's values through a sketch, to the steps that give them a meaning."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from normcheck.flow.folding import KEEPERS
from normcheck.formats.sketch import Known, Sketch, Step

# Operators whose first outputs hold values of their first input, unchanged.
_CARRIERS = {
    *KEEPERS, "ArrayFeatureExtractor", "Dropout", "Expand", "Gather", "GatherElements", "GatherND", "GlobalMaxPool",
    "MaxPool", "Pad", "ReduceMax", "ReduceMin", "Slice", "Split", "StringNormalizer", "Tile", "Tokenizer", "TopK",
    "Transpose",
}  # fmt: skip
# Operators whose output is positive if their inputs are.
_SIGN_KEEPERS = {
    "Add", "AveragePool", "CumSum", "Div", "GlobalAveragePool", "LeakyRelu", "Mean", "Min", "Mul", "Reciprocal",
    "ReduceMean", "ReduceProd", "ReduceSum", "Resize", "Sqrt", "Sum", "Tanh",
}  # fmt: skip


class Use(NamedTuple):
    """A step that reads an input's values, as `scale * value + offset`."""

    step: Step
    position: int
    scale: float = 1
    offset: float = 0
    # Every element arrives, and in its order.
    whole: bool = True
    # The place along the input's last axis, if only that one arrives.
    column: int | None = None
    # Only the sign arrives, since the values were mixed with others.
    mixed: bool = False


class Links:
    """A sketch's tensors with their makers and readers, across all its subgraphs."""

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        self.makers: dict[str, Step] = {}
        self.readers: dict[str, list[tuple[Step, int]]] = defaultdict(list)
        for step in sketch.steps():
            for name in step.outputs:
                self.makers[name] = step
            for position, name in enumerate(step.inputs):
                self.readers[name].append((step, position))

    def constant(self, name: str) -> Known:
        """A weight or a literal, also one that is cast or stored in fewer bits. Nothing is known of other tensors."""
        exact = True
        for _ in range(8):  # bounded, since a damaged file may hold a cycle
            maker = self.makers.get(name)
            if not (maker and maker.inputs and maker.operator in ("Cast", "DequantizeLinear", "Identity")):
                break
            name, exact = maker.inputs[0], exact and maker.operator != "DequantizeLinear"
        found = self.sketch.constants.get(name, Known())
        return found if exact else Known(shape=found.shape)

    def number(self, name: str) -> float | None:
        """The value of a constant whose elements are all the same number."""
        value = self.constant(name).value
        if value is None or not value.size or value.dtype.kind not in "biuf" or (value != value.flat[0]).any():
            return None
        return float(value.flat[0]) if abs(float(value.flat[0])) < 2**31 else None

    def source(self, name: str) -> Step | None:
        """The step that computes a tensor's values, before they were only moved about."""
        maker = self.makers.get(name)
        for _ in range(16):
            if not (maker and maker.inputs and maker.operator in _CARRIERS):
                break
            maker = self.makers.get(maker.inputs[0])
        return maker

    def uses(self, start: str, rank: int) -> list[Use]:
        """Each use of a tensor's values, the nearest first."""
        found = [Use(step, position) for step, position in self.readers[start]]
        seen = {start}
        # The tensors that still have the input's own axes.
        unmoved = {start}
        for use in found:
            step = use.step
            for output, onward in self._onward(use, rank if step.inputs[0] in unmoved else None):
                if output and output not in seen:
                    seen.add(output)
                    if step.operator in ("Cast", "Identity") and step.inputs[0] in unmoved:
                        unmoved.add(output)
                    found += [onward._replace(step=reader, position=at) for reader, at in self.readers[output]]
        return found

    def _onward(self, use: Use, rank: int | None) -> Iterator[tuple[str, Use]]:
        """The outputs of a use's step that carry the values on. `rank` is given while the axes are the input's."""
        step, operator = use.step, use.step.operator
        if not step.outputs:
            return
        output, moved = step.outputs[0], use._replace(whole=use.whole and operator in KEEPERS)
        if operator in _CARRIERS and use.position == 0:
            for place, name in enumerate(step.outputs if operator == "Split" else [output]):
                column = self._column(step, rank, place) if rank else None
                yield name, moved if column is None else moved._replace(column=column)
        elif operator == "Concat" or (operator == "Where" and use.position):
            yield output, moved
        elif affine := self._affine(use):
            yield output, affine
        elif operator == "Sub" and (use.scale, use.offset, use.mixed) == (1, 0, False):
            # A difference of two tensors is positive if one lies above some level, and the other below it.
            yield output, moved._replace(scale=-1 if use.position else 1, offset=2 if use.position else -2, mixed=True)
        elif operator in _SIGN_KEEPERS and len(set(step.inputs)) == len(step.inputs):
            parameter = use.position and operator.startswith(("Reduce", "Resize", "CumSum"))
            if not parameter and (use.scale > 0 and not use.offset):
                yield output, moved._replace(mixed=True)

    def _affine(self, use: Use) -> Use | None:
        step, position = use.step, use.position
        number = self.number(step.inputs[1 - position]) if len(step.inputs) == 2 else None
        match step.operator, position:
            case "Neg", 0:
                factor, term = -1.0, 0.0
            case _ if number is None:
                return None
            case "Add", _:
                factor, term = 1, number
            case "Sub", _:
                factor, term = (-1, number) if position else (1, -number)
            case "Mul", _ if number:
                factor, term = number, 0
            case "Div", 0 if number:
                factor, term = 1 / number, 0
            case _:
                return None
        return use._replace(scale=use.scale * factor, offset=use.offset * factor + term)

    def _column(self, step: Step, rank: int, place: int) -> int | None:
        """The one place along the last axis that a step takes, if it takes only one."""
        last, given = (-1, rank - 1), [self.constant(name).value for name in step.inputs[1:]]
        lists = [None if value is None else np.ravel(value).tolist() for value in given]
        match step.operator, lists:
            case "ArrayFeatureExtractor", [[int(index)]]:
                return index
            case "Gather", [[int(index)]] if step.attributes.get("axis", 0) in last:
                return index
            case "Slice", [[int(start)], [end], [axis], *_] if axis in last and end == start + 1:
                return start
            case "Split", [list(parts)] if step.attributes.get("axis", 0) in last and set(parts) == {1}:
                return place
        return None
