"""A child with the processes that it has started. A quick run of a lone child never imports psutil."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen

    from psutil import Process

    from normcheck.sandbox.forks import Forked


class Family:
    def __init__(self, head: "Popen[bytes] | Forked") -> None:
        self._head = head
        self._members: list[Process] = []
        self._found_at = time.monotonic()
        # Known only from the child's reply until its next request.
        self.childless = False

    def find(self, *, valid_for: float = 0) -> None:
        import psutil

        self._found_at = time.monotonic() + valid_for
        with suppress(psutil.Error):
            # The id of one that has ended may be another's by now.
            if not self._members and self._head.poll() is None:
                self._members.append(psutil.Process(self._head.pid))
            if self._members and not self.childless:
                self._members[1:] = self._members[0].children(recursive=True)

    def suspend(self) -> None:
        self._each(lambda member: member.suspend())

    def resume(self) -> None:
        self._each(lambda member: member.resume())

    def resident_mb(self) -> float:
        """What is limited, since a limit on address space would stop CUDA from starting."""
        # Finding them reads all of /proc, which is too much disturbance for every poll.
        if not self._members or time.monotonic() - self._found_at > 1:
            self.find()
        sizes: list[int] = []
        self._each(lambda member: sizes.append(member.memory_info().rss))
        return sum(sizes) / 2**20

    def kill(self) -> None:
        if not self.childless:
            self.find()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._head.pid, signal.SIGKILL)
        self._each(lambda member: member.kill())  # some may have left the process group
        self._members = []

    def _each(self, act: Callable[["Process"], None]) -> None:
        for member in self._members:
            import psutil

            with suppress(psutil.Error):
                act(member)
