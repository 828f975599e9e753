"""CSV and TSV, as spreadsheets save them: with any separator, title lines, empty rows or decimal commas."""

import ast
import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from normcheck.datasets.files import Files, printable
from normcheck.datasets.pictures import has_picture_suffix
from normcheck.datasets.source import Unreadable, plain
from normcheck.datasets.tables import FIRST_ROWS, LONGEST_LINE, PICTURE_COLUMNS, TextTable, column_of, is_text_column
from normcheck.errors import InputError
from normcheck.signature import Array

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.I)
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+(e[-+]?\d+)?|[-+]?\d{1,3}(\.\d{3}){2,}", re.I)
_WITH_DECIMAL_POINT = re.compile(r"[-+]?(\d*|\d{1,3}(,\d{3})+)\.\d+(e[-+]?\d+)?|[-+]?\d{1,3}(,\d{3}){2,}", re.I)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?") for mark, other in (".,", ",.")}
# What groups digits and is no decimal mark anywhere.
_GROUPING = re.compile(r"(?<=\d)[ \u00a0\u202f'\u2019](?=\d{3}(?!\d))")


class _Dialect(NamedTuple):
    separator: str
    quoting: Any
    # The number of rows, empty ones too, down to the header.
    skipped: int
    header: list[str]


class Delimited(TextTable):
    def __init__(self, name: str, files: Files, member: str) -> None:
        super().__init__(name, files, [member])
        # Its default refuses a cell that holds a picture's values. The limit is one for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._dialect, self._decimal, self._total = self._find_dialect(), ".", ""
        self._places = self._named_columns()
        try:
            self._survey()
        except InputError:
            if self._dialect.separator != "\t":
                raise
            # Many TSV files, GLUE's among them, quote nothing, and so may open a quote that they never close.
            self._dialect, self._pictures = self._dialect._replace(quoting=csv.QUOTE_NONE), []
            self._survey()
        if self._total:
            self.warnings.append(f"The last row of {self.name}, {self._total!r}, is taken for a sum and left out.")

    def _find_dialect(self) -> _Dialect:
        """The separator and the header with which the first lines are most like a table."""
        lines = list(islice(self._lines(), FIRST_ROWS))
        found: list[tuple[tuple[float, ...], _Dialect]] = []
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                found += _headers(list(csv.reader(lines, delimiter=separator, skipinitialspace=True)), separator)
        if not found:
            raise InputError(f"{self.name} has no samples.")
        return max(found, key=lambda one: one[0])[1]

    def _named_columns(self) -> dict[str, int]:
        names = [printable(cell.strip()) for cell in self._dialect.header]
        filled = [name for name in names if name]
        is_counted = filled[: len(numbered := list(filter(_is_number, filled)))] == list(map(str, range(len(numbered))))
        has_values = len(numbered) * 2 >= len(filled) and not (is_counted and len(numbered) > 1)
        if (has_values and not any(map(_is_known, filled))) or any(map(has_picture_suffix, filled)):
            raise InputError(f"{self.name} has no header. Add a first row that names the columns, such as text,label.")
        for name, count in Counter(map(plain, filled)).most_common(1):
            if count > 1:
                raise InputError(f"{self.name} has {count} columns that are named {name!r}. Keep one.")
        return {name: place for place, name in enumerate(names) if name}

    def _survey(self) -> None:
        first = [row for row in islice(self._rows(), FIRST_ROWS) if isinstance(row, list)]
        self.columns = {
            key: column_of(key, (row[place] if is_text_column(key) else _guessed(row[place]) for row in first))
            for key, place in self._places.items()
        }
        self._scan(self._noting_marks())

    def _noting_marks(self) -> Iterator[list[str] | Unreadable]:
        """The rows. On the way it learns the decimal mark, from any number in which that is no mark of thousands."""
        numeric = [self._places[key] for key, column in self.columns.items() if column.kind == "number"]
        sure, doubtful = set[str](), None
        for number, row in enumerate(self._rows(), 1):
            yield row
            cells = [row[place] for place in numeric] if isinstance(row, list) else []
            joined = "".join(cells)
            if ("," in joined and "," not in sure) or ("." in joined and "." not in sure):
                for cell in map(_bare, cells):
                    if _COULD_BE_THOUSANDS.fullmatch(cell):
                        doubtful = doubtful or ((number, cell) if "," in cell else None)
                    elif _WITH_DECIMAL_COMMA.fullmatch(cell):
                        sure.add(",")
                    elif _WITH_DECIMAL_POINT.fullmatch(cell):
                        sure.add(".")
        if doubtful and len(sure) != 1:
            raise InputError(
                f"{self.name}, row {doubtful[0]}: the comma in {doubtful[1]!r} may mark decimals or thousands. "
                "Write decimals with a point, and no mark of thousands."
            )
        self._decimal = "," if sure == {","} else "."

    def _rows(self) -> Iterator[list[str] | Unreadable]:
        for row, following in pairwise(chain(self._filled_rows(), [None])):
            assert row is not None
            if following is None and isinstance(row, list) and _TOTAL.fullmatch(row[0].strip()):
                self._total = row[0].strip()
            else:
                yield row

    def _filled_rows(self) -> Iterator[list[str] | Unreadable]:
        separator, quoting, skipped, header = self._dialect
        lines = self._lines()
        # A title may hold a stray quote, so only the rows are read strictly.
        above = csv.reader(lines, delimiter=separator)
        spaced = any(cell.startswith(" ") for row in islice(above, skipped - 1, skipped) for cell in row[1:])
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
        width, names, line = len(header), [cell.strip() for cell in header], 0
        try:
            for row in reader:
                line = reader.line_num
                if not any(map(str.strip, row)) or (row[0].strip() == names[0] and [c.strip() for c in row] == names):
                    continue
                if any(map(str.strip, row[width:])):
                    yield Unreadable(
                        f"it has {len(row)} cells, and the header {width}. Quote cells with {separator!r}."
                    )
                else:
                    yield row + [""] * (width - len(row))
        except csv.Error as error:
            raise InputError(
                f"{self.name}, line {above.line_num + line + 1}: a quote is not closed where its cell ends ({error}). "
                'Inside a quoted cell, write "" for a quote.'
            ) from None

    def _cells(self, rows: list[Any], key: str) -> Sequence[Any] | Array:
        place, kind = self._places[key], self.columns[key].kind
        cells = [row[place] if isinstance(row, list) else row for row in rows]
        if kind == "number" and self._decimal == ".":
            with suppress(ValueError, TypeError):
                return np.array([float(cell) for cell in cells])
        return [cell if isinstance(cell, Unreadable) else self._cell(cell, kind) for cell in cells]

    def _cell(self, cell: str, kind: str) -> Any:
        if not cell.strip():
            return None
        if kind == "number":
            return cell if (number := _number(cell, self._decimal)) is None else number
        return cell if kind == "text" else _nested(cell) or cell


