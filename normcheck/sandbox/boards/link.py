"""The host's end of one ssh connection to a board's agent. It never waits for a board that has fallen silent."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from normcheck.sandbox.board_names import Board
from normcheck.sandbox.boards.frames import BEAT_SECONDS, GREETING, Kind, Writer, read_frames

_ON_THE_BOARD = ("frames", "store", "family", "agent")
# All that the board's shell sees. The agent's text follows on standard input.
_BOOTSTRAP = (
    "import sys;sys.version_info<(3,11) and sys.exit('normcheck needs Python 3.11 or later on a board');"
    "sys.path[:]=filter(None,sys.path);"  # a file in the user's home must not stand in for a module
    "exec(sys.stdin.buffer.read({size}))"
)
_LOADER = """
for name, text in {modules!a}.items():
    sys.modules[name] = module = type(sys)(name)
    exec(compile(text, name, "exec"), vars(module))
module.main({patience})
"""
_SAID_CHARACTERS = 400


class LinkError(Exception):
    """The board is gone, or its agent has given up. The message says how that showed."""


class Link:
    """Calls go one at a time. Meanwhile the child's replies arrive in `replies`, and what it prints in `log`."""

    def __init__(self, board: Board, log: int) -> None:
        self._patience, self._log = board.patience, log
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        agent = _LOADER.format(modules=_modules(), patience=board.patience).encode()
        self._ssh = subprocess.Popen(
            # The agent needs no package, and starts sooner without them. `-I` would ignore a script's PYTHONHOME.
            board.command("-S", "-c", _BOOTSTRAP.format(size=len(agent))),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # or Ctrl-C would end it first, and that would look like a lost board
        )
        assert self._ssh.stdin
        self._stdin, self._out = self._ssh.stdin, Writer(self._ssh.stdin)
        self._answers: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        replies, self._replied = os.pipe()
        self.replies: IO[bytes] = os.fdopen(replies, "rb")
        # Why the board was given up.
        self.fault: str | None = None
        self._was_greeted = False
        # The bytes that ssh and the login had printed by then. A banner does not say why a board was lost.
        self._banner_bytes = 0
        self.exit_code: int | None = None
        self.resident_mb = 0.0
        # The time in which signs of life were overdue.
        self.silent_seconds = 0.0
        # Set once the child has ended, or nothing more can be learnt of it.
        self.ended, self._closed = threading.Event(), threading.Event()
        self._silence = 0.0
        for work in (self._read, self._watch):
            threading.Thread(target=work, daemon=True).start()
        with suppress(OSError):  # the first call says why
            self._stdin.write(agent)
            self._stdin.flush()
        threading.Thread(target=self._beat, daemon=True).start()

    def call(self, do: str, parts: Iterable[bytes] | None = None, **arguments: object) -> Any:
        """The agent's answer. `parts` are a file that goes with the call."""
        self.send(Kind.CALL, json.dumps({"do": do, **arguments}).encode())
        if parts is not None:
            for part in parts:
                self.send(Kind.PART, part)
            self.send(Kind.PART)
        return json.loads(self._next()[1])

    def fetch(self, do: str, folder: Path, **arguments: object) -> None:
        """Make a call that is answered with files and then their names, and put those files into `folder`."""
        self.send(Kind.CALL, json.dumps({"do": do, **arguments}).encode())
        files: list[Path] = []
        while (frame := self._next())[0] == Kind.PART:
            folder.mkdir(exist_ok=True)
            files.append(folder / f"{len(files)}.part")
            with files[-1].open("wb") as file:
                file.writelines(self._parts(frame[1]))
        for path, name in zip(files, json.loads(frame[1]), strict=True):
            path.replace(folder / Path(name).name)  # a board chooses no place on the host

    def send(self, kind: Kind, content: bytes = b"") -> None:
        try:
            self._out.send(kind, content)
        except (OSError, ValueError):
            self._closed.wait()
            raise LinkError(self.fault or "its connection is closed") from None

    def close(self) -> None:
        """End the agent and its child. Unless the agent confirms that, the board has a `fault`."""
        with suppress(OSError):
            self._stdin.close()
        self._closed.wait()
        self._errors.close()

    def _parts(self, part: bytes) -> Iterator[bytes]:
        while part:
            yield part
            part = self._next()[1]

    def _next(self) -> tuple[int, bytes]:
        if (frame := self._answers.get()) is None:
            self._answers.put(None)
            raise LinkError(self.fault or "its connection is closed")
        return frame

    def _read(self) -> None:
        assert self._ssh.stdout
        why: str | None = None
        try:
            with self._ssh.stdout as stream, suppress(ValueError):
                self._was_greeted = any(line.endswith(GREETING) for line in stream)
                self._banner_bytes = os.fstat(self._errors.fileno()).st_size if self._was_greeted else 0
                for kind, content in read_frames(stream):
                    self._silence = 0
                    if kind == Kind.END:
                        why = content.decode(errors="replace")
                        break
                    self._receive(kind, content)
        finally:
            self._end(why)

    def _receive(self, kind: int, content: bytes) -> None:
        if kind == Kind.BEAT:
            self.resident_mb = float(content)
        elif kind == Kind.EXIT:
            self.exit_code = int(content)
            self.ended.set()
        elif kind in (Kind.CHILD, Kind.LOG):
            with suppress(OSError):  # nobody reads any more, or the disk is full
                while content:
                    content = content[os.write(self._replied if kind == Kind.CHILD else self._log, content) :]
        else:
            self._answers.put((kind, content))

    def _end(self, why: str | None) -> None:
        """Note how the connection ended, and wake whoever waits. `why` is the agent's last word, if it had one."""
        try:
            if why is None:
                with suppress(subprocess.TimeoutExpired):  # for ssh's own last words
                    self._ssh.wait(1)
                self._errors.seek(self._banner_bytes)
                said = " ".join(self._errors.read().decode(errors="replace").split())
                if len(said) > _SAID_CHARACTERS:
                    said = f"[...] {said[-_SAID_CHARACTERS:].split(' ', 1)[-1]}"
                why = said.rstrip(".") or "its connection broke"
            self.fault = self.fault or why or None
            self._ssh.kill()
            self._ssh.wait()
        finally:
            os.close(self._replied)
            self._answers.put(None)
            self.ended.set()
            self._closed.set()

    def _beat(self) -> None:
        with suppress(LinkError):
            while not self._closed.wait(BEAT_SECONDS):
                self.send(Kind.BEAT)

    def _watch(self) -> None:
        """Count the silence in steps, and not by the clock, so that a pause of this process is not the board's."""
        while not self._closed.is_set():
            time.sleep(BEAT_SECONDS / 2)
            self._silence += BEAT_SECONDS / 2
            if self._silence > 2 * BEAT_SECONDS:
                self.silent_seconds += BEAT_SECONDS / 2
            # Before the greeting, ssh's own limit on connecting comes first, since it says more.
            if self._silence > self._patience * (1 if self._was_greeted else 2) and not self._closed.is_set():
                self.fault = self.fault or f"it gave no sign of life for {self._patience:g} s"
                with suppress(ProcessLookupError):  # with any proxy command, which would keep the pipes open
                    os.killpg(self._ssh.pid, signal.SIGKILL)
                return


@cache
def _modules() -> dict[str, str]:
    here = Path(__file__).parent
    return {f"{__package__}.{name}": (here / f"{name}.py").read_text("utf-8") for name in _ON_THE_BOARD}
