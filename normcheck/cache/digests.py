"""The hashes of large local files, remembered for as long as the file system says that they are unchanged."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from normcheck.cache import cache_folder
from normcheck.cache.blobs import sha256_of
from normcheck.cache.sealed import read_note, write_note

# A smaller file is hashed in a few hundredths of a second.
_LARGE_BYTES = 2**25
# A file's times are this coarse at worst, so one that changed more recently may change again unnoticed.
_TICK_SECONDS = 2


def remembered_sha256(path: Path) -> str:
    status = path.stat()
    if status.st_size < _LARGE_BYTES:
        return sha256_of(path)
    return remembered([(str(path.resolve()), status)], lambda: sha256_of(path))


def remembered(files: Iterable[tuple[str, os.stat_result | None]], hashed: Callable[[], str]) -> str:
    """The hash that `hashed` gives for some files, each of which comes with its status if it has one.

    Their times of change are part of the key, and no program can set those back.
    """
    key, latest = hashlib.sha256(), 0.0
    for name, status in files:
        facts = status and (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key.update(ascii((name, facts)).encode())
        latest = max(latest, status.st_mtime, status.st_ctime) if status else latest
    if time.time() - latest < _TICK_SECONDS:
        return hashed()
    note = f"{key.hexdigest()}.sha256"
    with suppress(OSError):
        if known := read_note(cache_folder("references") / note):
            return known
    found = hashed()
    with suppress(OSError):
        write_note(cache_folder("references") / note, found)
    return found
