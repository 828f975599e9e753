"""Which column holds the labels, and what kind they are."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from normcheck.datasets.base import LabelKind
from normcheck.datasets.coco import Coco
from normcheck.datasets.files import OverLimitError, printable
from normcheck.datasets.pictures import open_picture
from normcheck.datasets.source import Classes, Source, Unreadable, column_named, plain
from normcheck.datasets.tables import Table
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_NAMES = ("label", "labels")
# These are the labels only where nothing has the names above, and only if they hold classes or pictures.
_OF_CLASSES = ("fine_label", "class", "class_id", "class_name", "category", "target", "targets")
_OF_CLASSES_IN_ARRAYS = ("y", "y_test", "y_val", "arr_1")
_OF_MASKS = ("annotation", "mask", "segmentation", "segmentation_mask", "mask_file_name", "mask_path")
_OF_CLEAN_PICTURES = ("clean", "target", "hr", "gt", "ground_truth", "label_file_name")
# What pandas, R and spreadsheets write for a missing number.
_MISSING = {"na", "n/a", "nan", "null", "none", "-", "?"}
_MOST_CLASSES = 2**20


@dataclass
class Labels:
    kind: LabelKind | None = None
    # The column that holds them, if one does.
    column: str | None = None
    classes: Classes | None = None
    # Whether masks are black and white, so that 255 is class 1 and not a pixel to ignore.
    binary: bool = False
    warnings: list[str] = field(default_factory=list)


def find_labels(source: Source, metrics: Sequence[str]) -> Labels:
    """The job's metrics settle what the labels' own form leaves open."""
    if source.classes:
        return Labels("boxes" if isinstance(source, Coco) else "class", classes=source.classes)
    if key := column_named(source.columns, _NAMES):
        return _in_column(source, key, metrics)
    pictures = [key for key, column in source.columns.items() if column.kind == "picture"]
    key = column_named(pictures, (*_OF_MASKS, *_OF_CLEAN_PICTURES)) if len(pictures) > 1 else None
    others = _OF_CLASSES if isinstance(source, Table) else (*_OF_CLASSES, *_OF_CLASSES_IN_ARRAYS)
    if len(source.columns) > 1 and (key := key or column_named(source.columns, others)):
        labels = _in_column(source, key, metrics)
        if labels.kind == "class" or key in pictures:
            labels.warnings.append(f"{source.name} has no 'label', so {key!r} is taken for the labels.")
            return labels
    if len(source.columns) > 1 and any(column.kind in ("number", "text") for column in source.columns.values()):
        return Labels(
            warnings=[f"{source.name} counts as unlabelled: it has {quoted(source.columns)}, and no 'label'."]
        )
    return Labels()


def _in_column(source: Source, key: str, metrics: Sequence[str]) -> Labels:
    column = source.columns[key]
    if column.kind == "picture":
        return _of_pictures(source, key, metrics)
    first = next((array for cell in next(_cells(source, key, 16)) if (array := numbers(cell)) is not None), None)
    if column.kind != "array" or (first is not None and first.size == 1) or column.shape == (1,):
        return _of_scalars(source, key, metrics)
    if first is None:
        raise InputError(f"the labels of {source.name}, {key!r}, are lists of other things than numbers of one shape.")
    if {"psnr", "cosine"}.isdisjoint(metrics):
        if first.ndim == 1 and (classes := _one_hot(source, key, first.size)):
            return Labels("class", key, classes)
        is_flat = first.ndim == 2 or (first.ndim == 3 and 1 in (first.shape[0], first.shape[2]))
        if is_flat and (first.dtype.kind != "f" or "miou" in metrics):
            return Labels("mask", key)
    return Labels("values", key)


def numbers(cell: Any) -> Array | None:
    """A cell as an array of numbers, or None if it is no such thing."""
    with suppress(ValueError, TypeError, OverflowError):
        array = np.asarray(cell)
        return array if array.dtype.kind in "biuf" else array.astype(np.float64) if array.dtype.kind == "U" else None
    return None


def _cells(source: Source, key: str, step: int) -> Iterator[Sequence[Any] | Array]:
    return (chunk[key] for chunk in source.read(np.arange(source.size), [key], repeat(step)))


def _stated(source: Source, key: str) -> dict[int, str]:
    return dict(enumerate(source.class_names.get(key, ())))


def _one_hot(source: Source, key: str, width: int) -> Classes | None:
    codes: list[Array] = []
    for cells in _cells(source, key, max(1, min(2**18 // max(width, 1), 4096))):
        source.files.hold("the number of elements in the labels", (sum(map(len, codes)) + len(cells)) * width)
        blank = [0] * width
        filled = [blank if isinstance(c, Unreadable | None) else c for c in cells] if isinstance(cells, list) else cells
        rows = numbers(filled)
        if rows is None or rows.shape[1:] != (width,) or ((rows != 0) & (rows != 1)).any() or rows.sum(1).max() > 1:
            return None
        codes.append(np.where(rows.any(axis=1), rows.argmax(axis=1), -1))
    if max(one.max() for one in codes) < 0:
        return None
    stated = _stated(source, key) or {number: str(number) for number in range(width)}
    return Classes(np.concatenate(codes), list(map(str, range(width))), stated, "the places in its one-hot labels")


def _of_scalars(source: Source, key: str, metrics: Sequence[str]) -> Labels:
    """Labels that are one number or one word each."""
    known: dict[str, int] = {}
    parts = []

    def code(cell: Any) -> int:
        name = _name(cell)
        return -1 if name is None else known.setdefault(name, len(known))

    for cells in _cells(source, key, 4096 if source.columns[key].shape is not None else 256):
        if isinstance(cells, np.ndarray):
            distinct, places = np.unique(cells.ravel(), return_inverse=True)
            parts.append(np.array([code(cell) for cell in distinct.tolist()], np.int32)[places])
        else:
            parts.append(np.array([code(cell) for cell in cells], np.int32))
        if len(known) > _MOST_CLASSES:
            return Labels("values", key)
    codes, names, warnings = np.concatenate(parts), list(known), []
    counts = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
    words = [place for place, name in enumerate(names) if numbers(name) is None]
    strays = [place for place in words if names[place].lower() not in _MISSING]
    # Among numbers, a rare word is a slip or a row of totals. As a class it would change the order of all the others.
    if len(words) + 1 < len(names) and counts[strays].sum() <= max(1, source.size // 100):
        if strays:
            odd = quoted(names[place] for place in strays)
            warnings.append(f"The labels of {source.name} are numbers, so rows with {odd} count as having none.")
        codes = np.where(np.isin(codes, words), -1, codes)
    usual = _usual_spellings(names, counts)
    if respelt := [f"{names[own]} as {names[its]}" for own, its in enumerate(usual) if own != its]:
        warnings.append(f"In {source.name}, labels that are only spelt otherwise count as one: {quoted(respelt)}.")
        codes = np.array([*usual, -1])[codes]
    used = np.unique(codes[codes >= 0])
    codes, names = np.where(codes < 0, -1, np.searchsorted(used, codes)), [names[place] for place in used]
    if set(names) <= {"-1"}:
        return Labels(None, key, warnings=[f"{source.name} counts as unlabelled: each {key!r} is -1 or empty."])
    if (values := numbers(names)) is not None and (values % 1).any() and {"top1", "top5"}.isdisjoint(metrics):
        return Labels("values", key)
    return Labels(
        "class", key, Classes(codes, names, _stated(source, key), "the data set's own order"), False, warnings
    )


def _usual_spellings(names: list[str], counts: Array) -> list[int]:
    """The place of each name's commonest spelling. As a class of its own, "Cat" would shift all that follow it."""

    def key(name: str) -> str:
        text = unicodedata.normalize("NFKC", name).rstrip(".")
        # Letters and symbols, such as a and A, are classes that differ only so.
        return " ".join(text.casefold().split()) if len(text) > 2 else name

    keys, usual = list(map(key, names)), dict[str, int]()
    for place in sorted(range(len(names)), key=lambda place: (-counts[place], names[place] != keys[place])):
        usual.setdefault(keys[place], place)
    return [usual[one] for one in keys]


