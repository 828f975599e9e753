"""The values of small tensors, for the operators that compute shapes and conditions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from normcheck.formats.sketch import Known, Step
from normcheck.signature import Array

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Equal": np.equal, "Exp": np.exp,
    "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "IsInf": np.isinf,
    "IsNaN": np.isnan, "Less": np.less, "LessOrEqual": np.less_equal, "Log": np.log, "MatMul": np.matmul,
    "Mod": np.mod, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not, "Or": np.logical_or,
    "Pow": np.power, "Range": np.arange, "Reciprocal": np.reciprocal, "Round": np.round, "Sign": np.sign,
    "Sqrt": np.sqrt, "Sub": np.subtract, "Tanh": np.tanh, "Tile": np.tile, "Where": np.where, "Xor": np.logical_xor,
    "Div": np.divide,  # the cast to an integer type then rounds towards 0, as ONNX does
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceMax": np.max, "ReduceMean": np.mean, "ReduceMin": np.min, "ReduceProd": np.prod, "ReduceSum": np.sum,
    "ReduceL1": lambda x, axes: np.sum(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(np.sum(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: np.sum(x * x, axes),
}  # fmt: skip
# The values stay as they are, and in their order.
KEEPERS = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def fold(step: Step, inputs: Sequence[Known], result: Known) -> Array | None:
    """The value of a step's first output, whose type and shape are known. None if it cannot be told."""
    with np.errstate(all="ignore"):
        value = _value(step, inputs, result.shape)
        if value is None:
            return None
        shape: Any = result.shape
        return np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(result.dtype)).reshape(shape)


def _value(step: Step, inputs: Sequence[Known], shape: Any) -> Any:
    operator, attributes = step.operator, step.attributes
    if operator in ("Shape", "Size"):
        whole: Any = inputs[0].shape
        sizes = None if whole is None else whole[attributes.get("start") : attributes.get("end")]
        return None if sizes is None or None in sizes else sizes if operator == "Shape" else np.prod(sizes)
    values: list[Any] = [one.value for one in inputs]
    if operator in KEEPERS:
        return values[0]
    if any(name and value is None for name, value in zip(step.inputs, values, strict=True)):
        return None
    if operator in _ELEMENTWISE:
        return _ELEMENTWISE[operator](*values)
    if operator in _REDUCTIONS:
        axes = attributes.get("axes", values[1] if len(values) > 1 else None)
        return _REDUCTIONS[operator](values[0], None if axes is None or not len(axes) else tuple(axes))
    match operator:
        case "Concat":
            return np.concatenate(values, attributes["axis"])
        case "ConstantOfShape":
            return np.full(shape, attributes["value"].value.item() if "value" in attributes else 0)
        case "Expand":
            return np.broadcast_to(values[0], shape)
        case "Gather":
            return np.take(values[0], values[1], attributes.get("axis", 0))
        case "Transpose":
            return np.transpose(values[0], attributes.get("perm"))
        case "Slice":
            return _slice(*(values if len(values) > 1 else [*values, *map(attributes.get, ("starts", "ends", "axes"))]))
    return None


def _slice(value: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    where = [slice(None)] * value.ndim
    for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
        where[place if axes is None else axes[place]] = slice(start, end, None if steps is None else steps[place])
    return value[tuple(where)]
