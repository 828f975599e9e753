"""Floors for quantised models whose graph cannot be rewritten, measured by nudging their inputs.

Two right kernels round a product to different steps here and there, and each such step tips others in later layers.
Inputs that are a step off here and there set off the same, so the reference shows how far that goes.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from normcheck.expect.reference import Reference, open_reference
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expected
from normcheck.records.floor import Floor, Jumps
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Array
from normcheck.tensors.norms import measure

_TRIALS, _ALLOWED = 8, 1.5
# The share of an input's values that move by one step, of the 255 that span their range.
_SHARE, _STEPS = 1 / 16, 255
# A trial counts for at most this many times their mean. In a small output it would let every value be a step off.
_UNLUCKY = 1.25


def with_nudged_floors(
    expected: list[Expected],
    wanted: Mapping[str, Collection[str]],
    plan: Plan,
    supervision: Supervision,
    not_on: Target | None,
) -> list[Expected]:
    """The expected samples with floors and jumps for those `wanted` outputs that lie behind quantised arithmetic."""
    known = plan.reference_model.info.steps
    steps = {name: known[theirs] for name, theirs in plan.reference_names.items() if theirs in known}
    if not any(name in steps for names in wanted.values() for name in names):
        return expected
    if (runtime := plan.reference or next(iter(plan.other_references(not_on, is_installed)), None)) is None:
        return expected
    # Of the runtimes for these formats, only OpenVINO sums 8-bit products in 16 bits.
    found, saturates = list(expected), bool(not_on and not_on.runtime == "openvino")
    try:
        with open_reference(replace(plan, reference=runtime), supervision.within(plan.spec)) as answer:
            for place, sample in enumerate(plan.samples):
                if own := {name: steps[name] for name in wanted.get(sample.label, ()) if name in steps}:
                    found[place] = _measured(found[place], sample, own, plan, answer, saturates=saturates)
    except RunError as error:
        if error.outcome == "cancelled":
            raise
    return found


def _measured(
    expected: Expected, sample: Sample, steps: Mapping[str, float], plan: Plan, answer: Reference, *, saturates: bool
) -> Expected:
    random, exact, indices = np.random.default_rng(0), answer(sample), plan.model.info.roles
    trials = [
        answer(replace(sample, inputs={n: x if n in indices else _nudged(x, random) for n, x in sample.inputs.items()}))
        for _ in range(_TRIALS)
    ]
    floors, jumps = dict(expected.floors), dict(expected.jumps)
    for name, step in steps.items():
        if not exact[name].size or exact[name].dtype.kind == "U":
            continue
        outputs, limit = [trial[name] for trial in trials], 0.0
        if (step or exact[name].dtype.kind == "f") and (floor := _floor(exact[name], outputs, step)):
            floors[name], limit = floor, floor.linf * floor.allowed
        found = Jumps(np.zeros(exact[name].shape, bool), limit, 0, 0, may_saturate=saturates)
        for output in outputs:
            found = found.widened(output, exact[name])
        jumps[name] = found
    return replace(expected, floors=floors, jumps=jumps, thorough=expected.thorough | steps.keys())


def _nudged(array: Array, random: "np.random.Generator") -> Array:
    """The array with a few values one step off. Wide integers are ids or sizes, and stay as they are."""
    if not array.size or not (array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.itemsize <= 2)):
        return array
    moves, count = np.zeros(array.shape, np.int32), int(array.size * _SHARE + random.random())
    moves.flat[random.choice(array.size, count, replace=False)] = random.choice([-1, 1], count)
    if array.dtype.kind == "f":
        finite = array[np.isfinite(array)]
        return np.asarray(array + moves * (np.ptp(finite) / _STEPS if finite.size else 0), array.dtype)
    return np.asarray(np.clip(array + moves, np.iinfo(array.dtype).min, np.iinfo(array.dtype).max), array.dtype)


def _floor(exact: Array, trials: list[Array], step: float) -> Floor | None:
    """The largest movement. However little that is, a few values may be one step off."""
    moved = [measure(trial, exact) for trial in trials if trial.shape == exact.shape]
    least = 1.01 * step / _ALLOWED
    sizes = [one.rms for one in moved] or [0]
    rms = min(max(sizes), _UNLUCKY * math.hypot(*sizes) / math.sqrt(len(sizes)))
    # The share of values that may be off, with three standard deviations for chance.
    share = _SHARE + 3 * math.sqrt(_SHARE / exact.size)
    rms = max(rms, least * math.sqrt(max(share, 1 / exact.size)))
    linf = max([least, *(one.linf for one in moved)])
    return Floor(rms, linf, _ALLOWED, quantised=True) if rms else None
