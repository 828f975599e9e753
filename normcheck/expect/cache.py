"""The cache of what a reference gave: its outputs, and the rounding floors measured on it."""

import hashlib
import json
import uuid
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np

from normcheck.cache import cache_folder, trim_cache
from normcheck.plan.model import Model
from normcheck.runtimes.values import structure_of, with_structure
from normcheck.sandbox.host import this_host
from normcheck.sandbox.session import Session
from normcheck.signature import Array, Tensors


class CacheEntry:
    """Arrays that are kept by model, inputs, runtime and its version. A damaged or unwritable cache only costs time."""

    def __init__(self, what: str, model: Model, session: Session | None, inputs: Tensors) -> None:
        host = session.environment.host if session else this_host()
        facts = [
            what,
            model.hashes,
            [(name, str(path), path.stat().st_mtime_ns) for name, path in model.custom_ops.items()],
            list(model.outputs),
            session and [str(session.target), session.environment.runtime_version],
            [host.cpu, host.normcheck],
            [(name, array.dtype.str, array.shape) for name, array in inputs.items()],
        ]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for array in inputs.values():
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._name = f"{digest.hexdigest()}.npz"

    def read(self) -> list[Array] | None:
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            path = cache_folder("references") / self._name
            with np.load(path, allow_pickle=False) as file:
                structures = json.loads(file["structures"].item())
                arrays = [with_structure(file[f"arr_{number}"], one) for number, one in enumerate(structures)]
            path.touch()
            return arrays
        return None

    def read_json(self) -> dict[str, Any] | None:
        arrays = self.read()
        return json.loads(arrays[0].tobytes()) if arrays else None

    def write_json(self, content: dict[str, Any]) -> dict[str, Any]:
        self.write([np.frombuffer(json.dumps(content).encode(), np.uint8)])
        return content

    def write(self, arrays: list[Array]) -> None:
        with suppress(OSError):
            partial = cache_folder("references") / f"{uuid.uuid4().hex}.npz"
            try:
                structures = json.dumps([structure_of(array) for array in arrays]).encode()
                plain = (with_structure(array, ()) for array in arrays)
                np.savez(partial, *plain, structures=structures, allow_pickle=False)
                trim_cache(partial.replace(partial.with_name(self._name)))
            finally:
                partial.unlink(missing_ok=True)
