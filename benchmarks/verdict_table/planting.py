"""Four faults that converters really make, each put into a model at one node that a seed chooses.

They are a dropped bias, a wrong pad, swapped axes and a wrong scale, each checked against the unedited file on one
target. One counts if it moves the answer on real inputs by 1% at f32, or else by 5%, beyond three times the file's own
error.
"""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from trained import Trained

from verdict_table.direct import distance, plain_answers, remembered

# A fault counts if it takes the answer this far from the f32 model's, as l2_rel on the model's examples, beyond
# three times the distance of the file without it.
MARGINS = {"f32": 0.01, "f16": 0.05, "int8": 0.05}
_TRIES = 8
_WRONG_SCALE = 1.5
_PRODUCTS = {"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"}
_BIAS_PLACES = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "LayerNormalization": 2, "BatchNormalization": 2}
# The name of a place in a model, and the edit that puts a fault there.
Sites: TypeAlias = Iterator[tuple[str, Callable[[], None]]]


class _Graph:
    """A model's nodes and stored tensors, with those of its subgraphs."""

    def __init__(self, model: ModelProto) -> None:
        graphs = list(_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        self.tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.tensors |= {node.output[0]: node.attribute[0].t for node in self.nodes if node.op_type == "Constant"}
        self._makers = {node.output[0]: node for node in self.nodes}

    def stored(self, node: NodeProto, place: int) -> TensorProto | None:
        """The weights behind a node's input, if there are any."""
        name = node.input[place] if place < len(node.input) else ""
        maker = self._makers.get(name)
        if maker and maker.op_type in ("Cast", "DequantizeLinear", "Identity", "Reshape"):
            return self.stored(maker, 0)
        tensor = self.tensors.get(name)
        return tensor if tensor and math.prod(tensor.dims) > 1 and tensor.data_type != TensorProto.INT64 else None

    def weights(self) -> Iterator[tuple[NodeProto, TensorProto]]:
        return ((node, found) for node in self.nodes if node.op_type in _PRODUCTS and (found := self.stored(node, 1)))


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.type == AttributeProto.GRAPH:
            yield from _graphs(attribute.g)


def _attribute(node: NodeProto, name: str) -> AttributeProto | None:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def _rewrite(tensor: TensorProto, change: Callable[[np.ndarray], np.ndarray]) -> None:
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.array(change(array), array.dtype, order="C"), tensor.name))


def _assign(field: Any, values: list[Any]) -> None:
    field[:] = values


def _dropped_bias(graph: _Graph) -> Sites:
    for node in graph.nodes:
        place = 1 if node.op_type == "Add" else _BIAS_PLACES.get(node.op_type)
        if place and (bias := graph.stored(node, place) or (node.op_type == "Add" and graph.stored(node, 0))):
            yield node.output[0], partial(_rewrite, bias, np.zeros_like)
        if base := _attribute(node, "base_values"):
            yield node.output[0], partial(_assign, base.floats, [0] * len(base.floats))


def _wrong_pad(graph: _Graph) -> Sites:
    """All the padding goes before the data, which keeps the shape."""
    for node in graph.nodes:
        if (pads := _attribute(node, "pads")) and node.op_type != "Pad":
            before, after = np.reshape(pads.ints, (2, -1))
            if after.any():
                yield node.output[0], partial(_assign, pads.ints, [*map(int, before + after), *[0] * len(after)])


def _swapped_axes(graph: _Graph) -> Sites:
    """A square kernel or matrix is transposed. Trees get two columns of their input in each other's place."""
    for node, weights in graph.weights():
        if len(weights.dims) in (2, 4) and weights.dims[-1] == weights.dims[-2] > 1:
            yield node.output[0], partial(_rewrite, weights, lambda array: array.swapaxes(-1, -2))
    for node in graph.nodes:
        if columns := _attribute(node, "nodes_featureids"):
            for one in range(1, max(columns.ints)):
                swapped = [{one: one + 1, one + 1: one}.get(column, column) for column in columns.ints]
                yield f"columns {one} and {one + 1}", partial(_assign, columns.ints, swapped)


def _wrong_scale(graph: _Graph) -> Sites:
    """One layer's weights or their quantiser's scale, or one tree's leaves."""
    for node, weights in graph.weights():
        if weights.name.endswith("_quantized"):
            weights = graph.tensors[weights.name.removesuffix("_quantized") + "_scale"]
        yield node.output[0], partial(_rewrite, weights, lambda array: array * _WRONG_SCALE)
    for node in graph.nodes:
        if leaves := _attribute(node, "class_weights"):
            trees = np.array(_attribute(node, "class_treeids").ints)
            for tree in np.unique(trees):
                scaled = np.where(trees == tree, _WRONG_SCALE, 1) * np.array(leaves.floats)
                yield f"tree {tree}", partial(_assign, leaves.floats, scaled.tolist())


FAULTS = {
    "dropped bias": _dropped_bias,
    "wrong pad": _wrong_pad,
    "swapped axes": _swapped_axes,
    "wrong scale": _wrong_scale,
}


def planted(path: Path, fault: str, site: str) -> ModelProto:
    model = onnx.load(path)
    dict(FAULTS[fault](_Graph(model)))[site]()
    return model


def choose_site(model: Trained, precision: str, fault: str, seed: int) -> dict[str, Any] | None:
    """The first site, in the seed's order, at which the fault counts. None if the first few have none.

    A fault that changes a shape or loses a value is passed over: anything would find it.
    """

    def search() -> dict[str, Any] | None:
        path, feeds = model.file(precision), model.examples()
        sites = list(dict(FAULTS[fault](_Graph(onnx.load(path)))))
        if not sites:
            return None
        random.Random(f"{seed} {model.name} {precision} {fault}").shuffle(sites)
        truth = plain_answers(model.f32(), feeds)
        least = MARGINS[precision] + 3 * distance(plain_answers(path, feeds), truth)
        for site in islice(sites, _TRIES if math.isfinite(least) else 0):
            try:
                moved = distance(plain_answers(planted(path, fault, site).SerializeToString(), feeds), truth)
            except Exception:  # ONNX Runtime's have no closer base. It refuses a pool's pad as large as its kernel.
                continue
            if least <= moved < math.inf:
                return {"site": site, "moved": moved}
        return None

    return remembered(f"{model.name}.{precision}.{fault}.{seed}", search)
