"""Values for inputs that are an operator's parameters: shapes, scales, axes, counts and the like."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

from normcheck.flow.uses import Use
from normcheck.formats.sketch import Known, Sizes

_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"


def parameter(
    use: Use, count: int, shape_of: Callable[[str], Sizes | None], stated: Mapping[str, Known]
) -> list[float]:
    """The `count` values of a parameter. Empty if the use is none, or if a size that they depend on is not known.

    `stated` is what the file says of tensors. The values bring about the shape that it states for the step's output.
    """
    try:
        values = _values(use, count, [*map(shape_of, use.step.inputs), *[None] * 8], stated)
        return [float(value) for value in values] if len(values) == count else []
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return []


def _values(use: Use, count: int, shapes: list[Any], stated: Mapping[str, Known]) -> Sequence[Any]:
    step, x = use.step, shapes[0]
    attributes = step.attributes
    declared: Any = stated.get(step.outputs[0], Known()).shape

    def resulting(usual: Sequence[int]) -> list[int]:
        own = declared[-len(usual) :] if declared and len(declared) >= len(usual) else [None] * len(usual)
        return [size or other for size, other in zip(own, usual, strict=True)]

    match step.operator, use.position:
        case ("Resize", _) | ("Upsample", 1) if use.position:
            if use.position == 1 and len(step.inputs) > 2:  # the region of interest
                return [0] * (count // 2) + [1] * (count // 2)
            axes = attributes.get("axes", range(len(x)))
            sizes = resulting([size * (2 if axis >= min(2, len(x) - 1) else 1) for axis, size in enumerate(x)])
            return [sizes[axis] if use.position == 3 else sizes[axis] / x[axis] for axis in axes]
        case "Reshape", 1:
            return _reshaped(x, declared if declared and len(declared) == count else [None] * count)
        case "Expand", 1:
            return resulting([3 if size == 1 else size for size in [*[1] * count, *x][-count:]])
        case "Tile", 1:
            return [size // own for size, own in zip(resulting([2 * size for size in x]), x, strict=True)]
        case "ConstantOfShape", 0:
            return resulting(range(2, 2 + count))
        case "TopK", 1:
            return [resulting([min(size, max(2, size // 2), 5) for size in x])[attributes.get("axis", -1)]]
        case "Pad", 1 if count == 2 * len(x):
            added = [size - own for size, own in zip(resulting([n + 2 * (n > 1) for n in x]), x, strict=True)]
            return [size // 2 for size in added] + [size - size // 2 for size in added]
        case "Split", 1:
            axis = attributes.get("axis", 0)
            size, shown = x[axis], [(stated.get(name, Known()).shape or x)[axis] for name in step.outputs]
            if None not in shown and sum(shown) == size:
                return shown
            return [size // count] * (count - 1) + [size - size // count * (count - 1)]
        case "Squeeze", 1:
            choices = list(combinations([axis for axis, size in enumerate(x) if size == 1][:8], count))
            fitting = (axes for axes in choices if tuple(n for at, n in enumerate(x) if at not in axes) == declared)
            return next(fitting, choices[0])
        case "Unsqueeze", 1:
            ones = [axis for axis, size in enumerate(declared or ()) if size == 1]
            return ones[:count] if len(ones) >= count else range(count)
        case operator, 1 if operator in ("CumSum", "CumProd") or operator.removeprefix("Reduce") in _REDUCTIONS:
            ones = [axis for axis, size in enumerate(declared or ()) if size == 1 != x[axis]]
            return ones if len(ones) == count and len(declared) == len(x) else range(len(x))[-count:]
        case "Slice", 1 | 2 | 3:
            sizes = resulting([max(size - 2, 1) for size in x])
            cut = sorted(sorted(range(len(x)), key=lambda axis: (sizes[axis] == x[axis], -axis))[:count])
            axes = cut if any(step.inputs[3:4]) else range(count)
            starts = [min(1, x[axis] - sizes[axis]) for axis in axes]
            return [starts, [start + sizes[axis] for start, axis in zip(starts, axes, strict=True)], axes][
                use.position - 1
            ]
        case "Pad", 3:
            return range(len(x))[-count:]
        case "DFT", 2:
            return [1]
        case "AffineGrid", 1:
            return [x[0], 1, *resulting([8] * (count - 2) + [count - 2])[:-1]]
        case ("Slice", 4) | ("Trilu", 1) | ("Range", 2):
            return [1] * count
        case ("Range", 0) | ("Dropout", 2):
            return [0]
        case "OneHot", 1:
            return [(declared and declared[attributes.get("axis", -1)]) or 10]
        case "GroupQueryAttention", 5 | 6:
            past = shapes[3][2] if shapes[3] else 0
            before, after = (stated.get(name, Known()).shape for name in (step.inputs[3], step.outputs[1]))
            # A cache of a fixed size is a buffer, which has room for the new tokens too.
            is_buffer = before and before[2] and past >= x[1] and not (after and (after[2] or 0) > past)
            total = past if is_buffer else past + x[1]
            return [total - (use.position == 5)] * count
    return []


def _reshaped(shape: Sequence[int], stated: Sequence[int | None]) -> list[int]:
    """Another shape with as many elements, and with the sizes that are stated."""
    left, found = math.prod(shape) // math.prod(size for size in stated if size), []
    own = list(shape)
    for place, size in enumerate(stated):
        if size is None:
            size = math.gcd(left, own.pop() if own else 1) if None in stated[place + 1 :] else left
            left //= size
        found.append(size)
    return found
