"""Nested arguments and results of a Python call, and the flat, named tensors that stand for them. Imports no torch."""

import copy
import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from normcheck.signature import Tensors

# The positions, keys and fields that lead to a leaf of a nested value.
Place: TypeAlias = tuple[Any, ...]


@dataclass(eq=False)
class Slot:
    """Stands in a call's arguments for one input. It is no dataclass to `leaves`, but a leaf."""

    name: str
    # The type in which the module takes it.
    dtype: str | None = None
    # Where the user's tensor lay. Without one, it goes where the module's weights are.
    device: str | None = None
    # The module takes a Python number, of which the tracing exporter has made an input.
    is_number: bool = False


@dataclass(frozen=True)
class Call:
    """One way to call a module: the user's arguments, with a slot in the place of each tensor."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # The user's tensors, by their slots' names: those that the model under test takes, and those that it lacks.
    given: Tensors = field(default_factory=dict)
    held: Tensors = field(default_factory=dict)

    @property
    def slots(self) -> dict[str, Slot]:
        return {leaf.name: leaf for _, leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Slot)}


def is_tensor(value: object) -> bool:
    """Whether it is an array of numpy or of torch. Whoever has one of torch has imported that."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray | np.generic) or (torch is not None and isinstance(value, torch.Tensor))


def is_value(value: object) -> bool:
    """Whether an exporter may make an input or an output of it."""
    return is_tensor(value) or isinstance(value, int | float)


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """All that is no container, in the order in which PyTorch's exporters flatten it."""
    if (items := _items(value)) is None:
        yield place, value
    for key, item in (items or {}).items():
        yield from leaves(item, (*place, key))


def mapped(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """A nested value with each leaf changed, in new containers of the same types."""
    if (items := _items(value)) is None:
        return change(place, value)
    items = {key: mapped(item, change, (*place, key)) for key, item in items.items()}
    if isinstance(value, tuple | list):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    other = copy.copy(value)
    for key, item in items.items():
        if isinstance(other, MutableMapping):
            other[key] = item
        else:
            object.__setattr__(other, key, item)  # the dataclass may be frozen
    return other


def named_outputs(result: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """What a module returned, flattened and without None, and those names that are no key or field of its own."""
    found = [(place[-1] if place else None, leaf) for place, leaf in leaves(result) if is_value(leaf)]
    keys = {key for key, count in Counter(key for key, _ in found).items() if count == 1 and isinstance(key, str)}
    outputs = {}
    for number, (key, leaf) in enumerate(found):
        outputs[key if key in keys else unused_name(f"output_{number}", keys)] = leaf
    return outputs, frozenset(outputs.keys() - keys)


def unused_name(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Slot):
        return {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
    return None
