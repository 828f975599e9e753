"""The parent's side: start a child, hold it to its limits, and turn every way that it can end into an outcome."""

import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import IO, Any, Self

from normcheck.sandbox import meter
from normcheck.sandbox.boards.transport import BoardProcess, BoardTransport
from normcheck.sandbox.host import memory_limit_mb
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.transport import Process, Start, Transport
from normcheck.sandbox.transport import RunError as RunError
from normcheck.sandbox.turns import Turns
from normcheck.sandbox.wire import MARK
from normcheck.schema.options import Options
from normcheck.schema.results import Outcome
from normcheck.schema.targets import Target

_POLL_SECONDS = 0.1
# A step that has taken this long is stopped midway for another worker's timing. Shorter ones may end first.
_PATIENCE_SECONDS = 2
# A step that has taken this long says so, once a second.
_LONG_SECONDS = 2
_LOG_TAIL_BYTES = 4000
_MESSAGE_CHARACTERS = 700
# A line of the log repeats an error if it ends with this much of it. Its start is the logger's own.
_REPEATED_CHARACTERS = 40


class RuntimeRaisedError(RunError):
    """An exception that the runtime raised. Its process lives on."""


@dataclass(frozen=True)
class Supervision:
    """How a run's children are started, limited, watched and stopped."""

    transport: Transport = field(default_factory=LocalTransport)
    timeout: float = 600
    memory_mb: int | None = None
    # Whether a session may open a GPU that the CPU emulates.
    allow_software: bool = False
    # If set, no target is asked whether its processor is Arm's. It is for a worker that cannot reach the targets.
    on_arm: bool | None = None
    cancel: threading.Event = field(default_factory=threading.Event)
    # Told each step as it begins, and again while it lasts.
    progress: Callable[[str], None] = lambda step: None
    # Called when a disk or a board fails a child, whatever the step then makes of that.
    on_lab_failure: Callable[[], None] = lambda: None
    # If set, a child that ends its session in good health serves the next one.
    reuse: "ReusedChildren | None" = None
    turns: Turns = field(default_factory=Turns)
    # For targets with `board=`. All other children go through `transport`.
    boards: BoardTransport = field(default_factory=BoardTransport)

    def alone(self, *timed: Target) -> AbstractContextManager[None]:
        """Keep the other workers of this host still while these targets are timed, unless all are on boards."""
        return nullcontext() if all(target.board for target in timed) else self.turns.alone()

    def within(self, options: Options) -> "Supervision":
        """The same with a job's limits on time, memory and devices."""
        return replace(
            self, timeout=options.timeout, memory_mb=options.memory_mb, allow_software=options.allow_software
        )

    def doing(self, step: str) -> "Supervision":
        """Announce a larger step, such as "measuring the floors". Its name goes before all that is told within it."""
        self.progress(step)
        return replace(self, progress=lambda part: self.progress(f"{step}: {part}"))


