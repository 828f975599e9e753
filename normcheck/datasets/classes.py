"""The order of classes: which number the model gives to each name."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from normcheck.datasets.files import printable, reading, suffix_of
from normcheck.datasets.source import Classes, plain
from normcheck.datasets.tables import encoding_of
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_MOST_CLASSES, _MOST_BYTES = 2**20, 2**24
_WHOLE = re.compile(r"-?[0-9]{1,9}")
_WORDNET = re.compile(r"(n[0-9]{8})[\s,:;]+(.+)")
# A line that says its own number, as in `3 cat`, `3,cat`, or Python's `3: 'cat',`.
_NUMBERED = re.compile(r"\{?\s*([0-9]{1,9})(?:\s*[,;:\t]\s*|\.?\s+)(\S.*?)[,}]?")
_HEADER = re.compile(r"((id|index|idx|class|classes|labels?|name|names|category)[_,;\t ]*)+", re.IGNORECASE)
# The names that Darknet's and many other detectors have for some of COCO's classes.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class Order:
    # The model's number for each of the data set's names, or -1 for one that is no class.
    numbers: Array
    # The name of each number.
    names: list[str]
    why: str

    def __str__(self) -> str:
        named = [(number, name) for number, name in enumerate(self.names) if name]
        shown = ", ".join(f"{number} is {name[:40]!r}" for number, name in named[:3])
        return f"{self.why}: {shown}{f', and {len(named) - 3:,} more' if len(named) > 3 else ''}"


@dataclass(frozen=True)
class Listed:
    """The classes that a file lists: each number's names, of which the last is shown."""

    filename: str
    entries: Mapping[int, Sequence[str]]

    def names(self) -> list[str]:
        return _by_number({number: names[-1] for number, names in self.entries.items()})


def order_of(classes: Classes, listed: Listed | None) -> Order:
    if listed:
        return _as_listed(classes, listed)
    numbers = _whole_numbers(classes.names)
    if classes.stated:
        if numbers is None:  # the labels are the stated names themselves
            return _as_listed(classes, Listed(classes.origin, {n: [name] for n, name in classes.stated.items()}))
        _check_numbers(numbers, classes.stated, classes.origin)
        return Order(numbers, _by_number(classes.stated), classes.origin)
    if numbers is not None:
        names = dict(zip(numbers.tolist(), classes.names, strict=True))
        return Order(numbers, [names.get(n, str(n)) for n in range(numbers.max() + 1)], "each class is its own number")
    names_in_order = sorted(set(classes.names) - {"-1"})
    places = {name: place for place, name in enumerate(names_in_order)}
    numbers = np.array([places.get(name, -1) for name in classes.names])
    return Order(numbers, list(map(printable, names_in_order)), "sorted by name, as torchvision's ImageFolder does")


def names_all(classes: Classes, listed: Listed) -> bool:
    """Whether a file names each class that has samples."""
    return all(len(numbers) == 1 for numbers in _matches(classes, listed).values())


def _as_listed(classes: Classes, listed: Listed) -> Order:
    matches, own, why = _matches(classes, listed), _own_names(classes), f"as {listed.filename} lists them"
    if names_all(classes, listed):
        numbers = np.array([matches.get(code, [-1])[0] for code in range(len(own))])
        return Order(numbers, listed.names(), why)
    # Classes that are only numbers get their names from the file.
    if (whole := _whole_numbers(own)) is not None:
        _check_numbers(whole, listed.entries, listed.filename)
        return Order(whole, listed.names(), f"each class is its own number, named {why}")
    if absent := [printable(own[code]) for code, numbers in matches.items() if not numbers]:
        raise InputError(
            f"{listed.filename} does not list the data set's {quoted(absent)}. It has {quoted(listed.names(), 4)}. "
            "List the classes by the data set's names, in the model's order."
        )
    code, found = next((code, numbers) for code, numbers in matches.items() if len(numbers) > 1)
    raise InputError(f"{listed.filename} lists {own[code]!r} as both {found[0]} and {found[1]}. Rename one.")


def _own_names(classes: Classes) -> list[str]:
    numbers = _whole_numbers(classes.names) if classes.stated else None
    if numbers is None:
        return classes.names
    return [classes.stated.get(number, name) for number, name in zip(numbers.tolist(), classes.names, strict=True)]


def _matches(classes: Classes, listed: Listed) -> dict[int, list[int]]:
    """The numbers under which the file lists each class that has samples, by its code. Exact names come first."""
    spellings: list[Callable[[str], Iterable[str]]] = [
        lambda name: [name],
        lambda name: [_loose(name)],
        lambda name: [_SYNONYMS.get(part, part) for part in map(_loose, name.split(","))],
    ]
    indexes = [defaultdict[str, dict[int, None]](dict) for _ in spellings]
    for number, names in listed.entries.items():
        for index, spell in zip(indexes, spellings, strict=True):
            for key in (key for name in names for key in spell(name)):
                index[key][number] = None
    own, matches = _own_names(classes), {}
    # Of boxes, `codes` has only each picture's rarest class, but a class that is stated and named has samples.
    for code in range(len(own)) if classes.stated else np.unique(classes.codes[classes.codes >= 0]).tolist():
        keys = (next(iter(spell(own[code]))) for spell in spellings)
        found = next((list(index[key]) for index, key in zip(indexes, keys, strict=True) if key in index), [])
        # ImageNet has two cranes. Where the data set has numbers too, those tell them apart.
        same = [number for number in found if classes.stated and str(number) == classes.names[code]]
        if found or own[code] != "-1":
            matches[code] = same or found
    return matches


