"""The closer look at outputs that have failed. It is dear, so a run that passes never takes it.

First their floors get more trials. If they still fail, their jumps are measured: whole steps that rounding alone can
cause at a tie, a cast or a quantiser, and the elements that ONNX leaves open.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from normcheck.expect.cache import CacheEntry
from normcheck.expect.floors import measure_floors
from normcheck.expect.nudges import with_nudged_floors
from normcheck.expect.rounded import RoundedModel, UnmeasurableError, by_simulation, can_be_rounded, open_rounded
from normcheck.expect.sharing import ask_maker, subject_of
from normcheck.formats.onnx.simulation import Trial
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.floor import Jumps
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.fleet import CloserLook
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
    if not_on and (new := _not_begun(expectation, wanted)):
        subject = subject_of(plan, expectation.simulations)
        ask_maker(CloserLook(target=str(not_on), subject=subject, outputs=new), supervision)
    if not can_be_rounded(plan.reference_model):
        return replace(expectation, samples=with_nudged_floors(samples, wanted, plan, supervision, not_on))
    groups = by_simulation(expectation, {name for names in wanted.values() for name in names})
    for simulation, group in groups.items():
        with suppress(UnmeasurableError), open_rounded(plan, simulation, supervision, not_on) as model:
            for place, sample in enumerate(plan.samples):
                if names := [name for name in wanted.get(sample.label, ()) if name in group]:
                    samples[place] = _next_step(model, sample, samples[place], names, expectation)
    return replace(expectation, samples=samples)


def look_ahead(
    expectation: Expectation,
    wanted: Mapping[str, Collection[str]],
    plan: Plan,
    supervision: Supervision,
    not_on: Target,
) -> None:
    """Take both steps for the cache, so that another worker's run need not ask twice."""
    samples = (expectation := look_closer(expectation, wanted, plan, supervision, not_on)).samples
    left = {one.label: [name for name in wanted.get(one.label, ()) if name not in one.jumps] for one in samples}
    if any(left.values()):
        look_closer(expectation, left, plan, supervision, not_on)


def _not_begun(expectation: Expectation, wanted: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    return {
        one.label: names
        for one in expectation.samples
        if (names := [name for name in wanted.get(one.label, ()) if name not in one.thorough])
    }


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
    """The jumps of each of these outputs that is no text, from the cache if they are there."""
    floors = {name: expected.floors.get(name) for name in names}
    limits = {name: floor.linf * floor.allowed if floor else 0 for name, floor in floors.items()}
    entries = {name: model.cache_entry(f"jumps of {name!r} over {limits[name]}", sample.inputs) for name in limits}
    found = {name: jumps for name, entry in entries.items() if (jumps := _read(entry))}
    if lacking := {name: limit for name, limit in limits.items() if name not in found}:
        for name, jumps in _measure_jumps(model, sample, lacking).items():
            _write(entries[name], found.setdefault(name, jumps))
    return found


def _measure_jumps(model: RoundedModel, sample: Sample, limits: Mapping[str, float]) -> dict[str, Jumps]:
    exact, upstream, found = model.run(sample.inputs, Trial(size=0)), model.upstream, {}
    for name in (name for name in limits if exact[name].dtype.kind != "U"):
        saturates = upstream[name].quantised and upstream[name].full_int8
        found[name] = Jumps(np.zeros(exact[name].shape, bool), limits[name], 0, 0, may_saturate=saturates)
    if picking := [name for name in found if upstream[name].picks]:
        low, high = (model.run(sample.inputs, Trial(size=0, nan_fill=fill)) for fill in (-math.inf, math.inf))
        found |= {name: replace(found[name], open=_left_open(low[name], high[name])) for name in picking}
    if jumping := [name for name in found if upstream[name].jumps]:
        for trial in _JUMP_TRIALS:
            outputs = model.run(sample.inputs, trial)
            found |= {name: found[name].widened(outputs[name], exact[name]) for name in jumping}
    return found


def _write(entry: CacheEntry, jumps: Jumps) -> None:
    figures = np.array([jumps.limit, jumps.rms, jumps.linf, jumps.reshaped, jumps.may_saturate], np.float64)
    entry.write([figures, jumps.moved, *([] if jumps.open is None else [jumps.open])])


def _read(entry: CacheEntry) -> Jumps | None:
    if (arrays := entry.read()) is None:
        return None
    (limit, rms, linf, reshaped, saturates), moved = arrays[0].tolist(), arrays[1]
    return Jumps(moved, limit, rms, linf, bool(reshaped), next(iter(arrays[2:]), None), bool(saturates))


def _left_open(low: Array, high: Array) -> Array | None:
    """The elements that depend on whether a NaN counts as the lowest or the highest value."""
    if low.shape != high.shape or np.array_equal(low, high, equal_nan=low.dtype.kind == "f"):
        return None
    return np.asarray(low != high)
