"""The user's cache, which all normcheck processes of a machine share. It is bounded, and spares the blobs in use."""

import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from platformdirs import user_cache_path
from tenacity import Retrying, retry_if_exception, stop_after_attempt

from normcheck.cache.blobs import BlobFolder, is_disk_full, remove_entry
from normcheck.errors import InputError
from normcheck.schema.spec import File, Locate

_EVICTABLE = ("blobs/*/*", "downloads/*/*", "urls/*", "references/*", "reproducers/[!.]*")
# Each trim looks at every entry, so many small ones must not pile up either.
_MOST_ENTRIES = 10_000
# A trim that evicts goes down to this share of the bounds, so that the next addition needs none.
_LOW_MARK = 0.95
_Result = TypeVar("_Result")


def cache_folder(name: str) -> Path:
    root = os.environ.get("NORMCHECK_CACHE_DIR")
    folder = (Path(root).absolute() if root else user_cache_path("normcheck")) / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def trim_cache(*added: Path) -> None:
    """Bring the cache back within its bounds after an addition.

    A failure is ignored, since it must not cost a run its verdict.
    """
    with suppress(OSError, InputError):
        Cache().trim_after(added) if added else Cache().trim()


class Cache(BlobFolder):
    durable = False  # each loan checks its files

    def __init__(self, home: Path | None = None) -> None:
        self._home = home or cache_folder("")
        megabytes = os.environ.get("NORMCHECK_CACHE_MB") or "10240"
        if not megabytes.isdecimal():
            raise InputError(f"NORMCHECK_CACHE_MB must be a whole number such as 10240, not {megabytes!r}.")
        self._most_bytes = int(megabytes) * 2**20
        # Left by a trim that had to spare too much, for whichever process ends a loan next.
        self._overfull = self._home / "pins" / "overfull"
        # The number and bytes of the entries that the last trim left, with those that were added since.
        self._tally = self._home / "pins" / "tally"
        super().__init__(self._home / "blobs")

    @contextmanager
    def lend(self, files: Sequence[File], fetch: Callable[[File], object]) -> Iterator[Locate]:
        """Keep files in the cache until the block ends.

        `fetch` adds a file that is missing or damaged. Each loan hashes its files, since a disk may rot unseen.
        """
        try:
            with ExitStack() as stack:
                self._with_room(lambda: stack.enter_context(self.pinned(file.sha256 for file in files)))
                distinct = {file.sha256: file for file in files}.values()
                if lacking := [file for file in distinct if not self.use_if_intact(file.sha256)]:
                    for file in lacking:
                        self._with_room(partial(fetch, file))
                    self._with_room(lambda: self.trim_after([self.path(file.sha256) for file in lacking]))
                yield lambda file: self.path(file.sha256)
        except OSError as error:
            if is_disk_full(error):  # of the borrower's own scratch files; the next run may then fit
                self.make_room()
            raise
        finally:
            if self._overfull.exists():
                with suppress(OSError):
                    self.trim()

    @contextmanager
    def pinned(self, hashes: Iterable[str]) -> Iterator[None]:
        """Keep every process from evicting these blobs.

        The list counts while its lock is held, so a kill ends it too.
        """
        pin = self._home / "pins" / f"{uuid.uuid4().hex}.txt"
        try:
            with ExitStack() as stack:
                with self._lock("trimming"):
                    stack.enter_context(self._lock(pin.stem))
                    pin.write_text("\n".join(hashes))
                yield
        finally:
            _remove_pin(pin)

    def make_room(self) -> None:
        with suppress(OSError):
            self.trim(everything=True)

    def trim_after(self, added: Sequence[Path]) -> None:
        """Trim the cache, but only if these additions have filled it, since a trim of a full one takes longer than a
        small run.
        """
        with suppress(OSError, ValueError), self._lock("trimming"), self._tally.open("r+") as tally:
            count, total = map(int, tally.read().split())
            count, total = count + len(added), total + sum(_use_and_size(path)[1] for path in added)
            if self._fits(count, total):
                tally.seek(0)  # the numbers only grow, and truncating would make ext4 write to the disk
                tally.write(f"{count} {total}\n")
                return
        self.trim()

    def trim(self, *, everything: bool = False) -> None:
        """Evict what was used longest ago, until the rest fits."""
        self.remove_abandoned()
        if (downloads := self._home / "downloads").is_dir():
            BlobFolder(downloads).remove_abandoned()
        with self._lock("trimming"):
            entries = []
            for path in (path for pattern in _EVICTABLE for path in self._home.glob(pattern)):
                with suppress(FileNotFoundError):
                    entries.append((*_use_and_size(path), path))
            in_use, count, total = self._in_use(), len(entries), sum(size for _, size, _ in entries)
            # A file that alone is over the bound, as a data set may be, cannot stay. So it takes no other's place.
            huge = sum(size for _, size, _ in entries if size > self._most_bytes)
            share = 0 if everything else 1 if self._fits(count, total - huge) else _LOW_MARK
            for _, size, path in sorted(entries):
                is_huge = size > self._most_bytes
                if (is_huge or not self._fits(count, total - huge, share)) and path.name not in in_use:
                    remove_entry(path)
                    count, total, huge = count - 1, total - size, huge - size * is_huge
            remove_entry(self._overfull) if self._fits(count, total) else self._overfull.touch()
            remove_entry(self._tally)
            self._tally.write_text(f"{count} {total}\n")

    def _fits(self, count: int, total: int, share: float = 1) -> bool:
        return count <= _MOST_ENTRIES * share and total <= self._most_bytes * share

    def _in_use(self) -> set[str]:
        hashes = set()
        for pin in self._home.glob("pins/*.txt"):
            try:
                with self._lock(pin.stem, timeout=0):
                    pass
                _remove_pin(pin)
            except TimeoutError:
                with suppress(FileNotFoundError):  # its loan has just ended
                    hashes.update(pin.read_text().split())
        return hashes

    def _lock(self, name: str, timeout: float = -1) -> AbstractContextManager[object]:
        # A download's pin may end in another thread than it began in.
        return FileLock(self._home / "pins" / f"{name}.lock", timeout=timeout, thread_local=False)

    def _with_room(self, action: Callable[[], _Result]) -> _Result:
        """Do something that writes to the cache. On a full disk, empty the cache and try once more."""
        retrying = Retrying(
            retry=retry_if_exception(is_disk_full),
            stop=stop_after_attempt(2),
            after=lambda _: self.make_room(),
            reraise=True,
        )
        try:
            return retrying(action)
        except OSError as error:
            if is_disk_full(error):
                raise OSError(error.errno, f"the disk of {self._home} is full, even with the cache emptied") from None
            raise


def _remove_pin(pin: Path) -> None:
    remove_entry(pin)
    pin.with_suffix(".lock").unlink(missing_ok=True)


def _use_and_size(path: Path) -> tuple[float, int]:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        return status.st_mtime, sum(part.stat().st_size for part in path.rglob("*") if part.is_file())
    return max(status.st_atime, status.st_mtime), status.st_size
