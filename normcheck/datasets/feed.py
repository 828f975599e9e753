"""Batches for one model: samples are prepared a chunk at a time, and then dealt into batches."""

import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np

from normcheck.datasets.ahead import ahead, spread
from normcheck.datasets.base import Batch, DataSet, Item
from normcheck.datasets.coco import Coco
from normcheck.datasets.files import OverLimitError
from normcheck.datasets.matching import Matching, tried_places, unreadable_start
from normcheck.datasets.pictures import open_picture
from normcheck.datasets.pixels import read_mask
from normcheck.datasets.samples import Samples
from normcheck.datasets.slots import Prepared, Slot, array_of, slots_of, usable
from normcheck.datasets.source import Chunk
from normcheck.datasets.text import TextFiller
from normcheck.errors import InputError
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import JobSpec, Locate
from normcheck.signature import Array, Tensors
from normcheck.tensors.image import decoding

# An open batch has inputs of about the first size, and outputs of at most the second.
_BATCH_BYTES, _OUTPUT_BYTES, _MOST_BATCH_BYTES = 2**23, 2**26, 2**31
# Each text is padded to the longest in its batch, which wastes more the larger that is.
_LARGEST_BATCH, _LARGEST_TEXT_BATCH = 256, 16
_CHUNK_BYTES, _LARGEST_CHUNK = 2**22, 256
# Smaller pictures spend their time in Python, where threads only get in each other's way.
_PIXELS_FOR_THREADS, _MOST_THREADS = 128 * 128, 8
# A chunk, and where its samples go once they are prepared.
_Task: TypeAlias = tuple[Prepared, Chunk]


