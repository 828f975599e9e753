"""Which columns of a data set fill which of a model's inputs."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import repeat
from typing import Any

import numpy as np

from normcheck.datasets.files import Archive, OverLimitError
from normcheck.datasets.labels import numbers
from normcheck.datasets.pictures import open_picture
from normcheck.datasets.pixels import PictureFiller
from normcheck.datasets.samples import Samples
from normcheck.datasets.slots import ArrayFiller, Filler, Slot, StringFiller, array_of, usable
from normcheck.datasets.source import column_named, plain
from normcheck.datasets.tables import is_text_column
from normcheck.datasets.text import TextFiller, token_slots
from normcheck.errors import InputError, quoted
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import JobSpec, Locate
from normcheck.signature import Array
from normcheck.tensors.preprocessing import CONFIG_NAME, MOST_CONFIG_BYTES, configured, read_config

# If none of this many samples can be read, the fault is in the job and not in them.
_MOST_TRIED = 100
_PIXEL = re.compile(r"(?:pixel|pix|px)[ _.]?(\d{1,9})", re.IGNORECASE)
# Columns that number the rows, and are no features.
_INDEX = re.compile(r"(row_?|sample_?)?(id|idx|index|no|nr)|#|unnamed:_\d+|_index_level_\d+_")


class Matching:
    """Gives each input a filler, or leaves it among the `missing`."""

    def __init__(self, data: Samples, spec: JobSpec, locate: Locate, model: ModelInfo, slots: Sequence[Slot]) -> None:
        self._data, self._spec, self._locate, self._model = data, spec, locate, model
        self._columns, self._is_sole = data.source.columns, len(slots) == 1
        self.fillers, self.missing = list[Filler](), list(slots)
        files = data.source.files
        if not spec.preprocessor and isinstance(files, Archive) and files.has(CONFIG_NAME) and files.size(CONFIG_NAME):
            self._config, has_config = read_config(CONFIG_NAME, files.head(CONFIG_NAME, MOST_CONFIG_BYTES)), True
        else:
            self._config, has_config = configured(spec, locate), bool(spec.preprocessor)
        self._has_flags = spec.image.changes_pixels
        self._has_steps = self._has_flags or has_config
        self._by_name()
        self._by_kind()
        needed = [slot for slot in self.missing if slot.name not in model.unused_inputs and not self.is_ones(slot)]
        if not self.fillers or (needed and not spec.zero_missing):
            inputs = ", ".join(f"{slot.name!r} ({slot.info})" for slot in (needed or slots)[:8]) or "at all"
            raise InputError(
                f"{data.name} has nothing for input {inputs}. It has {quoted(self._columns)}. "
                + ("Add a column of that name, or --zero-missing." if self.fillers else "Name a column after it.")
            )
        if self._has_flags and not self.pictures:
            raise InputError(f"the --image flags are for pictures, and {data.name} gives the model none.")

    @property
    def pictures(self) -> PictureFiller | None:
        return next((filler for filler in self.fillers if isinstance(filler, PictureFiller)), None)

    def is_ones(self, slot: Slot) -> bool:
        """DETR's mask says which pixels are no padding, and here none are."""
        return slot.name == "pixel_mask" and bool(self.pictures)

    def _by_name(self) -> None:
        columns = self._data.input_columns()
        for slot in list(self.missing):
            # TensorFlow's converters write `serving_default_x:0` for `x`.
            bare = [plain(re.sub(r"^serving_default_|:0$", "", name)) for name in slot.names]
            key = next((name for name in slot.names if name in self._columns), None) or column_named(columns, bare)
            column = self._columns[key] if key else None
            is_text_for_tokens = column and column.kind == "text" and slot.dtype != "str"
            # One of several features may well share the name of the input that takes them all.
            is_feature = column and column.kind == "number" and self._is_sole and len(self._features()) > 1
            if key and not is_text_for_tokens and not (is_feature and set((slot.info.shape or ())[1:]) - {1}):
                self._add(self._filler(slot, [key]))

    def _by_kind(self) -> None:
        def free(*kinds: str) -> list[str]:
            taken = {key for filler in self.fillers for key in filler.columns}
            return [key for key in self._data.input_columns() if key not in taken and self._columns[key].kind in kinds]

        def waiting() -> list[Slot]:
            used = [slot for slot in self.missing if slot.name not in self._model.unused_inputs]
            return used if used or self.fillers else self.missing

        if (key := self._data.picture_column()) and key in free("picture"):
            able = [slot for slot in waiting() if "mask" not in slot.name.lower() and len(slot.info.shape or ()) > 2]
            if len(able := waiting() if len(waiting()) == 1 and not self.fillers else able) == 1:
                self._add(self._filler(able[0], [key]))
        if (texts := self._data.text_columns()) and set(texts) <= set(free("text")):
            # A table of whole numbers may have a column of names or remarks too.
            is_meant = self._spec.tokenizer or is_text_column(texts[0]) or not (free("array") or self._features())
            if is_meant and (roles := token_slots(self.missing)):
                self._add(TextFiller(roles, texts, self._spec, self._locate, self._model))
            elif len(texts) == len(strings := [slot for slot in waiting() if slot.dtype == "str"]) == 1:
                self._add(self._filler(strings[0], texts))
        unnamed = free("array", "number")
        if len(unnamed) == len(waiting()) > 1 and all(re.fullmatch(r"arr_\d+", key) for key in unnamed):
            for slot, key in zip(waiting(), unnamed, strict=True):  # as numpy.savez(file, a, b) writes them
                self._add(self._filler(slot, [key]))
        elif len(waiting()) == 1 and not self.fillers:
            self._sole(waiting()[0], [[key] for key in free("array")] or list(filter(None, [self._features()])))

    def _sole(self, slot: Slot, choices: list[list[str]]) -> None:
        """Fill a model's one input from the only columns that fit it."""
        fitting = []
        for columns in choices:
            with suppress(*[InputError] * (len(choices) > 1)):
                fitting.append(self._filler(slot, columns))
        if len(fitting) > 1:
            names = quoted(filler.columns[0] for filler in fitting)
            raise InputError(f"{names} of {self._data.name} all fit input {slot.name!r}. Name one after it.")
        for filler in fitting:
            self._add(filler)

    def _features(self) -> list[str]:
        numeric = [key for key in self._data.input_columns() if self._columns[key].kind == "number"]
        keys = [key for key in numeric if not _INDEX.fullmatch(plain(key))]
        # A pixel's number is its place. Other features keep the table's order, in which a model was likely trained.
        places = {key: int(match[1]) for key in keys if (match := _PIXEL.fullmatch(key.strip()))}
        return sorted(keys, key=places.__getitem__) if len(places) == len(keys) else keys

    def _add(self, filler: Filler) -> None:
        self.fillers.append(filler)
        self.missing = [slot for slot in self.missing if slot not in filler.slots]

    def _filler(self, slot: Slot, keys: list[str]) -> Filler:
        key, column, data = keys[0], self._columns[keys[0]], self._data
        if slot.dtype == "str":
            return StringFiller(slot, key)
        if column.kind == "picture":
            first = self._first(key, lambda cell: open_picture(data.source.files, usable(cell, key)))
            return PictureFiller(data, slot, keys, first, self._spec, self._config, self._model)
        first = self._first(key, lambda cell: array_of(cell, key)) if len(keys) == 1 else [0] * len(keys)
        array = numbers(first)
        assert array is not None
        # Levels that are not of a quantised input's own type still have to be quantised.
        is_converted = self._has_steps or (slot.quantised and slot.dtype != "uint8")
        if (self._has_flags and self._is_sole) or (is_converted and array.dtype == "uint8" and array.ndim in (2, 3)):
            return PictureFiller(data, slot, keys, array, self._spec, self._config, self._model)
        return ArrayFiller(slot, keys, array.shape)

    def _first(self, key: str, check: Callable[[Any], object]) -> Any:
        """The first cell of a column that passes a check."""
        data, reasons = self._data, []
        with closing(data.source.read(tried_places(data), [key], repeat(1))) as chunks:
            for chunk in chunks:
                try:
                    check(chunk[key][0])
                    return chunk[key][0]
                except OverLimitError:
                    raise
                except InputError as error:
                    reasons.append(str(error))
        advice = f" {data.source.files.advice}" if self._columns[key].by_path and data.source.members()[0] else ""
        raise unreadable_start(data, reasons[0] + advice)


def tried_places(data: Samples) -> Array:
    """Where to look for a sample that shows how the data set fits a model. It is the same for every subset."""
    first = np.arange(min(data.total, _MOST_TRIED // 2))
    return np.union1d(first, np.linspace(0, data.total - 1, _MOST_TRIED // 2).astype(np.int64))


def unreadable_start(data: Samples, reason: str) -> InputError:
    tried = f" of the {len(tried_places(data))} that were tried" if len(tried_places(data)) < data.total else ""
    return InputError(f"no sample of {data.name}{tried} can be read. {data.source.sample_name(0)}: {reason}")
