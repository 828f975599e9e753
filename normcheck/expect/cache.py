"""The cache of what a reference gave: its outputs, and the rounding floors measured on it."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

import numpy as np

from normcheck.cache import cache_folder, trim_cache
from normcheck.cache.sealed import copy_content, open_sealed, write_sealed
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

    def open(self) -> IO[bytes] | None:
        """Open the first copy that is intact, for the caller to close. None if there is none."""
        if (shared := borrowed()) and (file := open_sealed(shared.folder / self._shared_name)):
            self.is_borrowed = shared.was_used = True
            return file
        file = None
        with suppress(OSError):
            if file := open_sealed(path := cache_folder("references") / self._name):
                if (shared := being_made()) and not (shared.folder / self._shared_name).exists():
                    write_sealed(shared.folder / self._shared_name, partial(copy_content, file))
                os.utime(path)
        if file:
            file.seek(0)
        return file

    def write(self, fill: Callable[[IO[bytes]], object]) -> None:
        """Keep what `fill` writes, which may be called twice. An unwritable cache only costs time."""
        if shared := being_made():
            write_sealed(shared.folder / self._shared_name, fill)
        with suppress(OSError):
            write_sealed(path := cache_folder("references") / self._name, fill)
            trim_cache(path)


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
        if (file := self._file.open()) is None:
            return None
        with file, np.load(file, allow_pickle=False) as arrays:
            structures = json.loads(arrays["structures"].item())
            return [with_structure(arrays[f"arr_{number}"], one) for number, one in enumerate(structures)]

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
