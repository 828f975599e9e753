"""Matching the tensors of two models, where a conversion may have renamed, reordered or transposed them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from normcheck.signature import TensorInfo

# Where the first of two tensors has its channels, if the second has them at the other end.
Channels: TypeAlias = Literal["same", "last", "first"]
_Pair: TypeAlias = tuple[TensorInfo, TensorInfo]
# Types that conversions put for each other, and that hold the same values.
_ALIKE = ({"int32", "int64"}, {"bfloat16", "float16", "float32", "float64"})


def match(ours: Sequence[TensorInfo], theirs: Sequence[TensorInfo]) -> tuple[dict[str, TensorInfo], list[str]]:
    """Their tensor for each of ours that has one, and those of ours that only their order decided.

    Names decide first, then names as converters spell them, then types and shapes.
    """
    found: dict[str, TensorInfo] = {}

    def left(alike: Callable[[TensorInfo, TensorInfo], object]) -> list[_Pair]:
        taken = {info.name for info in found.values()}
        others = _in_order([info for info in theirs if info.name not in taken])
        return [(a, b) for a in _in_order([a for a in ours if a.name not in found]) for b in others if alike(a, b)]

    for alike in (
        lambda a, b: a.name == b.name,
        lambda a, b: _stem(a.name) == _stem(b.name),
        lambda a, b: a.dtype_fits(b) and a.shape_fits(b),
        could_be,
    ):
        while certain := _certain(left(alike)):
            found[certain[0].name] = certain[1]
    unsure = []
    while pairs := left(could_be):
        unsure.append(pairs[0][0].name)
        found[pairs[0][0].name] = pairs[0][1]
    return found, unsure


def converts_to(ours: TensorInfo, theirs: TensorInfo) -> bool:
    return ours.dtype_fits(theirs) or any({ours.dtype, theirs.dtype} <= types for types in _ALIKE)


def axes_for(channels: Channels, rank: int) -> tuple[int, ...] | None:
    """For each axis of the second tensor, that of the first."""
    if channels == "same" or rank < 3:
        return None
    return (0, rank - 1, *range(1, rank - 1)) if channels == "last" else (0, *range(2, rank), 1)


def moved(info: TensorInfo, axes: Sequence[int] | None) -> TensorInfo:
    return replace(info, shape=tuple(info.shape[axis] for axis in axes)) if axes and info.shape else info


def fitting_channels(ours: TensorInfo, theirs: TensorInfo) -> dict[Channels, int]:
    """Each way in which two shapes fit, with the number of sizes that then agree by value or by name."""
    rank = len(ours.shape or theirs.shape or ())
    ways: list[Channels] = ["same", "last", "first"]
    found = {}
    for way in ways[: {3: 2, 4: 3, 5: 3}.get(rank, 1)]:
        turned = moved(ours, axes_for(way, rank))
        if turned.shape_fits(theirs):
            sizes = zip(turned.shape or (), theirs.shape or (), strict=False)
            found[way] = sum(a == b and a is not None for a, b in sizes)
    return found


def could_be(ours: TensorInfo, theirs: TensorInfo) -> bool:
    return converts_to(ours, theirs) and bool(fitting_channels(ours, theirs))


def _certain(pairs: list[_Pair]) -> _Pair | None:
    """A pair of which neither side has another choice."""
    ours, theirs = [a.name for a, _ in pairs], [b.name for _, b in pairs]
    return next(((a, b) for a, b in pairs if ours.count(a.name) == theirs.count(b.name) == 1), None)


def _stem(name: str) -> str:
    """A name without what TensorFlow adds to it, or converters replace in it."""
    return re.sub(r"^serving_default_|:0$|[\W_]", "", name.lower())


def _in_order(infos: list[TensorInfo]) -> list[TensorInfo]:
    """TFLite lists tensors in any order, and keeps the original one as a number: `Identity`, `Identity_1`."""
    parts = [re.fullmatch(r"(Identity|\w*PartitionedCall\w*?)(?:[_:](\d+))?(?::0)?", info.name) for info in infos]
    numbers = {part.string: int(part[2] or 0) for part in parts if part}
    return sorted(infos, key=lambda info: numbers[info.name]) if len(numbers) == len(infos) else infos
