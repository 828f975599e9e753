"""Native libraries: which custom operators are a runtime's own, and the facts that a library only ever prints."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress

from normcheck.runtimes.base import Setup


def printed_by(call: Callable[[], object]) -> str:
    """What the call writes to standard error."""
    with tempfile.TemporaryFile() as file, os.fdopen(os.dup(2), "wb") as log:
        os.dup2(file.fileno(), 2)
        try:
            call()
        finally:
            os.dup2(log.fileno(), 2)
        file.seek(0)
        return file.read().decode(errors="replace")


def printed_so_far() -> str:
    """The child's whole log, which is a file that it can read."""
    with suppress(OSError, AttributeError):  # Windows has no pread
        return os.pread(2, os.fstat(2).st_size, 0).decode(errors="replace")
    return ""


def libraries_exporting(setup: Setup, symbol: str) -> dict[str, str]:
    """The job's libraries that have this entry point. `{name}` in it stands for the library's name.

    One job may carry a library for each of its runtimes, and each runtime takes those that were made for it.
    """
    found = {}
    for name, path in setup.custom_ops.items():
        try:
            getattr(ctypes.CDLL(path), symbol.replace("{name}", name))
        except (OSError, AttributeError) as error:
            # The log is shown if the model is then refused.
            print(f"custom op {name} is not for this runtime: {error}")
        else:
            found[name] = path
    return found
