"""A job's expectation as one file, which one machine makes and others use.

All that a reference gives goes through the cache, by content. So the file is the entries that making the expectation
read or wrote, under names that leave out the facts of the machine. Whoever uses it takes the usual steps, finds each
answer there, and computes only what it lacks. Nothing of it enters that machine's own cache.

A closer look is too dear to take before anything has failed. A run that needs one asks the maker, and gets more entries
in one more such file.
"""

import hashlib
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from pydantic import BaseModel

from normcheck.formats.onnx.simulation import Simulation
from normcheck.plan import Plan
from normcheck.sandbox.machine import lacks_vnni
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.fleet import EXPECTATION_MANIFEST, CloserLook

# Waits for the maker's answer, and gives its file. None if there is none.
AskMaker: TypeAlias = Callable[[CloserLook], Path | None]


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
    # The expectations on which the maker can take a closer look, and how it is reached.
    subjects: set[str] = field(default_factory=set)
    ask: AskMaker | None = None


class _Manifest(BaseModel):
    maker: str
    versions: dict[str, str | None]
    lacks_vnni: bool
    subjects: list[str] = []


_current: ContextVar[Shared | None] = ContextVar("shared", default=None)


def being_made() -> Shared | None:
    return shared if (shared := _current.get()) and shared.maker is None else None


def borrowed() -> Shared | None:
    return shared if (shared := _current.get()) and shared.maker is not None else None


def subject_of(plan: Plan, simulations: Mapping[str, Simulation]) -> str:
    """A name for one of a job's expectations, which is the same on every machine."""
    shapes = sorted((name, list(shape)) for name, shape in plan.shapes.items())
    facts = [plan.model.hashes, plan.reference_model.hashes, str(plan.reference), plan.in_sweep, shapes, simulations]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def offer_closer_looks(*subjects: str) -> None:
    if shared := being_made():
        shared.subjects.update(subjects)


def ask_maker(question: CloserLook, supervision: Supervision) -> None:
    """Get the entries of a closer look, if the maker offers one. If it gives none, this run asks it nothing more."""
    if (shared := borrowed()) and shared.ask and question.subject in shared.subjects:
        supervision.progress(f"waiting for {shared.maker}")
        with supervision.turns.waiting():
            archive = shared.ask(question)
        if not (archive and _unpack(archive, shared.folder)):
            shared.ask = None


@contextmanager
def unshared() -> Iterator[None]:
    """Keep the entries of this block out of the file that is being made."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def making(archive: Path, maker: str) -> Iterator[None]:
    """Write the entries that this thread reads or writes in the block to a file. With none, there is no file."""
    with _in_folder() as shared:
        yield
        if entries := sorted(shared.folder.iterdir()):
            with zipfile.ZipFile(archive, "w") as written:
                manifest = _Manifest(
                    maker=maker, versions=shared.versions, lacks_vnni=lacks_vnni(), subjects=sorted(shared.subjects)
                )
                written.writestr(zipfile.ZipInfo(EXPECTATION_MANIFEST), manifest.model_dump_json())
                for path in entries:
                    with path.open("rb") as file, written.open(path.name, "w", force_zip64=True) as member:
                        shutil.copyfileobj(file, member)


@contextmanager
def borrowing(archive: Path, ask: AskMaker | None = None) -> Iterator[Shared]:
    """Let this thread find the entries of such a file in the block. A damaged one only costs time."""
    with _in_folder() as shared:
        shared.maker, shared.ask = "", ask
        if manifest := _unpack(archive, shared.folder):
            shared.maker, shared.versions = manifest.maker, manifest.versions
            shared.lacks_vnni, shared.subjects = manifest.lacks_vnni, set(manifest.subjects)
        yield shared


def _unpack(archive: Path, folder: Path) -> _Manifest | None:
    """Add a file's entries to a folder. Gives its manifest, unless it is damaged."""
    # A parser fails on damaged bytes in every way there is.
    with suppress(Exception), zipfile.ZipFile(archive) as read:
        # Uncompressed, they cannot fill more of the disk than the file does.
        if all(one.compress_type == zipfile.ZIP_STORED for one in read.infolist()):
            manifest = _Manifest.model_validate_json(read.read(EXPECTATION_MANIFEST))
            read.extractall(folder)
            return manifest
    return None


@contextmanager
def _in_folder() -> Iterator[Shared]:
    with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
        token = _current.set(shared := Shared(Path(scratch)))
        try:
            yield shared
        finally:
            _current.reset(token)
