"""The cache of what a reference gave: its outputs, and the rounding floors measured on it."""

import hashlib
import json
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from normcheck.cache import cache_folder, trim_cache
from normcheck.expect.sharing import being_made, borrowed
from normcheck.plan.model import Model
from normcheck.runtimes.values import structure_of, with_structure
from normcheck.sandbox.host import this_host
from normcheck.sandbox.session import Session
from normcheck.signature import Array, Tensors


class OfMachine(list[object]):
    """Facts of the machine that computes, such as its processor and versions.

    They are part of a key in its own cache. A job's shared expectation goes by the other facts alone.
    """


class CachedFile:
    """The place of one file: in the job's shared expectation, if there is one, and in this machine's cache."""

    def __init__(self, facts: Sequence[object], suffix: str) -> None:
        shared = [one for one in facts if not isinstance(one, OfMachine)]
        self._name, self._shared_name = (
            hashlib.sha256(json.dumps(one).encode()).hexdigest() + suffix for one in (facts, shared)
        )
        self.is_borrowed = False

    def places(self) -> Iterator[Path]:
        """Where it may be. Call `note_use` with the first that can be read."""
        if shared := borrowed():
            yield shared.folder / self._shared_name
        with suppress(OSError):
            yield cache_folder("references") / self._name

    def note_use(self, path: Path) -> None:
        if (shared := borrowed()) and path.parent == shared.folder:
            self.is_borrowed = shared.was_used = True
            return
        with suppress(OSError):
            path.touch()
            if (shared := being_made()) and not (shared.folder / self._shared_name).exists():
                shutil.copyfile(path, shared.folder / self._shared_name)

    def write(self, fill: Callable[[IO[bytes]], object]) -> None:
        """Keep what `fill` writes, which may be called twice. An unwritable cache only costs time."""
        if shared := being_made():
            with (shared.folder / self._shared_name).open("wb") as file:
                fill(file)
        with suppress(OSError):
            partial = cache_folder("references") / f"{uuid.uuid4().hex}.partial"
            try:
                with partial.open("wb") as file:
                    fill(file)
                trim_cache(partial.replace(partial.with_name(self._name)))
            finally:
                partial.unlink(missing_ok=True)


class CacheEntry:
    """Arrays that are kept by model, inputs, runtime and its version. A damaged or unwritable cache only costs time."""

    def __init__(self, what: str, model: Model, session: Session | None, inputs: Tensors) -> None:
        host = session.environment.host if session else this_host()
        self._target = str(session.target) if session else ""
        self._version = session.environment.runtime_version if session else None
        content = hashlib.sha256()
        for array in inputs.values():
            content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        facts = [
            [what, model.hashes, list(model.outputs), self._target],
            [content.hexdigest(), [(name, array.dtype.str, array.shape) for name, array in inputs.items()]],
            OfMachine((name, str(path), path.stat().st_mtime_ns) for name, path in model.custom_ops.items()),
            OfMachine([self._version, host.cpu, host.normcheck]),
        ]
        self._file = CachedFile(facts, ".npz")
        if shared := being_made():
            shared.versions[self._target] = self._version

    @property
    def version(self) -> str | None:
        """That of the runtime which gave what was read."""
        shared = borrowed()
        return shared.versions.get(self._target) if shared and self._file.is_borrowed else self._version

    def read(self) -> list[Array] | None:
        for path in self._file.places():
            with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                with np.load(path, allow_pickle=False) as file:
                    structures = json.loads(file["structures"].item())
                    arrays = [with_structure(file[f"arr_{number}"], one) for number, one in enumerate(structures)]
                self._file.note_use(path)
                return arrays
        return None

    def read_json(self) -> dict[str, Any] | None:
        arrays = self.read()
        return json.loads(arrays[0].tobytes()) if arrays else None

    def write_json(self, content: dict[str, Any]) -> dict[str, Any]:
        self.write([np.frombuffer(json.dumps(content).encode(), np.uint8)])
        return content

    def write(self, arrays: list[Array]) -> None:
        structures = json.dumps([structure_of(array) for array in arrays]).encode()
        plain = [with_structure(array, ()) for array in arrays]
        self._file.write(lambda file: np.savez(file, *plain, structures=structures, allow_pickle=False))
