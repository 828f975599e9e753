"""How the tensors of a job's model correspond to those of another model, such as its original."""

from dataclasses import dataclass, field

import numpy as np

from normcheck.signature import Tensors


@dataclass(frozen=True)
class Counterpart:
    """The other model's form of one tensor."""

    name: str
    # For each of its axes, the axis of the job's tensor. None if they are in the same order.
    axes: tuple[int, ...] | None = None
    # Its type, where an input has another one.
    dtype: str | None = None


@dataclass(frozen=True)
class Pairing:
    """The counterparts of a job's inputs and outputs, by the job's names. A tensor with none is the same in both."""

    inputs: dict[str, Counterpart] = field(default_factory=dict)
    outputs: dict[str, Counterpart] = field(default_factory=dict)
    # The other model's outputs for which the job's has none.
    lost: tuple[str, ...] = ()
    # The outputs that only their order paired.
    unsure: tuple[str, ...] = ()
    # What the files left open, and how it was settled. It may explain a mismatch.
    guesses: tuple[str, ...] = ()
    # Whether one model is an export of the other, or they are of one PyTorch model. Their order is then a promise.
    keeps_order: bool = False
    # The other model's inputs for which the job's has none.
    dropped: tuple[str, ...] = ()
    # What the files alone show to be wrong with the conversion, as sentences.
    faults: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether both models have the same names, layouts and types."""
        return all(its == Counterpart(name) for name, its in (*self.inputs.items(), *self.outputs.items()))

    def to_other(self, inputs: Tensors) -> Tensors:
        """The job's inputs as the other model takes them."""
        converted = {}
        for name, array in inputs.items():
            theirs = self.inputs.get(name, Counterpart(name))
            moved = np.ascontiguousarray(array.transpose(theirs.axes)) if theirs.axes else array
            converted[theirs.name] = moved.astype(theirs.dtype) if theirs.dtype else moved
        return converted

    def from_other(self, outputs: Tensors) -> Tensors:
        """The other model's outputs, which come under the job's names, in the job's layouts."""
        converted = dict(outputs)
        for name, array in outputs.items():
            axes = self.outputs.get(name, Counterpart(name)).axes
            if axes and len(axes) == array.ndim:
                converted[name] = np.ascontiguousarray(array.transpose(np.argsort(axes)))
        return converted
