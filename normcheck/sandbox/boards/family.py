"""The processes of an agent's child, and their memory. A board need not have psutil, so this reads /proc."""

import ctypes
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent dies, so that none gets out of sight."""
    with suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def usable_memory() -> int:
    """The bytes of memory that the board has, or fewer in a container that has a limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # without a limit, it says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def kill_heirs(variable: str) -> None:
    """End each process that has this `NAME=value`. That finds a family whose agent is no longer there to know it."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.fsencode(variable) in (folder / "environ").read_bytes().split(b"\0"):
                os.kill(int(folder.name), signal.SIGKILL)


class Family:
    """A child that leads its own process group, and all other descendants of this process."""

    def __init__(self, head: int) -> None:
        self._head, self._members = head, [head]
        self.search_after = 0.0
        self._was_suspended = False

    def resident_mb(self) -> float:
        if time.monotonic() > self.search_after:
            self._search()
        kilobytes = 0
        for pid in self._members:
            with suppress(OSError):
                if found := re.search(rb"VmRSS:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes()):
                    kilobytes += int(found[1])
        return kilobytes / 1024

    def suspend(self) -> None:
        if not self._was_suspended:  # later, a search would take longer than a block of timing
            self._search()
        self._was_suspended = True
        self.signal(signal.SIGSTOP)

    def kill(self) -> None:
        """End them all. One that is stuck in a driver cannot be killed, and must not hold up the agent."""
        deadline = time.monotonic() + _KILL_SECONDS
        self._search()
        self.signal(signal.SIGKILL)
        while self._search() and time.monotonic() < deadline:
            self.signal(signal.SIGKILL)
            time.sleep(0.01)

    def signal(self, number: int) -> None:
        for pid in (-self._head, *self._members):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def _search(self) -> list[int]:
        """Find the living members. That reads all of /proc, so a poll does it only once a second."""
        self.search_after = max(self.search_after, time.monotonic() + 1)
        children: dict[int, list[int]] = {}
        living = set()
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):
                state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
                children.setdefault(int(parent), []).append(int(folder.name))
                living |= set() if state == b"Z" else {int(folder.name)}
        found = children.pop(os.getpid(), [])
        for pid in found:
            found += children.pop(pid, [])
        self._members = [pid for pid in found if pid in living]
        return self._members
