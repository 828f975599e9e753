"""Whether a block's weights are a rounding of the original's, and how many of them that rounding clips.

Swapping a block for the original's also undoes a retraining. That must not pass for a cost of precision.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper

from normcheck.formats.onnx.blocks import CLAMPS, QUANTISER_PAIR, Part
from normcheck.formats.onnx.proto import MOVERS, attribute
from normcheck.signature import Array

# The places of the inputs that may hold quantised weights, by operator.
_WEIGHT_PLACES = {"DequantizeLinear": (0,), "Gather": (0,), "MatMulInteger": (0, 1), "ConvInteger": (1,)}
_WEIGHT_PLACES |= {"MatMulNBits": (1,), "GatherBlockQuantized": (0,), "QAttention": (1,)}
_PLUMBING = {*MOVERS, *QUANTISER_PAIR, *CLAMPS, "Cast", "Constant", "DynamicQuantizeLinear", "Shape"}
_MOST_COMPARED = 2**16
# Rounding to the nearest step leaves 0.29 steps. Methods such as GPTQ, which make up for other errors, leave more.
_MOST_STEPS = 1.0
# A line through fewer weights fits anything.
_FEWEST = 8
# Converters to f16 clamp large constants, some of them at this value.
_LOWEST_CLAMP = 1e4


class WeightCheck(NamedTuple):
    is_rounding: bool
    # The largest share of any weight's values that lie outside its range. None if no weight could be compared.
    clipped: float | None = None


def has_quantised_weights(part: Part) -> bool:
    return any(
        (stored := part.wiring.stored(node.input[place])) is not None
        and _is_coarse(helper.tensor_dtype_to_np_dtype(stored.data_type))
        for node in part.nodes
        for place in _WEIGHT_PLACES.get(node.op_type, ())
    ) or any(node.op_type == "QuantizeLinear" and node.input[0] not in part.wiring.live for node in part.nodes)


def _is_coarse(dtype: np.dtype) -> bool:
    return dtype.itemsize <= 2 and dtype.name not in ("float16", "bfloat16", "bool")


def check_weights(ours: Part, theirs: Part) -> WeightCheck:
    """Compare our version of a block with theirs. What cannot be compared is taken to be a rounding."""
    # SmoothQuant and AWQ scale a layer's input, and its weights the other way, so those are no longer the original's.
    if _scales_its_input(ours) and not _scales_its_input(theirs):
        return WeightCheck(is_rounding=True)
    floats = [value for value in _constants(theirs) if value.dtype.kind == "f"]
    found = list[WeightCheck]()
    for node in ours.nodes:
        for place in _WEIGHT_PLACES.get(node.op_type, ()):
            integers = ours.wiring.constant(node.input[place])
            if integers is not None and _is_coarse(integers.dtype) and "int" in integers.dtype.name:
                found += _best(_fitted(*rows) for one in floats for rows in _rows(node, integers, one))
    # Where a scaling was folded into the weights, the constants are no longer the original's.
    if len(_arithmetic(ours)) == len(_arithmetic(theirs)):
        for value, step in _stored_closely(ours):
            found += _best(_near(value, one, step) for one in floats if one.shape == value.shape)
    shares = [one.clipped for one in found if one.clipped is not None]
    return WeightCheck(all(one.is_rounding for one in found), max(shares, default=None))


def _scales_its_input(part: Part) -> bool:
    return any(node.op_type in ("Div", "Mul") and not part.taps.keys().isdisjoint(node.input) for node in part.nodes)


def _best(checks: Iterator[WeightCheck]) -> list[WeightCheck]:
    """The first check that finds a rounding, or else any that was made."""
    found = []
    for check in checks:
        found = [check]
        if check.is_rounding:
            break
    return found


def _constants(part: Part) -> Iterator[Array]:
    for name in dict.fromkeys(name for node in part.nodes for name in node.input):
        if (value := part.wiring.constant(name)) is not None:
            yield value


def _arithmetic(part: Part) -> list[NodeProto]:
    return [node for node in part.nodes if node.op_type not in _PLUMBING and node.output[0] in part.wiring.live]


def _stored_closely(part: Part) -> Iterator[tuple[Array, Array]]:
    """The constants that are stored in floats or in 32-bit integers, each with the error that this may give."""
    for node in (node for node in part.nodes if node.op_type == "QuantizeLinear"):
        if (weight := part.wiring.constant(node.input[0])) is not None and weight.dtype == np.float32:
            yield weight, np.abs(weight) / 512
    for value in _constants(part):
        if value.dtype == np.float16:
            yield value.astype(np.float32), np.abs(value.astype(np.float32)) / 512 + 2e-7
    for node in (node for node in part.nodes if node.op_type == "DequantizeLinear"):
        integers, scale = map(part.wiring.constant, node.input[:2])
        if integers is not None and scale is not None and integers.dtype == np.int32 and integers.ndim == 1:
            is_saturated = np.abs(integers.astype(np.int64)) >= 2**31 - 1
            yield integers * scale, np.where(is_saturated, np.inf, scale + np.abs(integers * scale) / 512)


def _near(value: Array, original: Array, step: Array) -> WeightCheck:
    with np.errstate(all="ignore"):
        is_clamped = (np.abs(value) >= _LOWEST_CLAMP) & (original / value > 1)
        is_near = (np.abs(value - original) <= step) | (value == original)
    clipped = float(np.mean(is_clamped & ~is_near)) if value.size else None
    return WeightCheck(bool(np.all(is_near | is_clamped)), clipped)


def _rows(node: NodeProto, integers: Array, floats: Array) -> Iterator[tuple[Array, Array]]:
    """Both weights as rows, in each way in which the values of one row may share a scale."""
    if size := attribute(node, "block_size", 0):
        yield from _in_blocks(node, integers, floats, size)
        return
    for turned in (floats, floats.T) if floats.ndim == 2 else (floats,):
        if turned.shape == integers.shape and integers.size >= _FEWEST:
            yield integers.reshape(1, -1), turned.reshape(1, -1)
            for axis, length in enumerate(integers.shape[:2]):
                ours, theirs = (np.moveaxis(one, axis, 0).reshape(length, -1) for one in (integers, turned))
                yield ours, theirs


def _in_blocks(node: NodeProto, integers: Array, floats: Array, size: int) -> Iterator[tuple[Array, Array]]:
    if node.op_type == "MatMulNBits":
        bits = attribute(node, "bits", 4)
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        integers = ((integers[..., None] >> shifts) & (2**bits - 1)).reshape(attribute(node, "N", 1), -1)
        integers, floats = integers[:, : attribute(node, "K", 1)], floats.T
    elif integers.shape == floats.shape:
        axis = attribute(node, "axis", attribute(node, "quantize_axis", 1))
        integers, floats = np.moveaxis(integers, axis, -1), np.moveaxis(floats, axis, -1)
    if integers.shape == floats.shape:
        size = min(size, integers.shape[-1])
        whole = integers.shape[-1] // size * size
        yield integers[..., :whole].reshape(-1, size), floats[..., :whole].reshape(-1, size)


def _fitted(integers: Array, floats: Array) -> WeightCheck:
    """Whether the integers of each row lie on a line through its floats. That holds whatever was folded into it."""
    rows = slice(None, None, math.ceil(integers.size / _MOST_COMPARED))
    columns = slice(None, None, math.ceil(integers.shape[1] / _MOST_COMPARED) | 1)
    steps, values = (one[rows, columns].astype(np.float64) for one in (integers, floats))
    inside = (steps > steps.min()) & (steps < steps.max())
    counts = np.maximum(inside.sum(1, keepdims=True), 1)
    with np.errstate(all="ignore"):
        x, y = (one - np.where(inside, one, 0).sum(1, keepdims=True) / counts for one in (values, steps))
        slopes = np.where(inside, x * y, 0).sum(1, keepdims=True) / np.where(inside, x * x, 0).sum(1, keepdims=True)
        off = np.abs(y - np.nan_to_num(slopes) * x)
    is_rounding = bool(np.sum(off[inside] ** 2) <= _MOST_STEPS**2 * inside.sum())
    return WeightCheck(is_rounding, float(np.mean((off > 1) & ~inside)) if steps.shape[1] >= _FEWEST else None)
