"""A model's inputs of tokens, from a column of text or a pair of them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from normcheck.datasets.files import MOST_BYTES
from normcheck.datasets.slots import Filler, Prepared, Slot, usable
from normcheck.datasets.source import Chunk
from normcheck.errors import InputError
from normcheck.formats.base import ModelInfo
from normcheck.schema.options import Options
from normcheck.schema.spec import File, JobSpec, Locate
from normcheck.signature import Array
from normcheck.tensors.drawing import Drawer, Recipe

# What an input holds, by its name. The first that matches counts.
_ROLES = {
    "mask": "(?<!pixel_)mask",
    "types": "type|segment",
    "positions": "position",
    "ids": r"(?<!decoder_)(input|word|token)_?ids|^(ids|tokens|text)(?![a-z])",
}
# BERT's limit, which most encoders share.
_USUAL_LENGTH, _LONGEST_TRIED = 512, 8192
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")


def token_slots(slots: Sequence[Slot]) -> dict[str, Slot]:
    """The inputs that a tokenizer can fill, by their roles. There are none without one for the ids."""
    found: dict[str, Slot] = {}
    unnamed = []
    for slot in (slot for slot in slots if slot.info.shape is None or len(slot.info.shape) in (1, 2)):
        roles = (role for name in slot.names for role, words in _ROLES.items() if re.search(words, name.lower()))
        if role := next(roles, None):
            found.setdefault(role, slot)
        elif "int" in slot.dtype:
            unnamed.append(slot)
    if len(unnamed) == 1:
        found.setdefault("ids", unnamed[0])
    return found if "ids" in found else {}


@contextmanager
def reading_tokenizer(file: File, locate: Locate) -> Iterator[Any]:
    """A tokenizer, to be set up and compiled within the block. Some faults of its file show only then."""
    from tokenizers import Tokenizer

    try:
        with locate(file).open("rb") as opened:
            yield Tokenizer.from_str(opened.read(MOST_BYTES).decode("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file.filename} is not a readable tokenizer.json: {error}") from None


class TextFiller(Filler):
    def __init__(
        self, slots: dict[str, Slot], columns: Sequence[str], spec: JobSpec, locate: Locate, model: ModelInfo
    ) -> None:
        from tokenizers import Truncation

        if not spec.tokenizer:
            raise InputError("the data set has text, and the model takes tokens. Give its tokenizer.json: --tokenizer.")
        self.slots, self.columns, self._roles = list(slots.values()), columns, slots
        self.batched = len(slots["ids"].info.shape or (None, None)) == 2
        lengths = ((slot.info.shape or (None,))[-1] for slot in self.slots)
        self._fixed = next((length for length in lengths if isinstance(length, int)), None)
        with reading_tokenizer(spec.tokenizer, locate) as tokenizer:
            own = tokenizer.truncation and tokenizer.truncation.max_length
            self.length: int = self._fixed or _longest(model, slots) or own or _USUAL_LENGTH
            padding, tokenizer.padding, tokenizer.truncation = tokenizer.padding, None, Truncation(self.length)
            self._tokenizer = tokenizer.compile()
        known = (found for token in _PAD_TOKENS if (found := self._tokenizer.token_to_id(token)) is not None)
        pad = padding.pad_id if padding else next(known, 0)
        # What each input is padded with. Without a mask, padding changes the answer, so only a fixed length gets any.
        self._pads = {slot.name: pad if role == "ids" else 0 for role, slot in slots.items()}
        self.pads = self._pads if "mask" in slots and not self._fixed else {}
        self.said = (
            f"{' and '.join(map(repr, columns))} through the tokenizer {spec.tokenizer.sha256[:12]}, "
            f"{'padded or cut to' if self._fixed else 'cut at'} {self.length} tokens"
        )

    def fill(self, chunk: Chunk, into: Prepared) -> None:
        count = len(into.places)
        inputs: dict[str, list[Any]] = {slot.name: [None] * count for slot in self.slots}
        tokens: list[int | None] = [None] * count
        for at in range(count):
            try:
                texts = [_text(chunk[key][at], key) for key in self.columns]
                encoding = self._tokenizer.encode(texts[0] if len(texts) == 1 else tuple(texts))
                if not (length := len(encoding)):
                    raise InputError("its text has no tokens.")
                for role, slot in self._roles.items():
                    inputs[slot.name][at] = self._row(role, slot, encoding)
                tokens[at] = length
            except ValueError as error:
                into.failed.setdefault(at, str(error))
        into.inputs.update(inputs)
        into.tokens = tokens

    def _row(self, role: str, slot: Slot, encoding: Any) -> Array:
        row = np.full(self._fixed or len(encoding), self._pads[slot.name], slot.info.as_held().dtype or "int64")
        if role in ("ids", "types"):
            row[: len(encoding)] = slot.cast(np.array(encoding.ids if role == "ids" else encoding.type_ids))
        else:
            row[: len(encoding)] = 1 if role == "mask" else np.arange(len(encoding))
        return row


def _text(cell: Any, column: str) -> str:
    if not isinstance(usable(cell, column), str | int | float):
        raise InputError(f"its {column!r} is not text.")
    # JSON can hold half of an emoji, which is no Unicode.
    return str(cell).encode(errors="replace").decode()


def _longest(model: ModelInfo, slots: dict[str, Slot]) -> int | None:
    """The most tokens that a model with an open length takes, as far as its file tells. Its positions are a table."""
    symbol = (slots["ids"].info.shape or (None,))[-1]
    if stated := model.size_ranges.get(str(symbol), (0, None))[1]:
        return stated
    with suppress(InputError):  # inputs of no stated shape cannot be rehearsed
        return _rehearsed(Drawer(model, Options(), {}), slots)
    return None


def _rehearsed(drawer: Drawer, slots: dict[str, Slot]) -> int | None:
    if "positions" in slots and (size := drawer.roles(Recipe(drawer.axes.start))[slots["positions"].name].table_size):
        return size
    keys = [key for slot in slots.values() if isinstance(key := drawer.axes.of[slot.name][-1], str)]

    def fits(length: int) -> bool:
        return not drawer.rehearse(Recipe(drawer.axes.start | dict.fromkeys(keys, length))).misfit

    if not drawer.model.sketch or fits(_LONGEST_TRIED):
        return None
    low, high = 0, _LONGEST_TRIED
    # Each rehearsal walks the whole graph, so the usual limits are tried first.
    guesses = [_USUAL_LENGTH, _USUAL_LENGTH + 1, 1024, 1025, 128, 129]
    while high - low > 1:
        length = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
        low, high = (length, high) if fits(length) else (low, length)
    return low if low > 2 else None
