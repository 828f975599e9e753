"""A model's inputs and outputs. Plain dataclasses, because the child process uses them too."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
# A size, the name of a symbolic size, or None where nothing is known.
Dimension: TypeAlias = int | str | None
COMPARABLE = frozenset(
    ["bool", "str", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
)
# Outputs of these types are compared too. `runtimes/values.py` says how arrays hold them, and bfloat16.
CONTAINERS = frozenset(["map", "optional", "sequence"])


@dataclass(frozen=True)
class TensorInfo:
    """What is known of one tensor. `dtype` is numpy's name for it, `str`, `bfloat16` or a container's."""

    name: str
    dtype: str | None = None
    shape: tuple[Dimension, ...] | None = None
    layout: str | None = None

    @classmethod
    def of(cls, name: str, array: Array) -> "TensorInfo":
        return cls(name, "str" if array.dtype.kind in "OSUT" else array.dtype.name, array.shape)

    def as_held(self) -> "TensorInfo":
        """What is known of the array that holds it."""
        if self.dtype in CONTAINERS:
            return TensorInfo(self.name)
        return replace(self, dtype="float32") if self.dtype == "bfloat16" else self

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype or ''}[...]"
        return f"{self.dtype or ''}[{','.join('?' if size is None else str(size) for size in self.shape)}]"

    def with_layout(self) -> str:
        return f"{self}:{self.layout}" if self.layout else str(self)

    def shape_fits(self, other: "TensorInfo") -> bool:
        """Whether no size or rank that both sides fix differs."""
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            mine == theirs or not (isinstance(mine, int) and isinstance(theirs, int))
            for mine, theirs in zip(self.shape, other.shape, strict=True)
        )

    def dtype_fits(self, other: "TensorInfo") -> bool:
        return self.dtype is None or other.dtype is None or self.dtype == other.dtype

    def fits(self, other: "TensorInfo", *, loose: bool = False) -> bool:
        """Tell whether two views can be of the same tensor. `loose` forgives another dtype, and axes of size 1."""
        if self.layout and other.layout and self.layout != other.layout:
            return False
        if not loose or self.shape is None or other.shape is None:
            return self.shape_fits(other) and (loose or self.dtype_fits(other))
        return _fit_but_for_ones(self.shape, other.shape)


def _fit_but_for_ones(mine: tuple[Dimension, ...], theirs: tuple[Dimension, ...]) -> bool:
    if not (mine and theirs):
        return all(size == 1 or not isinstance(size, int) for size in (*mine, *theirs))
    first_open = [not isinstance(shape[0], int) for shape in (mine, theirs)]
    return (
        ((mine[0] == theirs[0] or any(first_open)) and _fit_but_for_ones(mine[1:], theirs[1:]))
        or ((mine[0] == 1 or first_open[0]) and _fit_but_for_ones(mine[1:], theirs))
        or ((theirs[0] == 1 or first_open[1]) and _fit_but_for_ones(mine, theirs[1:]))
    )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    # The first size of the first input, if it is fixed.
    batch_size: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        size = (self.inputs[0].shape or (None,))[0] if self.inputs else None
        object.__setattr__(self, "batch_size", size if isinstance(size, int) else None)
