"""Measuring jumps: whole steps that rounding alone can cause at a tie, a cast or a quantiser."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from normcheck.expect.rounded import RoundedModel, UnmeasurableError, open_rounded
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.records.expectation import Expectation
from normcheck.records.floor import DROPPED_BITS, Floor, Jumps, beyond
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Array, Tensors
from normcheck.tensors.norms import measure


def with_jumps(
    expectation: Expectation,
    wanted: Mapping[str, Collection[str]],
    plan: Plan,
    supervision: Supervision,
    not_on: Target | None = None,
) -> Expectation:
    """The expectation with the jumps of some outputs, which `wanted` names by sample.

    That takes thirteen inferences for each sample, so it is done only for outputs that have failed.
    """
    found: dict[str, dict[str, Jumps]] = {}
    may_saturate = expectation.may_saturate
    if plan.reference_model.format is onnx.FORMAT:
        with suppress(UnmeasurableError), open_rounded(plan, supervision, not_on) as model:
            may_saturate = model.traits.quantised and model.traits.full_int8
            for sample, expected in zip(plan.samples, expectation.samples, strict=True):
                if model.traits.jumps and sample.label in wanted:
                    floors = {name: expected.floors.get(name) for name in wanted[sample.label]}
                    found[sample.label] = _measure(model, sample.inputs, floors, expectation.precision)
    samples = [
        replace(one, jumps=one.jumps | {name: found.get(one.label, {}).get(name) for name in wanted.get(one.label, ())})
        for one in expectation.samples
    ]
    return replace(expectation, samples=samples, may_saturate=may_saturate)


def _measure(model: RoundedModel, inputs: Tensors, floors: dict[str, Floor | None], precision: str) -> dict[str, Jumps]:
    exact = model.exact(inputs)
    found = {
        name: Jumps(np.zeros(exact[name].shape, bool), floor.linf * floor.allowed if floor else 0, 0, 0)
        for name, floor in floors.items()
        if exact[name].dtype.kind != "U"
    }
    for bits, gain in _trials(model.computes_at(precision), quantised=model.traits.quantised):
        outputs = model.rounded(inputs, bits, gain)
        found = {name: _widened(jumps, outputs[name], exact[name]) for name, jumps in found.items()}
    return found


def _trials(precision: str, *, quantised: bool) -> list[tuple[int, float]]:
    """Twelve different errors, each about as large as the default rule allows, in pairs of opposite sign."""
    # Integer kernels also round biases and multipliers, which is far coarser than float32.
    level = max(DROPPED_BITS[precision], 13 if quantised else 0) + 2 if quantised or precision != "f32" else 7
    return [(level - less, sign * 2**less) for less in range(6) for sign in (1, -1)]


def _widened(jumps: Jumps, rounded: Array, exact: Array) -> Jumps:
    """The jumps with what one more trial did."""
    if rounded.shape != exact.shape:
        return replace(jumps, reshaped=True)
    error, moved = measure(rounded, exact), np.asarray(jumps.moved | beyond(jumps.limit, rounded, exact))
    return replace(jumps, moved=moved, rms=max(jumps.rms, error.rms), linf=max(jumps.linf, error.linf))
