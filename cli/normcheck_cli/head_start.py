"""What a command does around its imports, which are most of its start."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normcheck.sandbox.forks import Forks


@cache
def forks() -> "Forks":
    """They end with this process."""
    from normcheck.sandbox.forks import Forks

    return Forks()


def start_reference(arguments: list[str]) -> None:
    """For what looks like an ONNX job, its reference loads on another core while this process does."""
    from normcheck.sandbox.launch import Launch
    from normcheck.targets import Target

    if any("onnx" in word.lower() for word in arguments) and find_spec("onnxruntime"):
        forks().warm(Launch(Target("onnxruntime", "cpu")))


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
