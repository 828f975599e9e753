"""The parent's side: start a child, hold it to its limits, and turn every way that it can end into an outcome."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, Self

from normcheck.sandbox.family import Family
from normcheck.sandbox.forks import Forked, Forks
from normcheck.sandbox.host import usable_memory
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.turns import Turns
from normcheck.sandbox.wire import MARK
from normcheck.schema.results import Outcome

_POLL_SECONDS = 0.1
# A step that has taken this long is stopped midway for another worker's timing. Shorter ones may end first.
_PATIENCE_SECONDS = 2
_LOG_TAIL_BYTES = 4000
_MESSAGE_CHARACTERS = 700


class RunError(Exception):
    """The run cannot go on, and this is its outcome."""

    def __init__(self, outcome: Outcome, message: str, log: str = "") -> None:
        super().__init__(message)
        self.outcome, self.message, self.log = outcome, message, log


class RuntimeRaisedError(RunError):
    """The runtime raised an exception, and its process lives on."""


@dataclass(frozen=True)
class Supervision:
    timeout: float = 600
    memory_mb: int | None = None
    cancel: threading.Event = field(default_factory=threading.Event)
    # Told each step as it begins.
    progress: Callable[[str], None] = lambda step: None
    # Open files that every child holds too, such as the device's lock.
    inherit: tuple[int, ...] = ()
    # If set, a child that ends its session in good health serves the next one.
    reuse: "ReusedChildren | None" = None
    # If set, children are forked where their runtime allows it.
    forks: Forks | None = None
    turns: Turns = field(default_factory=Turns)


class Child:
    """Use it as a context manager, and from one thread: Linux ends the child when that thread ends."""

    def __init__(self, label: str, supervision: Supervision, launch: Launch) -> None:
        self._launch = launch
        self._replies: SimpleQueue[bytes | None] = SimpleQueue()
        self._log: IO[bytes] | None = None
        self._asked = self._paused = self._was_paused = self._killed = False
        self.begin(label, supervision)

    def begin(self, label: str, supervision: Supervision) -> None:
        """Start the limits and the log afresh."""
        self._label, self._supervision = label, supervision
        self.renew_time_limit()
        self._memory_mb = min(filter(None, (supervision.memory_mb, int(usable_memory() * 0.8 / 2**20))))
        self.peak_mb = 0.0
        if self._log:
            self._log.truncate(0)

    def renew_time_limit(self) -> None:
        self._seconds_left = self._supervision.timeout

    def pause(self) -> None:
        if not self._was_paused:  # later, finding them again would take longer than a block of timing
            self._family.find()
        self._paused = self._was_paused = True
        self._family.suspend()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._family.resume()

    def is_alive(self) -> bool:
        """And able to take a request: one that was abandoned still owes a reply."""
        return self._process.poll() is None and not self._asked

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.scratch = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True))
            )
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            if sys.platform != "win32":
                import fcntl

                # The mode "a" does not reach the descriptor of an unnamed file, and parent and child share its offset.
                fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
            self._process = self._start(self._log.fileno())
            self._family = Family(self._process)
            stack.callback(self._kill)
            self._supervision.turns.brakes.append(self.pause)
            stack.callback(self._supervision.turns.brakes.remove, self.pause)
            threading.Thread(target=self._read_replies, daemon=True).start()
            self._stack = stack.pop_all()
        return self

    def _start(self, log: int) -> "subprocess.Popen[bytes] | Forked":
        launch, forks, inherit = self._launch, self._supervision.forks, self._supervision.inherit
        if forks and (forked := forks.fork(launch, self.scratch, log, inherit, self._supervision.cancel)):
            return forked
        return subprocess.Popen(
            launch.command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=self.scratch,
            env=launch.variables(),
            start_new_session=True,
            pass_fds=inherit,
        )

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def ask(self, do: str, step: str, *, timed_for: float = 0, **arguments: object) -> dict[str, Any]:
        """Send one request and wait for its reply. `step` ends the sentence "it crashed while ...".

        The `timed_for` seconds of a measurement do not count against the time limit.
        """
        self._supervision.progress(f"{self._label}: {step}")
        self._supervision.turns.give_way()
        self._stop_if_cancelled()
        self._resume()
        if timed_for:  # a search for its children would show in the slowest samples
            self._family.find(valid_for=timed_for)
        assert self._process.stdin
        with suppress(OSError):  # a dead child is found below
            self._process.stdin.write(json.dumps({"do": do, **arguments}).encode() + b"\n")
            self._process.stdin.flush()
        deadline = time.monotonic() + self._seconds_left + timed_for
        self._asked, self._family.childless = True, False
        line, stood_still = self._await_reply(step, deadline)
        self._asked = False
        self._seconds_left = min(self._seconds_left, deadline + stood_still - time.monotonic())
        reply: dict[str, Any] = json.loads(line)
        self._family.childless = reply["childless"]
        if stood_still and reply.get("ms", 0) > stood_still * 1000:
            reply["ms"] -= stood_still * 1000
        self._note_memory(reply["peak_mb"] or self._family.resident_mb(), step)
        if failure := reply.get("failure"):
            message = " ".join(reply["message"].encode(errors="replace").decode().split())
            if len(message) > _MESSAGE_CHARACTERS and self._log:
                self._log.write(reply["message"].encode(errors="replace") + b"\n")
                message = f"{message[: _MESSAGE_CHARACTERS // 2]} [...] {message[-_MESSAGE_CHARACTERS // 2 :]}"
            if failure == "unavailable":
                raise RunError("unavailable", f"{self._label} is not available: {message}", self.log_tail())
            if failure == "input":
                raise RunError("error", f"{self._label}: {message}", self.log_tail())
            kind = RuntimeRaisedError if failure == "raised" else RunError
            raise kind("crash", f"{self._label} failed while {step}: {message}", self.log_tail())
        return reply

    def log_tail(self) -> str:
        assert self._log
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return re.sub(r"\x1b\[[0-9;]*m|\x00", "", self._log.read().decode(errors="replace")).strip()

    def _await_reply(self, step: str, deadline: float) -> tuple[bytes, float]:
        """The reply, and the seconds for which the child was stopped meanwhile."""
        started, stood_still = time.monotonic(), 0.0
        while True:
            # Read before the queue, so that a reply written just before the end is not missed.
            ended = self._process.poll() is not None
            with suppress(Empty):
                if line := self._replies.get(timeout=_POLL_SECONDS):
                    return line, stood_still
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                ended = True
            if ended:
                raise self._stop("crash", f"{self._how_it_ended()} while {step}")
            self._stop_if_cancelled()
            self._note_memory(self._family.resident_mb(), step)
            if time.monotonic() - started > _PATIENCE_SECONDS:
                stood_still += self._supervision.turns.give_way()
                self._resume()
            if time.monotonic() > deadline + stood_still:
                limit = self._supervision.timeout
                raise self._stop("timeout", f"was still {step} at its time limit of {limit:g} s (--timeout)")

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if MARK in line and line.endswith(b"\n"):
                    self._replies.put(line.partition(MARK)[2])
        self._replies.put(None)

    def _how_it_ended(self) -> str:
        code = self._process.poll()
        if code is None:
            return "closed its channel"
        if code >= 0:
            return f"exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}" + (", perhaps for lack of memory," if name == "SIGKILL" else "")

    def _note_memory(self, megabytes: float, step: str) -> None:
        self.peak_mb = max(self.peak_mb, megabytes)
        if megabytes > self._memory_mb:
            raise self._stop("crash", f"went over its memory limit of {self._memory_mb} MiB (--memory) while {step}")

    def _stop_if_cancelled(self) -> None:
        if self._supervision.cancel.is_set():
            raise RunError("cancelled", "The run was cancelled.")

    def _stop(self, outcome: Outcome, what: str) -> RunError:
        self._kill()
        return RunError(outcome, f"{self._label} {what}.", self.log_tail())

    def _kill(self) -> None:
        if self._killed:
            return
        self._family.kill()
        self._killed = True
        # A process that is stuck in a driver cannot be killed, and must not take its parent along.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()


class ReusedChildren(ExitStack):
    """Spares many short sessions the start of a process each. Its children end with it. For one thread."""

    def __init__(self) -> None:
        super().__init__()
        self._children: dict[str, Child] = {}
        self.callback(self.dismiss)

    def child(self, label: str, supervision: Supervision, launch: Launch) -> Child:
        key = launch.key()
        if key in self._children and not self._children[key].is_alive():
            self._children.pop(key).__exit__()
        if key not in self._children:
            self._children[key] = Child(label, supervision, launch).__enter__()
        self._children[key].begin(label, supervision)
        return self._children[key]

    def dismiss(self) -> None:
        """The next session gets a fresh process."""
        while self._children:
            self._children.popitem()[1].__exit__()
