"""Entries of the cache that end with a seal: a hash of their name and content.

Whatever else lies in an entry's place, be it damaged, another entry's file or no file at all, is then a miss, and no
parser ever sees it. Zip files, and so `.npz` files, can be read with the seal at their end.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from normcheck.cache.blobs import CHUNK_BYTES, replace_entry

_SEAL_BYTES = 32


def write_sealed(path: Path, fill: Callable[[IO[bytes]], object]) -> None:
    """Keep what `fill` writes. Other processes may be reading, so the file appears whole or not at all."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w+b") as file:
            fill(file)
            file.write(_seal(path.name, file, file.seek(0, os.SEEK_END)))
        replace_entry(path, partial)
    finally:
        partial.unlink(missing_ok=True)


def open_sealed(path: Path) -> IO[bytes] | None:
    """Open an entry at its start, or give None unless it is just as it was written under this name."""
    with suppress(OSError), ExitStack() as stack:
        if path.is_file():
            file = stack.enter_context(path.open("rb"))
            if _seal(path.name, file, file.seek(0, os.SEEK_END) - _SEAL_BYTES) == file.read():
                file.seek(0)
                stack.pop_all()
                return file
    return None


def copy_content(entry: IO[bytes], to: IO[bytes]) -> None:
    """Copy an open entry without its seal."""
    size = entry.seek(0, os.SEEK_END) - _SEAL_BYTES
    entry.seek(0)
    shutil.copyfileobj(entry, to)
    to.truncate(size)
    entry.seek(0)


def write_note(path: Path, text: str) -> None:
    """Keep a short text, if the cache can be written."""
    with suppress(OSError):
        write_sealed(path, lambda file: file.write(text.encode()))


def read_note(path: Path) -> str | None:
    if (file := open_sealed(path)) is None:
        return None
    with file:
        return file.read()[:-_SEAL_BYTES].decode()


def _seal(name: str, file: IO[bytes], size: int) -> bytes:
    """Hash a name and the first `size` bytes of a file, which is left just after those."""
    digest = hashlib.sha256(os.fsencode(name) + b"\0")
    file.seek(0)
    while size > 0 and (chunk := file.read(min(size, CHUNK_BYTES))):
        digest.update(chunk)
        size -= len(chunk)
    return digest.digest()