class Child:
    """A child under supervision. Use it as a context manager, and from one thread: Linux ends it with that thread."""

    process: Process

    def __init__(self, target: Target, supervision: Supervision, *, timed: bool = False) -> None:
        self._target, self._timed = target, timed
        self._replies: SimpleQueue[bytes | None] = SimpleQueue()
        self._log: IO[bytes] | None = None
        self._asked = self._paused = self._is_resting = False
        # On a board: its temperature and clock after the last timing, or else at the start.
        self.sensors: dict[str, float | None] = {}
        self.begin(target, supervision)

    def begin(self, target: Target, supervision: Supervision) -> None:
        """Start the limits and the log afresh."""
        self._label, self._supervision = str(target), supervision
        self._seconds_left = supervision.timeout
        self.peak_mb = 0.0
        if self._log:
            self._log.truncate(0)

    def renew_time_limit(self) -> None:
        self._seconds_left = self._supervision.timeout
        meter.begin_round()

    def pause(self) -> None:
        self._paused = True
        self.process.suspend()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self.process.resume()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """One session of a kept child. Between those, others may have its board."""
        supervision, board = self._supervision, self.process if isinstance(self.process, BoardProcess) else None
        if board and self._is_resting:
            try:
                with supervision.turns.waiting():
                    board.take_turn(supervision.timeout, supervision.progress)
            except RunError:
                supervision.on_lab_failure()
                raise
            self._is_resting = False
        try:
            yield
        finally:
            if board and self.is_ready():
                with meter.waiting(), suppress(RunError):  # the transport remembers a lost board
                    board.rest()
                    self._is_resting = True

    def is_ready(self) -> bool:
        """Whether it lives and can take a request. One that was abandoned still owes a reply."""
        return self.process.exit_code() is None and not self._asked

    def __enter__(self) -> Self:
        supervision = self._supervision
        with meter.waiting(), ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            if sys.platform != "win32":
                import fcntl

                # The mode "a" does not reach the descriptor of an unnamed file, and parent and child share its offset.
                fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
            how = Start(
                self._target, self._log.fileno(), supervision.turns.inherited(), self._timed, supervision.cancel
            )
            if self._target.board:
                how = replace(how, patience=supervision.timeout, progress=supervision.progress)
                try:
                    with supervision.turns.aside():
                        self.process = stack.enter_context(supervision.boards.start(how))
                except RunError:
                    supervision.on_lab_failure()
                    raise
            else:
                self.process = stack.enter_context(supervision.transport.start(how))
                supervision.turns.brakes.append(self.pause)
                stack.callback(supervision.turns.brakes.remove, self.pause)
            threading.Thread(target=self._read_replies, daemon=True).start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with meter.waiting():
            self._stack.close()

    def ask(self, do: str, step: str, *, timed_for: float = 0, **arguments: object) -> dict[str, Any]:
        """Send one request and wait for its reply. `step` ends the sentence "it crashed while ...".

        The `timed_for` seconds of a measurement do not count against the time limit.
        """
        self._supervision.progress(f"{self._label}: {step}")
        self._supervision.turns.give_way()
        self._stop_if_cancelled()
        meter.stop_if_over()
        self._resume()
        if timed_for:
            self.process.leave_alone(timed_for)
        if self._target.board and (timed_for or do == "start"):
            arguments["with_sensors"] = True
        with suppress(OSError):  # a dead child is found below
            self.process.requests.write(json.dumps({"do": do, **arguments}).encode() + b"\n")
            self.process.requests.flush()
        deadline = time.monotonic() + self._seconds_left + timed_for
        self._asked = True
        with meter.waiting(), self._supervision.turns.aside() if self._target.board else nullcontext():
            line, stood_still, silent = self._await_reply(step, deadline)
            self._seconds_left = min(self._seconds_left, deadline + stood_still + silent - time.monotonic())
        self._asked = False
        reply: dict[str, Any] = json.loads(line)
        self.sensors = reply.pop("sensors", self.sensors)
        if stood_still and reply.get("ms", 0) > stood_still * 1000:
            reply["ms"] -= stood_still * 1000
        self._note_memory(reply["peak_mb"] or self.process.resident_mb(), step)
        if failure := reply.get("failure"):
            message, log = _said_once(reply["message"], self.log_tail())
            if failure == "unavailable":
                raise RunError("unavailable", f"{self._label} is not available: {message}", log)
            if failure == "scratch":
                self._supervision.on_lab_failure()
            if failure in ("input", "scratch"):
                raise RunError("error", f"{self._label}: {message}", log)
            kind = RuntimeRaisedError if failure == "raised" else RunError
            raise kind("crash", f"{self._label} failed while {step}: {message}", log)
        return reply

    def log_tail(self) -> str:
        assert self._log
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return re.sub(r"\x1b\[[0-9;]*m|\x00", "", self._log.read().decode(errors="replace")).strip()

    def _await_reply(self, step: str, deadline: float) -> tuple[bytes, float, float]:
        """The reply, and the seconds for which the child was stopped meanwhile, and its machine was silent."""
        started, stood_still, told_at = time.monotonic(), 0.0, _LONG_SECONDS - 1
        silent_before = self.process.silent_seconds()
        while True:
            silent = self.process.silent_seconds() - silent_before
            # Read before the queue, so that a reply written just before the end is not missed.
            ended = self.process.exit_code() is not None
            with suppress(Empty):
                if line := self._replies.get(timeout=_POLL_SECONDS):
                    return line, stood_still, silent
                self.process.exit_code(wait=1)
                ended = True
            if ended:
                raise self._stop("crash", f"{self._how_it_ended()} while {step}")
            self._stop_if_cancelled()
            self._note_memory(self.process.resident_mb(), step)
            if (seconds := int(time.monotonic() - started)) > told_at:
                self._supervision.progress(f"{self._label}: {step}, for {(told_at := seconds)} s")
            if time.monotonic() - started > _PATIENCE_SECONDS and not self._target.board:
                stood_still += self._supervision.turns.give_way()
                self._resume()
            if time.monotonic() > deadline + stood_still + silent:
                limit = self._supervision.timeout
                raise self._stop("timeout", f"was still {step} at its time limit of {limit:g} s (--timeout)")

    def _read_replies(self) -> None:
        with self.process.replies as lines:
            for line in lines:
                if MARK in line and line.endswith(b"\n"):
                    self._replies.put(line.partition(MARK)[2])
        self._replies.put(None)

    def _how_it_ended(self) -> str:
        code = self.process.exit_code()
        if code is None:
            return "closed its channel"
        if code >= 0:
            return f"exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + (", perhaps for lack of memory," if name == "SIGKILL" else "")

    def _note_memory(self, megabytes: float, step: str) -> None:
        self.peak_mb = max(self.peak_mb, megabytes)
        limit = memory_limit_mb(self._supervision.memory_mb, self.process.usable_memory())
        if megabytes > limit:
            raise self._stop("crash", f"went over its memory limit of {limit} MiB (--memory) while {step}")

    def _stop_if_cancelled(self) -> None:
        if self._supervision.cancel.is_set():
            raise RunError("cancelled", "The run was cancelled.")

    def _stop(self, outcome: Outcome, what: str) -> RunError:
        self.process.kill()
        error = self.process.fault() or RunError(outcome, f"{self._label} {what}.")
        error.log = self.log_tail()
        return error


