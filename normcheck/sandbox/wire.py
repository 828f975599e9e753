"""Tensors between processes. Small ones travel in the message, and the others as `.npy` files in a folder."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from normcheck.runtimes.values import Structure, as_array, structure_of, with_structure
from normcheck.signature import Tensors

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