def _headers(rows: list[list[str]], separator: str) -> Iterator[tuple[tuple[float, ...], _Dialect]]:
    """Each of the first rows that could be the header, with how likely that is."""
    filled = [(at, row, sum(bool(cell.strip()) for cell in row)) for at, row in enumerate(rows)]
    filled = [(at, row, count) for at, row, count in filled if count]
    for place, (at, row, count) in enumerate(filled[:_MOST_TITLE_ROWS]):
        below = filled[place + 1 :]
        width = max(column for column, cell in enumerate(row, 1) if cell.strip())
        # A title has fewer cells than the rows below it, and a header lacks at most the name of an index.
        fitting = sum(len(other) >= width and not any(map(str.strip, other[width:])) for _, other, _ in below)
        share = fitting / len(below) if below else 0
        is_known = any(map(_is_known, row)) and (count > 1 or share > 0.5 or not below)
        is_table = count > 1 and count >= width - 1 and share > 0.5
        yield (
            (is_known and is_table, is_known, is_table, -at, share, width),
            _Dialect(separator, csv.QUOTE_MINIMAL, at + 1, row),
        )


def _is_known(name: str) -> bool:
    return is_text_column(name) or plain(name) in ("label", "labels", *PICTURE_COLUMNS)


def _is_number(cell: str) -> bool:
    return _number(cell, ".") is not None or _number(cell, ",") is not None


def _guessed(cell: str) -> Any:
    """Something of the type that a cell holds."""
    return None if not cell.strip() else 0 if _is_number(cell) else _nested(cell) or cell


def _bare(cell: str) -> str:
    """A number without the marks that group its digits, and with its sign in front, where accountants have none."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    return _GROUPING.sub("", re.sub(r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", r"-\1\2", text))


def _number(cell: str, decimal: str) -> float | None:
    text, thousands = _bare(cell), "," if decimal == "." else "."
    text = text.replace(thousands, "") if _GROUPED[thousands].fullmatch(text) else text
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text.replace(",", ".")))
    except ValueError:
        return None


def _nested(cell: str) -> Any:
    """A list as JSON or numpy prints it, or a picture as pandas prints Hugging Face's. None if it is neither."""
    text = cell.strip()
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if text.startswith("["):
            text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text)
            return json.loads(re.sub(r"(?<=[\d\]])\s+(?=[-\d\[])", ",", text))
        if re.match(r"\{['\"](bytes|path)['\"]", text):
            return json.loads(text) if text[1] == '"' else ast.literal_eval(text)
    return None
