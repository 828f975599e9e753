"""The transport to boards: a child runs under an agent there, and its files go through the agent's connection."""

import getpass
import io
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import normcheck
from normcheck.cache.digests import remembered_sha256
from normcheck.errors import InputError
from normcheck.sandbox.board_names import Board, board_named
from normcheck.sandbox.boards.frames import PART_BYTES, Kind
from normcheck.sandbox.boards.link import Link, LinkError
from normcheck.sandbox.host import this_host
from normcheck.sandbox.launch import ALWAYS
from normcheck.sandbox.transport import Process, RunError, Start
from normcheck.schema.targets import Target

# The parts of normcheck that a child imports.
_CHILDS_CODE = ("__init__.py", "errors.py", "signature.py", "startup.py", "runtimes/**/*", "sandbox/*.py")
_CODE, _WORK = "code", "work"
_POLL_SECONDS = 0.25
_FAILED = "The run says nothing of the model, as the lab lost its board"


def is_board_failure(message: str | None) -> bool:
    """Whether a run's message is that of a board which hung, went away or could not store its files."""
    return (message or "").startswith(_FAILED)


class BoardTransport:
    """Starts children on boards. Those of one transport share a board, and those of others wait for their turn."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex[:8]
        self._reached: set[str] = set()
        # By board: how it was lost. It is not tried again until `take_loss`.
        self._losses: dict[str, str] = {}

    def take_loss(self) -> str | None:
        """How a board was lost since the last call, if one was. Nothing that ran on it meanwhile can be trusted."""
        losses, self._losses, self._reached = self._losses, {}, set()
        return next(iter(losses.values()), None)

    @contextmanager
    def start(self, how: Start) -> Iterator["BoardProcess"]:
        assert how.target.board
        try:
            board = board_named(how.target.board)
        except InputError as error:
            raise RunError("unavailable", f"{how.target} is not available: {error}") from None
        if loss := self._losses.get(board.name):
            raise RunError("error", loss)

        def fail(why: str) -> RunError:
            if board.name not in self._reached:
                hint = " Connect once with ssh, to check its key." * ("Host key verification failed" in why)
                return RunError("unavailable", f"{how.target} is not available: the board does not open: {why}.{hint}")
            return RunError("error", self._losses.setdefault(board.name, f"{_FAILED} {board.name!r}: {why}."))

        with (
            tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch,
            closing(link := Link(board, how.log)),
        ):
            process = BoardProcess(board, self._owner(), link, Path(scratch), how.cancel, fail)
            try:
                process.take_turn(how.patience, how.progress)
                self._reached.add(board.name)
                process.launch(how.target)
            except BaseException:
                link.replies.close()  # from here on, the child's supervisor does that
                raise
            try:
                yield process
            finally:
                process.kill()
                process.fault()

    def _owner(self) -> str:
        """What others are told who wait for the board."""
        user = "someone"
        with suppress(OSError, KeyError):  # a container's user may have no name
            user = getpass.getuser()
        return f"{user} on {this_host().name} (process {os.getpid()}, run {self._id})"


class BoardProcess(Process):
    """A child on a board. `fail` gives the error for a connection that has ended in some way."""

    def __init__(
        self,
        board: Board,
        owner: str,
        link: Link,
        folder: Path,
        cancel: threading.Event,
        fail: Callable[[str], RunError],
    ) -> None:
        self._board, self._owner, self._link, self._cancel, self._fail = board, owner, link, cancel, fail
        self.folder, self.replies, self.requests = folder, link.replies, cast(IO[bytes], _Requests(link))
        # For each file of the host that the child has: its folder there, and the hashes of what that holds.
        self._sent: dict[Path, tuple[str, dict[str, str]]] = {}
        self._agent: dict[str, Any] = {}
        self._code: int | None = None
        self._killed = False

    def take_turn(self, patience: float, progress: Callable[[str], None]) -> None:
        """Take the board, after a wait of at most so many seconds."""
        board, deadline = self._board, time.monotonic() + patience
        arguments: dict[str, Any] = {"owner": self._owner, "cache": board.cache, "cache_mb": board.cache_mb}
        while holder := (answer := self._call("take", **arguments))["holder"]:
            if time.monotonic() > deadline:
                raise RunError("error", f"The board {board.name!r} is still in use by {holder} (--timeout).")
            progress(f"waiting for the board, which {holder} has")
            self._cancel.wait(_POLL_SECONDS)
            self._stop_if_cancelled()
        self._agent = answer

    def rest(self) -> None:
        """Let others have the board until the next `take_turn`."""
        self._call("rest")

    def launch(self, target: Target) -> None:
        code = f"{self._agent['scratch']}/{_CODE}"
        content, packages = _childs_code(target.adapter.__module__.partition(".")[0])
        (archive := self.folder / "code.zip").write_bytes(content)
        self._lay_out(_CODE, {archive.name: archive}, {archive.name: remembered_sha256(archive)})
        # It is given no parent to check, since the board's Python may be a script that stays in between.
        arguments = ["board", "0", target.address, *(f"{n}={code}/{file}" for n, file in packages)]
        self._call(
            "start",
            code=f"{_CODE}/{archive.name}",
            folder=_WORK,
            command=[self._board.python, f"{code}/normcheck/sandbox/boot.py", *arguments],
            variables=ALWAYS | {"NORMCHECK_CHILD": f"{target.device} {target.precision}"},
        )

    def send(self, file: Path, beside: Sequence[str] = ()) -> str:
        files = {file.name: file} | {name: file.parent / name for name in beside}
        try:
            hashes = {name: remembered_sha256(path) for name, path in files.items()}
        except OSError as error:
            raise RunError("error", f"{file.name} cannot be sent to the board: {error}") from None
        # The board keeps a file for as long as the host does. A diagnosis sends one child hundreds of models.
        for path, (folder, its_hashes) in list(self._sent.items()):
            if not path.exists() or (path == file and its_hashes != hashes):
                self._call("remove", name=folder)
                del self._sent[path]
        if file not in self._sent:
            self._lay_out(folder := uuid.uuid4().hex, files, hashes)
            self._sent[file] = folder, hashes
        return f"{self._agent['scratch']}/{self._sent[file][0]}/{file.name}"

    def push(self, name: str) -> None:
        for path in sorted((self.folder / name).glob("*")):
            self._call("push", self._parts(path), name=f"{_WORK}/{name}/{path.name}")
            path.unlink()

    def pull(self, name: str) -> None:
        with self._failures():
            self._link.fetch("pull", self.folder / name, name=f"{_WORK}/{name}")

    def exit_code(self, wait: float = 0) -> int | None:
        if not self._link.ended.wait(wait):
            return None
        return -signal.SIGKILL if self._link.exit_code is None else self._link.exit_code

    def resident_mb(self) -> float:
        return self._link.resident_mb

    def usable_memory(self) -> int:
        return int(self._agent["memory"])

    def silent_seconds(self) -> float:
        return self._link.silent_seconds

    def fault(self) -> RunError | None:
        # No runtime sends itself these. They come from a shutdown, or from someone who is at work on the board.
        if not self._link.fault and self._code in (-signal.SIGTERM, -signal.SIGHUP):
            return self._fail("the runtime's process was told to end, as at a shutdown")
        return self._fail(self._link.fault) if self._link.fault else None

    def leave_alone(self, seconds: float) -> None:
        self._call("leave_alone", seconds=seconds)

    def suspend(self) -> None:
        self._call("suspend")

    def resume(self) -> None:
        self._call("resume")

    def kill(self) -> None:
        if not self._killed:
            self._killed, self._code = True, self._link.exit_code
            self._link.close()

    def _lay_out(self, folder: str, files: Mapping[str, Path], hashes: Mapping[str, str]) -> None:
        """Put files into a folder on the board. Only those that its cache lacks are sent."""
        # Runtimes refuse external data that is reached through a link.
        link = len(files) == 1
        for name, path in files.items():
            file = {"name": f"{folder}/{name}", "sha256": hashes[name], "link": link}
            if not self._call("lend", None, **file):
                self._call("add", self._parts(path), size=path.stat().st_size, **file)

    def _parts(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while part := file.read(PART_BYTES):
                self._stop_if_cancelled()
                yield part

    def _stop_if_cancelled(self) -> None:
        if self._cancel.is_set():
            raise RunError("cancelled", "The run was cancelled.")

    def _call(self, do: str, parts: Iterator[bytes] | None = None, **arguments: Any) -> Any:
        with self._failures():
            return self._link.call(do, parts, **arguments)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except LinkError as error:
            raise self._fail(str(error)) from None
        except BaseException as error:
            self.kill()  # the call is half made, and the agent would take the next one for the rest of it
            if isinstance(error, OSError):
                raise RunError("error", f"A file could not be exchanged with the board: {error}") from None
            raise


class _Requests(io.RawIOBase):
    """The child's standard input."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, content: Any) -> int:
        try:
            self._link.send(Kind.CHILD, bytes(content))
        except LinkError as error:
            raise BrokenPipeError(str(error)) from None
        return len(content)


@cache
def _childs_code(adapters_package: str) -> tuple[bytes, list[tuple[str, str]]]:
    """A zip file of what a child imports, the same bytes for the same code, and each package's main file in it."""
    home = Path(normcheck.__file__).parent
    files = {path: home.parent for pattern in _CHILDS_CODE for path in home.glob(pattern)}
    packages = [("normcheck", "normcheck/__init__.py")]
    if adapters_package != "normcheck" and (file := sys.modules[adapters_package].__file__):
        main = Path(file)
        is_package = main.name == "__init__.py"
        root = main.parents[is_package]
        files |= dict.fromkeys(main.parent.rglob("*") if is_package else [main], root)
        packages.append((adapters_package, main.relative_to(root).as_posix()))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, root in sorted(files.items()):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.writestr(zipfile.ZipInfo(path.relative_to(root).as_posix()), path.read_bytes())
    return content.getvalue(), packages
