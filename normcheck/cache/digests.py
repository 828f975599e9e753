"""The SHA-256 of a file. For a model that takes a while, so it can be begun before it is needed."""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

# After each piece the thread waits for its turn at the interpreter, so they are few.
_PIECE_BYTES = 2**23
_begun: dict[tuple[int, ...], SimpleQueue[str | None]] = {}


def begin(path: Path) -> None:
    """For the next `sha256_of` of this file, if it is unchanged by then."""
    answer: SimpleQueue[str | None] = SimpleQueue()

    def work() -> None:
        found = None
        with suppress(Exception):  # whoever needs the answer meets the error again
            found = _hash(path)
        answer.put(found)

    _begun[_stamp(path)] = answer
    threading.Thread(target=work, daemon=True).start()


def sha256_of(path: Path) -> str:
    begun = _begun.pop(_stamp(path), None)
    return (begun and begun.get()) or _hash(path)


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
