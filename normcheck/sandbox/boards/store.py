"""A board's folder: a bounded cache of files by content, and a scratch folder for each child that runs there.

A scratch folder is locked while its agent or its child lives, and names its owner. That is also the board's lock: an
owner gets a folder only while no other owner has one, other than that of a resting child.
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_READ_BYTES = 2**20
# Each trim looks at every file, so many small ones must not pile up either.
_MOST_FILES = 2000
# The operator may name a folder that has `files` or `runs` already. Only what has such a name there is ever removed.
_FILE_NAME, _RUN_NAME = "[0-9a-f]{64}", "[0-9a-f]{16}"


class Store:
    """`progress` is called for each part of a long read, to show that the disk has not hung."""

    def __init__(self, home: Path, most_bytes: int, progress: Callable[[], None]) -> None:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._files, self._runs = home / "files", home / "runs"
        self._most_bytes, self._progress = most_bytes, progress
        # Other users of the board must not read the models, whatever `home` allows.
        for folder in (self._files, self._runs):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.scratch = self._runs / os.urandom(8).hex()
        self.lock: int | None = None

    def take(self, owner: str, abandoned: Callable[[Path], None]) -> str | None:
        """Take the board, with a scratch folder, unless another owner has it. Then it gives that one.

        `abandoned` is told each folder whose agent was killed, and so could not end its child.
        """
        with self._runs.with_suffix(".lock").open("a") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for folder in _named(self._runs, _RUN_NAME):
                if _holder(folder / "agent") is None:
                    abandoned(folder)
                if (holder := _holder(folder / "owner")) is None:
                    shutil.rmtree(folder, ignore_errors=True)
                elif holder != owner and not (folder / "resting").exists():
                    return holder
            if self.lock is None:
                self.scratch.mkdir()
                _hold(self.scratch / "agent", "")  # the child does not inherit this one
                self.lock = _hold(self.scratch / "owner", owner)
            (self.scratch / "resting").unlink(missing_ok=True)
        return None

    def rest(self) -> None:
        """Give up the board until the next `take`, and keep the scratch folder."""
        (self.scratch / "resting").touch()

    def release(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def lend(self, sha256: str, path: Path, *, link: bool) -> bool:
        """Put a file of the cache at `path`. False if there is none, or a power cut has damaged it."""
        kept, digest = self._files / sha256, hashlib.sha256()
        try:
            for part in self._read(kept):
                digest.update(part)
            if digest.hexdigest() != sha256:
                kept.unlink()
                return False
            kept.touch()
            self._duplicate(kept, path, link=link)
        except FileNotFoundError:
            return False
        self._trim(0)  # the bound may have been lowered
        return True

    def add(self, sha256: str, size: int, parts: Iterable[bytes], path: Path, *, link: bool) -> None:
        """Write a file at `path`, and keep it in the cache too if it fits."""
        fits, digest = size <= self._most_bytes, hashlib.sha256()
        self._trim(size if fits else 0, free=size if link else 2 * size)
        with path.open("wb") as file:
            for part in parts:
                digest.update(part)
                file.write(part)
        if digest.hexdigest() != sha256:
            raise OSError(f"{path.name} changed while it was sent")
        if fits:
            partial = self.scratch / "partial"
            with suppress(OSError):  # a full disk only costs the next run time
                self._duplicate(path, partial, link=link)
                partial.replace(self._files / sha256)
            partial.unlink(missing_ok=True)

    def _duplicate(self, source: Path, path: Path, *, link: bool) -> None:
        if link:
            with suppress(OSError):  # FAT has no links
                path.hardlink_to(source)
                return
        with path.open("wb") as file:
            file.writelines(self._read(source))

    def _read(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            while part := file.read(_READ_BYTES):
                self._progress()
                yield part

    def _trim(self, coming: int, free: int = 0) -> None:
        """Evict what was used longest ago, until `coming` bytes fit the bound and the disk has `free` bytes."""
        found = []
        for path in _named(self._files, _FILE_NAME):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
        total, count = sum(size for _, size, _ in found) + coming, len(found)
        for _, size, path in sorted(found):
            if total <= self._most_bytes and count < _MOST_FILES and shutil.disk_usage(self._files).free >= free:
                return
            path.unlink(missing_ok=True)
            total, count = total - size, count - 1


def _named(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]


def _hold(lock: Path, holder: str) -> int:
    """Lock a file for as long as any process has the descriptor that this gives."""
    descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, holder.encode())
    return descriptor


def _holder(lock: Path) -> str | None:
    """The holder of a lock, or None if all its processes have ended."""
    with suppress(FileNotFoundError, NotADirectoryError), lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None
