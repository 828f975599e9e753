"""The agent: the process on a board that takes a host's files, and starts, watches and ends one child.

It runs no runtime, so it goes on answering when a model hangs or crashes. That is how the host tells a model's failure
from the board's. When the host falls silent, as behind a pulled cable, it ends the child and itself.
"""

import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from normcheck.sandbox.boards.family import Family, adopt_orphans, kill_heirs, usable_memory
from normcheck.sandbox.boards.frames import BEAT_SECONDS, GREETING, PART_BYTES, Kind, Writer, read_frames
from normcheck.sandbox.boards.store import Store

# A shutdown kills one process after another. In this time it reaches the agent too, and then no crash is reported.
_SHUTDOWN_SECONDS = 1
# How long an agent that gives up waits for its disk. The next agent removes what is left.
_RELEASE_SECONDS = 2


class Agent:
    """Each public method but `serve` is one kind of call. Paths are relative to the scratch folder."""

    def __init__(self, patience: float) -> None:
        self._patience, self._alive_at = patience, time.monotonic()
        self._out, self._frames = Writer(sys.stdout.buffer), self._read()
        self._requests: SimpleQueue[bytes] = SimpleQueue()
        self._store: Store | None = None
        self._family: Family | None = None

    def serve(self) -> NoReturn:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit("it is shutting down, or its agent was told to end"))
        _in_thread(self._beat)
        _in_thread(self._watch)
        why = ""
        try:
            for _, content in self._frames:
                call = json.loads(content)
                self._out.send_json(Kind.ANSWER, getattr(self, call.pop("do"))(**call))
        except (Exception, SystemExit) as error:
            why = str(error) or repr(error)
        try:
            self._clear_up()
            self._out.send(Kind.END, why.encode(errors="replace"))
        finally:
            os._exit(0)

    def take(self, owner: str, cache: str | None, cache_mb: int) -> dict[str, Any]:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "normcheck-board")
        if self._store is None:
            self._store = Store(Path(cache or usual).expanduser().absolute(), cache_mb * 2**20, self._progress)
        holder = self._store.take(owner, lambda scratch: kill_heirs(f"NORMCHECK_RUN={scratch.name}"))
        if self._family and not holder:
            self._family.search_after = 0
        return {"holder": holder, "scratch": str(self._store.scratch), "memory": usable_memory()}

    def rest(self) -> None:
        """Let others have the board until the next `take`. A search of /proc meanwhile would disturb their timing."""
        assert self._store
        assert self._family
        self._family.search_after = math.inf
        self._store.rest()

    def lend(self, name: str, sha256: str, link: bool) -> bool:
        assert self._store
        return self._store.lend(sha256, self._new(name), link=link)

    def add(self, name: str, sha256: str, size: int, link: bool) -> None:
        assert self._store
        self._store.add(sha256, size, self._parts(), self._new(name), link=link)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._path(name), ignore_errors=True)

    def push(self, name: str) -> None:
        with self._new(name).open("wb") as file:
            file.writelines(self._parts())

    def pull(self, name: str) -> list[str]:
        """Send the files of a folder, and remove them. Gives their names."""
        paths = sorted(self._path(name).glob("*"))
        for path in paths:
            with path.open("rb") as file:
                while part := file.read(PART_BYTES):
                    self._out.send(Kind.PART, part)
                    self._progress()
            self._out.send(Kind.PART)
            path.unlink()
        return [path.name for path in paths]

    def start(self, code: str, folder: str, command: list[str], variables: dict[str, str]) -> None:
        """Unpack the child's code beside its archive, and start the child. It holds the board's lock too."""
        assert self._store
        assert self._store.lock is not None
        with zipfile.ZipFile(self._path(code)) as archive:
            archive.extractall(self._path(code).parent)
        self._path(folder).mkdir()
        adopt_orphans()
        # As the operator named it, and not `sys.executable`: a wrapper may set up its libraries, or an emulator.
        python = str(Path(shutil.which(command[0]) or command[0]).expanduser().absolute())
        variables |= {
            "NORMCHECK_PYTHON": python,
            "NORMCHECK_FOLDER": str(self._path(folder)),
            "NORMCHECK_RUN": self._store.scratch.name,
        }
        child = subprocess.Popen(
            [python, *command[1:]],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._path(folder),
            env=os.environ | variables,
            start_new_session=True,
            pass_fds=[self._store.lock],
        )
        self._family = Family(child.pid)
        _in_thread(lambda: self._forward_requests(child.stdin))
        _in_thread(lambda: self._forward_output(child))

    def suspend(self) -> None:
        assert self._family
        self._family.suspend()

    def resume(self) -> None:
        assert self._family
        self._family.signal(signal.SIGCONT)

    def leave_alone(self, seconds: float) -> None:
        assert self._family
        self._family.search_after = time.monotonic() + seconds + 1

    def _path(self, name: str) -> Path:
        assert self._store
        return self._store.scratch / name

    def _new(self, name: str) -> Path:
        self._path(name).parent.mkdir(parents=True, exist_ok=True)
        return self._path(name)

    def _read(self) -> Iterator[tuple[int, bytes]]:
        """The host's calls and the parts of its files. What else it sends is dealt with here."""
        for kind, content in read_frames(sys.stdin.buffer):
            self._progress()
            if kind == Kind.CHILD:
                self._requests.put(content)
            elif kind != Kind.BEAT:
                yield kind, content

    def _parts(self) -> Iterator[bytes]:
        return takewhile(bool, (content for _, content in self._frames))

    def _forward_requests(self, stdin: IO[bytes] | None) -> None:
        assert stdin
        with os.fdopen(stdin.fileno(), "wb", closefd=False) as buffered:
            while True:
                buffered.write(self._requests.get())
                buffered.flush()

    def _forward_output(self, child: "subprocess.Popen[bytes]") -> None:
        assert child.stdout
        assert child.stderr
        # The log comes first, so that the host has what was printed before a reply when it reads that reply.
        streams = {child.stderr.fileno(): Kind.LOG, child.stdout.fileno(): Kind.CHILD}
        rounds_left = 32  # once the child has ended: a process that it started may print for ever
        while streams and rounds_left:
            ended = child.poll() is not None
            ready = select.select(list(streams), [], [], 0 if ended else BEAT_SECONDS)[0]
            for descriptor in [one for one in streams if one in ready]:
                if content := os.read(descriptor, PART_BYTES):
                    self._out.send(streams[descriptor], content)
                else:
                    del streams[descriptor]
            rounds_left -= ended
        if child.wait() == -signal.SIGKILL:
            time.sleep(_SHUTDOWN_SECONDS)
        self._out.send_json(Kind.EXIT, child.returncode)

    def _beat(self) -> None:
        """Send signs of life, but not once this is stuck: the host would wait for as long as they come."""
        while self._is_moving():
            self._out.send_json(Kind.BEAT, self._family.resident_mb() if self._family else 0)
            time.sleep(BEAT_SECONDS)

    def _progress(self) -> None:
        self._alive_at = time.monotonic()

    def _is_moving(self) -> bool:
        return time.monotonic() - self._alive_at < self._patience

    def _watch(self) -> None:
        """End everything if the host is silent or the disk hangs. It writes nothing to the host, as that may block."""
        while self._is_moving():
            time.sleep(BEAT_SECONDS)
        try:
            if self._family:
                self._family.kill()
            if self._store:
                _in_thread(self._store.release).join(_RELEASE_SECONDS)
        finally:
            os._exit(1)

    def _clear_up(self) -> None:
        if self._family:
            self._family.kill()
        if self._store:
            self._store.release()


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    def until_its_pipe_breaks() -> None:
        with suppress(OSError):
            work()

    thread = threading.Thread(target=until_its_pipe_breaks, daemon=True)
    thread.start()
    return thread


def main(patience: float) -> NoReturn:
    sys.stdout.buffer.write(GREETING)
    sys.stdout.buffer.flush()
    Agent(patience).serve()