def _loose(name: str) -> str:
    text = plain(unicodedata.normalize("NFC", name))
    return str(int(text)) if _WHOLE.fullmatch(text) else {"true": "1", "false": "0"}.get(text, text.replace("_", ""))


def _whole_numbers(names: Sequence[str]) -> Array | None:
    if not all(map(_WHOLE.fullmatch, names)) or not 0 <= max(map(int, names)) < _MOST_CLASSES:
        return None
    return np.array([max(int(name), -1) for name in names])


def _check_numbers(numbers: Array, known: Mapping[int, object], where: str) -> None:
    if beyond := sorted(set(numbers.tolist()) - known.keys() - {-1}):
        raise InputError(
            f"the data set has class {beyond[0]}, which is not among the {len(known):,} of {where}. They count from "
            f"{min(known)}. To number them otherwise, list the data set's labels in the model's order with --classes."
        )


def _by_number(names: Mapping[int, str]) -> list[str]:
    return [names.get(number, "") for number in range(max(names) + 1)]


def read_classes(filename: str, path: Path) -> Listed:
    """Read names one to a line, ImageNet's lines with their WordNet ids, a JSON list or map, or a config.json."""
    with reading(filename), path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    try:
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        text = content.decode(encoding_of(content))
        try:
            entries = _from_json(json.loads(text)) if text.lstrip().startswith(("{", "[")) else None
        except json.JSONDecodeError:
            if suffix_of(filename) == ".json":
                raise
            entries = None
        entries = _from_lines(text) if entries is None else entries
        if not entries or not 0 <= min(entries) <= max(entries) < _MOST_CLASSES:
            raise ValueError("it lists no classes, numbered from 0")
    except UnicodeError:
        raise InputError(f"{filename} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{filename} gives no order of classes: {error}. List their names one to a line, or give a config.json."
        ) from None
    return Listed(filename, {number: [printable(name) for name in names] for number, names in entries.items()})


def _from_json(content: Any) -> dict[int, list[str]]:
    if isinstance(content, dict):
        keys = ("id2label", "label2id", "names", "classes", "labels", "label_names", "categories")
        content = next((content[key] for key in keys if isinstance(content.get(key), dict | list)), content)
    pairs: list[tuple[Any, Any]]
    if isinstance(content, list):
        pairs = [
            (one.get("id"), one.get("name")) if isinstance(one, dict) else (n, one) for n, one in enumerate(content)
        ]
    elif all(map(_WHOLE.fullmatch, content)) and not all(isinstance(value, int) for value in content.values()):
        pairs = list(content.items())
    elif all(_WHOLE.fullmatch(str(value)) for value in content.values()):
        pairs = [(number, name) for name, number in content.items()]
    else:
        raise ValueError("it has no 'id2label', and is no map between numbers and names")
    entries = defaultdict[int, list[str]](list)
    for number, name in pairs:
        # Keras lists a WordNet id and a name for each.
        entries[int(number)] += [str(one) for one in name] if isinstance(name, list) and name else _names(str(name))
    return dict(entries)


def _from_lines(text: str) -> dict[int, list[str]]:
    """Empty lines hold no place, and a spreadsheet's empty cells and quotes are no part of a name."""
    lines = [line for raw in text.splitlines() if (line := raw.strip().strip(",;\t").strip())]
    lines = [line for line in lines if not re.match(r"#\s+\S|sep=.?$", line, re.IGNORECASE)]
    if len(lines) == 1 and not _WORDNET.fullmatch(lines[0]):
        lines = re.split(r"\s*[,;\t]\s*", lines[0])
    numbered = [_NUMBERED.fullmatch(line) for line in lines]
    # A header or a title may stand above lines that are all numbered.
    rest = numbered[next((at for at, match in enumerate(numbered[:4]) if match), 0) :]
    if len(rest) > 1 and all(rest):
        entries = {int(match[1]): _names(_unquoted(match[2])) for match in rest if match}
        if len(entries) == len(rest) and min(entries) == 0:
            return entries
        if len(entries) == len(rest) and min(entries) == 1:
            raise ValueError("its lines are numbered from 1, and a model's classes count from 0")
    if lines and _HEADER.fullmatch(_unquoted(lines[0])):
        raise ValueError(f"its first line, {lines[0]!r}, may be a header or class 0; remove it, or write a JSON list")
    return {number: _names(_unquoted(line)) for number, line in enumerate(lines)}


def _unquoted(text: str) -> str:
    return text[1:-1].replace('""', '"').strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def _names(text: str) -> list[str]:
    return list(match.groups()) if (match := _WORDNET.fullmatch(text)) else [text]
