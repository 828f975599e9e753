"""The service's blobs in a folder, and the rules that hold wherever they lie."""

import errno
import hashlib
import logging
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder, WrongContentError
from normcheck.errors import InputError
from normcheck.schema.spec import File, JobSpec, Locate
from normcheck_api.store import retention
from normcheck_api.store.database import Database

logger = logging.getLogger(__name__)
_MOST_REMEMBERED = 10_000
_RESERVE_BYTES = 256 * 2**20


class MissingBlobError(InputError):
    def __init__(self, file: File) -> None:
        super().__init__(
            f"{file.filename} has not been uploaded, or was removed as too old or damaged. "
            f"Submit the job again with its files, or PUT it to /blobs/{file.sha256} first."
        )


class BlobStore(BlobFolder):
    """The service's store of blobs.

    A blob that was added or found is safe from retention for the grace time. A damaged one counts as missing.
    """

    def __init__(self, root: Path, database: Database, grace_seconds: float) -> None:
        super().__init__(root)
        self._database, self._grace_seconds = database, grace_seconds
        self._holds: dict[str, tuple[float, int]] = {}
        # How each file looked when its hash was last confirmed.
        self._confirmed: dict[str, tuple[int, int, int]] = {}
        self.remove_abandoned()

    def has(self, sha256: str) -> bool:
        return self.size(sha256) is not None

    def size(self, sha256: str) -> int | None:
        """Give a blob's size, or None if it is missing."""
        size = self._stored_size(sha256)
        if size is None or self._is_held(sha256, size):
            return size
        first_size = self._hold(sha256, size, size_is_sure=False)
        # Retention may have been removing it just then.
        size = self._stored_size(sha256)
        return size if size in (None, first_size) or self._check(sha256) else None

    def keep(self, partial: Path, sha256: str) -> None:
        size = partial.stat().st_size
        if not self._is_held(sha256, size):
            self._hold(sha256, size, size_is_sure=True)
        self._put(partial, sha256)
        if not self._is_held(sha256, size):  # it took long
            self._hold(sha256, size, size_is_sure=True)

    def read(self, sha256: str) -> Generator[bytes]:
        """Stream a blob. The last chunk comes only if the hash is right, so no reader ever gets a whole wrong file."""
        digest, last = hashlib.sha256(), b""
        for chunk in self._chunks(sha256):
            if last:
                yield last
            digest.update(last := chunk)
        if digest.hexdigest() != sha256:
            self._check(sha256)
            raise WrongContentError(f"the stored copy of blob {sha256} is damaged.")
        yield last

    def remove(self, sha256: str) -> None:
        self.path(sha256).unlink(missing_ok=True)

    def lend(self, spec: JobSpec, *, weights: bool = True) -> AbstractContextManager[Locate]:
        """Keep a job's files at local paths until the block ends.

        Without `weights`, the loan is for planning: of external data, only the size is sure to be right.
        """
        if weights:  # a verdict will rest on these files, and a disk can rot without changing a time stamp
            for file in spec.files():
                self._confirmed.pop(file.sha256, None)
            return self.lend_files(spec.files())
        large = [file for model in (spec, *spec.originals, spec.base) if model for file in model.external_data]
        return self.lend_files(spec.files(), only_sized=large)

    @contextmanager
    def lend_files(self, files: Sequence[File], only_sized: Sequence[File] = ()) -> Iterator[Locate]:
        for file in files:
            self._required_size(file)
        yield lambda file: self.path(file.sha256)

    def _required_size(self, file: File) -> int:
        size = self.size(file.sha256)
        if size is None:
            raise MissingBlobError(file)
        return size

    def _is_held(self, sha256: str, size: int) -> bool:
        """Tell whether this process's hold on a blob is still fresh. That spares most jobs a write to the database."""
        moment, held_size = self._holds.get(sha256, (0, None))
        return held_size == size and time.monotonic() - moment < self._grace_seconds / 10

    def _hold(self, sha256: str, size: int, *, size_is_sure: bool) -> int:
        moment = time.monotonic()
        size = retention.hold_blob(self._database, sha256, size, self._grace_seconds, size_is_sure=size_is_sure)
        if len(self._holds) > _MOST_REMEMBERED:
            self._holds.clear()
            self._confirmed.clear()
        self._holds[sha256] = moment, size
        return size

    def _check(self, sha256: str) -> bool:
        """Read the blob, and remove it if it is damaged: the next submission then uploads it again."""
        digest = hashlib.sha256()
        for chunk in self._chunks(sha256):
            digest.update(chunk)
        if digest.hexdigest() != sha256:
            logger.error("blob %s is damaged, and is removed", sha256)
            self.remove(sha256)
        return digest.hexdigest() == sha256

    # A bucket has its own of these.

    def _stored_size(self, sha256: str) -> int | None:
        try:
            stamp = self._stamp(sha256)
            if self._confirmed.get(sha256) != stamp and not self._check(sha256):
                return None
        except FileNotFoundError:
            return None
        self._confirmed[sha256] = stamp
        return stamp[0]

    def _put(self, partial: Path, sha256: str) -> None:
        # The database may be on this disk too, and needs room to take results and to prune.
        disk = shutil.disk_usage(self.root)
        if disk.free < min(_RESERVE_BYTES, disk.total // 20) and not self.path(sha256).exists():
            raise OSError(errno.ENOSPC, f"the disk of {self.root} is down to its reserve")
        super().keep(partial, sha256)
        self._confirmed[sha256] = self._stamp(sha256)

    def _chunks(self, sha256: str) -> Iterator[bytes]:
        with self.path(sha256).open("rb") as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    def _stamp(self, sha256: str) -> tuple[int, int, int]:
        status = self.path(sha256).stat()
        return status.st_size, status.st_ino, status.st_ctime_ns
