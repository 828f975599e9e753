"""What a model file says about itself, read without any runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from normcheck.formats.narrowing import Narrowing
from normcheck.formats.sketch import Sketch
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.torch.formulas import Range
from normcheck.signature import Dimension, Signature, TensorInfo


@dataclass(frozen=True)
class InputRole:
    """How the graph uses an input, which decides the values that are valid for it."""

    # Values index a table, and must lie in [0, table_size).
    table_size: int | None = None
    mask: bool = False
    # Whether a mask is true for padding, and not for tokens. None if only its name can tell.
    marks_padding: bool | None = None
    # Sizes that the weights fix although the signature leaves them open, by axis.
    sizes: Mapping[int, int] = field(default_factory=dict)
    # Values must lie between these.
    bounds: tuple[float, float] | None = None
    # Data is compared with it, so other values than those in the bounds are valid too.
    threshold: bool = False
    # Values are the lengths of sequences that are padded to this one. 0 if the graph does not say to which.
    length: int | None = None
    # Each value must be one of these.
    choices: tuple[float | str, ...] = ()
    # The very values, of an input that is a parameter such as a shape. One stands for all.
    values: tuple[float, ...] = ()
    # Values say where to write, and ONNX leaves the result open if two are the same.
    distinct: bool = False
    # The roles of single places along the last axis, where they have their own.
    columns: Mapping[int, "InputRole"] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelInfo:
    """The facts of one model that planning a run needs."""

    signature: Signature
    # The other tensors that `--output` can name.
    inner: Mapping[str, TensorInfo] = field(default_factory=dict)
    unused_inputs: frozenset[str] = frozenset()
    # A format gives either its graph, or the roles that it has found itself.
    sketch: Sketch | None = field(default=None, compare=False, repr=False)
    roles: Mapping[str, InputRole] = field(default_factory=dict)
    # The float type in which the file asks to be computed.
    precision: str = "f32"
    # For each tensor that has 16-bit floats upstream, what they are.
    narrowing: Mapping[str, Narrowing] = field(default_factory=dict)
    # The tensors behind quantised arithmetic, each with the size of one step in its own values, or 0 if it has none.
    # ONNX needs none, as its quantisers are simulated.
    steps: Mapping[str, float] = field(default_factory=dict)
    # Whether it quantises other tensors than weights. Only a format that is not simulated says so.
    quantises: bool = False
    # The scale and the zero point of each input and output whose integers stand for (value - zero point) * scale.
    quantised: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    # The tensors that depend on an order which the format leaves open, with its axis if they still have one.
    unordered: Mapping[str, int | None] = field(default_factory=dict)
    # What it uses of the things that some runtime is known to ignore.
    features: frozenset[str] = frozenset()
    # Whether it has a `torch.cond`. Only a call shows which side that takes, since PyTorch's programs have no sketch.
    has_conditions: bool = False
    # The tensors that depend on random numbers.
    random: frozenset[str] = frozenset()
    # The nodes that draw them, and whether the model can be rewritten to draw the same ones on every runtime.
    random_operators: tuple[str, ...] = ()
    noise_can_be_fixed: bool = False
    # The tensors that hold indices, and those whose size may depend on the inputs' values.
    indices: frozenset[str] = frozenset()
    sized_by_values: frozenset[str] = frozenset()
    # Files that the model refers to by relative path, and the bytes that it needs of each.
    external_data: Mapping[str, int] = field(default_factory=dict)
    # The bytes that it needs of its second file.
    config_bytes: int = 0
    # The input shapes are only defaults, which `--shape` or the given inputs may replace, as in Caffe.
    shapes_are_defaults: bool = False
    # Only the runtime can read the signature, so it is empty here.
    opaque: bool = False
    # The range that the file declares for each free size. In a model that has these, a dimension with another name is
    # a formula of them, such as `2 * s0`.
    size_ranges: Mapping[str, Range] = field(default_factory=dict)
    # The value that each of the inputs' named dimensions had when the model was traced.
    traced_sizes: Mapping[str, int] = field(default_factory=dict)
    # The outputs whose names the exporter made up. They say nothing of which output of a conversion is which.
    invented_names: frozenset[str] = frozenset()
    # The sketch is an export's, which may fit fewer sizes than its original does.
    may_be_frozen: bool = False
    # Set by `with_open_shapes`.
    default_shapes: Mapping[str, tuple[Dimension, ...]] = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return [info.name for info in self.signature.inputs]

    def with_open_shapes(self) -> "ModelInfo":
        """A copy in which shapes that are only defaults have moved to `default_shapes`, and so bind nothing."""
        if not self.shapes_are_defaults:
            return self

        def opened(info: TensorInfo) -> TensorInfo:
            return replace(info, shape=info.shape and (None,) * len(info.shape))

        inputs, outputs = self.signature.inputs, self.signature.outputs
        return replace(
            self,
            signature=Signature(tuple(map(opened, inputs)), tuple(map(opened, outputs))),
            inner={name: opened(info) for name, info in self.inner.items()},
            default_shapes={info.name: info.shape for info in inputs if info.shape},
        )


class Format(NamedTuple):
    """One kind of model file: how it is recognised, read, and checked by default."""

    name: str
    title: str
    # Runtimes go by suffix, so a staged model gets the first.
    suffixes: tuple[str, ...]
    # Takes the model and its second file. Any exception means that the file is not of this format.
    read: Callable[[Path, Path | None], ModelInfo]
    # The default reference is the first of these that is installed.
    references: tuple[str, ...]
    # The second file's suffix. Such a file beside the model is found without `--config`.
    config_suffix: str | None = None
    # Whether `read` is strict enough to recognise a file that has no telling suffix.
    by_content: bool = True
    # Gives a model's layers in order, for a diagnosis that has its runtime return their outputs.
    layers: Callable[[Path], list[Layer]] | None = None

    @property
    def is_pytorch(self) -> bool:
        return self.name in ("pt2", "module")

    @property
    def usual_layout(self) -> str:
        return "NHWC" if self.name in ("tflite", "circle", "tensorflow", "magicmind") else "NCHW"
