"""Tensors that `torch.save` wrote. Only a child unpickles them, and what is read here is its plain copy.

The copy is a numpy archive that keeps the file's name, so that messages and commands name what the user gave.
"""

import json
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from normcheck.errors import InputError, quoted
from normcheck.schema.spec import File, TensorFile
from normcheck.signature import Array
from normcheck.tensors.read import Entry, read_tensors

SUFFIXES = (".pt", ".pth")
# The keys and indexes that lead to a tensor through dicts, tuples and lists.
Place: TypeAlias = Sequence[str | int]
_PLACES = "normcheck_places"


def is_pickled(file: File, path: Path) -> bool:
    return file.suffix in SUFFIXES and not is_plain(file, path)


def is_plain(file: File, path: Path) -> bool:
    """Tell whether a file has PyTorch's suffix, but is already the plain copy."""
    if file.suffix not in SUFFIXES:
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_PLACES}.npy" in archive.namelist()
    except Exception:  # PyTorch's older files are no archives, and parsers fail on damaged bytes in every way there is
        return False


def write_plain(path: Path, places: Sequence[Place], arrays: Sequence[Array]) -> None:
    with path.open("wb") as stream:
        np.savez(stream, *arrays, normcheck_places=json.dumps(places))


def read(file: TensorFile, path: Path, known: Collection[str], orders: Sequence[Sequence[str]]) -> list[Entry]:
    """Read a plain copy, and name its tensors.

    `known` are the model's tensors that a key may name. Tensors with no such key go by the first of `orders` that has
    as many names as the file has tensors, or else by the last.
    """
    places, arrays = _read_plain(file, path)
    if file.name and len(arrays) > 1:
        raise InputError(f"{file.filename} holds {len(arrays)} tensors; give it without '{file.name}='.")
    if file.name or (len(places) == 1 and not _keys(places[0])):
        return [Entry(arrays[0], file.name)]
    names = [next((name for name in _names(place) if name in known), None) for place in places]
    order = next((one for one in orders if len(one) == len(arrays)), orders[-1])
    # If no key is a name of the model's, they are the module's, which an exporter renames but keeps in order.
    # Where some are, another plain key names what is not meant for the model. A nested tensor has no one name, though.
    is_complete = len(order) == len(arrays)
    free = [name for name in order if name not in names]
    entries = []
    for place, name, array in zip(places, names, arrays, strict=True):
        goes_by_order = not _keys(place) or (is_complete and (len(place) > 1 or not any(names)))
        if name is None and not goes_by_order:
            name = _names(place)[0]
        elif name is None and not free:
            raise InputError(f"{file.filename} holds {len(arrays)} tensors, and the model has only {quoted(order)}.")
        entries.append(Entry(array, free.pop(0) if name is None else name))
    return entries


def _read_plain(file: TensorFile, path: Path) -> tuple[list[Place], list[Array]]:
    as_archive = TensorFile(filename="plain.npz", sha256=file.sha256)
    try:
        arrays = {entry.name: entry.array for entry in read_tensors(as_archive, path)[0]}
        places: list[Place] = [list(place) for place in json.loads(arrays[_PLACES].item())]
        if not places:
            raise ValueError
        return places, [arrays[f"arr_{number}"] for number in range(len(places))]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{file.filename} is damaged. Save it again with torch.save.") from None


def _keys(place: Place) -> list[int]:
    """Give the positions of the steps that are a dict's keys."""
    return [at for at, step in enumerate(place) if isinstance(step, str)]


def _names(place: Place) -> list[str]:
    """Give what a model may call a tensor: its keys from any of them on, joined as the exporters join them."""
    joined = [joint.join(map(str, place[at:])) for at in _keys(place) for joint in "_."]
    return [*joined, *map(str.lower, joined)]
