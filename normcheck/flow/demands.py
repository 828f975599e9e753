"""What operators demand of their inputs' sizes.

ONNX's shape inference lets many sizes through that runtimes refuse, and does not say by how much the others are off.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from normcheck.formats.sketch import Known, Step


class Demand(NamedTuple):
    """A size that must be equal to another, at least as large, or a multiple of it. None is a size not known."""

    relation: Literal["equal", "least", "multiple"]
    got: Any
    wanted: Any
    # The number of the step's demands that come before it.
    order: int = 0

    def is_broken(self) -> bool:
        if self.got is None or self.wanted is None:
            return False
        if self.relation == "multiple":
            return bool(self.wanted and self.got % self.wanted)
        return bool(self.got < self.wanted if self.relation == "least" else self.got != self.wanted)


_Demands = Iterator[Demand]
# Each rule takes the step, and its inputs' shapes and values. It may fail on any that is not known.
_Rule = Callable[[Step, list[Any], list[Any]], _Demands]


def broken_demand(step: Step, inputs: Sequence[Known]) -> Demand | None:
    rule = _RULES.get(step.operator)
    if rule is None:
        return None
    padded = [*inputs, *[Known()] * 8]
    try:
        demands = rule(step, [one.shape for one in padded], [one.value for one in padded])
        broken = ((order, demand) for order, demand in enumerate(demands) if demand.is_broken())
        return next((Demand(one.relation, int(one.got), int(one.wanted), order) for order, one in broken), None)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None


def _broadcast(shapes: Sequence[Any]) -> _Demands:
    known = [shape for shape in shapes if shape]
    for axis in range(-max(map(len, known), default=0), 0):
        sizes = [shape[axis] for shape in known if len(shape) >= -axis and shape[axis] not in (1, None)]
        yield Demand("equal", sizes[0] if sizes else None, next((size for size in sizes if size != sizes[0]), None))


def _elementwise(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    # Before opset 7, an attribute said which axes meet.
    return _broadcast([] if "broadcast" in step.attributes else shapes)


def _window(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    x, weights, attributes = shapes[0], shapes[3 if step.operator == "QLinearConv" else 1], step.attributes
    if weights:
        yield Demand("equal", x[1], weights[1] * attributes.get("group", 1))
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        return
    kernel = attributes.get("kernel_shape") or weights[2:]
    pads, dilations = attributes.get("pads", [0] * 2 * len(kernel)), attributes.get("dilations", [1] * len(kernel))
    for axis, taps in enumerate(kernel):
        yield Demand("least", x[2 + axis], (taps - 1) * dilations[axis] + 1 - pads[axis] - pads[len(kernel) + axis])


def _matmul(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    a, b = shapes[0], shapes[3 if step.operator == "QLinearMatMul" else 1]
    across = -1 if step.attributes.get("transB") or len(b) == 1 else -2
    yield Demand("equal", a[-2 if step.attributes.get("transA") else -1], b[across])
    yield from _broadcast([a[:-2], b[:-2]])


def _concat(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    first, *others = (shape for shape in shapes if shape and 0 not in shape)
    along = step.attributes["axis"] % len(first)
    return (Demand("equal", first[axis], one[axis]) for one in others for axis in range(len(first)) if axis != along)


def _reshape(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    copies = not step.attributes.get("allowzero")
    sizes = [shapes[0][axis] if size == 0 and copies else size for axis, size in enumerate(values[1].tolist())]
    yield Demand("multiple" if -1 in sizes else "equal", math.prod(shapes[0]), abs(math.prod(sizes)))


def _squeeze(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    return (Demand("equal", shapes[0][axis], 1) for axis in step.attributes.get("axes", values[1]))


def _split(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    size = shapes[0][step.attributes.get("axis", 0)]
    if "split" in step.attributes or any(step.inputs[1:]):
        yield Demand("equal", size, sum(step.attributes.get("split", values[1])))
    else:
        yield Demand("least" if "num_outputs" in step.attributes else "multiple", size, len(step.outputs))


def _gather(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    size = shapes[0][step.attributes.get("axis", 0)]
    yield Demand("least", size, max(int(values[1].max()) + 1, -int(values[1].min())))


def _pad(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    if step.attributes.get("mode") == b"reflect":
        pads = step.attributes.get("pads", values[1])
        for place, axis in enumerate(range(len(shapes[0])) if values[3] is None else values[3]):
            if widest := max(pads[place], pads[len(pads) // 2 + place]):
                yield Demand("least", shapes[0][axis], widest + 1)


def _recurrent(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    batch = 0 if step.attributes.get("layout") else 1
    yield Demand("equal", shapes[0][2], shapes[1] and shapes[1][2])
    yield Demand("equal", shapes[0][batch], shapes[4] and shapes[4][0])
    yield from (Demand("equal", shapes[0][batch], state[batch]) for state in shapes[5:7] if state)


def _group_query_attention(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    (batch, new, _), past = shapes[0], shapes[3][2] if shapes[3] else 0
    yield Demand("equal", batch, shapes[3] and shapes[3][0])
    if past and new > 1:  # ONNX Runtime continues a prompt for only one sequence at a time
        yield Demand("equal", batch, 1)
    if values[6].item() != past:  # which is right for a buffer that the new tokens are written into
        yield Demand("equal", values[6].item(), past + new)


def _attention(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    if step.domain:  # ONNX Runtime's own operator of this name takes other inputs
        return
    query, key, value, mask, past = shapes[:5]
    yield Demand("equal", query[0], key[0])
    yield Demand("equal", key[-2], value[-2])
    yield Demand("equal", mask[-1], key[-2] + (past[-2] if past else 0))
    yield from _broadcast([mask[-2:-1], query[-2:-1]])


def _suppression(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    boxes, scores = shapes[:2]
    yield from (Demand("equal", *pair) for pair in ((boxes[2], 4), (boxes[0], scores[0]), (boxes[1], scores[2])))


def _grid_sample(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    x, grid = shapes[:2]
    yield from (Demand("equal", *pair) for pair in ((grid[0], x[0]), (grid[-1], len(x) - 2)))


def _einsum(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    sizes: dict[str, int] = {}
    for term, shape in zip(step.attributes["equation"].decode().split("->")[0].split(","), shapes, strict=False):
        before, _, after = term.replace(" ", "").partition("...")
        for letter, size in (*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)):
            yield Demand("equal", None if size == 1 else sizes.setdefault(letter, size), size)


def _blocks(step: Step, shapes: list[Any], values: list[Any]) -> _Demands:
    return (Demand("multiple", size, step.attributes["blocksize"]) for size in shapes[0][2:])


def _one(demand: Callable[[Step, list[Any], list[Any]], Demand]) -> _Rule:
    return lambda *arguments: iter([demand(*arguments)])


_BROADCASTING = {
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod",
    "Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor",
}  # fmt: skip
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(_BROADCASTING, _elementwise),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv", "AveragePool", "LpPool", "MaxPool"), _window),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm"), _matmul),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(
        ("BatchNormalization", "InstanceNormalization", "ConvTranspose"),
        _one(lambda step, shapes, values: Demand("equal", shapes[0][1], shapes[1][0])),
    ),
    "Attention": _attention,
    "DepthToSpace": _one(lambda step, shapes, _: Demand("multiple", shapes[0][1], step.attributes["blocksize"] ** 2)),
    "Einsum": _einsum,
    "GridSample": _grid_sample,
    "NonMaxSuppression": _suppression,
    "Concat": _concat,
    "Expand": lambda step, shapes, values: _broadcast([shapes[0], values[1].tolist()]),
    "Gather": _gather,
    "GroupQueryAttention": _group_query_attention,
    "LayerNormalization": lambda step, shapes, values: _broadcast(shapes),
    "Pad": _pad,
    "Reshape": _reshape,
    "SpaceToDepth": _blocks,
    "Split": _split,
    "Squeeze": _squeeze,
    "STFT": _one(lambda step, shapes, values: Demand("least", shapes[0][1], shapes[2][0] if shapes[2] else values[3])),
    "TopK": _one(
        lambda step, shapes, values: Demand(
            "least", shapes[0][step.attributes.get("axis", -1)], step.attributes.get("k") or values[1].item()
        )
    ),
}
