"""A job's expectation as one file, which one machine makes and others use.

All that a reference gives goes through the cache, by content. So the file is the entries that making the expectation
read or wrote, under names that leave out the facts of the machine. Whoever uses it takes the usual steps, finds each
answer there, and computes only what it lacks. Nothing of it enters that machine's own cache.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from normcheck.sandbox.machine import lacks_vnni
from normcheck.schema.fleet import EXPECTATION_MANIFEST


@dataclass
class Shared:
    """The entries of one job, in a folder."""

    folder: Path
    # The worker that made them. None while this one is doing so.
    maker: str | None = None
    # The version of each reference there.
    versions: dict[str, str | None] = field(default_factory=dict)
    lacks_vnni: bool = False
    was_used: bool = False


_current: ContextVar[Shared | None] = ContextVar("shared", default=None)


def being_made() -> Shared | None:
    return shared if (shared := _current.get()) and shared.maker is None else None


def borrowed() -> Shared | None:
    return shared if (shared := _current.get()) and shared.maker is not None else None


@contextmanager
def making(archive: Path, maker: str) -> Iterator[None]:
    """Write the entries that this thread reads or writes in the block to a file. With none, there is no file."""
    with _in_folder() as shared:
        yield
        if entries := sorted(shared.folder.iterdir()):
            with zipfile.ZipFile(archive, "w") as written:
                manifest = json.dumps({"maker": maker, "versions": shared.versions, "lacks_vnni": lacks_vnni()})
                written.writestr(zipfile.ZipInfo(EXPECTATION_MANIFEST), manifest)
                for path in entries:
                    with path.open("rb") as file, written.open(path.name, "w", force_zip64=True) as member:
                        shutil.copyfileobj(file, member)


@contextmanager
def borrowing(archive: Path) -> Iterator[Shared]:
    """Let this thread find the entries of such a file in the block. A damaged one only costs time."""
    with _in_folder() as shared:
        shared.maker = ""
        # A parser fails on damaged bytes in every way there is.
        with suppress(Exception), zipfile.ZipFile(archive) as read:
            # Uncompressed, they cannot fill more of the disk than the file does.
            if all(one.compress_type == zipfile.ZIP_STORED for one in read.infolist()):
                manifest = json.loads(read.read(EXPECTATION_MANIFEST))
                shared.maker, shared.versions = str(manifest["maker"]), dict(manifest["versions"])
                shared.lacks_vnni = bool(manifest["lacks_vnni"])
                read.extractall(shared.folder)
        yield shared


@contextmanager
def _in_folder() -> Iterator[Shared]:
    with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
        token = _current.set(shared := Shared(Path(scratch)))
        try:
            yield shared
        finally:
            _current.reset(token)
