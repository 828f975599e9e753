"""Random operators, and a model in which they give the same noise on every runtime.

Noise comes from a table in the model, repeated to fill the shape that the operator gives, which may depend on data.
The operator stays for that shape, so a runtime that lacks it still refuses the model.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from normcheck.formats.onnx.proto import SHAPE_ONLY, graphs_in, inferred_types

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_WITH_BODIES = {"If", "Loop", "Scan", "SequenceMap"}
# A prime, so that no row of a tensor repeats another.
_TABLE = 16381
# Slice takes its end from a tensor since opset 10, and CumSum came with 11.
_LEAST_OPSET = 11


def random_operators(model: ModelProto) -> tuple[str, ...]:
    """Each random node, as its operator and its name."""
    return tuple(f"{node.op_type} {node.name or node.output[0]!r}" for _, node in _random_nodes(model))


def random_tensors(model: ModelProto) -> frozenset[str]:
    """The tensors of the main graph that depend on random numbers."""
    drawing = list(_random_nodes(model))
    sources = {name for _, node in drawing for name in node.output}
    functions = {owner.name for owner, _ in drawing if isinstance(owner, FunctionProto)}
    found: set[str] = set()
    for node in model.graph.node if sources else ():
        bodies = list(graphs_in([node])) if node.op_type in _WITH_BODIES else []
        nodes = [node, *(inner for body in bodies for inner in body.node)]
        used = {name for one in nodes for name in one.input} | {value.name for body in bodies for value in body.output}
        draws = any(one.op_type in functions or _is_source(one, sources) for one in nodes)
        if draws or (node.op_type not in SHAPE_ONLY and found & used):
            found.update(filter(None, node.output))
    return frozenset(found)


def can_fix_noise(model: ModelProto) -> bool:
    return _opset(model) >= _LEAST_OPSET


def fix_noise(model: ModelProto) -> None:
    """Make every random operator's result depend on its shape alone."""
    # By name, since converters keep those more often than the order.
    found = sorted(_random_nodes(model), key=lambda pair: pair[1].name)
    types = inferred_types(model) if any(node.input for _, node in found) else {}
    for seed, (owner, node) in enumerate(found):
        added = _Rewrite(node, seed, _opset(model), types).nodes
        place = next(place for place, other in enumerate(owner.node) if other.output == node.output)
        for step, new in enumerate(added, 1):
            owner.node.insert(place + step, new)


def _opset(model: ModelProto) -> int:
    return max((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), default=0)


def _is_source(node: NodeProto, sources: set[str]) -> bool:
    return node.op_type in (*RANDOM_OPERATORS, "Dropout") and not sources.isdisjoint(node.output)


def _random_nodes(model: ModelProto) -> Iterator[tuple[GraphProto | FunctionProto, NodeProto]]:
    tops: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    owners = [*tops, *(graphs_in(node for top in tops for node in top.node if node.op_type in _WITH_BODIES))]
    for owner in owners:
        for node in owner.node:
            operator = node.op_type
            is_random = operator in RANDOM_OPERATORS or (operator == "Dropout" and _trains(node, owners))
            if is_random and node.output and node.domain in ("", "ai.onnx"):
                yield owner, node


def _trains(dropout: NodeProto, owners: Sequence[GraphProto | FunctionProto]) -> bool:
    """Whether a Dropout's training mode is a constant that is true, and its ratio is not a constant 0."""
    if len(dropout.input) < 3 or not dropout.input[2]:
        return False
    ratios, modes = (_are_set(name, owners) for name in dropout.input[1:3])
    return any(modes) and all(ratios)


def _are_set(name: str, owners: Sequence[GraphProto | FunctionProto]) -> list[bool]:
    """For each constant of this name, whether it is other than 0."""
    tensors = [
        one for owner in owners if isinstance(owner, GraphProto) for one in owner.initializer if one.name == name
    ]
    tensors += [
        node.attribute[0].t
        for owner in owners
        for node in owner.node
        if node.op_type == "Constant" and node.attribute and name in node.output
    ]
    values = ([*one.raw_data, *one.int32_data, *one.float_data, *one.double_data] for one in tensors)
    return [any(held) for held in values if held]


class _Rewrite:
    """Renames a random node's outputs, and holds the nodes that make them instead."""

    def __init__(self, node: NodeProto, seed: int, opset: int, types: dict[str, str]) -> None:
        self.nodes: list[NodeProto] = []
        self._result, self._opset = node.output[0], opset
        self._random = np.random.default_rng(seed)
        # Inside a function, an attribute may only refer to its caller's.
        own = {one.name: helper.get_attribute_value(one) for one in node.attribute if not one.ref_attr_name}
        like = types.get(node.input[0]) if node.input else None
        usual = helper.np_dtype_to_tensor_dtype(np.dtype(like or "float32"))
        dtype = own.get("dtype", TensorProto.INT32 if node.op_type == "Multinomial" else usual)
        mask = node.output[1] if len(node.output) > 1 else ""
        node.output[:] = [f"{self._result}/unused"]
        self._shape = self._add("Shape", node.output[0])
        if node.op_type.startswith("RandomNormal"):
            values = self._filled(self._random.normal(own.get("mean", 0), own.get("scale", 1), _TABLE))
        elif node.op_type.startswith("RandomUniform"):
            values = self._filled(self._random.uniform(own.get("low", 0), own.get("high", 1), _TABLE))
        elif node.op_type == "Bernoulli":
            values = self._add("Less", self._uniform(), self._float(node.input[0]))
        elif node.op_type == "Multinomial":
            values = self._multinomial(node.input[0])
        else:
            values = self._dropout(node, mask)
        self.nodes.append(helper.make_node("Cast", [values], [self._result], to=dtype))

    def _filled(self, values: Any) -> str:
        one = self._constant([1])
        count = self._add("Reshape", self._add("ReduceProd", self._shape, keepdims=0), one)
        repeats = self._add("Add", self._add("Div", count, self._constant([_TABLE])), one)
        tiled = self._add("Tile", self._constant(values, np.float32), repeats)
        return self._add("Reshape", self._add("Slice", tiled, self._constant([0]), count), self._shape)

    def _uniform(self) -> str:
        return self._filled(self._random.uniform(0, 1, _TABLE))

    def _multinomial(self, logits: str) -> str:
        """Each draw's class is the number of cumulated probabilities below it."""
        cumulated = self._add("CumSum", self._add("Softmax", self._float(logits), axis=1), self._constant(1))
        bounds = self._add("Reshape", cumulated, self._constant([0, 1, -1]))
        # Short of 1, which the last sum may miss by rounding.
        draws = self._add("Reshape", self._filled(self._random.uniform(0, 0.999, _TABLE)), self._constant([0, -1, 1]))
        below = self._float(self._add("Less", bounds, draws))
        if self._opset < 13:
            return self._add("ReduceSum", below, axes=[2], keepdims=0)
        return self._add("ReduceSum", below, self._constant([2]), keepdims=0)

    def _dropout(self, node: NodeProto, mask: str) -> str:
        ratio = self._float(node.input[1]) if node.input[1] else self._constant(0.5, np.float32)
        kept = self._add("GreaterOrEqual", self._uniform(), ratio)
        if mask:
            self.nodes.append(helper.make_node("Identity", [kept], [mask]))
        share = self._add("Sub", self._constant(1, np.float32), ratio)
        return self._add("Div", self._add("Mul", self._float(node.input[0]), self._float(kept)), share)

    def _float(self, name: str) -> str:
        return self._add("Cast", name, to=TensorProto.FLOAT)

    def _constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def _add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self._result}/noise_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output
