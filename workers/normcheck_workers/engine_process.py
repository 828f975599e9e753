"""A device's engine in a process of its own, so that a job's limits hold for the engine's work too.

The engine reads models, draws inputs and compares outputs. In a thread of the worker, that could be neither told from
other devices' work nor killed. The process lasts from run to run, and `engine_server.py` is its program. The two
exchange pickled tuples, whose first item says what they are.
"""

import logging
import math
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import psutil

from normcheck.cache.blobs import Lend
from normcheck.errors import InputError, ServiceError
from normcheck.sandbox.host import usable_memory
from normcheck.sandbox.meter import Allowance, OverLimitError, own_megabytes
from normcheck.schema.fleet import CloserLook, WorkerOffer
from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck_workers.offers import NativeCode

logger = logging.getLogger(__name__)
Message = tuple[Any, ...]
_AskMaker = Callable[[CloserLook], Path | None]
_POLL_SECONDS = 0.1
# The engine's own meter gets this long to act, since it can save a verdict that is being diagnosed.
_SPARE_SECONDS = 2
_CANCEL_SECONDS = 2


def send(pipe: IO[bytes], *message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def receive_all(pipe: IO[bytes], take: Callable[[Message], object]) -> None:
    """Pass on each message, until the other side has gone."""
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            take(pickle.load(pipe))


class _StoppedError(Exception):
    """The process has ended, or must. Its text says why."""


class EngineProcess:
    """Does what a `DeviceEngine` does, within each job's limits. Use it from one thread at a time."""

    def __init__(self, offer: WorkerOffer, code: NativeCode) -> None:
        self.offer, self._code = offer, code
        self._server: _Server | None = None

    def run(
        self,
        spec: JobSpec,
        lend: Lend,
        target: str,
        cancel: threading.Event,
        reference: str | None = None,
        reproducers: Path | None = None,
        expectation: Path | None = None,
        on_lab_failure: Callable[[], None] = lambda: None,
        ask_maker: _AskMaker | None = None,
    ) -> RunResult:
        arguments = {"target": target, "reference": reference, "reproducers": reproducers, "expectation": expectation}
        try:
            result: RunResult = self._call("run", arguments, spec, lend, cancel, on_lab_failure, ask_maker)
        except OSError as error:
            on_lab_failure()
            return RunResult(outcome="error", message=f"{self.offer.name} could not set the run up: {error}")
        except OverLimitError as error:
            return RunResult(outcome=error.outcome, message=error.message)
        except _StoppedError as error:
            if cancel.is_set():
                return RunResult(outcome="cancelled", message="The run was cancelled.")
            # No runtime has failed, so this is no verdict on the model.
            return RunResult(outcome="error", message=f"The process that prepares and judges the run {error}.")
        return result

    def make_expectation(
        self,
        spec: JobSpec,
        lend: Lend,
        reference: str | None,
        cancel: threading.Event,
        file: Path,
        closer_look: CloserLook | None = None,
    ) -> None:
        arguments = {"reference": reference, "file": file, "closer_look": closer_look}
        try:
            self._call("make_expectation", arguments, spec, lend, cancel, lambda: None)
        except (OverLimitError, _StoppedError) as error:
            file.unlink(missing_ok=True)
            why = error.message if isinstance(error, OverLimitError) else f"its process {error}"
            logger.warning("no expectation: %s", why, extra={"worker": self.offer.name})

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.kill()

    def _call(
        self,
        method: str,
        arguments: dict[str, Any],
        spec: JobSpec,
        lend: Lend,
        cancel: threading.Event,
        on_lab_failure: Callable[[], None],
        ask_maker: _AskMaker | None = None,
    ) -> Any:
        # The temporary folder is made here, since a process that is killed removes nothing.
        with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
            if self._server is None or self._server.exit_code() is not None:
                self.close()
                self._server = _Server(self.offer, self._code)
            try:
                call = (method, spec, arguments, scratch)
                answer = self._server.ask(call, spec, lend, cancel, on_lab_failure, ask_maker)
            except BaseException:
                self.close()
                raise
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Server:
    """One life of the engine's process."""

    def __init__(self, offer: WorkerOffer, code: NativeCode) -> None:
        # In a session of its own, a Ctrl-C at the worker's terminal does not reach it.
        command = [sys.executable, "-P", "-m", "normcheck_workers.engine_server"]
        self._popen = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._process, self._messages = psutil.Process(self._popen.pid), SimpleQueue[Message]()
        threading.Thread(target=self._listen, daemon=True).start()
        self._send("start", offer, code)

    def exit_code(self) -> int | None:
        return self._popen.poll()

    def ask(
        self,
        call: Message,
        spec: JobSpec,
        lend: Lend,
        cancel: threading.Event,
        on_lab_failure: Callable[[], None],
        ask_maker: _AskMaker | None,
    ) -> Any:
        """Make a call, serve it and watch it. Gives what it returned, or the outage that it raised."""
        self._send("call", *call)
        backstop, cancelled_at = None, math.inf
        with ExitStack() as loan:
            while True:
                if cancel.is_set() and cancelled_at == math.inf:
                    cancelled_at = time.monotonic()
                    self._send("cancel")
                match self._next():
                    case "answer", answer, was_interrupted:
                        if was_interrupted:  # it may have been left in any state
                            self.kill()
                        return answer
                    case "over limit", limit:
                        raise OverLimitError(limit)
                    case ("begun",):
                        backstop = _Backstop(self._process, spec)
                    case ("within limits",) if backstop:
                        backstop.renew()
                    case ("lend",):
                        self._send("lent", _borrowed(loan, lend, spec))
                    case "closer look", question:
                        self._send("looked", ask_maker and ask_maker(question))
                    case "failed with files", error:
                        # The lender makes room if it hears of a full disk.
                        with suppress(OSError), loan.pop_all():
                            raise error
                    case ("lab failure",):
                        on_lab_failure()
                    case "log", record:
                        logging.getLogger(record.name).handle(record)
                    case ("gone",):
                        code = self._popen.wait()
                        # These two come from outside, as when the machine runs out of memory.
                        if backstop is None or -code in (signal.SIGTERM, getattr(signal, "SIGKILL", None)):
                            on_lab_failure()
                        raise _StoppedError(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")
                if time.monotonic() > cancelled_at + _CANCEL_SECONDS:
                    raise _StoppedError("was cancelled")
                if backstop:
                    backstop.check()

    def kill(self) -> None:
        family = []
        with suppress(psutil.Error):
            family = self._process.children(recursive=True)
        self._popen.kill()
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        self._popen.wait()
        assert self._popen.stdin
        with suppress(OSError):
            self._popen.stdin.close()

    def _send(self, *message: object) -> None:
        assert self._popen.stdin
        with suppress(OSError):  # the listener reports its end
            send(self._popen.stdin, *message)

    def _listen(self) -> None:
        assert self._popen.stdout
        try:
            receive_all(self._popen.stdout, self._messages.put)
        finally:
            self._messages.put(("gone",))

    def _next(self) -> Message:
        with suppress(Empty):
            return self._messages.get(timeout=_POLL_SECONDS)
        return ()


def _borrowed(loan: ExitStack, lend: Lend, spec: JobSpec) -> dict[str, Path] | Exception:
    """Give the paths of a job's files by their hashes, or what the engine is to raise for them."""
    try:
        locate = loan.enter_context(lend(spec))
        return {file.sha256: locate(file) for file in spec.files()}
    except (InputError, ServiceError, OSError) as error:
        return error
    except Exception as error:
        # A library's own errors may not survive pickling.
        logger.exception("internal error")
        return RuntimeError(repr(error))


class _Backstop:
    """Ends an engine's process that its own meter cannot stop in time, as in one long native call."""

    def __init__(self, process: psutil.Process, spec: JobSpec) -> None:
        self._process, self._allowance = process, Allowance.of(spec)
        room_mb = self._allowance.megabytes + min(self._allowance.megabytes, usable_memory() / 2**20 / 10)
        self._most_mb, self._seconds = self._read()[0] + room_mb, self._allowance.seconds + _SPARE_SECONDS
        self.renew()

    def renew(self) -> None:
        """Call this when the process says that it is within its limits."""
        self._renewed_at, self._computed_before = time.monotonic(), self._read()[1]

    def check(self) -> None:
        megabytes, computed = self._read()
        if megabytes > self._most_mb:
            raise OverLimitError(self._allowance.memory_limit)
        # With several threads, it computes for more seconds than pass.
        if min(computed - self._computed_before, time.monotonic() - self._renewed_at) > self._seconds:
            raise OverLimitError(self._allowance.time_limit)

    def _read(self) -> tuple[float, float]:
        """Give its MiB and its seconds of computing. Zeros once it has ended."""
        try:
            megabytes, times = own_megabytes(self._process), self._process.cpu_times()
        except psutil.Error:
            return 0, 0
        return megabytes, times.user + times.system
