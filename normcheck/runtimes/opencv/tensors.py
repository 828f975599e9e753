"""Where OpenCV keeps a file's tensors. It names layers, not tensors, and holds every image channels first."""

from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from normcheck.runtimes.opencv import dumps
from normcheck.runtimes.prototext import TextMessage

_DROPPED = {"Identity", "Dropout", "PlaceholderWithDefault"}
# OpenCV computes these in the layer before them, under that layer's name.
_ABSORBED = {"BiasAdd", "Add", "BatchToSpaceND"}
_ABSORBING = {"Conv2D", "Conv2DBackpropInput", "Conv3D", "DepthwiseConv2dNative", "MatMul"}
# Old graphs leave `data_format` out.
_SPATIAL = _ABSORBING - {"MatMul"} | {"AvgPool", "MaxPool", "LRN", "ResizeBilinear", "ResizeNearestNeighbor"}


class TensorMap:
    """The plain map from a file's tensors to OpenCV's layers, for ONNX, Darknet and Torch7.

    Layers carry their tensors' names, and axes keep their order.
    """

    def locate(self, name: str, layers: Collection[str]) -> tuple[str, int]:
        """The layer that gives this tensor, and which of its outputs it is."""
        return name, 0

    def moves_channels(self, name: str, rank: int) -> bool:
        """Whether the file has this tensor's channels last, and OpenCV has them first."""
        return False


class CaffeMap(TensorMap):
    """The map for Caffe, where a name may be a blob's or a layer's.

    A blob's name means its last value, after any layers that work in place. It wins over a layer's name.
    """

    def __init__(self, prototxt: Path) -> None:
        by_layer: dict[str, tuple[str, int]] = {}
        by_blob: dict[str, tuple[str, int]] = {}
        seen: Counter[str] = Counter()
        for layer in TextMessage.read(prototxt).messages("layer", "layers"):
            name, tops = layer.value("name"), layer.values("top")
            own = f"{name}_{seen[name]}" if seen[name] else name
            seen[name] += 1
            # OpenCV names a convolution after its top.
            convolution = layer.value("type").lower() == "convolution"
            places = [(top, 0) if convolution else (own, port) for port, top in enumerate(tops)]
            by_blob.update(zip(tops, places, strict=True))
            if places:
                by_layer[name] = places[0]
        self._places = by_layer | by_blob

    def locate(self, name: str, layers: Collection[str]) -> tuple[str, int]:
        return self._places[name]


class TensorFlowMap(TensorMap):
    def __init__(self, graph: Path) -> None:
        nodes = TextMessage.read(graph).messages("node")
        self._ops = {node.value("name"): node.value("op") for node in nodes}
        self._inputs = {
            node.value("name"): [source.partition(":") for source in node.values("input") if source[0] != "^"]
            for node in nodes
        }
        self._readers: dict[str, list[str]] = {}
        for name, inputs in self._inputs.items():
            for source, _, _ in inputs:
                self._readers.setdefault(source, []).append(name)
        self._stated = {
            node.value("name"): entry.message("value").value("s")
            for node in nodes
            for entry in node.messages("attr")
            if entry.value("key") == "data_format"
        }
        self._channels_last: dict[str, bool] = {}

    def locate(self, name: str, layers: Collection[str]) -> tuple[str, int]:
        if self._ops.get(name) in _ABSORBING and (reader := self._absorbed_reader(name, layers)):
            raise LookupError(f"OpenCV computes {name!r} and {reader!r} in one step; ask for the latter")
        port = ""
        while name not in layers and self._ops.get(name) in _DROPPED | _ABSORBED:
            source, _, port = self._inputs[name][0]
            if self._ops[name] == "Add" and self._ops.get(source) not in _ABSORBING:
                break
            name = source
        return (f"{name}/nchw" if f"{name}/nchw" in layers else name), int(port or 0)

    def _absorbed_reader(self, name: str, layers: Collection[str]) -> str | None:
        return next((r for r in self._readers.get(name, []) if r not in layers and self._ops[r] in _ABSORBED), None)

    def moves_channels(self, name: str, rank: int) -> bool:
        if name not in self._channels_last:
            self._channels_last[name] = self._made_channels_last(name)
        return rank in (4, 5) and self._channels_last[name]

    def _own_layout(self, name: str) -> bool | None:
        if name in self._stated:
            return self._stated[name] in ("NHWC", "NDHWC", "channels_last")
        return True if self._ops[name] in _SPATIAL else None

    def _made_channels_last(self, name: str) -> bool:
        """Whether a tensor is made with its channels last, as the nearest node before it says.

        OpenCV takes a transpose only as a change between the two layouts.
        """
        flipped = False
        while (last := self._own_layout(name)) is None:
            op = self._ops[name]
            computed = [source for source, _, _ in self._inputs[name] if self._is_computed(source)]
            if op in ("Reshape", "DetectionOutput", "PriorBox") or not computed:
                last = op == "Reshape" or (op == "Placeholder" and self._read_channels_last(name))
                break
            name, flipped = computed[0], flipped ^ (op == "Transpose")
        return last ^ flipped

    def _is_computed(self, name: str) -> bool:
        while self._ops.get(name) == "Identity":
            name = self._inputs[name][0][0]
        return self._ops.get(name, "Const") != "Const"

    def _read_channels_last(self, name: str) -> bool:
        """Whether a tensor is read with its channels last, as the nearest node after it says.

        If none does, OpenCV leaves the axes alone.
        """
        waiting, seen = [name], {name}
        for node in waiting:
            if (last := self._own_layout(node)) is not None:
                return last
            readers = [reader for reader in self._readers.get(node, []) if reader not in seen]
            waiting += readers
            seen.update(readers)
        return False


class TfLiteMap(TensorMap):
    """The map for TFLite, whose pictures have their channels last.

    OpenCV moves the channels of every tensor of four axes, except from where a reshape made it until the next
    convolution.
    """

    def __init__(self, net: Any, shapes: dict[str, list[int]]) -> None:
        """Find the tensors whose channels are moved. `net` is a copy of the net, which this uses up."""
        fed = [[shape[0], shape[3], *shape[1:3]] if len(shape) == 4 else shape for shape in shapes.values()]
        ids, taken, given = net.getLayersShapes(fed)
        layers = [(net.getLayer(int(n)), ins, outs) for n, ins, outs in zip(ids, taken, given, strict=True) if n]
        self._unmoved = {layer.name for layer, ins, outs in layers if len(ins) and len(ins[0]) != len(outs[0]) == 4}
        if self._unmoved:
            for name, shape in zip(shapes, fed, strict=True):
                net.setInput(blob(np.zeros(shape, np.float32)), name)
            sources = dumps.sources(net)
            for layer, _, _ in layers:
                if not layer.name.endswith("/permute_input") and self._unmoved.intersection(sources[layer.name]):
                    self._unmoved.add(layer.name)

    def locate(self, name: str, layers: Collection[str]) -> tuple[str, int]:
        # An operator's own activation is a second layer.
        return (f"{name}/activ" if f"{name}/activ" in layers else name), 0

    def moves_channels(self, name: str, rank: int) -> bool:
        return rank == 4 and name not in self._unmoved


def blob(array: Any) -> Any:
    """An array as OpenCV must get it. It would read a plain array of three axes as an image with channels."""
    return np.ascontiguousarray(array).view(_blob_type())


@cache
def _blob_type() -> type[Any]:
    """An array type that stands in for `cv2.Mat`, which a build without OpenCV's Python loader lacks."""
    import cv2

    kind = type("Blob", (np.ndarray,), {"wrap_channels": False})
    cv2._registerMatType(kind)
    return kind
