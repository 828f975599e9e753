"""What a language model's graph shows and its signature does not."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

from normcheck.formats.sketch import Sketch, Step
from normcheck.runtimes.wiring import Role

# The output of an attention operator that continues each of its inputs, by their places.
_CONTINUES = {
    "GroupQueryAttention": {3: 1, 4: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
    "Attention": {4: 1, 5: 2},
}
_ATTENTION_ROLES: dict[int, Role] = {5: "last", 6: "total"}
# These hand a cache's entries on, with or without new ones.
_HANDS_ON = {"Cast", "Concat", "Identity", "Reshape", "ScatterElements", "ScatterND", "Slice", "TensorScatter",
             "Transpose", "Where"}  # fmt: skip
_DECODES_WEIGHTS = {"Cast", "DequantizeLinear", "Identity", "Mul", "Sub"}
# An index behind one of these need not grow with the text, as for buckets of relative positions.
_BOUNDS = {"Clip", "Log", "Min", "Mod"}
_LEAST_ROWS = 8


class DecoderGraph:
    """It knows nothing of a model that has no sketch."""

    def __init__(self, sketch: Sketch | None) -> None:
        self._sketch, self._steps = sketch, list(sketch.steps()) if sketch else []
        self._makers = {name: step for step in self._steps for name in step.outputs}
        self._users: defaultdict[str, list[Step]] = defaultdict(list)
        for step in self._steps:
            for name in step.inputs:
                self._users[name].append(step)

    def uses(self, operator: str) -> bool:
        return any(step.operator == operator for step in self._steps)

    def role_of(self, name: str) -> Role | None:
        """The role of an input that goes straight to an attention operator, whatever it is called."""
        uses = (step for step in self._users[name] if step.operator == "GroupQueryAttention")
        return next((_ATTENTION_ROLES.get(step.inputs.index(name)) for step in uses), None)

    def continuation(self, past: str, outputs: Collection[str]) -> str | None:
        """The nearest of these outputs that holds an input's values."""
        reached = [self._tensor(past)]
        for name in reached:
            if name in outputs:
                return name
            for step in self._users[name]:
                place = _CONTINUES.get(step.operator, {}).get(step.inputs.index(name))
                made = step.outputs[:1] if step.operator in _HANDS_ON else step.outputs[place:][:1] if place else []
                reached += [one for one in made if one not in reached]
        return None

    def head_size(self, past: str) -> int | None:
        """GenAI's builder leaves the size of a head open in the cache, but states the width of the attention."""
        for step in (step for step in self._users[past] if step.operator in _CONTINUES):
            with suppress(LookupError, TypeError, ZeroDivisionError):
                assert self._sketch
                width: int = (self._sketch.declared[step.outputs[0]].shape or ())[-1] // step.attributes["num_heads"]
                return width
        return None

    def vocabulary(self, tokens: str) -> int | None:
        """The rows of the table that the token ids index."""
        ids = self._downstream([self._tensor(tokens)], {"Shape"})
        return next((rows for step, rows in self._lookups() if step.inputs[1] in ids), None)

    def context(self, tokens: str) -> int | None:
        """The most positions that the model has: the rows of a table that it indexes by something else than ids."""
        inputs = list(self._sketch.inputs.values()) if self._sketch else []
        growing = self._downstream(inputs, _BOUNDS) - self._downstream([self._tensor(tokens)], {"Shape"})
        sizes = [rows - self._offset(step) for step, rows in self._lookups() if growing.intersection(step.inputs[1:])]
        for step in self._steps:
            place = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}.get(step.operator)
            sizes += filter(None, map(self._rows, step.inputs[place:][:1] if place else ()))
        return min(sizes, default=None)

    def _offset(self, lookup: Step) -> int:
        """What is added to each position, as OPT adds 2. A larger constant is no offset of that kind."""
        assert self._sketch
        step = self._makers.get(lookup.inputs[1])
        while step and step.operator == "Cast":
            step = self._makers.get(step.inputs[0])
        added = (self._sketch.constants.get(name) for name in (step.inputs if step and step.operator == "Add" else ()))
        values = [one.value.item() for one in added if one and one.value is not None and one.value.size == 1]
        return int(values[0]) if values and 0 < values[0] < _LEAST_ROWS else 0

    def _lookups(self) -> Iterable[tuple[Step, int]]:
        for step in self._steps:
            is_lookup = step.operator in ("Gather", "GatherBlockQuantized") and not step.attributes.get("axis")
            if (is_lookup or self._slices_rows(step)) and (rows := self._rows(step.inputs[0])):
                yield step, rows

    def _slices_rows(self, step: Step) -> bool:
        assert self._sketch
        axes = self._sketch.constants.get(step.inputs[3]) if step.operator == "Slice" and step.inputs[3:] else None
        return axes is not None and axes.value is not None and axes.value.tolist() == [0]

    def _rows(self, name: str) -> int | None:
        assert self._sketch
        while (step := self._makers.get(name)) and step.operator in _DECODES_WEIGHTS:
            name = step.inputs[0]
        shape = known.shape if (known := self._sketch.constants.get(name)) else None
        return shape[0] if shape and len(shape) == 2 and (shape[0] or 0) >= _LEAST_ROWS else None

    def _tensor(self, name: str) -> str:
        return self._sketch.inputs.get(name, name) if self._sketch else name

    def _downstream(self, names: Iterable[str], stops: Collection[str]) -> set[str]:
        found = set(names)
        for step in self._steps:
            if step.operator not in stops and found.intersection(step.inputs):
                found.update(step.outputs)
        return found - {""}
