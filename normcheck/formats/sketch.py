"""A model's graph without its large weights, in ONNX's vocabulary. Inputs are worked out from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from normcheck.signature import Array

Sizes: TypeAlias = tuple[int | None, ...]
# A tensor with more elements is data or a weight, and not a shape or a parameter.
MOST_KNOWN_VALUES = 4096
# The operator of a step of which it is only known that its result has the type and shape of its first input.
LIKE_ITS_INPUT = "LikeItsInput"


class Known(NamedTuple):
    """What is known of a tensor. `dtype` is ONNX's number for its type, or 0."""

    dtype: int = 0
    shape: Sizes | None = None
    value: Array | None = None


class Body(NamedTuple):
    """A graph or a subgraph."""

    steps: Sequence["Step"]
    outputs: Sequence[str]


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One node. An input that is left out has the empty name."""

    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    name: str = ""
    # Those of an If are its then and else branches, in that order.
    bodies: Sequence[Body] = ()


@dataclass(frozen=True, eq=False)
class Sketch:
    """A whole model. No two of its tensors have the same name, even in different subgraphs."""

    body: Body
    # The tensor that each of the model's inputs feeds.
    inputs: Mapping[str, str]
    constants: Mapping[str, Known]
    # What the file says of the other tensors, which may be out of date.
    declared: Mapping[str, Known]
    opsets: Mapping[str, int]

    def steps(self) -> Iterator[Step]:
        """Every step, each before those of its subgraphs."""
        return _steps(self.body)


def _steps(body: Body) -> Iterator[Step]:
    for step in body.steps:
        yield step
        for inner in step.bodies:
            yield from _steps(inner)
