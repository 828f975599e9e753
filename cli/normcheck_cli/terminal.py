"""Tables and progress: styled on a terminal, plain and unwrapped in a pipe. Users' text is never markup."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.text import Text

from normcheck.errors import InputError
from normcheck.reports.wording import printable

_QUIET_SECONDS = 5


def say(text: str = "", style: str = "") -> None:
    if style and sys.stdout.isatty():
        Console().print(Text(printable(text), style), soft_wrap=True)
    else:
        _print(printable(text))


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # the reader has seen enough; the exit code must still be the verdict's
        _discard(sys.stdout)
    except OSError:
        _discard(sys.stdout)
        raise


def _discard(stream: TextIO) -> None:
    """Send a broken stream nowhere.

    Otherwise Python fails on what is buffered once more as it ends, with exit code 120.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def table(header: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str] = ()) -> None:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row, style in zip(cells, ["bold", *(styles or [""] * len(rows))], strict=True):
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), style)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows the current step: a spinner on a terminal, and a line now and then in a CI log."""
    if sys.stderr.isatty():
        with Console(stderr=True).status("starting") as status:
            yield lambda step: status.update(Text(printable(step)))
        return
    shown_at = time.monotonic()

    def report(step: str) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _QUIET_SECONDS:
            shown_at = time.monotonic()
            note(step)

    yield report


def note(text: str) -> None:
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def check_writable(path: Path | None) -> None:
    """Refuse a report's path before the work begins, so that no result is lost to a typing mistake."""
    if path is None or str(path) == "-":
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        # An earlier verdict must not outlive a command that reaches none.
        if path.is_file() and not path.is_symlink():
            path.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None


def write_json(path: Path | None, document: str) -> bool:
    """Write a report in UTF-8, whatever the locale. Tell whether standard output is still free for a person."""
    if str(path) == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        _print(document)
        return False
    if path:
        path.write_text(document + "\n", encoding="utf-8", newline="")
    return True
