"""PyTorch, on a program that `torch.export.save` wrote.

The parent reads this module, `archive`, `formulas` and `trial`, so those import no torch.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from normcheck.runtimes import nvidia
from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, Option, UnavailableError
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.torch.route import Route
from normcheck.runtimes.torch.trial import ROUNDING, Rounding
from normcheck.signature import Signature, Tensors

if TYPE_CHECKING:
    from normcheck.runtimes.torch.program import Program


class Torch(Adapter):
    module = "torch"
    devices: ClassVar = {
        "cpu": DeviceType("cpu", "cpu", extra="torch"),
        "cuda": DeviceType("gpu", "cuda", extra="torch", winograd=64),
    }
    formats = frozenset({"pt2"})
    switches = frozenset({"threads"})
    options: ClassVar = {"compile": Option(("false", "true"), default="false")}
    forkable = True

    @classmethod
    def environment(cls, device: str, precision: str) -> dict[str, str]:
        # Inherited settings could switch the compiler off in silence. Its pool of processes would disturb the timing.
        variables = {"TORCHDYNAMO_DISABLE": "0", "TORCH_COMPILE_DISABLE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # Otherwise merely asking whether there is a GPU starts its driver, which does not survive a fork.
        return variables | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

    @classmethod
    def version(cls) -> str:
        import torch

        return str(torch.__version__)

    @classmethod
    def preload(cls) -> None:
        from normcheck.runtimes.torch import exported

        exported.preload()

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        import torch

        if device != "cuda":
            return [Hardware()]
        if not torch.backends.cuda.is_built():
            raise UnavailableError(f"torch {torch.__version__} is built without CUDA; install a build that has it")
        if not torch.version.cuda:
            raise UnavailableError(f"torch {torch.__version__} is built for another maker's GPUs")
        gpus = nvidia.gpus()
        for index in range(len(gpus)):
            # A build that has no kernels for a GPU lists it all the same.
            torch.ones(1, device=f"cuda:{index}").item()
        return [Hardware(gpu.name, index, gpu.driver) for index, gpu in enumerate(gpus)]

    def load(self) -> None:
        import torch

        from normcheck.runtimes.torch.calling import NARROW, Caller

        setup = self.setup
        self._settings = ExitStack()
        self._last: Tensors = {}
        self._uncompiled: Program | None = None
        self._precision: str | None = None
        self.device = torch.device("cuda", setup.index) if setup.device == "cuda" else torch.device("cpu")
        self.program = self.load_program()
        narrows = setup.precision in NARROW and setup.precision != setup.model_precision
        self._caller = Caller(self.program, self.device, setup.precision if narrows else None)

    def load_program(self) -> "Program":
        """Read the model onto `self.device`. Only compiling and profiling depend on the model's format too."""
        from normcheck.runtimes.torch.exported import Exported

        setup = self.setup
        # As other runtimes do, it computes a 16-bit model in float32 unless its own precision is asked for.
        widen = setup.precision != setup.model_precision or setup.precision == "f32"
        self.exported = Exported(setup.model, setup.outputs, self.device, widen=widen)
        if setup.options.get("compile") != "true":
            return self.exported.program()
        self._uncompiled = self.exported.program()
        return self.exported.compiled()

    def prepare(self) -> None:
        import torch

        setup = self.setup
        if setup.threads:
            self._settings.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(setup.threads)
        if setup.device == "cuda":
            torch.cuda.set_device(self.device)
            # Left alone, cuDNN's convolutions use TF32.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = setup.precision == "tf32"
        if setup.options.get("compile") == "true":
            infos = (info.as_held() for info in self.program.signature.inputs)
            # Inductor compiles in the first call. If ones do not suit the model, the real inputs may.
            with suppress(Exception):
                self._caller.plain({info.name: np.ones(setup.shapes[info.name], info.dtype) for info in infos})

    def signature(self) -> Signature:
        return self.program.signature

    @property
    def _is_truth(self) -> bool:
        """A reference that names a precision or the compiler is meant to run just so."""
        return self.setup.as_truth and self.setup.precision == "f32" and not self.setup.options

    def run(self, inputs: Tensors) -> Tensors:
        self._last = inputs
        if ROUNDING in inputs:
            return self._caller.rounded(inputs, Rounding(*inputs[ROUNDING].tolist()))
        return self._caller.truth(inputs) if self._is_truth else self._caller.plain(inputs)

    def profile(self, inputs: Tensors, calls: int) -> list[tuple[str, str, float]]:
        if self._uncompiled:
            raise NotImplementedError("Inductor fuses the nodes, so only the uncompiled program has a profile")
        return self.exported.profile(lambda program: self._caller.plain(inputs, program), calls)

    def follow(self, inputs: Tensors) -> dict[str, Any]:
        route = Route()
        try:
            self._caller.plain(inputs, self.exported.following(route))
        except Exception:
            route.raised = True
        return route.as_json()

    def record(self, inputs: Tensors, keep: Callable[[Layer, Tensors], None]) -> None:
        self._caller.plain(inputs, self.exported.recording(keep))

    def observe(self) -> Observation:
        if self._is_truth:
            self._precision = "f64" if self._caller.was_widened else "f32"
        elif self._precision is None:
            self._precision = self._caller.precision_on(self._last, self._uncompiled)
        tensors = self.program.state.values() if self.program.nodes else ()
        device = next((tensor.device.type for tensor in tensors), self.device.type)
        return Observation(device, self._precision, {device: self.program.nodes or ["module"]})

    def close(self) -> None:
        self._settings.close()
