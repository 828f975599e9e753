"""A data set as plain texts, for a language model. Any labels are passed over."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from normcheck.datasets.labels import numbers
from normcheck.datasets.source import Source, Unreadable, column_named
from normcheck.datasets.tables import TEXT_COLUMNS
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_STEP = 64


@dataclass
class Texts:
    """Each sample is a text, or token ids. Empty ones are left out, as WikiText has many."""

    name: str
    # A table, or the lines of a file.
    source: Source | Sequence[str | list[int]]
    places: Array
    total: int
    # The samples that could not be read, with the reasons, as far as it has been read.
    unreadable: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, source: Source | Sequence[str | list[int]], limit: int | None, seed: int) -> "Texts":
        total = source.size if isinstance(source, Source) else len(source)
        return cls(name, source, np.sort(np.random.default_rng(seed).permutation(total)[:limit]), total)

    def sample_name(self, index: int) -> str:
        place = int(self.places[index])
        return self.source.sample_name(place) if isinstance(self.source, Source) else f"text {place + 1}"

    def __iter__(self) -> Iterator[tuple[int, str | list[int]]]:
        for index, (cell, mask) in enumerate(self._cells()):
            if cell is None or (isinstance(cell, str) and not cell.strip()):
                continue
            if isinstance(cell, str | int | float):
                yield index, str(cell)
            elif (ids := numbers(cell)) is not None and ids.ndim == 1 and not (ids % 1).any():
                kept = numbers(mask) if mask is not None else None
                yield (
                    index,
                    (ids[kept != 0] if kept is not None and kept.shape == ids.shape else ids).astype(int).tolist(),
                )
            else:
                reason = cell.reason if isinstance(cell, Unreadable) else "it is neither text nor token ids."
                self.unreadable[index] = f"{self.sample_name(index)}: {reason}"

    def _cells(self) -> Iterator[tuple[Any, Any]]:
        source = self.source
        if not isinstance(source, Source):
            yield from ((source[place], None) for place in self.places.tolist())
            return
        texts = [key for key, column in source.columns.items() if column.kind == "text"]
        key = column_named(texts, (*TEXT_COLUMNS, "prompt")) or column_named(source.columns, ("input_ids", "tokens"))
        if not (key := key or (texts[0] if len(texts) == 1 else None)):
            raise InputError(f"{self.name} has {quoted(source.columns)}. Perplexity needs 'text' or 'input_ids'.")
        mask = column_named(source.columns, ["attention_mask"])
        with closing(source.read(self.places, [key, *filter(None, [mask])], repeat(_STEP))) as chunks:
            for chunk in chunks:
                yield from zip(chunk[key], chunk[mask] if mask else repeat(None), strict=False)
