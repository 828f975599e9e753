"""Tensors between processes. Small ones travel in the message, and the others as `.npy` files in a folder."""

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from normcheck.runtimes.values import Structure, as_array, structure_of, with_structure
from normcheck.signature import Array, Tensors

# Starts every reply. A start-up hook of the child's Python may print before the channel is set apart.
MARK = b"\x1enormcheck "
# For all of one message. It must fit a pipe, or a child that hangs would block its parent's write.
_INLINE_BYTES = 2**14
# By name: the structure of a container, and the type, shape and bytes or None for a file. Files are numbered, since a
# tensor's name is no file name.
Packed: TypeAlias = dict[str, tuple[Structure, tuple[str, tuple[int, ...], str] | None]]


class ScratchError(OSError):
    """A tensor could not be written. That is the machine's fault, and not the runtime's."""


def framed(reply: Mapping[str, object]) -> bytes:
    return MARK + json.dumps(reply).encode() + b"\n"


def pack(folder: Path, tensors: Mapping[str, object]) -> Packed:
    packed: Packed = {}
    room = _INLINE_BYTES
    for number, (name, value) in enumerate(tensors.items()):
        try:
            array = as_array(value)
        except TypeError as error:
            raise TypeError(f"{name!r} is {error}, which cannot be compared") from None
        structure, array = structure_of(array), with_structure(array, ())
        if array.nbytes <= room:
            room -= array.nbytes
            packed[name] = structure, (array.dtype.str, array.shape, b64encode(array.tobytes()).decode())
            continue
        try:
            folder.mkdir(exist_ok=True)
            np.save(folder / f"{number}.npy", array, allow_pickle=False)
        except OSError as error:  # numpy gives no errno for a short write
            raise ScratchError(f"the disk of {folder.parent.parent} is full or cannot be written: {error}") from None
        packed[name] = structure, None
    return packed


def unpack(folder: Path, packed: Packed) -> Tensors:
    """The tensors of a message. Their files are removed, so that no answer can be read twice."""
    tensors = {}
    for number, (name, (structure, inline)) in enumerate(packed.items()):
        if inline:
            dtype, shape, content = inline
            array = np.frombuffer(b64decode(content), dtype).reshape(shape).copy()
        else:
            array = np.load(folder / f"{number}.npy", allow_pickle=False)
            (folder / f"{number}.npy").unlink()
        tensors[name] = with_structure(array, structure)
    return tensors


def pack_many(folder: Path, calls: Sequence[Tensors]) -> Packed:
    """The tensors of many calls, in two arrays for each name, so that small ones do not cost a file each."""
    parts = {name: joined([call[name] for call in calls]) for name in calls[0]}
    return pack(folder, {f"{at}{name}": x for name, both in parts.items() for at, x in enumerate(both)})


def unpack_many(folder: Path, packed: Packed) -> list[Tensors]:
    parts = unpack(folder, packed)
    columns = {key[1:]: split(x, parts[f"1{key[1:]}"]) for key, x in parts.items() if key[0] == "0"}
    return [dict(zip(columns, call, strict=True)) for call in zip(*columns.values(), strict=True)]


def joined(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """Arrays of any shapes as two: all their elements, and each one's rank followed by its sizes."""
    shapes = np.array([size for x in arrays for size in (x.ndim, *x.shape)], np.int64)
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate([x.reshape(-1) for x in arrays]), shapes


def split(elements: Array, shapes: Array) -> Iterator[Array]:
    sizes, start = iter(shapes.tolist()), 0
    for rank in sizes:
        shape = [next(sizes) for _ in range(rank)]
        yield elements[start : (start := start + math.prod(shape))].reshape(shape)
