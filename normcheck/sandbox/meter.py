"""Holding normcheck's own work for a job to that job's limits, as each runtime's process is held to them.

That work is reading models, making inputs, rewriting graphs and judging. It may share its process with the user's
program, so it is not killed: a watching thread raises an exception in it, as Ctrl-C would. That takes effect once the
native call that is under way has returned.
"""

import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

import psutil

from normcheck.sandbox.host import memory_limit_mb
from normcheck.sandbox.transport import RunError
from normcheck.schema.options import Options

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.05
# The libraries that a step imports take this much, whatever the job.
_GRACE_SECONDS, _LEAST_MB = 2, 256


class OverLimitError(RunError):
    """No runtime has failed, so this is no verdict on the model."""

    def __init__(self, limit: str) -> None:
        super().__init__("error", f"normcheck's own work on the model's tensors and graph went over {limit}.")
        self.limit = limit


class Allowance(NamedTuple):
    """What the own work of one run may take, and the job's limits in words."""

    seconds: float
    megabytes: float
    time_limit: str
    memory_limit: str

    @classmethod
    def of(cls, options: Options) -> "Allowance":
        megabytes = memory_limit_mb(options.memory_mb)
        return cls(
            options.timeout * (1 + len(options.sweep)) + _GRACE_SECONDS,
            max(megabytes, _LEAST_MB),
            f"the job's time limit of {options.timeout:g} s (--timeout)",
            f"the job's memory limit of {megabytes} MiB (--memory)",
        )


def own_megabytes(process: psutil.Process) -> float:
    """Give a process's resident memory, without mapped files."""
    memory = process.memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / 2**20


class _Interruption(BaseException):
    """It is no `Exception`, since parsers' callers take any of those for a damaged file."""


class _Clock(NamedTuple):
    """Seconds of computing. It is replaced and never changed, so another thread can read it."""

    cpu_seconds: Callable[[], float]
    earlier: float = 0
    # The wall clock and the CPU clock when it was started. None while it stands.
    since: tuple[float, float] | None = None

    def read(self) -> float:
        if self.since is None:
            return self.earlier
        # On a busy machine more seconds pass than are computed, and with several threads fewer.
        return self.earlier + min(time.monotonic() - self.since[0], self.cpu_seconds() - self.since[1])

    def started(self) -> "_Clock":
        return _Clock(self.cpu_seconds, self.read(), (time.monotonic(), self.cpu_seconds()))

    def stopped(self) -> "_Clock":
        return _Clock(self.cpu_seconds, self.read())


def _this_threads_cpu_seconds() -> Callable[[], float]:
    """Give a clock that another thread can read. Python has one only on Linux, so elsewhere it is the process's."""
    if sys.platform == "linux":
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    return time.process_time


class Meter:
    """Watches one call, in the thread that makes it."""

    def __init__(
        self, options: Options, *, holds_memory: bool = True, while_within: Callable[[], None] = lambda: None
    ) -> None:
        """`while_within` is called from another thread, many times a second, for as long as no limit is passed."""
        self._at_zero = _Clock(time.process_time)
        if _has_neighbours.get():
            options, self._at_zero = options.model_copy(update={"memory_mb": None}), _Clock(_this_threads_cpu_seconds())
        allowance = Allowance.of(options)
        self._allowance = allowance if holds_memory else allowance._replace(megabytes=math.inf)
        self._while_within, self._clock, self._extra_seconds = while_within, self._at_zero, 0.0
        # The limit that the work has passed, and whether it goes on all the same.
        self._passed: str | None = None
        self._is_forgiven = False
        self.has_interrupted = False

    def call(self, work: Callable[[], _Result]) -> _Result:
        """Do the work, or raise `OverLimitError`."""
        ended, process = threading.Event(), psutil.Process()
        watched = (threading.get_ident(), process, own_megabytes(process), ended)
        watcher = threading.Thread(target=self._watch, args=watched, daemon=True)
        token, self._clock = _current.set(self), self._at_zero.started()
        try:
            try:
                watcher.start()
                return work()
            finally:
                ended.set()
                watcher.join()
        except _Interruption:
            assert self._passed
        finally:
            ended.set()  # the interruption may have come just before the one above
            _current.reset(token)
        # Raised out here, it does not keep the interrupted frames and their tensors alive.
        raise OverLimitError(self._passed)

    def _watch(self, thread: int, process: psutil.Process, megabytes_before: float, ended: threading.Event) -> None:
        allowance = self._allowance
        while not ended.wait(_POLL_SECONDS):
            if self._passed:
                continue
            gained = own_megabytes(process) - megabytes_before if self._clock.since else 0
            # That reading lets the work go on, and it may have begun to start or to end a child since.
            if self._clock.since:
                if gained > allowance.megabytes:
                    self._passed = allowance.memory_limit
                elif self._clock.read() > allowance.seconds + self._extra_seconds:
                    self._passed = allowance.time_limit
            if self._passed:
                self.has_interrupted = True
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interruption))
            else:
                self._while_within()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._clock.since is None:
            yield
            return
        self._clock = self._clock.stopped()
        try:
            yield
        finally:
            self._clock = self._clock.started()

    def begin_round(self) -> None:
        self._clock = self._at_zero.started() if self._clock.since else self._at_zero
        if self._is_forgiven:
            self._passed, self._is_forgiven = None, False

    def stop_if_over(self) -> None:
        if self._passed and not self._is_forgiven:
            raise _Interruption

    @contextmanager
    def diagnosing(self, seconds: float) -> Iterator[None]:
        if self._extra_seconds:  # the diagnosis around this one has the time for both
            yield
            return
        self._extra_seconds = seconds
        try:
            yield
        except _Interruption:
            assert self._passed
            self._is_forgiven = True
            raise OverLimitError(self._passed) from None
        finally:
            self._clock, self._extra_seconds = self._at_zero.started(), 0


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)
_has_neighbours: ContextVar[bool] = ContextVar("has_neighbours", default=False)


@contextmanager
def in_users_program() -> Iterator[None]:
    """Keep what the program's other threads take, if it has any, from counting against the jobs of this block.

    Only this thread's computing then counts. Memory has no owner among threads, so only the default limit holds.
    """
    token = _has_neighbours.set(threading.active_count() > 1)
    try:
        yield
    finally:
        _has_neighbours.reset(token)


@contextmanager
def waiting() -> Iterator[None]:
    """Neither count nor interrupt this block, in which the work waits for a runtime, a device or a board."""
    if meter := _current.get():
        with meter.waiting():
            yield
    else:
        yield


def begin_round() -> None:
    """Give the whole time limit anew, as to the runtime, for a part of a data set, a generation or a comparison."""
    if meter := _current.get():
        meter.begin_round()


def stop_if_over() -> None:
    """Interrupt the work again if it has swallowed its interruption, as a finaliser does."""
    if meter := _current.get():
        meter.stop_if_over()


@contextmanager
def diagnosing(seconds: float) -> Iterator[None]:
    """Give a diagnosis its own time on top. Past a limit, only this block ends, with `OverLimitError`."""
    if meter := _current.get():
        with meter.diagnosing(seconds):
            yield
    else:
        yield
