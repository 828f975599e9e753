"""The nodes that add a rounding error to a tensor, and that count the terms of a sum.

With p = x * 2**s, the float32 sum (x + p) - p is x without its last s bits. That needs only Mul, Add and Sub, and
leaves small integers alone. A tensor gets the difference, times a gain.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from normcheck.formats.onnx.simulation import MOST_GROWTH, NAN_FILL, PER_REDUCED_TERM, PER_TERM, TRIAL_BITS, settings

# Infinities and mask values would overflow, so they are seen clipped, and pass unchanged.
_LARGEST = 1e20
_LAST_AXIS = {
    "Attention",
    "Einsum",
    "FusedMatMul",
    "GroupQueryAttention",
    "MatMul",
    "MatMulNBits",
    "MultiHeadAttention",
}
_REDUCTIONS = {
    "AveragePool", "GlobalAveragePool", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean",
    "ReduceSum", "ReduceSumSquare",
}  # fmt: skip
# They reduce over a picture, in float32 on any device.
_PICTURE_NORMS = {"GroupNormalization", "InstanceNormalization"}


class Errors:
    """Makes the nodes for one graph and its subgraphs. They collect until `take` is called."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._graph, self._opset, self._count = graph, opset, 0
        self._nodes: list[ir.Node] = []
        self._constants: dict[float, ir.Value] = {}
        inputs = [NAN_FILL, *(name for precision in TRIAL_BITS for name in settings(precision))]
        self._settings = {name: ir.val(name, ir.DataType.FLOAT, []) for name in inputs}
        graph.inputs.extend(self._settings.values())

    def take(self) -> list[ir.Node]:
        nodes, self._nodes = self._nodes, []
        return nodes

    def fresh_name(self) -> str:
        self._count += 1
        return f"normcheck::{self._count}"

    def rounded(self, x: ir.Value, precision: str, factor: ir.Value | float | None = None) -> ir.Value:
        """`x` with the error of one rounding, or of `factor` roundings."""
        step, (split, gain) = self._step, (self._settings[name] for name in settings(precision))
        if factor is not None:
            gain = step("Mul", gain, factor)
        if self._opset < 11:
            safe = step("Clip", x, min=-_LARGEST, max=_LARGEST)
        else:
            safe = step("Clip", x, -_LARGEST, _LARGEST)
        product = step("Mul", safe, split)
        error = step("Sub", step("Sub", step("Add", safe, product), product), safe)
        return step("Add", x, step("Mul", error, gain))

    def rounded_anew(self, x: ir.Value, precision: str) -> ir.Value:
        """`x`, which that precision holds exactly, with the error of being scaled and then rounded."""
        scaled = self._step("Mul", x, 1.3)
        return self._step("Add", x, self._step("Sub", self.rounded(scaled, precision), scaled))

    def offset(self, x: ir.Value) -> ir.Value:
        """`x` with the error of a float32 kernel that is accurate next to 1, however small its result."""
        step, (split, gain) = self._step, (self._settings[name] for name in settings("f32"))
        return step("Add", x, step("Mul", step("Abs", step("Mul", split, gain)), 2.0**-26))

    def without_nan(self, x: ir.Value) -> ir.Value:
        if self._opset < 9:
            return x
        return self._step("Where", self._step("IsNaN", x), self._settings[NAN_FILL], x)

    def accumulation(self, node: ir.Node, result: ir.Value, precision: str) -> ir.Value | float | None:
        """How many roundings the sums inside a node are worth. None if it has no sum that counts."""
        if node.op_type in ("DFT", "STFT"):  # at most lengths, kernels multiply by sines of large, rounded angles
            return math.sqrt(MOST_GROWTH) if precision == "f32" else None
        reduces = node.op_type in _REDUCTIONS | _PICTURE_NORMS
        if node.op_type in _PICTURE_NORMS and precision != "f32":
            return None
        per_term = (PER_REDUCED_TERM if reduces else PER_TERM)[precision]
        terms = self._terms(node, result) if per_term else None
        if not isinstance(terms, ir.Value):
            return terms and math.sqrt(1 + min(terms * per_term, MOST_GROWTH))
        growth = self._step("Min", self._step("Mul", terms, per_term), MOST_GROWTH)
        return self._step("Sqrt", self._step("Add", growth, 1))

    def _terms(self, node: ir.Node, result: ir.Value) -> ir.Value | int | None:
        """The number of terms in each of a node's sums. It is computed in the graph unless a weight's shape tells."""
        operator, step, size = node.op_type, self._step, self._size
        x, other = [*node.inputs, None, None][:2]
        if x is None:
            return None
        weight = other.const_value.shape.numpy() if other is not None and other.const_value is not None else None
        if operator in ("GRU", "LSTM", "RNN"):
            return node.attributes.get_int("hidden_size")
        if operator == "AveragePool":
            return math.prod(node.attributes.get_ints("kernel_shape", [1]))
        if operator in _REDUCTIONS:
            return step("Div", size(x), size(result))
        if other is None:
            return None
        if operator in ("Conv", "FusedConv"):
            return math.prod(weight[1:]) if weight else step("Div", size(other), self._length(other, 0))
        if operator == "MatMul" and weight:
            return weight[-2 if len(weight) > 1 else 0]
        formulas: dict[str, Callable[[], ir.Value]] = {
            **dict.fromkeys(_LAST_AXIS, lambda: self._length(x, -1)),
            **dict.fromkeys(_PICTURE_NORMS, lambda: step("Div", size(x), size(other))),
            "Gemm": lambda: step("Sqrt", step("Div", step("Mul", size(x), size(other)), size(result))),
            "ConvTranspose": lambda: step(
                "Div", step("Mul", size(x), size(other)), step("Mul", self._length(x, 1), size(result))
            ),
        }
        return formulas[operator]() if operator in formulas else None

    def _size(self, x: ir.Value) -> ir.Value:
        """The number of elements, as a float. It is at least 1, so that one can divide by it."""
        return self._step("Max", self._step("Cast", self._step("Size", x), to=ir.DataType.FLOAT), 1)

    def _length(self, x: ir.Value, axis: int) -> ir.Value:
        sizes = self._step("Cast", self._step("Shape", x), to=ir.DataType.FLOAT)
        place = self._step("Cast", float(axis), to=ir.DataType.INT64)
        return self._step("Max", self._step("Gather", sizes, place), 1)

    def _step(self, operator: str, *inputs: ir.Value | float, **attributes: float) -> ir.Value:
        values = [one if isinstance(one, ir.Value) else self._constant(one) for one in inputs]
        result = ir.Value(name=self.fresh_name())
        self._nodes.append(ir.node(operator, values, attributes, outputs=[result], name=""))
        return result

    def _constant(self, number: float) -> ir.Value:
        if number not in self._constants:
            value = ir.Value(name=self.fresh_name(), const_value=ir.tensor(np.array(number, np.float32)))
            self._graph.register_initializer(value)
            self._constants[number] = value
        return self._constants[number]
