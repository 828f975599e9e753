"""What a command does around its imports, which are most of its start."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normcheck.sandbox.forks import ForkServers

_LARGE_FILE_BYTES = 2**22


@cache
def forks() -> "ForkServers":
    """They end with this process."""
    from normcheck.sandbox.forks import ForkServers

    return ForkServers()


def begin(command: str, arguments: list[str]) -> None:
    """For a command that runs models here. The first two go on beside the imports."""
    _start_hashing(arguments)
    from normcheck_cli import flags, jobs

    flags.keep_typed_flags(getattr(jobs, command), arguments)


def _start_hashing(arguments: list[str]) -> None:
    """Of the large files that the command names."""
    from normcheck.cache import digests

    for path in map(Path, set(arguments)):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size > _LARGE_FILE_BYTES:
                digests.begin(path)


@contextmanager
def ending_at_once() -> Iterator[None]:
    """After its threads and exit handlers, the interpreter would free every module, for a twentieth of a small run."""
    codes: list[int] = []

    def end() -> None:
        if codes:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])

    if not atexit._ncallbacks():  # earlier handlers, such as a coverage tool's, would come after it
        atexit.register(end)
    try:
        yield
    except SystemExit as ending:
        if isinstance(ending.code, int):
            codes.append(ending.code)
        raise


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage."""
    # Pydantic's search for plugins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.disable()
    try:
        _import_numpy()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_numpy() -> None:
    """With no threads for BLAS, which would spin for a tenth of a second. Children keep the user's setting."""
    own = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import numpy  # noqa: F401

    if own:
        del os.environ["OPENBLAS_NUM_THREADS"]
