"""What an adapter must do. It only translates: timing, checking and supervision happen outside it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from normcheck.runtimes.layers import Layer
from normcheck.signature import Signature, Tensors

RNN_LENGTHS = "an RNN's sequence_lens"


class UnavailableError(Exception):
    """The device is not here. Say why, and what would bring it."""


@dataclass(frozen=True)
class DeviceType:
    """What can be said of `RUNTIME:DEVICE` without opening it."""

    kind: Literal["cpu", "gpu", "npu"]
    # Devices of one family and index are the same hardware, whichever runtime drives them.
    family: str
    precision: str = "f32"
    # The extra that installs the runtime for this device.
    extra: str | None = None
    # If it may compute convolutions by Winograd's algorithm: the float32 roundings that one of them is then worth.
    winograd: int = 0
    # It computes each tensor in the model's own type. Otherwise a 16-bit precision may apply to all of them.
    keeps_types: bool = False
    # Its answers can depend on the nodes' names, so a node that has none is not given one to tell where it ran.
    minds_names: bool = False


@dataclass(frozen=True)
class Option:
    """One of a runtime's own target keys."""

    choices: tuple[str, ...] = ()
    default: str | None = None
    # Only some builds have each choice, so a probe must list it, and runs go to the workers that did.
    probed: bool = False
    # Set if the value names a file, which then travels with the job. Called in the parent with the file,
    # the model's format and the names of its layers; it raises `InputError` if the file does not suit them.
    check_file: Callable[[Path, str, Collection[str]], None] | None = None
    # For values that `choices` cannot list. Called in the parent with the device and the value; it gives the value's
    # one spelling, or raises `InputError`.
    spelling: Callable[[str, str], str] | None = None


@dataclass(frozen=True)
class Hardware:
    """One device that a probe found. With no name it is the host's processor."""

    name: str | None = None
    index: int = 0
    driver: str | None = None
    software: bool = False
    # The choices of `probed` options that this entry stands for. List the device once for each, and once bare.
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """One model on one device."""

    device: str
    format: str
    model: str
    # Name and shape of each input of the first call, in the file's order.
    shapes: dict[str, list[int]]
    # The tensors to return. An ONNX file has them among its outputs already.
    outputs: list[str]
    config: str | None = None
    # The files that the model refers to, relative to its folder.
    external_data: list[str] = field(default_factory=list)
    index: int = 0
    precision: str = "f32"
    threads: int | None = None
    optimize: bool = True
    # The runtime's own keys that differ from their defaults. A file's value is a path, with any suffix.
    options: dict[str, str] = field(default_factory=dict)
    # The path of each library, by the name that the job gave it.
    custom_ops: dict[str, str] = field(default_factory=dict)
    # Inputs that no output depends on. A runtime may drop them.
    unused_inputs: list[str] = field(default_factory=list)
    # The float type in which the file itself asks to be computed.
    model_precision: str = "f32"
    # Whether `profile` will be called.
    profile: bool = False
    # False where only the answers matter, so that idle threads need not spin.
    timed: bool = True
    # It is asked for the right answer and is not under test, so the adapter may work around its runtime's gaps.
    as_truth: bool = False


@dataclass(frozen=True)
class Observation:
    """What the runtime says it did, read back from it and never copied from the request."""

    device: str
    # None where the runtime has no way to tell.
    precision: str | None
    # Each device that got work, with the names of its nodes.
    placement: dict[str, list[str]]
    # The operator of a node, in ONNX's words. It tells what a node does that the runtime has renamed, fused or added.
    operators: dict[str, str] = field(default_factory=dict)

    @property
    def elsewhere(self) -> list[str]:
        return [node for device, nodes in self.placement.items() if device != self.device for node in nodes]


