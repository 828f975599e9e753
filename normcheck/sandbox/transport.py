"""The transport: how a child is started, and how files are exchanged with it. `local.py` has the plain one."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from normcheck.sandbox.host import usable_memory
from normcheck.schema.results import Outcome
from normcheck.schema.targets import Target


class RunError(Exception):
    """What ends a run early, with the outcome that it gives."""

    def __init__(self, outcome: Outcome, message: str, log: str = "") -> None:
        super().__init__(message)
        self.outcome, self.message, self.log = outcome, message, log


@dataclass(frozen=True)
class Start:
    """What a child is started with."""

    target: Target
    # A file descriptor, for whatever the child prints.
    log: int
    # Open files that the child holds too, such as the device's lock.
    inherit: tuple[int, ...]
    # Whether the child will be timed, and so must be a process like any that a user starts.
    timed: bool
    cancel: threading.Event
    # The seconds for which it may wait for a machine that someone else has, and who is told of that.
    patience: float = 0
    progress: Callable[[str], None] = lambda step: None


class Process(Protocol):
    """One running child, with the processes that it has started, wherever they are."""

    requests: IO[bytes]
    replies: IO[bytes]
    # A folder on this machine that stands for the child's working directory.
    folder: Path

    def send(self, file: Path, beside: Sequence[str] = ()) -> str:
        """Make a file readable for the child, with those at these paths relative to it. Gives its path there."""

    def push(self, name: str) -> None:
        """Bring what is under this name in `folder` to the child's working directory."""

    def pull(self, name: str) -> None:
        """Move what is under this name in the child's working directory to `folder`."""

    def exit_code(self, wait: float = 0) -> int | None:
        """The code with which it ended, or a signal's number below 0. None if it still runs after `wait` seconds."""

    def resident_mb(self) -> float:
        """The memory that it uses now."""

    def usable_memory(self) -> int:
        """The bytes of memory that its machine has."""
        return usable_memory()

    def silent_seconds(self) -> float:
        """For how long in all its machine has not answered. That time is not the model's."""
        return 0

    def fault(self) -> RunError | None:
        """After `kill`: the error of its machine, if that has failed. How the child ended then means nothing."""
        return None

    def leave_alone(self, seconds: float) -> None:
        """Do nothing for this long that could disturb the child's timing."""

    def suspend(self) -> None:
        """Stop all its threads until `resume`."""

    def resume(self) -> None: ...

    def kill(self) -> None:
        """End it, if it has not ended yet."""


class Transport(Protocol):
    def start(self, how: Start) -> AbstractContextManager[Process]:
        """Start a child that runs `boot.py`. It is killed when the block ends."""
