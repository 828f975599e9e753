"""PyTorch, on a program that `torch.export.save` wrote.

This module and `archive` import no torch, since the parent reads them. The others are imported in the child only.
"""

from typing import TYPE_CHECKING, ClassVar

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation
from normcheck.signature import Signature, Tensors

if TYPE_CHECKING:
    from normcheck.runtimes.torch.program import Program


class Torch(Adapter):
    module = "torch"
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu", extra="torch")}
    formats = frozenset({"pt2"})

    @classmethod
    def version(cls) -> str:
        import torch

        return str(torch.__version__)

    @classmethod
    def probe(cls, device: str) -> list[Hardware]:
        return [Hardware()]

    def load(self) -> None:
        import torch

        self.device = torch.device("cpu")
        self.program = self.load_program()

    def load_program(self) -> "Program":
        """Read the model onto `self.device`. Nothing else in the adapter depends on the model's format."""
        from normcheck.runtimes.torch import exported

        return exported.load(self.setup.model, self.setup.outputs, self.device)

    def prepare(self) -> None:
        pass

    def signature(self) -> Signature:
        return self.program.signature

    def run(self, inputs: Tensors) -> Tensors:
        from normcheck.runtimes.torch.program import to_array, to_tensor

        signature = self.program.signature
        feed = {info.name: to_tensor(inputs[info.name], info.dtype, self.device) for info in signature.inputs}
        types = {info.name: info.dtype for info in signature.outputs}
        return {name: to_array(value, types.get(name)) for name, value in self.program(feed).items()}

    def observe(self) -> Observation:
        return Observation("cpu", "f32", {"cpu": self.program.nodes})
