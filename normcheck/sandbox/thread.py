"""The transport for what cannot leave the user's process, which is a live module: its "child" is a thread.

A thread has its own autograd mode, autocast and tracer, so the caller's neither count nor change. But it cannot be
held to a limit on memory, and a crash in it ends the process.
"""

import ctypes
import os
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from normcheck.runtimes import IN_PROCESS
from normcheck.sandbox.child import Handler, reply_to
from normcheck.sandbox.transport import Process, Start, Transport
from normcheck.sandbox.wire import framed

_T = TypeVar("_T")
_SECONDS_TO_STOP = 10


class ThreadTransport:
    """Starts a thread for a runtime that lives in this process, and leaves all others to another transport."""

    def __init__(self, others: Transport) -> None:
        self._others = others

    def start(self, how: Start) -> AbstractContextManager[Process]:
        return _started(how) if how.target.runtime in IN_PROCESS else self._others.start(how)


@contextmanager
def _started(how: Start) -> Iterator["ThreadProcess"]:
    with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
        process = ThreadProcess(Path(scratch), how.log)
        try:
            yield process
        finally:
            process.kill()


class ThreadProcess(Process):
    """A thread that answers requests as a child does."""

    def __init__(self, folder: Path, log: int) -> None:
        (asked, ask), (told, tell) = os.pipe(), os.pipe()
        self.requests: IO[bytes] = os.fdopen(ask, "wb")
        self.replies: IO[bytes] = os.fdopen(told, "rb")
        self.folder, self._is_busy = folder, False
        files = os.fdopen(asked, "rb"), os.fdopen(tell, "wb"), os.fdopen(os.dup(log), "wb")
        self._thread = threading.Thread(target=self._answer, args=files, daemon=True)
        self._thread.start()

    def _answer(self, requests: IO[bytes], replies: IO[bytes], log: IO[bytes]) -> None:
        handler = Handler(self.folder)
        with requests, replies, log:
            try:
                for line in requests:
                    self._is_busy = True
                    reply = reply_to(handler, line)
                    self._is_busy = False
                    replies.write(framed(reply | {"peak_mb": None}))
                    replies.flush()
            except BaseException:  # such as `sys.exit` in the user's code
                log.write(traceback.format_exc().encode(errors="replace"))

    def send(self, file: Path, beside: Sequence[str] = ()) -> str:
        return str(file)

    def push(self, name: str) -> None:
        pass

    def pull(self, name: str) -> None:
        pass

    def exit_code(self, wait: float = 0) -> int | None:
        self._thread.join(wait)
        return None if self._thread.is_alive() else 1

    def resident_mb(self) -> float:
        return 0

    def leave_alone(self, seconds: float) -> None:
        pass

    def suspend(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def kill(self) -> None:
        if self.requests.closed:
            return
        with suppress(OSError):
            self.requests.close()
        if self._is_busy:
            _interrupt(self._thread)
        self._thread.join(_SECONDS_TO_STOP)


def call_within(seconds: float, work: Callable[[], _T]) -> _T:
    """Do the work in a thread of its own. Raises what that raises, or `TimeoutError`."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        return future.result(seconds)
    finally:
        if not future.done():
            _interrupt(thread)
        thread.join(_SECONDS_TO_STOP)


def _interrupt(thread: threading.Thread) -> None:
    """Raise SystemExit in a thread at its next Python instruction, so that its `finally` blocks put everything back."""
    if thread.ident and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
