"""Having a child read a job's `.pt` files before the job is planned, since planning starts no process."""

import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from normcheck.cache import Cache, cache_folder, trim_cache
from normcheck.cache.blobs import replace_entry, sha256_of
from normcheck.cache.sealed import read_note, write_note
from normcheck.errors import InputError
from normcheck.formats import refuse_placeholder
from normcheck.plan.request import JobRequest
from normcheck.sandbox.host import how_to_install, is_installed
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.spec import JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck.tensors.pickled import is_pickled, write_plain

_READER = "torch:cpu"


def unpickled(spec: JobSpec, locate: Locate, supervision: Supervision) -> Locate:
    """Give a `locate` that finds a plain copy in place of each of the job's pickled tensor files."""
    copies = _plain_copies(spec, locate, supervision)
    return lambda file: copies.get(file.sha256) or locate(file)


def for_upload(request: JobRequest) -> JobRequest:
    """Give the job with plain copies, which need no leave to run code. Without PyTorch here, a worker makes them."""
    spec = request.spec
    copies = _plain_copies(spec, request.locate, Supervision()) if is_installed(Target.parse(_READER)) else {}
    hashes = {sha256: sha256_of(copy) for sha256, copy in copies.items()}
    changes = {
        side: [file.model_copy(update={"sha256": hashes.get(file.sha256, file.sha256)}) for file in files]
        for side, files in (("inputs", spec.inputs), ("expected", spec.expected))
    }
    paths = request.paths | {hashes[sha256]: copy for sha256, copy in copies.items()}
    return replace(request, spec=spec.model_copy(update=changes), paths=paths)


def _plain_copies(spec: JobSpec, locate: Locate, supervision: Supervision) -> dict[str, Path]:
    """Give a plain copy of each pickled file, by that file's SHA-256. One child makes those that the cache lacks."""
    copies, added, session = {}, [], None
    with ExitStack() as stack:
        for file in (one for one in (*spec.inputs, *spec.expected) if is_pickled(one, locate(one))):
            copy = copies[file.sha256] = cache_folder("references") / f"unpickled-{file.sha256}"
            # The copy is uploaded as it is, so its hash is kept beside it.
            note = copy.with_suffix(".sha256")
            with suppress(OSError):
                if copy.is_file() and read_note(note) == sha256_of(copy):
                    continue
            refuse_placeholder(file.filename, locate(file))
            if not is_installed(reader := Target.parse(_READER)):
                raise InputError(f"{file.filename} is read with PyTorch, but {how_to_install(reader)}")
            try:
                session = session or stack.enter_context(Session(reader, supervision.within(spec)).imported())
                places, arrays = session.unpickle(locate(file))
            except InputError as error:
                raise InputError(f"{file.filename} {error}") from None
            except RunError as error:
                raise InputError(f"cannot read {file.filename}: {error.message}") from None
            # Another process may be reading the copy, so it appears whole or not at all.
            partial = copy.with_name(f"{uuid.uuid4().hex}.partial")
            stack.callback(partial.unlink, missing_ok=True)
            write_plain(partial, places, arrays)
            write_note(note, sha256_of(partial))
            replace_entry(copy, partial)
            added += [copy, note]
    if added:
        with Cache().pinned(copy.name for copy in copies.values()):
            trim_cache(*added)
    return copies
