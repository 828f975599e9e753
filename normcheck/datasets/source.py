"""What the reader of each format gives: columns of cells, in chunks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from normcheck.datasets.files import Files, printable
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

# The cells of some samples, by column. A cell of numbers is an array or a number, and one of text a `str`. A picture is
# its bytes, or the name of its file. Any cell may be `Unreadable`, or None if it is empty.
Chunk: TypeAlias = dict[str, Sequence[Any] | Array]
Chunks: TypeAlias = Generator[Chunk, None, None]
MOST_SAMPLES = 10_000_000
_Row = TypeVar("_Row")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a cell that cannot be read."""

    reason: str


class Column(NamedTuple):
    kind: Literal["picture", "text", "number", "array"]
    # For an array, where the format says so.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    # For a picture: whether its cells name other files.
    by_path: bool = False

    @property
    def holds_pixels(self) -> bool:
        return self.kind == "picture" or (self.dtype == "uint8" and len(self.shape or ()) in (2, 3))


@dataclass
class Classes:
    """The class of each sample as the data set has it, before any order is chosen."""

    # Each sample's place in `names`, or -1 if it has no class.
    codes: Array
    # A class that is only a number is named by its digits.
    names: list[str]
    # The name of each number, where the data set has an order of its own, and where that is from.
    stated: Mapping[int, str] = field(default_factory=dict)
    origin: str = ""


class Source(ABC):
    """The samples of one data set. They are known by their places, from 0."""

    size: int
    columns: dict[str, Column]
    # Set by a format that knows its classes without a column of labels.
    classes: Classes | None = None
    # The names of the classes that a column of labels holds by number, by column.
    class_names: Mapping[str, Sequence[str]] = {}

    def __init__(self, name: str, files: Files) -> None:
        self.name, self.files, self.warnings = printable(name), files, list[str]()

    @abstractmethod
    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        """Read the samples at these places, which ascend. Each chunk is as long as the next of `steps`, or the last."""

    @abstractmethod
    def members(self) -> tuple[list[str], Iterable[str]]:
        """The files that describe the data set, and those of its pictures."""

    def sample_name(self, place: int) -> str:
        return f"row {place + 1}"

    def stated_size(self, place: int) -> tuple[int, int] | None:
        """The width and height that the data set says a sample's picture has."""
        return None

    def _count(self, size: int) -> None:
        if not size:
            raise InputError(f"{self.name} has no samples.")
        self.files.hold(f"the number of samples in {self.name}", size)
        if size > MOST_SAMPLES:
            raise InputError(f"{self.name} has {size:,} samples, and {MOST_SAMPLES:,} is the most. Save a part of it.")
        self.size = size

    def leave_out(self, names: Sequence[str], why: str) -> None:
        if names:
            count = "1 file is" if len(names) == 1 else f"{len(names):,} files are"
            self.warnings.append(f"In {self.name}, {count} left out as {why}: {quoted(map(printable, names))}.")


def plain(name: str) -> str:
    """A name without what spreadsheets and people change at will: case, and what stands between its words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def column_named(columns: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The column with the first of these plain names that any has."""
    known = {plain(name): name for name in reversed(list(columns))}
    return next((known[name] for name in wanted if name in known), None)


def stretches(places: Array, steps: Iterator[int]) -> Iterator[Array]:
    start = 0
    while start < len(places):
        yield places[start : (start := start + next(steps))]


def picked(rows: Iterable[_Row], places: Array, steps: Iterator[int], name: str) -> Iterator[list[_Row]]:
    """The rows at these places, in lists as long as `steps` says."""
    stream, passed = iter(rows), 0
    for stretch in stretches(places, steps):
        found: list[_Row] = []
        for place in stretch.tolist():
            found += islice(stream, place - passed, place - passed + 1)
            passed = place + 1
        if len(found) < len(stretch):
            raise InputError(f"{name} has changed since it was opened. Run again.")
        yield found
