"""A worker's hold on its device, and its place among the other workers of its host."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from normcheck.cache import cache_folder
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.sandbox.turns import HostTurns, Lock
from normcheck.schema.targets import Target


class OwnDevice(NamedTuple):
    """The name of a worker's device, and the test of whether a target executes on it."""

    name: str
    runs: Callable[[Target], bool]


def lock_folder() -> Path:
    """The folder through which the workers of one host take turns."""
    folder = Path(os.environ.get("NORMCHECK_LOCK_DIR") or cache_folder("locks")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def taking_turns(cancel: threading.Event, device: OwnDevice | None = None) -> Iterator[Supervision]:
    """Give a supervision that stands still while another worker of this host times.

    With a `device`, each session on it waits until no other run has it, and holds it for as long as that session lasts.
    """
    if sys.platform == "win32":
        yield Supervision(cancel=cancel)
        return
    folder = lock_folder()
    with closing(_DeviceTurns(folder, cancel, device) if device else HostTurns(folder, cancel)) as turns:
        turns.give_way()
        yield Supervision(cancel=cancel, turns=turns)


class _DeviceTurns(HostTurns):
    """The turns of a run that has a device."""

    def __init__(self, folder: Path, cancel: threading.Event, device: OwnDevice) -> None:
        super().__init__(folder, cancel)
        # Containers share their host's turns, but each numbers its own devices from 0.
        self._device, self._lock = device, Lock(cache_folder("locks") / f"{device.name}.lock")

    @contextmanager
    def holding(self, *targets: Target) -> Iterator[None]:
        if self._lock.descriptor is not None or not any(map(self._device.runs, targets)):
            yield
            return
        with closing(self._lock):
            # Whoever has the device may want to time, and would wait for this run for ever.
            with self.waiting():
                self._lock.acquire(self._cancel)
            if self._lock.descriptor is None:
                raise RunError("cancelled", "The run was cancelled.")
            yield

    def inherited(self) -> tuple[int, ...]:
        return () if self._lock.descriptor is None else (self._lock.descriptor,)
