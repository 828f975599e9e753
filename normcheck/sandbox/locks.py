"""Lock files between the workers of one host. A holder keeps touching its file, so a frozen one blocks nobody."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.01
_TOUCH_SECONDS = 0.5
_STALE_SECONDS = 10.0


def is_held(path: Path) -> bool:
    """Whether a process that is alive and not frozen holds this lock."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not _try_lock(file.fileno(), shared=True) and not _is_stale(file.fileno())
    return False


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None
        self._released = threading.Event()
        self._toucher: threading.Thread | None = None

    def acquire(self, cancel: threading.Event) -> None:
        """Wait for the lock. If cancelled, return without it."""
        stale_polls = 0
        while not cancel.is_set():
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            if _try_lock(descriptor, shared=False) and self._is_current(descriptor):
                self.descriptor, self._released = descriptor, threading.Event()
                os.utime(descriptor)
                self._toucher = threading.Thread(target=self._touch, args=(descriptor,), daemon=True)
                self._toucher.start()
                return
            # Seen once, it may be a dead holder's file that someone has only just taken.
            stale_polls = stale_polls + 1 if _is_stale(descriptor) else 0
            if stale_polls > 2 and self._is_current(descriptor):
                self.path.unlink(missing_ok=True)
            os.close(descriptor)
            cancel.wait(POLL_SECONDS)

    def close(self) -> None:
        if self.descriptor is None or self._toucher is None:
            return
        self._released.set()
        self._toucher.join()
        if self._is_current(self.descriptor):
            self.path.unlink(missing_ok=True)
        os.close(self.descriptor)
        self.descriptor = None

    def _touch(self, descriptor: int) -> None:
        while not self._released.wait(_TOUCH_SECONDS):
            os.utime(descriptor)

    def _is_current(self, descriptor: int) -> bool:
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        return False


def _try_lock(descriptor: int, *, shared: bool) -> bool:
    assert sys.platform != "win32"
    import fcntl

    with suppress(BlockingIOError):
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        return True
    return False


def _is_stale(descriptor: int) -> bool:
    return time.time() - os.fstat(descriptor).st_mtime > _STALE_SECONDS
