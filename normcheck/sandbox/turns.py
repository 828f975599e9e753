"""Turns at timing: while one worker times, all the others on its host stand still.

A run holds a `busy` lock of its own, and gives it up whenever it finds `timing` held. One that wants to time
takes `timing`, and then waits until no `busy` lock is held. Each side sets its own before it reads the other's.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from normcheck.sandbox import meter
from normcheck.schema.targets import Target

_POLL_SECONDS = 0.01
_TOUCH_SECONDS = 0.5
_STALE_SECONDS = 10.0


def _is_held(path: Path) -> bool:
    """Whether a process that is alive and not frozen holds this lock."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not _try_lock(file.fileno(), shared=True) and not _is_stale(file.fileno())
    return False


class Lock:
    """A lock file. Its holder keeps touching it, so a frozen one blocks nobody."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None
        self._released = threading.Event()
        self._toucher: threading.Thread | None = None

    @meter.waiting()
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
            cancel.wait(_POLL_SECONDS)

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


class Turns:
    """The turns of a run that shares its host with nobody, and so never waits."""

    def __init__(self) -> None:
        # Each stops one of the run's children, until that child's next request.
        self.brakes: list[Callable[[], None]] = []
        self._waited = 0.0

    def clock(self) -> float:
        """Seconds that do not pass while this run waits for others."""
        return time.monotonic() - self._waited

    @contextmanager
    def holding(self, *targets: Target) -> Iterator[None]:
        """Keep other runs off the worker's device, if one of these targets executes on it. Holds may nest."""
        yield

    def inherited(self) -> tuple[int, ...]:
        """The device's lock, while it is held. A child holds it too, so it outlasts a killed worker while they die."""
        return ()

    def give_way(self) -> float:
        """Stand still while another run times. Gives the seconds that this took."""
        return 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Let others time while this run computes nothing on this host, as when its board is at work."""
        yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wait for another run or another worker. The `clock` stands, and others may time."""
        before = self.clock()
        try:
            with meter.waiting(), self.aside():
                yield
        finally:
            self._waited = time.monotonic() - before


class HostTurns(Turns):
    """The turns of a run among the other workers of its host. Call `give_way` to begin and `close` to end."""

    def __init__(self, folder: Path, cancel: threading.Event) -> None:
        super().__init__()
        self._folder, self._cancel = folder, cancel
        self._busy, self._timing = Lock(folder / f"{uuid.uuid4().hex}.busy"), Lock(folder / "timing")

    @meter.waiting()
    def give_way(self) -> float:
        started, waited = time.monotonic(), False
        while self._timing.descriptor is None and not self._cancel.is_set():
            if self._busy.descriptor is None:
                self._busy.acquire(self._cancel)
            if not _is_held(self._timing.path):
                break
            waited = True
            for brake in self.brakes:
                brake()
            self.close()
            while _is_held(self._timing.path) and not self._cancel.wait(5 * _POLL_SECONDS):
                pass
        self._waited += (seconds := time.monotonic() - started if waited else 0)
        return seconds

    def close(self) -> None:
        self._busy.close()

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            self.give_way()

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.close()
        self._timing.acquire(self._cancel)
        try:
            with meter.waiting():
                while any(map(_is_held, self._folder.glob("*.busy"))) and not self._cancel.wait(_POLL_SECONDS):
                    pass
            for left_by_the_dead in self._folder.glob("*.busy"):
                left_by_the_dead.unlink(missing_ok=True)
            yield
        finally:
            self._busy.acquire(self._cancel)
            self._timing.close()
