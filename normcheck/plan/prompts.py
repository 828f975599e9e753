"""Texts for a language model, as token ids: the job's prompts, and its tokenizer."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from normcheck.datasets.files import MOST_BYTES
from normcheck.datasets.text import reading_tokenizer
from normcheck.errors import InputError, quoted
from normcheck.formats import refuse_placeholder
from normcheck.schema.spec import File, JobSpec, Locate

# Two, so that what one leaves behind can show in the other.
_USUAL = (
    "The lighthouse keeper climbed the stairs each evening, and",
    "To multiply two matrices, take each row of the first and each column of the second. Then",
)
_DRAWN_LENGTHS = (12, 7)
_MOST_PROMPTS = 10_000
_TEXT_KEYS, _ID_KEYS = ("prompt", "text"), ("input_ids", "tokens", "ids")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".npz")


class Prompt(NamedTuple):
    # What messages call it, such as "prompt 3".
    name: str
    tokens: list[int]


class Vocabulary:
    """Text to token ids and back. With no tokenizer there are only ids, which are written as numbers."""

    def __init__(self, file: File | None, locate: Locate, size: int | None) -> None:
        """`size` is the number of ids that the model takes, if that is known."""
        self._file, self.size = file, size
        self._tokenizer: Any = None
        if file:
            with reading_tokenizer(file, locate) as tokenizer:
                self._tokenizer = tokenizer.compile()

    @property
    def has_text(self) -> bool:
        return self._tokenizer is not None

    def encode(self, given: str | Sequence[int], name: str) -> list[int]:
        if not isinstance(given, str):
            tokens, source = list(given), ""
        elif self._tokenizer and self._file:
            # JSON can hold half of an emoji, which is no Unicode.
            text = given.encode(errors="replace").decode()
            tokens = list(map(int, self._tokenizer.encode(text, padding=None, truncation=None).ids))
            source = f" Is {self._file.filename} this model's?"
        else:
            raise InputError(f"{name} is text, and no tokenizer.json lies beside the model. Give --tokenizer.")
        if beyond := [token for token in tokens if not 0 <= token < (self.size or 2**31)]:
            raise InputError(f"{name} has token {beyond[0]}, and the model has {self.size or 'no such'} ids.{source}")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if not self._tokenizer:
            return "".join(f" {token}" for token in tokens)
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


def read_prompts(spec: JobSpec, locate: Locate, vocabulary: Vocabulary) -> list[Prompt]:
    """Those of `--prompt`, and then those of `--prompts`."""
    given: list[str | list[int]] = [*spec.prompt]
    if spec.prompts:
        given += (found := list(texts_in(spec.prompts.filename, locate(spec.prompts))))
        if not found:
            raise InputError(f"{spec.prompts.filename} has no prompts. Write one to a line.")
    if len(given) > _MOST_PROMPTS:
        raise InputError(f"there are {len(given):,} prompts, and a job takes {_MOST_PROMPTS:,}.")
    prompts = [Prompt(name := f"prompt {at}", vocabulary.encode(one, name)) for at, one in enumerate(given, 1)]
    if empty := [prompt.name for prompt in prompts if not prompt.tokens]:
        raise InputError(f"{empty[0]} has no tokens, so the model has nothing to go on from.")
    return prompts


def invent_prompts(vocabulary: Vocabulary, seed: int, longest: int | None) -> list[Prompt]:
    """Prompts for a job that has none: plain sentences or, with no tokenizer, seeded ids."""
    if vocabulary.has_text:
        found = [vocabulary.encode(text, "the default prompt") for text in _USUAL]
    elif vocabulary.size:
        random = np.random.default_rng(seed)
        found = [random.integers(vocabulary.size, size=length).tolist() for length in _DRAWN_LENGTHS]
    else:
        raise InputError("the model does not show how many token ids it has. Give --tokenizer, or ids in --prompts.")
    return [Prompt(f"prompt {at}", tokens[:longest]) for at, tokens in enumerate(found, 1)]


def texts_in(filename: str, path: Path) -> Iterator[str | list[int]]:
    """The texts of a file that has one to a line, or of JSON Lines, in which they may be token ids."""
    suffix = Path(filename).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise InputError(f"{filename} is a table. Give one text to a line, or JSON Lines.")
    refuse_placeholder(filename, path)
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{filename} is over {MOST_BYTES >> 20} MiB. Give a part of it.")
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{filename} is not UTF-8 (byte {error.start:,}). Save it as UTF-8.") from None
    if "\0" in content:
        raise InputError(f"{filename} is not UTF-8 text: it has zero bytes, as UTF-16 does. Save it as UTF-8.")
    lines = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    if suffix in _JSON_SUFFIXES and isinstance(items := _parsed(content), list) and not _are_ids(items):
        yield from (_text_of(item, f"{filename}, item {number}") for number, item in enumerate(items, 1))
    elif suffix in _JSON_SUFFIXES or (lines and all(isinstance(_parsed(line), dict) for _, line in lines[:2])):
        yield from (_text_of(_parsed(line), f"{filename}, line {number}") for number, line in lines)
    else:
        # A spreadsheet's column has a heading.
        has_heading = len(lines) > 1 and re.fullmatch(r"(prompt|text)s?:?", lines[0][1], re.IGNORECASE)
        yield from (line for _, line in lines[bool(has_heading) :])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _text_of(item: Any, where: str) -> str | list[int]:
    value = item
    if isinstance(item, dict):
        fields = {key.strip().lower(): value for key, value in item.items()}
        if not (keys := [key for key in (*_TEXT_KEYS, *_ID_KEYS) if key in fields]):
            raise InputError(f"{where} has no 'prompt', 'text' or 'input_ids'. Its keys: {quoted(item)}.")
        value = fields[keys[0]]
    if not (isinstance(value, str) or _are_ids(value)):
        raise InputError(f'{where} is neither a text nor token ids in JSON. Write it as {{"prompt": "..."}}.')
    found: str | list[int] = value
    return found


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(one) is int for one in value)
