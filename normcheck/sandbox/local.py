"""The plain transport: a child is a process on this machine, and shares its files."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from normcheck.sandbox.forks import Forked, ForkServers
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.transport import Process, Start


class LocalTransport:
    """Starts each child as a new process or, given fork servers, as a fork where it will not be timed."""

    def __init__(self, forks: ForkServers | None = None) -> None:
        self._forks = forks

    @contextmanager
    def start(self, how: Start) -> Iterator["LocalProcess"]:
        with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
            folder, launch = Path(scratch), Launch(how.target)
            # A fork pays for page faults that its user's program would not, and all forks share one memory layout.
            forked = self._forks.fork(how, folder) if self._forks and not how.timed else None
            head = forked or subprocess.Popen(
                launch.command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=how.log,
                cwd=folder,
                env=launch.variables() | {"NORMCHECK_FOLDER": scratch},
                start_new_session=True,
                pass_fds=how.inherit,
            )
            process = LocalProcess(head, folder)
            try:
                yield process
            finally:
                process.kill()


class LocalProcess(Process):
    """A child on this machine. Its working directory is `folder` itself, so no file has to move."""

    def __init__(self, head: "subprocess.Popen[bytes] | Forked", folder: Path) -> None:
        assert head.stdin
        assert head.stdout
        self._head, self.requests, self.replies, self.folder = head, head.stdin, head.stdout, folder
        # The child, and then the processes that it has started.
        self._family: list[psutil.Process] = []
        self._search_after = 0.0
        self._was_suspended = self._killed = False
        with suppress(psutil.Error):
            self._family.append(psutil.Process(head.pid))

    def send(self, file: Path, beside: Sequence[str] = ()) -> str:
        return str(file)

    def push(self, name: str) -> None:
        pass

    def pull(self, name: str) -> None:
        pass

    def exit_code(self, wait: float = 0) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._head.wait(wait)
        return None

    def resident_mb(self) -> float:
        # Resident memory is what is limited, since a limit on address space would stop CUDA from starting.
        if time.monotonic() > self._search_after:
            self._find_family()
        sizes: list[int] = []
        self._each(lambda member: sizes.append(member.memory_info().rss))
        return sum(sizes) / 2**20

    def leave_alone(self, seconds: float) -> None:
        self._find_family()
        self._search_after += seconds

    def suspend(self) -> None:
        if not self._was_suspended:  # later, a search would take longer than a block of timing
            self._find_family()
        self._was_suspended = True
        self._each(psutil.Process.suspend)

    def resume(self) -> None:
        self._each(psutil.Process.resume)

    def kill(self) -> None:
        if self._killed:
            return
        self._find_family()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._head.pid, signal.SIGKILL)
        self._each(psutil.Process.kill)  # some may have left the process group
        self._family, self._killed = [], True
        # A process that is stuck in a driver cannot be killed, and must not take its parent along.
        self.exit_code(wait=10)
        with suppress(OSError):
            self.requests.close()

    def _find_family(self) -> None:
        """Look for the child's descendants. That reads all of /proc, so a poll does it only once a second."""
        self._search_after = time.monotonic() + 1
        if self._family:
            with suppress(psutil.Error):
                self._family[1:] = [] if _is_childless(self._head.pid) else self._family[0].children(recursive=True)

    def _each(self, act: Callable[[psutil.Process], None]) -> None:
        for member in self._family:
            with suppress(psutil.Error):
                act(member)


def _is_childless(pid: int) -> bool:
    """Whether Linux says that no thread of a process has a child. That is usual, and far cheaper than a search."""
    try:
        return not any((thread / "children").read_bytes() for thread in Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return False
