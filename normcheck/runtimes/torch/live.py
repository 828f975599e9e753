"""PyTorch on a module that lives in the user's own process, as the original of `verify`. Imports no torch.

A job's models are files, so a file stands for the module. It holds only a random token, by which the module is found
here for as long as `verify` runs. In any other process it means nothing.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from normcheck.errors import InputError
from normcheck.runtimes.base import DeviceType, Observation, Setup
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.torch import Torch
from normcheck.signature import Tensors

if TYPE_CHECKING:
    from normcheck.runtimes.torch.eager import LiveModule
    from normcheck.runtimes.torch.program import Program

_MODULES: dict[bytes, "LiveModule"] = {}


@contextmanager
def standing_for(module: "LiveModule", path: Path) -> Iterator[Path]:
    """Write a file that stands for the module until the block ends.

    Its content is new each time, so nothing that was cached for a module is found after that has changed.
    """
    token = uuid.uuid4().hex.encode()
    path.write_bytes(token)
    _MODULES[token] = module
    try:
        yield path
    finally:
        del _MODULES[token]


def module_of(path: Path) -> "LiveModule":
    with path.open("rb") as file:
        module = _MODULES.get(file.read(64))
    if module is None:
        raise InputError("it stands for a module in a Python process, and only that one's `verify` can run it.")
    return module


class Eager(Torch):
    """Runs in a thread of the user's process, and only as a reference. `live` is the loaded module."""

    devices: ClassVar = {"eager": DeviceType("cpu", "cpu", extra="torch")}
    formats = frozenset({"module"})
    switches = frozenset()
    options: ClassVar = {}

    def __init__(self, setup: Setup) -> None:
        # Inputs start on the CPU. The module moves each to where it belongs.
        super().__init__(replace(setup, device="cpu"))

    @classmethod
    def preload(cls) -> None:
        """No file is loaded."""

    def load_program(self) -> "Program":
        self.live = module_of(Path(self.setup.model))
        return self.live.program(self.setup.outputs)

    def record(self, inputs: Tensors, keep: Callable[[Layer, Tensors], None]) -> None:
        from normcheck.runtimes.torch.recording import Recorder, recording_eagerly

        live = self.live
        live(live.tensors(inputs), around=lambda fed: recording_eagerly(Recorder(keep), live.modules, fed))

    def observe(self) -> Observation:
        return replace(super().observe(), device="eager", placement={})

    def follow(self, inputs: Tensors) -> dict[str, Any]:
        from normcheck.runtimes.torch.following import follow

        return follow(self.live, inputs).as_json()
