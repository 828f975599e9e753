"""The closer look at outputs that have failed. It is dear, so a run that passes never takes it.

First their floors get more trials. If they still fail, their jumps are measured: whole steps that rounding alone can
cause at a tie, a cast or a quantiser, and the elements that ONNX leaves open.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from normcheck.expect.floors import measure_floors
from normcheck.expect.nudges import with_nudged_floors
from normcheck.expect.rounded import RoundedModel, UnmeasurableError, by_simulation, can_be_rounded, open_rounded
from normcheck.formats.onnx.simulation import Trial
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.floor import Jumps
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Array

# Twelve different errors, each about as large as the default rule allows, in pairs of opposite sign.
_JUMP_TRIALS = [Trial(pattern, size) for pattern in range(6) for size in (4, -4)]


def look_closer(
    expectation: Expectation,
    wanted: Mapping[str, Collection[str]],
    plan: Plan,
    supervision: Supervision,
    not_on: Target | None = None,
) -> Expectation:
    """The expectation with the next step taken for some outputs, which `wanted` names by sample."""
    # Whatever cannot be measured has no jumps, which ends the looking.
    samples = [replace(one, jumps=one.jumps | dict.fromkeys(wanted.get(one.label, ()))) for one in expectation.samples]
    supervision = supervision.doing("looking closer at what failed")
    if not can_be_rounded(plan.reference_model):
        return replace(expectation, samples=with_nudged_floors(samples, wanted, plan, supervision, not_on))
    groups = by_simulation(expectation, {name for names in wanted.values() for name in names})
    for simulation, group in groups.items():
        with suppress(UnmeasurableError), open_rounded(plan, simulation, supervision, not_on) as model:
            for place, sample in enumerate(plan.samples):
                if names := [name for name in wanted.get(sample.label, ()) if name in group]:
                    samples[place] = _next_step(model, sample, samples[place], names, expectation)
    return replace(expectation, samples=samples)


def _next_step(
    model: RoundedModel, sample: Sample, expected: Expected, names: list[str], expectation: Expectation
) -> Expected:
    may_jump = [name for name in names if model.upstream[name].jumps or model.upstream[name].picks]
    if rough := [name for name in names if name in expected.floors and name not in expected.thorough]:
        return replace(
            expected,
            floors=expected.floors | measure_floors(model, sample, expected, rough, expectation, thorough=True),
            thorough=expected.thorough | set(rough),
            jumps={name: jumps for name, jumps in expected.jumps.items() if name not in may_jump},
        )
    return replace(expected, jumps=expected.jumps | _jumps(model, sample, expected, may_jump)) if may_jump else expected


def _jumps(model: RoundedModel, sample: Sample, expected: Expected, names: list[str]) -> dict[str, Jumps]:
    exact, upstream, found = model.run(sample.inputs, Trial(size=0)), model.upstream, {}
    for name in (name for name in names if exact[name].dtype.kind != "U"):
        floor, saturates = expected.floors.get(name), upstream[name].quantised and upstream[name].full_int8
        limit = floor.linf * floor.allowed if floor else 0
        found[name] = Jumps(np.zeros(exact[name].shape, bool), limit, 0, 0, may_saturate=saturates)
    if any(upstream[name].picks for name in found):
        low, high = (model.run(sample.inputs, Trial(size=0, nan_fill=fill)) for fill in (-math.inf, math.inf))
        found = {name: replace(jumps, open=_left_open(low[name], high[name])) for name, jumps in found.items()}
    if any(upstream[name].jumps for name in found):
        for trial in _JUMP_TRIALS:
            outputs = model.run(sample.inputs, trial)
            found = {name: jumps.widened(outputs[name], exact[name]) for name, jumps in found.items()}
    return found


def _left_open(low: Array, high: Array) -> Array | None:
    """The elements that depend on whether a NaN counts as the lowest or the highest value."""
    if low.shape != high.shape or np.array_equal(low, high, equal_nan=low.dtype.kind == "f"):
        return None
    return np.asarray(low != high)
