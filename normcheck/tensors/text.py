"""Numbers as text, separated by white space, commas or semicolons."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np

from normcheck.errors import InputError
from normcheck.signature import Array

SUFFIXES = (".txt", ".csv", ".tsv", ".text")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)|true|false", re.IGNORECASE | re.ASCII)
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+)?(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE | re.ASCII)
_COULD_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# A spreadsheet's #N/A or #DIV/0! is a broken value, not a comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
_NO_VALUE = re.compile(r"na|n/a|null|none|#.*", re.IGNORECASE)
# What numpy and spreadsheets put around numbers, and the minus sign of word processors.
_DRESSING = str.maketrans(dict.fromkeys("[]\"'", " ") | {"\N{MINUS SIGN}": "-"})


def read_text(path: Path, dtype: np.dtype, count: int | None) -> Array:
    """Read a text file as a flat array. `count` is the number of values that the model takes, if that is known."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as UTF-8, or name it .bin if it holds raw bytes.") from None
    lines = _data_lines(text)
    if not lines:
        raise InputError("it holds no number.")
    if _has_decimal_commas(lines, count, whole=dtype.kind != "f"):
        lines = {number: line.replace(",", ".") for number, line in lines.items()}
    rows = []
    for number, line in lines.items():
        cells = re.split(r"\s*[,;]\s*|\s+", line)
        if not all(map(_NUMBER.fullmatch, cells)):
            wrong = next(cell for cell in cells if not _NUMBER.fullmatch(cell))
            raise InputError(f"line {number}: " + (f"{wrong[:40]!r} is not a number." if wrong else "a cell is empty."))
        rows.append(cells)
    return _convert([cell for row in _without_numbered_header(rows, count) for cell in row], dtype)


def _data_lines(text: str) -> dict[int, str]:
    """The lines of data by their numbers, without comments, empty rows, or the titles and column names above."""
    lines: dict[int, str] = {}
    for number, raw in enumerate(text.translate(_DRESSING).splitlines(), 1):
        line = re.sub(r"^[\s,;]+|[\s,;]+$", "", _COMMENT.split(raw)[0])
        if lines or not _is_title(line):
            lines[number] = line
    return {number: line for number, line in lines.items() if line}


def _is_title(line: str) -> bool:
    """Whether a line is a title: it starts with a word, and is not mostly numbers.

    A line of mostly numbers would be data with a mistake in it.
    """
    words = re.split(r"[\s,;]+", line)
    numeric = [bool(_NUMBER.fullmatch(word) or _NO_VALUE.fullmatch(word)) for word in words]
    return not line or (not re.match(r"[-+.]?\d", line) and not numeric[0] and sum(numeric) <= len(numeric) / 2)


def _without_numbered_header(rows: list[list[str]], count: int | None) -> list[list[str]]:
    """The rows without the header that pandas writes, which names the columns 0, 1, 2 and so on."""
    first, rest = rows[0], [cell for row in rows[1:] for cell in row]
    if len(first) < 2 or first != [str(n) for n in range(len(first))] or not rest or count == len(first) + len(rest):
        return rows
    if count == len(rest):
        return rows[1:]
    if count is None and all("." in cell for cell in rest):
        raise InputError("its first row counts from 0, and may be data or column names. Remove it, or write 0.0.")
    return rows


def _has_decimal_commas(lines: dict[int, str], count: int | None, *, whole: bool) -> bool:
    """Whether `1,5` is one number. Where that cannot be told from the file and the model, it is refused."""
    if not any("," in line for line in lines.values()):
        return False
    words = [(number, word) for number, line in lines.items() for word in re.split(r"[\s;]+", line)]
    if not all(_WITH_DECIMAL_COMMA.fullmatch(word) for _, word in words):
        return False
    doubtful = [(number, word) for number, word in words if "," in word]
    columns = any(re.search("[;\t]", line) for line in lines.values())
    if columns and not all(_COULD_BE_THOUSANDS.fullmatch(word) for _, word in doubtful):
        return True
    as_separators = len(words) + len(doubtful)
    if not columns and (count == as_separators or (whole and count != len(words))):
        return False
    number, word = doubtful[0]
    raise InputError(
        f"line {number}: {word!r} is ambiguous: its comma may be a decimal comma or a separator. "
        "Write decimals with a point."
    )


def _convert(values: list[str], dtype: np.dtype) -> Array:
    words = [{"true": "1", "false": "0"}.get(value.lower(), value) for value in values]
    numbers = np.array(words, dtype=np.float64)
    with np.errstate(all="ignore"):
        array = numbers.astype(dtype)
    if dtype.kind == "f":
        wrong = np.isinf(array) & np.isfinite(numbers)
    else:
        # Through float64, long integers would lose their last digits.
        for place in np.flatnonzero(np.isfinite(numbers) & (np.abs(numbers) >= 2**53)):
            if (
                dtype.kind != "b"
                and np.iinfo(dtype).min <= (exact := int(Decimal(words[place]))) <= np.iinfo(dtype).max
            ):
                array[place] = exact
        wrong = array != numbers
    if wrong.any():
        raise InputError(f"value {int(wrong.argmax()) + 1}, {values[int(wrong.argmax())]}, does not fit {dtype}.")
    return array
