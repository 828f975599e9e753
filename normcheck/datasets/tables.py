"""Tables that are read row by row, and JSON Lines, which is the plainest of them."""

import base64
import binascii
import codecs
import io
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np

from normcheck.datasets.files import MOST_BYTES, Files, beside, printable, reading
from normcheck.datasets.pictures import has_picture_suffix
from normcheck.datasets.source import Chunk, Chunks, Column, Source, Unreadable, picked, plain
from normcheck.errors import InputError
from normcheck.signature import Array

# The kind of a column is told from this many rows.
FIRST_ROWS = 200
LONGEST_LINE = 2**24
TEXT_COLUMNS = ("text", "sentence", "content", "review", "document", "prompt")
TEXT_PAIRS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("text_a", "text_b"), ("text", "text_pair"),
    ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"), ("question", "passage"),
    ("query", "passage"), ("sentence_a", "sentence_b"),
)  # fmt: skip
PICTURE_COLUMNS = ("image", "img", "picture", "file_name", "filename", "image_path", "path", "file", "filepath")
_PICTURES_BY_NAME = ("image", "img", "picture", "file_name", "image_path")


class Table(Source):
    """Columns of any kind, whose cells may name pictures by their paths from the table's folder."""

    def __init__(self, name: str, files: Files, parts: list[str]) -> None:
        super().__init__(name, files)
        self._parts, self._pictures = parts, list[str]()

    def members(self) -> tuple[list[str], Iterable[str]]:
        by_path = [key for key, column in self.columns.items() if column.by_path]
        chunks = self.read(np.arange(self.size), by_path, repeat(64)) if by_path else ()
        cells = (cell for chunk in chunks for column in chunk.values() for cell in column)
        return self._parts, (cell for cell in cells if isinstance(cell, str))

    def sample_name(self, place: int) -> str:
        picture = self._pictures[place] if self._pictures else None
        return f"row {place + 1} ({printable(picture)})" if picture else f"row {place + 1}"

    def _picture(self, cell: Any) -> bytes | str | Unreadable | None:
        """Hugging Face stores a picture as a path, or as its bytes and a path, of which one may be null."""
        if isinstance(cell, dict):
            if isinstance(content := cell.get("bytes"), str):
                try:
                    return base64.b64decode(content)
                except (binascii.Error, ValueError):
                    return Unreadable("the bytes of its picture are not in base64.")
            cell = content or cell.get("path")
        if isinstance(cell, str):
            return beside(self._parts[0], cell)
        return cell if isinstance(cell, bytes | Unreadable | None) else Unreadable("it has no picture.")


class TextTable(Table):
    """A table in one text file. Each pass over it reads it from the start."""

    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        for rows in picked(self._rows(), places, steps, self.name):
            chunk: Chunk = {key: self._cells(rows, key) for key in columns}
            for key in (key for key in columns if self.columns[key].kind == "picture"):
                chunk[key] = [self._picture(cell) for cell in chunk[key]]
            yield chunk

    @abstractmethod
    def _rows(self) -> Iterator[Any]:
        """Every row that is a sample. One that cannot be parsed is `Unreadable`."""

    @abstractmethod
    def _cells(self, rows: list[Any], key: str) -> Sequence[Any] | Array:
        """One column of these rows."""

    def _scan(self, rows: Iterator[Any]) -> None:
        """Count the rows, and keep the paths of their pictures as their names."""
        key, size = next((key for key, column in self.columns.items() if column.by_path), None), 0
        while some := list(islice(rows, 64)):
            self._count(size := size + len(some))
            paths = (
                cell.get("path") if isinstance(cell, dict) else cell for cell in (key and self._cells(some, key)) or ()
            )
            self._pictures += (path[:255] if isinstance(path, str) else "" for path in paths)
        self._count(size)

    def _lines(self) -> Iterator[str]:
        member = self._parts[0]
        with reading(member):
            self.files.hold(f"the number of bytes in {self.name}", self.files.size(member))
            encoding = encoding_of(self.files.head(member, 2))
            with io.TextIOWrapper(self.files.open(member), encoding, newline="") as file:
                try:
                    while line := file.readline(LONGEST_LINE):
                        if len(line) == LONGEST_LINE:
                            raise InputError(f"{self.name} has a line of over {LONGEST_LINE >> 20} MiB. Use Parquet.")
                        yield line
                except UnicodeError:
                    raise InputError(
                        f"{self.name} is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8)."
                    ) from None


class JsonLines(TextTable):
    """One object a line. A file that is one list of objects is read too, though not as a stream."""

    def __init__(self, name: str, files: Files, member: str) -> None:
        super().__init__(name, files, [member])
        self._keys: dict[str, str] = {}
        first = [row for row in islice(self._rows(), FIRST_ROWS) if isinstance(row, dict)]
        if not first and (row := next(self._rows(), None)):
            raise InputError(f"{self.name} is neither JSON Lines, with one object a line, nor COCO's: {row.reason}")
        self.columns = {key: column_of(key, [row.get(key) for row in first]) for key in self._keys.values()}
        self._scan(self._rows())
        # A key that only later rows have, as a label may be.
        self.columns |= {key: Column("text") for key in self._keys.values() if key not in self.columns}

    def _rows(self) -> Iterator[Any]:
        lines = (line.strip().removeprefix("\ufeff") for line in self._lines())
        for number, line in enumerate(filter(None, lines)):
            if not number and line.startswith("["):
                yield from map(self._row, self._whole_list())
                return
            try:
                yield self._row(json.loads(line))
            except (ValueError, RecursionError) as error:
                yield Unreadable(f"its line is not JSON: {getattr(error, 'msg', 'it is nested too deeply')}.")

    def _whole_list(self) -> list[Any]:
        if self.files.size(self._parts[0]) > MOST_BYTES:
            raise InputError(f"{self.name} is one list of over {MOST_BYTES >> 20} MiB. Save it as JSON Lines.")
        try:
            return list(json.loads(self.files.head(self._parts[0], MOST_BYTES)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} is neither a list of objects nor one object a line: {error}.") from None

    def _row(self, row: Any) -> dict[str, Any] | Unreadable:
        if not isinstance(row, dict):
            return Unreadable("its line is not an object with the columns as keys.")
        return {self._keys.setdefault(plain(key), printable(key)): value for key, value in row.items()}

    def _cells(self, rows: list[Any], key: str) -> list[Any]:
        return [row if isinstance(row, Unreadable) else row.get(key) for row in rows]


def encoding_of(head: bytes) -> str:
    """Excel's "Unicode text" and PowerShell's files are UTF-16, which they mark."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def is_text_column(name: str) -> bool:
    return plain(name) in TEXT_COLUMNS or any(plain(name) in pair for pair in TEXT_PAIRS)


def column_of(name: str, cells: Iterable[Any]) -> Column:
    """The kind of a column, by most of its first cells."""

    def kind(cell: Any) -> Column:
        if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
            return Column("picture", by_path=not cell.get("bytes"))
        if isinstance(cell, str) and not is_text_column(name):
            is_path = plain(name) in _PICTURES_BY_NAME or has_picture_suffix(cell.strip())
            return Column("picture", by_path=True) if is_path else Column("text")
        if isinstance(cell, int | float) and not is_text_column(name):
            return Column("number")
        return Column("picture" if isinstance(cell, bytes) else "array" if isinstance(cell, list) else "text")

    kinds = Counter(kind(cell) for cell in cells if cell is not None and not isinstance(cell, Unreadable))
    return kinds.most_common(1)[0][0] if kinds else Column("text")
