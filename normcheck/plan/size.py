"""Refusing a job whose tensors alone are over its limit on memory, before any of them is made."""

import math
from collections.abc import Sequence

import numpy as np

from normcheck.errors import InputError
from normcheck.plan.plan import Plan
from normcheck.signature import TensorInfo


def refuse_oversized(plan: Plan, most_mb: float) -> None:
    """Raise `InputError` if the job cannot fit in so many MiB. One that passes may still meet the limit later."""
    for each in filter(None, (plan, plan.base, plan.at_base_shapes, *plan.sweep)):
        if (least_mb := _least_bytes(each) / 2**20) > most_mb:
            shown = f"{least_mb:,.0f}" if least_mb < 1e12 else "a trillion"
            raise InputError(
                f"the inputs and outputs of {each.model.filename} take at least {shown} MiB, and its limit is "
                f"{most_mb:,.0f} MiB (--memory, and at most 80% of the machine's). Try a smaller --shape."
            )


def _least_bytes(plan: Plan) -> float:
    """Count the bytes that a run holds at once: each set of inputs, and each output with the expected one."""
    signature, checks = plan.model.info.signature, set(plan.spec.checks) - {"signature"}
    inputs = sum(_bytes(info, plan.shapes[info.name]) for info in signature.inputs if info.name in plan.shapes)
    # A set that is alone and has generated inputs is drawn once more.
    is_redrawn = "changed_input" in checks and any(drawer.missing for drawer in plan.drawers)
    outputs = sum(_bytes(info, info.shape or ()) for info in plan.model.outputs.values())
    return min(inputs * (2 if is_redrawn else 1) + outputs * (2 if checks else 1), 2**100)


def _bytes(info: TensorInfo, shape: Sequence[object]) -> int:
    try:
        width = np.dtype(info.as_held().dtype or "uint8").itemsize
    except TypeError:  # a container, or a type that numpy lacks
        width = 1
    return max(width, 1) * math.prod(size for size in shape if isinstance(size, int))
