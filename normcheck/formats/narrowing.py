"""Narrowing: where a model uses 16-bit floats on the way to each of its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

from normcheck.schema.targets import coarsest

# Numpy's names for the 16-bit types, with their precisions.
NARROW_TYPES = {"float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Narrowing:
    """The coarsest precisions upstream of one tensor: of what is computed, and of the weights that are stored."""

    computed: str = "f32"
    stored: str = "f32"

    @classmethod
    def joined(cls, parts: Iterable["Narrowing | None"]) -> "Narrowing":
        found = [cls(), *filter(None, parts)]
        return cls(coarsest(*(one.computed for one in found)), coarsest(*(one.stored for one in found)))

    @property
    def precision(self) -> str:
        return coarsest(self.computed, self.stored)


class NarrowingFlow:
    """Follows 16-bit types through a graph of any format. It is told the weights, and then the nodes in order."""

    def __init__(self) -> None:
        self.found: dict[str, Narrowing] = {}

    def weight(self, name: str, dtype: str | None) -> None:
        if dtype in NARROW_TYPES:
            self.found[name] = Narrowing(stored=NARROW_TYPES[dtype])

    def node(self, inputs: Iterable[str], outputs: Iterable[str], rounds_to: str | None) -> None:
        """`rounds_to` is the type of a node's results, unless it only moves values about."""
        own = Narrowing(computed=NARROW_TYPES.get(rounds_to or "", "f32"))
        if (joined := Narrowing.joined([own, *map(self.found.get, inputs)])) != Narrowing():
            self.found |= dict.fromkeys(outputs, joined)