class Adapter(ABC):
    """One model on one device of a runtime. It lives in the child process.

    The order of calls is `probe`, `try_out`, `load`, `prepare`, `run`, `observe`, `close`. An exception before the
    first answer makes the run `unsupported`, `UnavailableError` makes it `unavailable`, and `InputError` makes it
    `error`. The working directory is a scratch folder.
    """

    # The runtime's top-level Python module.
    module: ClassVar[str]
    devices: ClassVar[Mapping[str, DeviceType]]
    formats: ClassVar[frozenset[str]]
    # Which of `threads` and `optimize` the runtime can obey.
    switches: ClassVar[frozenset[str]] = frozenset()
    options: ClassVar[Mapping[str, Option]] = {}
    # Other spellings of the devices.
    aliases: ClassVar[Mapping[str, str]] = {}
    # The runtime has few types, and adds or drops axes of size 1. Neither then fails a right answer.
    loose_tensors: ClassVar[bool] = False
    # `version` starts no thread and opens no device, so a child on the CPU may be a fork of a process that called it.
    forkable: ClassVar[bool] = False
    # The features of ONNX that it is known to ignore. It is then no witness for a model that uses one.
    ignores: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def codebase(cls) -> str:
        """A name that is equal for adapters whose runtimes share code, and so may share a fault."""
        return cls.module

    @classmethod
    def environment(cls, device: str, precision: str) -> dict[str, str]:
        """Variables that the child must start with. Called in the parent, so import no runtime here."""
        return {}

    @classmethod
    @abstractmethod
    def version(cls) -> str:
        """Import the runtime, so that its import is not timed as loading, and give its version."""

    @classmethod  # noqa: B027 - most runtimes import all of themselves at once
    def preload(cls) -> None:
        """Import what only loading a model needs. A probe is spared it, and it is not timed as loading."""

    @classmethod
    @abstractmethod
    def probe(cls, device: str) -> list[Hardware]:
        """The devices of this type that really open, or `UnavailableError`."""

    @classmethod  # noqa: B027 - most probes open their devices
    def try_out(cls, device: str, index: int) -> None:
        """Compute something on one device that `probe` listed, or raise `UnavailableError`.

        It is for runtimes with several devices, whose `probe` must leave alone those that other runs hold.
        """

    @abstractmethod
    def load(self) -> None:
        """Read the model."""

    @abstractmethod
    def prepare(self) -> None:
        """Compile it for the device."""

    @abstractmethod
    def signature(self) -> Signature:
        """The runtime's view of the loaded model, under the file's names."""

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Infer, from host memory to host memory. The arrays need stay valid only until the next call."""

    @abstractmethod
    def observe(self) -> Observation:
        """Say where and in which precision the model ran. It is called after the first `run`."""

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        """Infer one step of a generation. The outputs stay valid through the next call, which takes some as inputs.

        Those in `kept` are used for nothing else, so they may be the runtime's own values, and stay on the device.
        """
        return {name: array.copy() for name, array in self.run(dict(inputs)).items()}

    def reset(self) -> None:  # noqa: B027 - most runtimes keep nothing
        """Forget what a stateful model has kept from its calls."""

    def last_run_ms(self) -> float | None:
        """How long the last `run` took inside a runtime that lives in another process, without the way to it."""
        return None

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        """Infer that often under the runtime's own profiler: each node's name, operator and median ms in a call."""
        raise NotImplementedError

    def follow(self, inputs: Tensors) -> dict[str, Any]:
        """Infer, and give the route that PyTorch's branches took: see `runtimes/torch/route.py`."""
        raise NotImplementedError

    def record(self, inputs: Tensors, keep: Callable[[Layer, Tensors], None]) -> None:
        """Infer, and give `keep` each layer that depends on the inputs' values, with its outputs, as it ends."""
        raise NotImplementedError

    def swap_partner(self) -> Setup | None:
        """The same model on another back end, where two loaded nets can trade back ends in place."""
        return None

    def swap_backends(self, other: Self) -> None:
        """Trade back ends with the adapter that was made from `swap_partner`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 - most runtimes need no more than garbage collection
        """Release what the runtime holds."""
