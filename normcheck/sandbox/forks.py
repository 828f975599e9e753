"""Children that start in milliseconds, as forks of a process that has imported their runtime.

The standard library's fork server cannot serve here. A program has only one, with the program's own variables, where
each runtime needs its own and must see no secret. And its children import the program's main module, which would run
a script that calls `verify` once more.
"""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from normcheck.sandbox.launch import Launch
from normcheck.sandbox.transport import Start

_START_SECONDS = 30


class Forked:
    """A forked child, with as much of `subprocess.Popen` as the transport needs."""

    def __init__(self, pid: int, stdin: IO[bytes], stdout: IO[bytes], status: IO[bytes]) -> None:
        self.pid, self.stdin, self.stdout, self._status = pid, stdin, stdout, status
        self._code: int | None = None

    def wait(self, timeout: float) -> int:
        if self._code is None:
            if not _readable(self._status, timeout):
                raise subprocess.TimeoutExpired("fork", timeout)
            with self._status:
                # With no line, the server was killed, and its child with it.
                self._code = int(self._status.readline().lstrip(b"=") or -9)
        return self._code


class ForkServers(ExitStack):
    """The fork servers, one for each way to launch. They and their children end with it."""

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._guard = threading.Lock()
        self.callback(self._stop_all)

    def _server(self, launch: Launch) -> socket.socket | None:
        """The socket of this launch's server, which is started if need be. None where children cannot be forked."""
        target = launch.target
        # A named environment may be upgraded under a running worker, and a driver may not survive a fork.
        plain = "env" not in target.keys and target.device_type.kind == "cpu"
        if not (sys.platform == "linux" and plain and target.adapter.forkable):
            return None
        key = launch.key()
        with self._guard:
            if key in self._servers and self._servers[key][0].poll() is not None:
                self._stop(key)
            if key not in self._servers:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    server = subprocess.Popen(
                        launch.command("fork"),
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        cwd="/",
                        # No fork is timed, so idle threads need not spin. A process is safest to fork with one thread.
                        env=launch.variables() | {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"},
                        start_new_session=True,
                    )
                self._servers[key] = server, ours
            return self._servers[key][1]

    def fork(self, how: Start, folder: Path) -> Forked | None:
        """A child that works in `folder`. None if that did not work: one that starts afresh then shows why."""
        if (channel := self._server(Launch(how.target))) is None:
            return None
        with ExitStack() as ours:
            (status, its_status), (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe(), os.pipe()
            writer, reader = ours.enter_context(os.fdopen(stdin, "wb")), ours.enter_context(os.fdopen(stdout, "rb"))
            news = ours.enter_context(os.fdopen(status, "rb", buffering=0))
            with suppress(OSError):  # the server has died, and the status ends at once
                socket.send_fds(channel, [bytes(folder)], [its_status, its_input, its_output, how.log, *how.inherit])
            for descriptor in (its_status, its_input, its_output):
                os.close(descriptor)
            deadline = time.monotonic() + _START_SECONDS
            while not _readable(news, 0.1):
                if how.cancel.is_set() or time.monotonic() > deadline:
                    return None
            if not (pid := news.readline().strip()).isdigit():
                return None
            ours.pop_all()
            return Forked(int(pid), writer, reader, news)

    def _stop_all(self) -> None:
        for key in list(self._servers):
            self._stop(key)

    def _stop(self, key: str) -> None:
        server, channel = self._servers.pop(key)
        channel.close()
        server.kill()
        server.wait()


def _readable(file: IO[bytes], seconds: float) -> bool:
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
