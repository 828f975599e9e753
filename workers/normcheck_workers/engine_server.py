"""The program of an engine's process, which answers the calls of `engine_process.py`. It ends with its worker."""

import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import IO

from normcheck.client import OutageError
from normcheck.sandbox.meter import Meter, OverLimitError
from normcheck.schema.fleet import CloserLook
from normcheck.schema.spec import JobSpec, Locate
from normcheck.startup import importing
from normcheck_workers.engine_process import Message, receive_all, send

# The worker hears no more often that all is well, so that it stays asleep between the blocks of a timing.
_ASSURING_SECONDS = 1


class _Worker:
    """The worker, as the engine's process sees it."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.cancel, self.messages = threading.Event(), SimpleQueue[Message]()
        self._replies, self._sending, self._assured_at = replies, threading.Lock(), 0.0
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()

    def tell(self, *message: object) -> None:
        with self._sending, suppress(BrokenPipeError):  # the listener ends the process
            send(self._replies, *message)

    def put_nowait(self, record: logging.LogRecord) -> None:
        """Send a line of the log. `QueueHandler` calls this."""
        self.tell("log", record)

    def assure(self) -> None:
        if time.monotonic() - self._assured_at > _ASSURING_SECONDS:
            self._assured_at = time.monotonic()
            self.tell("within limits")

    @contextmanager
    def lend(self, spec: JobSpec) -> Iterator[Locate]:
        self.tell("lend")
        _, paths = self.messages.get()
        if isinstance(paths, Exception):
            raise paths
        try:
            yield lambda file: paths[file.sha256]
        except OSError as error:
            self.tell("failed with files", OSError(error.errno, error.strerror))
            raise

    def ask_maker(self, question: CloserLook) -> Path | None:
        self.tell("closer look", question)
        file: Path | None = self.messages.get()[1]
        return file

    def _listen(self, requests: IO[bytes]) -> None:
        try:
            receive_all(requests, self._take)
        finally:
            os._exit(0)

    def _take(self, message: Message) -> None:
        if message[0] == "cancel":
            self.cancel.set()
            return
        if message[0] == "call":
            self.cancel.clear()
        self.messages.put(message)


def main() -> None:
    # Neither a library that prints nor a child may touch the worker's pipes.
    worker = _Worker(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    logging.getLogger().addHandler(QueueHandler(worker))  # type: ignore[arg-type]
    with importing():
        from normcheck_workers.device_engine import DeviceEngine

    engine = DeviceEngine(*worker.messages.get()[1:])
    while True:
        _, method, spec, arguments, tempfile.tempdir = worker.messages.get()
        worker.tell("begun")
        if method == "run":
            arguments["on_lab_failure"] = lambda: worker.tell("lab failure")
            arguments["ask_maker"] = worker.ask_maker
        meter = Meter(spec, while_within=worker.assure)
        try:
            answer = meter.call(partial(getattr(engine, method), spec, worker.lend, cancel=worker.cancel, **arguments))
        except OutageError as error:
            answer = error
        except OverLimitError as error:
            worker.tell("over limit", error.limit)
            continue
        worker.tell("answer", answer, meter.has_interrupted)


if __name__ == "__main__":
    main()
