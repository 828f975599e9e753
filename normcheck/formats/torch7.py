"""Torch7 `nn` modules, saved in binary. The file names no layer, so the names are those that OpenCV gives."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from normcheck.errors import InputError
from normcheck.formats.base import Format, ModelInfo
from normcheck.signature import Signature, TensorInfo

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN = range(6)
_ELEMENT_BYTES = {"Byte": 1, "Char": 1, "Short": 2, "Int": 4, "Long": 8, "Float": 4, "Cuda": 4, "Double": 8}
_PACKAGES = {"nn", "cunn", "cudnn", "fbcunn"}
# Any other module keeps its own name.
_LABELS = {
    "BatchNormalization": "BatchNorm", "Linear": "InnerProduct", "LogSoftMax": "Softmax", "MulConstant": "Power",
    "ShaveImage": "Slice", "SoftMax": "Softmax", "SpatialAveragePooling": "Pooling",
    "SpatialBatchNormalization": "BatchNorm", "SpatialConvolution": "Convolution",
    "SpatialConvolutionMM": "Convolution", "SpatialCrossMapLRN": "LRN", "SpatialDilatedConvolution": "Convolution",
    "SpatialFullConvolution": "Deconvolution", "SpatialMaxPooling": "Pooling",
    "SpatialMaxUnpooling": "torchMaxUnpooling", "SpatialReflectionPadding": "Padding",
    "SpatialUpSamplingNearest": "Resize", "SpatialZeroPadding": "Padding", "Sqrt": "Power", "Square": "Power",
    "Tanh": "TanH", "TotalVariation": "Identity", "View": "Reshape",
}  # fmt: skip


@dataclass(eq=False)
class _Object:
    package: str
    kind: str
    fields: dict[Any, Any] = field(default_factory=dict)


def read(path: Path, config: Path | None) -> ModelInfo:
    with path.open("rb") as file:
        root = _Reader(file).value()
    layers = _Layers()
    for module in _modules_in(root):
        layers.add(module, "")
    if not layers.names:
        raise ValueError("it holds no nn module")
    return ModelInfo(
        Signature(
            (TensorInfo("input", "float32", layout="NCHW" if layers.spatial else None),),
            tuple(TensorInfo(name, "float32") for name in layers.unread),
        ),
        inner={name: TensorInfo(name, "float32") for name in layers.names},
    )


class _Reader:
    """A reader of Torch7's binary objects. It skips the numbers, and runs nothing in the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._seen: set[int] = set()

    def value(self) -> Any:
        kind = self._number("<i")
        if kind == _NIL:
            return None
        if kind in (_NUMBER, _BOOLEAN):
            return self._number("<d" if kind == _NUMBER else "<i")
        if kind == _STRING:
            return self._string()
        if kind in (6, 7, 8):
            raise InputError("it holds a Lua function, which only Torch reads. Save the bare module again.")
        if kind not in (_TABLE, _OBJECT):
            raise ValueError("it is not in Torch's binary form")
        # A second mention has only the index. OpenCV, too, takes a module where it first meets it.
        if (index := self._number("<i")) in self._seen:
            return None
        self._seen.add(index)
        return self._table() if kind == _TABLE else self._object()

    def _table(self) -> dict[Any, Any]:
        pairs = ((self.value(), self.value()) for _ in range(self._number("<i")))
        return {key: value for key, value in pairs if not isinstance(key, dict)}

    def _object(self) -> _Object:
        name = self._string()
        package, _, kind = (self._string() if name.startswith("V ") else name).partition(".")
        found = _Object(package, kind)
        if package == "torch" and kind.endswith("Tensor"):
            # Sizes, strides and an offset, then the storage.
            self._skip(16 * self._number("<i") + 8)
            self.value()
        elif package == "torch" and kind.endswith("Storage"):
            self._skip(self._number("<q") * _ELEMENT_BYTES[kind.removesuffix("Storage")])
        else:
            found.fields = self.value() or {}
        return found

    def _string(self) -> str:
        return self._take(self._number("<i")).decode(errors="replace")

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))[0]

    def _take(self, count: int) -> bytes:
        return self._file.read(self._within_file(count))

    def _skip(self, count: int) -> None:
        self._file.seek(self._within_file(count), os.SEEK_CUR)

    def _within_file(self, count: int) -> int:
        if not 0 <= count <= self._size - self._file.tell():
            raise ValueError("it ends too early")
        return count


def _modules_in(value: Any) -> Iterator[_Object]:
    if isinstance(value, _Object) and value.package in _PACKAGES:
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _modules_in(item)


class _Layers:
    """A net's layers, with containers flattened as OpenCV does it, to arrive at its numbers."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.unread: list[str] = []
        self.spatial = False
        self._counter = 0
        self._table_sizes: list[int] = []

    def add(self, module: _Object, source: str) -> str:
        """Add a module's layers, and give the last of them."""
        kind = module.kind
        self.spatial |= kind.startswith("Spatial")
        parts = [part for value in module.fields.values() if isinstance(value, dict) for part in _modules_in(value)]
        if kind in ("Sequential", "Inception", "SpatialLPPooling"):
            for part in parts:
                source = self.add(part, source)
            return source
        if kind == "ConcatTable":
            self._counter += 1
            ends = [self.add(part, source) for part in parts]
            self._table_sizes.append(len(ends))
            return ends[-1]
        if kind in ("JoinTable", "CAddTable"):
            if not self._table_sizes:
                raise InputError(f"its nn.{kind} takes several inputs, and OpenCV reads only nets with one.")
            ends = self.unread[-self._table_sizes.pop() :]
            return self._layer("torchMerge" if kind == "JoinTable" else "torchCAddTable", *ends)
        if kind in ("Concat", "DepthConcat", "Parallel"):
            if kind == "Parallel":
                source = self._layer("torchReshape", self._layer("torchSplit", source))
            ends = [self.add(part, source) for part in parts]
            self._counter += kind == "Concat"
            return self._layer("torchMerge", *ends)
        if kind == "InstanceNormalization":
            return self._layer("BatchNorm", self._layer("MVN", source))
        if kind == "PReLU":
            return self._layer("ChannelsPReLU" if module.fields.get("nOutputPlane") else "ReLU", source)
        if kind in ("Dropout", "SpatialDropout"):
            return self._layer("Identity" if module.fields.get("v2") else "Power", source)
        return self._layer(_LABELS.get(kind, kind), source)

    def _layer(self, label: str, *sources: str) -> str:
        self._counter += 1
        self.names.append(name := f"l{self._counter}_{label}")
        self.unread = [*(other for other in self.unread if other not in sources), name]
        return name


FORMAT = Format("torch7", "Torch7", (".t7", ".net"), read, ("opencv:cpu,optimize=false",), by_content=False)
