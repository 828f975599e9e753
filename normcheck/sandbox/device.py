"""A worker's hold on its device, and its place among the other workers of its host."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from normcheck.cache import cache_folder
from normcheck.sandbox.supervision import Supervision
from normcheck.sandbox.transport import Transport
from normcheck.sandbox.turns import HostTurns, Lock


def lock_folder() -> Path:
    """The folder through which the workers of one host take turns."""
    folder = Path(os.environ.get("NORMCHECK_LOCK_DIR") or cache_folder("locks")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def hold_device(device: str | None, cancel: threading.Event, transport: Transport) -> Iterator[Supervision]:
    """Wait until no other run has the device, and hold it. A cancelled run stops waiting, and then starts nothing.

    Work that needs no device names none, and only takes its turns with the others.
    """
    if sys.platform == "win32":
        yield Supervision(cancel=cancel, transport=transport)
        return
    # Containers share their host's turns, but each numbers its own devices from 0.
    own, hosts = cache_folder("locks"), lock_folder()
    with closing(Lock(own / f"{device}.lock")) as lock, closing(HostTurns(hosts, cancel)) as turns:
        if device:
            lock.acquire(cancel)
        turns.give_way()
        # The children inherit the lock, so it outlasts a killed worker while they die.
        inherit = () if lock.descriptor is None else (lock.descriptor,)
        yield Supervision(cancel=cancel, inherit=inherit, turns=turns, transport=transport)