class ModelFeed:
    """The one implementation of `Feed`."""

    def __init__(
        self, data: Samples, spec: JobSpec, locate: Locate, model: ModelInfo, layout: str, aliases: Mapping[str, str]
    ) -> None:
        self.dataset: DataSet = data
        self._data, self._slots = data, slots_of(model, spec, layout, aliases)
        self._matching = matching = Matching(data, spec, locate, model, self._slots)
        self._fillers, self._pictures = matching.fillers, matching.pictures
        self._text = next((filler for filler in self._fillers if isinstance(filler, TextFiller)), None)
        self._columns = list(dict.fromkeys(key for filler in self._fillers for key in filler.columns))
        if data.label_kind in ("mask", "values") and data.labels.column not in self._columns:
            self._columns.append(str(data.labels.column))
        self._batched = {slot.name: filler.batched for filler in self._fillers for slot in filler.slots}
        self.preprocessing = "; ".join(filter(None, (filler.said for filler in self._fillers))) or None

        sample = self._first_sample()
        firsts = (slot.info.shape[0] for slot in self._slots if self._batched.get(slot.name) and slot.info.shape)
        sizes = dict.fromkeys(firsts)
        self._fixed = next((size for size in sizes if isinstance(size, int)), None)
        if self._fixed == 0 or sum(isinstance(size, int) for size in sizes) > 1:
            raise InputError(f"the model's inputs start with the sizes {list(sizes)}, which are no one batch.")
        sample_bytes = max(1, sum(array.nbytes for array in sample.values()))
        if not all(self._batched.values()):
            self.batch_size = 1
        elif self._fixed:
            self.batch_size = self._fixed
        else:
            most = (model.size_ranges.get(str(size), (0, None))[1] for size in sizes)
            self.batch_size = min(spec.batch or self._usual_batch(model, sample_bytes), data.size, *filter(None, most))
        rows = self._fixed or self.batch_size
        elements = rows * sum(array.size for array in sample.values())
        data.source.files.hold("the number of elements in a batch", elements)
        if rows * sample_bytes > _MOST_BATCH_BYTES:
            raise InputError(f"a batch of {rows:,} samples takes {rows * sample_bytes >> 20:,} MiB. Lower --batch.")
        pixels = math.prod(self._pictures.first_size) if self._pictures else 0
        # Pictures that keep their own sizes may be far larger than the first.
        is_open = self._pictures and not (self._pictures.steps.size or self._pictures.steps.crop)
        step = min(_LARGEST_CHUNK // (16 if is_open else 1), max(1, _CHUNK_BYTES // max(sample_bytes, pixels)))
        self._step = step - step % self.batch_size or step
        self._threads = min(os.cpu_count() or 1, _MOST_THREADS) if pixels >= _PIXELS_FOR_THREADS else 1

    def _first_sample(self) -> Tensors:
        reasons = []
        with closing(self._chunks(tried_places(self._data), repeat(1))) as chunks:
            for task in chunks:
                prepared = self._inputs(task)
                if not prepared.failed:
                    return {name: np.asarray(arrays[0]) for name, arrays in prepared.inputs.items()}
                reasons.append(prepared.failed[0])
        raise unreadable_start(self._data, reasons[0])

    def _usual_batch(self, model: ModelInfo, sample_bytes: int) -> int:
        shapes = [info.shape for info in model.signature.outputs if info.shape is not None]
        # Detectors often list the boxes of a whole batch together, and other outputs may have no batch at all.
        if self._data.label_kind == "boxes" or any(not shape or isinstance(shape[0], int) for shape in shapes):
            return 1
        length = self._text.length if self._text else 1
        made = sum(4 * math.prod(size if isinstance(size, int) else length for size in shape[1:]) for shape in shapes)
        most = _LARGEST_TEXT_BATCH if self._text else _LARGEST_BATCH
        return 1 << max(1, min(most, _BATCH_BYTES // sample_bytes, _OUTPUT_BYTES // max(made, 1))).bit_length() - 1

    def batches(self) -> Generator[Batch, None, None]:
        dealer = _Dealer(self)
        with closing(self._chunks(self._data.places, chain([self.batch_size], repeat(self._step)))) as chunks:
            # A plan takes only the first batch, and needs no thread for that.
            yield from dealer.add(self._prepared(next(chunks)))
            ready = spread(self._prepared, chunks, self._threads)
            with closing(ready), closing(ahead(map(dealer.add, ready))) as dealt:
                yield from chain.from_iterable(dealt)
        yield from dealer.rest()

    def _chunks(self, places: Array, steps: Iterator[int]) -> Generator[_Task, None, None]:
        start = 0
        with closing(self._data.source.read(places, self._columns, steps)) as chunks:
            for chunk in chunks:
                end = start + len(chunk[self._columns[0]])
                yield Prepared(start, places[start:end]), chunk
                start = end

    def _inputs(self, task: _Task) -> Prepared:
        prepared, chunk = task
        for filler in self._fillers:
            filler.fill(chunk, prepared)
        return prepared

    def _prepared(self, task: _Task) -> Prepared:
        prepared, data = self._inputs(task), self._data
        if isinstance(data.source, Coco) and data.label_kind:
            prepared.labels = [data.source.boxes(place, data.numbers) for place in prepared.places.tolist()]
        elif data.labels.classes:
            codes = data.labels.classes.codes[prepared.places]
            classes = np.where(codes < 0, -1, data.numbers[codes])
            prepared.labels = [classes[at, ...] for at in range(len(classes))]
            for at in np.flatnonzero(classes < 0).tolist():
                prepared.failed.setdefault(at, "it has no label: that is -1, empty, or no class.")
        elif data.label_kind and (column := data.labels.column):
            prepared.labels = [self._label(cell, column, prepared, at) for at, cell in enumerate(task[1][column])]
        if prepared.tokens is None and (masks := prepared.inputs.get("attention_mask")) is not None:
            prepared.tokens = [_tokens(mask) for mask in masks]
        return prepared

    def _label(self, cell: Any, column: str, prepared: Prepared, at: int) -> Array | None:
        data, pictures = self._data, self._pictures
        size = prepared.file_sizes[at] if prepared.file_sizes else None
        try:
            if at in prepared.failed:
                return None
            if data.label_kind == "mask":
                mask = read_mask(data, cell, column)
                return pictures.mask_as_fed(mask, size) if pictures and size else mask
            if pictures and size and data.source.columns[column].holds_pixels:
                prepared.peak = pictures.peak
                return pictures.clean_picture(cell, column, size)
            if data.source.columns[column].kind != "picture":
                return array_of(cell, column)
            with decoding():
                return np.asarray(open_picture(data.source.files, usable(cell, column)))
        except OverLimitError:
            raise
        except InputError as error:
            prepared.failed[at] = f"its label: {error}"
            return None

    def ragged(self) -> Mapping[str, int]:
        """The inputs whose samples may differ in length within a batch, each with what pads it."""
        return self._text.pads if self._text else {}

    def batch(self, samples: Sequence[Sequence[Array]], names: Sequence[str], items: list[Item]) -> tuple[Tensors, int]:
        """The inputs for these samples, each of which has an array for each name, and the number of rows."""
        filled = [*samples, *[samples[-1]] * ((self._fixed or 0) - len(samples))]
        pads, inputs = self.ragged(), {}
        for name, arrays in zip(names, zip(*filled, strict=True), strict=True):
            if name in pads:
                inputs[name] = np.full((len(arrays), max(map(len, arrays))), pads[name], arrays[0].dtype)
                for row, array in zip(inputs[name], arrays, strict=True):
                    row[: len(array)] = array
            else:
                inputs[name] = np.array(arrays, order="C")
            inputs[name] = inputs[name] if self._batched[name] else inputs[name][0, ...]
        for slot in self._matching.missing:
            shape = self._shape_beside(slot, inputs, len(filled), items[0])
            self._data.source.files.hold("the number of elements in a batch", math.prod(shape))
            inputs[slot.name] = (np.ones if self._matching.is_ones(slot) else np.zeros)(shape, slot.dtype)
        return {slot.name: inputs[slot.name] for slot in self._slots}, len(filled) if all(self._batched.values()) else 0

    def _shape_beside(self, slot: Slot, inputs: Tensors, rows: int, item: Item) -> tuple[int, ...]:
        """The shape of an input that the data set lacks. Its open sizes follow those of the others."""
        shape, known = slot.info.shape or (), dict[object, int]()
        for other in (other for other in self._slots if other.name in self._batched and other.info.shape):
            sizes = inputs[other.name].shape
            known |= {symbol: size for symbol, size in zip(other.info.shape or (), sizes, strict=True) if symbol}
            known |= {(len(sizes), axis): size for axis, size in enumerate(sizes)}
        if self._matching.is_ones(slot) and item.fed_size:
            known |= {(3, 1): item.fed_size[1], (3, 2): item.fed_size[0]}
        # A decoder's cache starts empty.
        guesses = (
            0 if "past" in str(size) else known.get((len(shape), axis), 1 if axis else rows)
            for axis, size in enumerate(shape)
        )
        return tuple(
            size if isinstance(size, int) else known.get(size, guess)
            for size, guess in zip(shape, guesses, strict=True)
        )


class _Dealer:
    """Deals prepared samples into batches, in order. A batch ends early where the shapes change."""

    def __init__(self, feed: ModelFeed) -> None:
        self._feed, self._names = feed, list[str]()
        self._samples: list[Sequence[Array]] = []
        self._items, self._unreadable, self._shapes = list[Item](), dict[int, str](), list[object]()

    def add(self, prepared: Prepared) -> list[Batch]:
        """The batches that these samples complete."""
        feed, batches, self._names = self._feed, [], list(prepared.inputs)
        even = [place for place, name in enumerate(self._names) if name not in feed.ragged()]
        facts = (prepared.labels, prepared.tokens, prepared.file_sizes, prepared.fed_sizes)
        samples = zip(*prepared.inputs.values(), strict=True)
        described = zip(samples, *(one or repeat(None) for one in facts), strict=False)
        for at, (sample, label, tokens, file_size, fed_size) in enumerate(described):
            index = prepared.start + at
            if at in prepared.failed:
                self._unreadable[index] = f"{feed.dataset.sample_name(index)}: {prepared.failed[at]}"
                continue
            shapes: list[object] = [sample[place].shape for place in even]
            if self._samples and shapes != self._shapes:
                batches.append(self._dealt())
            self._shapes = shapes
            self._samples.append(sample)
            self._items.append(Item(index, label, tokens, file_size, fed_size, prepared.peak))
            if len(self._samples) == feed.batch_size:
                batches.append(self._dealt())
        return batches

    def rest(self) -> list[Batch]:
        return [self._dealt()] if self._samples or self._unreadable else []

    def _dealt(self) -> Batch:
        inputs, rows = self._feed.batch(self._samples, self._names, self._items) if self._samples else ({}, 0)
        batch = Batch(inputs, self._items, rows, self._unreadable)
        self._samples, self._items, self._unreadable = [], [], {}
        return batch


def _tokens(mask: Array | None) -> int | None:
    """The number of tokens in text that came tokenised, if its padding is on the right."""
    if mask is None or mask.ndim != 1:
        return None
    count = int(np.count_nonzero(mask))
    return count if mask[:count].all() else None