def _name(cell: Any) -> str | None:
    """A class's name, which is the same for 3, 3.0, "3" and [3]. None if it has none."""
    if isinstance(cell, list | np.ndarray):
        return _name(cell[0]) if len(cell) == 1 else None
    if isinstance(cell, str):
        text = cell.strip().strip("\0")
        whole, point, rest = text.partition(".")
        text = whole if point and whole.lstrip("-").isdecimal() and not rest.strip("0") else text
        text = {"true": "1", "false": "0"}.get(text.lower(), text)
        return None if text in ("", "#N/A") else printable(text)
    if isinstance(cell, float | np.floating):
        return None if not math.isfinite(cell) else str(int(cell)) if cell % 1 == 0 else str(cell)
    return str(int(cell)) if isinstance(cell, int | np.integer | np.bool_) else None


def _of_pictures(source: Source, key: str, metrics: Sequence[str]) -> Labels:
    """Masks, or clean pictures. Both may be grey, and then the first few tell."""
    modes, grey = set(), []
    for cell in next(_cells(source, key, 16)):
        try:
            picture = open_picture(source.files, cell) if isinstance(cell, bytes | str) else None
        except InputError as error:
            if isinstance(error, OverLimitError):
                raise
            continue
        if picture:
            modes.add(picture.mode)
            grey += [np.asarray(picture.convert("L").resize((64, 64), 0))] if picture.mode in ("L", "RGB") else []
    levels = set(np.unique(grey).tolist())
    if "miou" in metrics or "psnr" in metrics:
        is_mask = "miou" in metrics
    elif plain(key) in (*_OF_MASKS, *_OF_CLEAN_PICTURES[:-1]):
        is_mask = plain(key) in _OF_MASKS
    else:
        # A mask's classes are numbered from 0 with few gaps, and it has wide areas of one.
        is_even = bool(grey) and np.mean(np.diff(grey) == 0) > 0.9
        is_mask = "RGB" not in modes and (is_even or max(levels - {255}, default=0) < 64)
    return Labels("mask", key, binary=levels == {0, 255}) if is_mask else Labels("values", key)