def _said_once(error: str, log: str) -> tuple[str, str]:
    """A runtime's error as one line, and its log without the lines that repeat it.

    The middle of a long error moves to the log.
    """
    message = " ".join(error.encode(errors="replace").decode().split())
    lines = [line for line in log.splitlines() if " ".join(line.split())[-_REPEATED_CHARACTERS:] not in message]
    if len(message) > _MESSAGE_CHARACTERS:
        half = _MESSAGE_CHARACTERS // 2
        lines.append(f"[...] {message[half:-half][-_LOG_TAIL_BYTES:]} [...]")
        message = f"{message[:half]} [...] {message[-half:]}"
    return message, "\n".join(lines)


class ReusedChildren(ExitStack):
    """Children that each serve many short sessions, to spare those a process's start. They end with it. One thread."""

    def __init__(self) -> None:
        super().__init__()
        self._children: dict[str, Child] = {}
        self.callback(self.dismiss)

    def child(self, target: Target, supervision: Supervision, *, timed: bool = False) -> Child:
        key = Launch(target).key()
        if key in self._children and not self._children[key].is_ready():
            self._children.pop(key).__exit__()
        if key not in self._children:
            self._children[key] = Child(target, supervision, timed=timed).__enter__()
        self._children[key].begin(target, supervision)
        return self._children[key]

    def dismiss(self) -> None:
        """End all children, so that the next session gets a fresh one."""
        while self._children:
            self._children.popitem()[1].__exit__()
