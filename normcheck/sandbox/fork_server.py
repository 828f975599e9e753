"""A process that has only imported a runtime, and forks children from itself. It never opens a model."""

import gc
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_MOST_DESCRIPTORS = 16


def serve(tie_to: Callable[[int], None], child: Callable[[], NoReturn]) -> NoReturn:
    """Fork a child for each request on standard input, which is a socket.

    A request is a folder with descriptors: status, input, output, log, and any to hold.
    Only a process's own parent learns how it ended, so the status gets the child's id, and later its exit code.
    The socket closes when the parent dies, and every process below this one then dies with it.
    """
    assert sys.platform == "linux"
    channel, server = socket.socket(fileno=os.dup(0)), os.getpid()
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *arguments: None)
    statuses: dict[int, int] = {}
    gc.freeze()  # or a child's first collection copies every page that holds an object
    while True:
        while woken in select.select([channel.fileno(), woken], [], [])[0]:
            os.read(woken, 4096)
            _report_endings(statuses)
        folder, descriptors, _, _ = socket.recv_fds(channel, 4096, _MOST_DESCRIPTORS)
        if not folder:
            os._exit(0)
        if (pid := os.fork()) == 0:
            try:
                tie_to(server)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for descriptor in (channel.detach(), woken, wake, *statuses.values()):
                    os.close(descriptor)
                _move_in(folder, descriptors)
                child()
            finally:
                os._exit(1)
        statuses[pid], *given = descriptors
        for descriptor in given:
            os.close(descriptor)


def _move_in(folder: bytes, descriptors: list[int]) -> None:
    status, *given = descriptors
    os.setsid()
    os.chdir(folder)
    for number, descriptor in enumerate(given[:3]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.write(status, f"{os.getpid()}\n".encode())
    os.close(status)


def _report_endings(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, how = os.waitpid(pid, os.WNOHANG)
        if ended:
            with suppress(BrokenPipeError):  # nobody waits for it
                os.write(statuses[pid], f"={os.waitstatus_to_exitcode(how)}\n".encode())
            os.close(statuses.pop(pid))
