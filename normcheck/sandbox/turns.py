"""Turns at timing: while one worker times, all the others on its host stand still.

A run holds a `busy` lock of its own, and gives it up whenever it finds `timing` held. One that wants to time
takes `timing`, and then waits until no `busy` lock is held. Each side sets its own before it reads the other's.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from normcheck.sandbox.locks import POLL_SECONDS, Lock, is_held


class Turns:
    """The turns of a run that shares its host with nobody, and so never waits."""

    def __init__(self) -> None:
        # Each stops one of the run's children, until that child's next request.
        self.brakes: list[Callable[[], None]] = []

    def give_way(self) -> float:
        """Stand still while another run times. Gives the seconds that this took."""
        return 0

    @contextmanager
    def alone(self) -> Iterator[None]:
        yield


class HostTurns(Turns):
    """The turns of a run among the other workers of its host. Call `give_way` to begin and `close` to end."""

    def __init__(self, folder: Path, cancel: threading.Event) -> None:
        super().__init__()
        self._folder, self._cancel = folder, cancel
        self._busy, self._timing = Lock(folder / f"{uuid.uuid4().hex}.busy"), Lock(folder / "timing")

    def give_way(self) -> float:
        started, waited = time.monotonic(), False
        while self._timing.descriptor is None and not self._cancel.is_set():
            if self._busy.descriptor is None:
                self._busy.acquire(self._cancel)
            if not is_held(self._timing.path):
                break
            waited = True
            for brake in self.brakes:
                brake()
            self.close()
            while is_held(self._timing.path) and not self._cancel.wait(5 * POLL_SECONDS):
                pass
        return time.monotonic() - started if waited else 0

    def close(self) -> None:
        self._busy.close()

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.close()
        self._timing.acquire(self._cancel)
        try:
            while any(map(is_held, self._folder.glob("*.busy"))) and not self._cancel.wait(POLL_SECONDS):
                pass
            for left_by_the_dead in self._folder.glob("*.busy"):
                left_by_the_dead.unlink(missing_ok=True)
            yield
        finally:
            self._busy.acquire(self._cancel)
            self._timing.close()
