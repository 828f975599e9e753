"""The hashes of large local files, remembered for as long as the file system says that they are unchanged."""

import hashlib
import re
import time
from contextlib import suppress
from pathlib import Path

from normcheck.cache import cache_folder
from normcheck.cache.blobs import sha256_of
from normcheck.schema.codecs import SHA256

# A smaller file is hashed in a few hundredths of a second.
_LARGE_BYTES = 2**25
# A file's times are this coarse at worst, so one that changed more recently may change again unnoticed.
_TICK_SECONDS = 2


def remembered_sha256(path: Path) -> str:
    """The file's hash. Its time of change is part of the key, and no program can set that back."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - max(status.st_mtime, status.st_ctime) < _TICK_SECONDS:
        return sha256_of(path)
    facts = path.resolve(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    name = f"{hashlib.sha256(ascii(facts).encode()).hexdigest()}.sha256"
    with suppress(OSError, ValueError):
        if re.fullmatch(SHA256, known := (cache_folder("references") / name).read_text()):
            return known
    found = sha256_of(path)
    with suppress(OSError):
        (cache_folder("references") / name).write_text(found)
    return found
