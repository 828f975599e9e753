"""A data set with its labels in the model's order, whole or as a seeded sample."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Self

import numpy as np
from PIL import Image

from normcheck.datasets.base import LabelKind, Preview
from normcheck.datasets.classes import Listed, order_of
from normcheck.datasets.files import printable
from normcheck.datasets.labels import Labels, find_labels, numbers
from normcheck.datasets.pictures import open_picture
from normcheck.datasets.source import Source, column_named
from normcheck.datasets.tables import PICTURE_COLUMNS, TEXT_COLUMNS, TEXT_PAIRS
from normcheck.errors import InputError
from normcheck.signature import Array
from normcheck.tensors.image import decoding, with_channels

_PREVIEW_SIDE, _PREVIEW_CHARACTERS = 96, 200


@dataclass(eq=False)
class Samples:
    """The one implementation of `DataSet`."""

    source: Source
    labels: Labels
    # The place in the source of each sample.
    places: Array
    # The model's number for each of the classes in `labels`.
    numbers: Array
    name: str
    size: int
    total: int
    label_kind: LabelKind | None
    classes: Sequence[str]
    class_order: str | None
    warnings: Sequence[str]

    @classmethod
    def of(cls, source: Source, metrics: Sequence[str], listed: Listed | None) -> Self:
        labels = find_labels(source, metrics)
        order = order_of(labels.classes, listed) if labels.classes else None
        return cls(
            source,
            labels,
            np.arange(source.size),
            order.numbers if order else np.zeros(0, np.int64),
            name=source.name,
            size=source.size,
            total=source.size,
            label_kind=labels.kind,
            classes=order.names if order else listed.names() if listed else [],
            class_order=str(order) if order else None,
            warnings=[*source.warnings, *labels.warnings],
        )

    def subset(self, size: int, seed: int) -> Self:
        if size >= self.size:
            return self
        # In a random order, each class's samples queue for places, which are dealt out as Sainte-Laguë deals seats.
        shuffled = np.random.default_rng(seed).permutation(self.places)
        codes = self.labels.classes.codes[shuffled] + 1 if self.labels.classes else np.zeros(self.size, np.int64)
        counts, by_class = np.bincount(codes), np.argsort(codes, kind="stable")
        rank = np.empty(self.size)
        rank[by_class] = np.arange(self.size) - (np.cumsum(counts) - counts)[codes[by_class]]
        turn = np.where((rank == 0) & (codes > 0), 0, (rank + 0.5) / counts[codes])
        return replace(self, places=np.sort(shuffled[np.argsort(turn, kind="stable")[:size]]), size=size)

    def sample_name(self, index: int) -> str:
        return self.source.sample_name(int(self.places[index]))

    def input_columns(self) -> list[str]:
        return [key for key in self.source.columns if key != self.labels.column]

    def picture_column(self) -> str | None:
        """The column of the pictures that a model sees. A table may have both their bytes and their old paths."""
        columns = self.source.columns
        pictures = [key for key in self.input_columns() if columns[key].kind == "picture"]
        pictures = [key for key in pictures if not columns[key].by_path] or pictures
        named = column_named(pictures, (*PICTURE_COLUMNS, "pixel_values", "input", "noisy", "lr"))
        return named or (pictures[0] if len(pictures) == 1 else None)

    def text_columns(self) -> list[str]:
        """The column of the text, or the two of a pair."""
        texts = [key for key in self.input_columns() if self.source.columns[key].kind == "text"]
        for names in (*TEXT_PAIRS, *((name,) for name in TEXT_COLUMNS)):
            if len(found := [key for name in names if (key := column_named(texts, [name]))]) == len(names):
                return found
        return texts if len(texts) == 1 else []

    def previews(self, indexes: Sequence[int]) -> list[Preview]:
        arrays = [key for key in self.input_columns() if self.source.columns[key].kind == "array"]
        picture = self.picture_column() or (arrays[0] if len(arrays) == 1 else None)
        texts = self.text_columns()
        columns, wanted = [*filter(None, [picture]), *texts], sorted(set(indexes))
        found = {}
        chunks = self.source.read(self.places[wanted], columns, repeat(1)) if columns and wanted else ()
        for index, chunk in zip(wanted, chunks, strict=False):
            text = " | ".join(cell for key in texts if isinstance(cell := chunk[key][0], str))
            shown = printable(" ".join(text[: 4 * _PREVIEW_CHARACTERS].split()))[:_PREVIEW_CHARACTERS]
            found[index] = Preview(self._thumbnail(chunk[picture][0]) if picture else None, shown or None)
        return [found.get(index, Preview()) for index in indexes]

    def _thumbnail(self, cell: Any) -> str | None:
        with suppress(InputError), decoding():
            picture = open_picture(self.source.files, cell) if isinstance(cell, bytes | str) else _drawn(numbers(cell))
            if picture:
                picture = with_channels(picture, 1 if picture.mode == "L" else 3)
                picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
                # JPEG would blur a tiny picture, which a page then enlarges.
                kind = "png" if max(picture.size) <= _PREVIEW_SIDE // 2 else "jpeg"
                picture.info.clear()
                picture.save(content := io.BytesIO(), kind)
                return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
        return None


def _drawn(array: Array | None) -> Image.Image | None:
    """An array that has the shape of a picture, with its values stretched over the levels unless they are levels."""
    if array is None:
        return None
    array = array.squeeze()
    array = array.transpose(1, 2, 0) if array.ndim == 3 and array.shape[0] == 3 != array.shape[2] else array
    if array.shape[2:] not in ((), (3,)) or array.ndim < 2 or min(array.shape[:2]) < 4:
        return None
    if array.dtype != np.uint8:
        values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        array = ((values - values.min()) * 255 / (np.ptp(values) or 1)).round().astype(np.uint8)
    return Image.fromarray(array)
