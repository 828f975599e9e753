"""What the adapter runs: a model as a function of its weights and of flat, named inputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch

from normcheck.signature import Array, Signature

Values: TypeAlias = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Program:
    """A model that keeps nothing between calls. Its weights are an argument, so they can be widened or rounded."""

    # Takes the state and the inputs, and gives the outputs that were asked for, as tensors or numbers.
    forward: Callable[[Values, Values], Mapping[str, Any]]
    # Parameters, buffers and constants, on the device.
    state: Values
    # The types in which inputs are taken and outputs are given. A type of None is the one that comes.
    signature: Signature
    # The part of the state that `forward` may write to. Each call gets a copy of it.
    changing: Collection[str] = ()
    # The names of the nodes that compute, where there is a graph.
    nodes: list[str] = field(default_factory=list)

    def __call__(self, inputs: Values) -> Mapping[str, Any]:
        state = {**self.state, **{name: self.state[name].clone() for name in self.changing}}
        with torch.no_grad():
            return self.forward(state, inputs)

    def converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Program":
        """The program with its float state converted. Tied weights stay one tensor."""
        distinct = {id(tensor): tensor for tensor in self.state.values()}
        done = {key: convert(tensor) if tensor.is_floating_point() else tensor for key, tensor in distinct.items()}
        return replace(self, state={name: done[id(tensor)] for name, tensor in self.state.items()})


def to_tensor(array: Array, dtype: str | None, device: torch.device) -> torch.Tensor:
    """A copy of an array on the device, since a model may write to its inputs."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.to(device, torch.bfloat16 if dtype == "bfloat16" else None)


def to_array(value: Any, dtype: str | None) -> Array:
    """A tensor or a number in host memory, in its declared type. bfloat16 is held as float32."""
    tensor = torch.as_tensor(value).detach().cpu()
    if dtype and "float" in dtype and tensor.is_floating_point():
        tensor = tensor.to(getattr(torch, dtype))
    array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return array


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
