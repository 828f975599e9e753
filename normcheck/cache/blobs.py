"""Files kept under the SHA-256 of their content. The service's store and a worker's cache are both one."""

import errno
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self, TypeAlias

from normcheck.errors import InputError
from normcheck.schema.spec import JobSpec, Locate

CHUNK_BYTES = 2**20
# Gives a job's files, checked against their hashes, and keeps them in place until the block ends.
Lend: TypeAlias = Callable[[JobSpec], AbstractContextManager[Locate]]
_ABANDONED_AFTER_SECONDS = 3600


class WrongContentError(InputError):
    """The bytes do not have the hash that was promised for them."""


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def remove_entry(path: Path) -> None:
    """Remove whatever lies in the place of an entry: a file, a folder, a link or nothing."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def replace_entry(path: Path, new: Path) -> None:
    """Move a file into an entry's place. A file that is there stays readable until then."""
    if path.is_dir():
        remove_entry(path)
    new.replace(path)


class BlobFolder:
    # Whether a blob must be whole after a power cut.
    durable = True

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.root.mkdir(parents=True, exist_ok=True)

    def path(self, sha256: str) -> Path:
        return self.root / sha256[:2] / sha256

    def has(self, sha256: str) -> bool:
        return self.path(sha256).is_file()

    def use_if_intact(self, sha256: str) -> bool:
        """Tell whether a cached blob has its hash, and note its use. A damaged one is removed."""
        path = self.path(sha256)
        with suppress(OSError):
            if path.is_file() and sha256_of(path) == sha256:
                # Not the time of change, which is part of the keys of other caches.
                with suppress(OSError):
                    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
                return True
        remove_entry(path)
        return False

    def add(self, chunks: Iterable[bytes], sha256: str | None = None) -> str:
        with BlobWriter(self) as writer:
            for chunk in chunks:
                writer.write(chunk)
            return writer.commit(sha256)

    def keep(self, partial: Path, sha256: str) -> None:
        """Move a complete file, whose hash is known, into its place."""
        (path := self.path(sha256)).parent.mkdir(exist_ok=True)
        replace_entry(path, partial)

    def make_room(self) -> None:
        """Remove what can be spared on a full disk."""
        self.remove_abandoned()

    def remove_abandoned(self) -> None:
        """Remove the partial files of processes that were killed in the middle of a transfer."""
        for partial in self.root.glob("*.partial"):
            with suppress(FileNotFoundError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    partial.unlink()


class BlobWriter:
    """A blob that is being written. Nothing is visible until `commit`, and nothing is left behind without it."""

    def __init__(self, folder: BlobFolder) -> None:
        self._folder, self._digest = folder, hashlib.sha256()
        self._partial = folder.root / f"{uuid.uuid4().hex}.partial"

    def __enter__(self) -> Self:
        self._folder.root.mkdir(parents=True, exist_ok=True)  # someone may have cleared the cache
        self._file = self._partial.open("wb")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):  # what it could not write is thrown away in any case
            self._file.close()
        self._partial.unlink(missing_ok=True)
        if is_disk_full(error):
            self._folder.make_room()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._digest.update(chunk)

    def sha256(self) -> str:
        return self._digest.hexdigest()

    def so_far(self) -> Path:
        self._file.flush()
        return self._partial

    def commit(self, promised: str | None = None) -> str:
        sha256 = self.sha256()
        if promised and promised != sha256:
            raise WrongContentError(f"the content has SHA-256 {sha256}, not {promised}. Send it again.")
        self._file.flush()
        if self._folder.durable:
            os.fsync(self._file.fileno())
        self._file.close()
        self._folder.keep(self._partial, sha256)
        return sha256
