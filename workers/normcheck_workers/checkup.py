"""A check of a worker's machine that has nothing to do with any job: can it write the files that a run needs?"""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from normcheck.cache import Cache, cache_folder
from normcheck.cache.blobs import is_disk_full
from normcheck.errors import InputError
from normcheck.sandbox.device import lock_folder

# No job is the measure, or one that is too large for every machine would take them all out of service.
_ROOM_BYTES = 64 * 2**20
_FAILURES_IN_A_ROW = 2


class Checkup:
    def __init__(self) -> None:
        self._failures = 0

    @property
    def keeps_failing(self) -> bool:
        return self._failures >= _FAILURES_IN_A_ROW

    def find_trouble(self) -> str | None:
        """Check the machine, which takes about a millisecond, and say what is wrong with it."""
        places: list[tuple[str, Callable[[], Path], int]] = [
            ("temporary folder (TMPDIR)", lambda: Path(tempfile.gettempdir()), _ROOM_BYTES),
            ("cache (NORMCHECK_CACHE_DIR)", lambda: cache_folder("blobs"), _ROOM_BYTES),
            ("folder of locks (NORMCHECK_LOCK_DIR)", lock_folder, 1),
        ]
        for name, folder, size in places:
            try:
                _try_writing(folder(), size)
            except OSError as error:
                self._failures += 1
                why = error.strerror or error
                state = f"is full or takes no large file ({why})" if is_disk_full(error) else f"is unusable ({why})"
                return f"This worker's {name} {state}."
        self._failures = 0
        return None


def _try_writing(folder: Path, size: int) -> None:
    if shutil.disk_usage(folder).free < size:
        with suppress(InputError):
            Cache().make_room()
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        # The last byte meets any limit on a file's size, and spares the disk the others.
        file.seek(size - 1)
        file.write(b"\0")
