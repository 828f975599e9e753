"""Measuring the rounding floors that set the default rule's limits."""

import math
import statistics
from dataclasses import astuple, replace

import numpy as np

from normcheck.errors import quoted
from normcheck.expect.rounded import RoundedModel, UnmeasurableError, open_rounded
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expectation
from normcheck.records.floor import DROPPED_BITS, SIMPLE_LIMITS, Floor, find_minor_part, measure_minor
from normcheck.sandbox.supervision import RuntimeRaisedError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Array, Tensors
from normcheck.tensors import text
from normcheck.tensors.norms import Difference, mask_bar, measure

_LARGE_INPUT = 2**15


def with_floors(expectation: Expectation, plan: Plan, supervision: Supervision, not_on: Target | None) -> Expectation:
    """The expectation with each sample's floors, and with a warning for the float outputs that can have none."""
    first = expectation.samples[0]
    floats = [
        name
        for name, info in expectation.outputs.items()
        if "float" in (info.dtype or "float") and expectation.has_default_rule(name)
    ]
    compares = first.outputs and set(expectation.checks) - {"signature"}
    if not (compares and floats and plan.reference_model.format is onnx.FORMAT):
        return expectation
    try:
        if any(file.suffix in text.SUFFIXES for file in plan.spec.expected):
            raise UnmeasurableError("expected outputs in text may have been rounded to fewer digits")
        with open_rounded(plan, supervision, not_on) as model:
            samples = [
                replace(expected, floors=_floors(model, sample, expectation.precision))
                if expected.outputs
                else expected
                for sample, expected in zip(plan.samples, expectation.samples, strict=True)
            ]
    except UnmeasurableError as error:
        return replace(expectation, rule_warnings=[_no_floor(floats, str(error))])
    floors, warnings = samples[0].floors, []
    coarse = _allowed_floors("f16", long_sums=False)
    if expectation.precision == "f32" and any(floor.allowed == coarse for floor in floors.values()):
        warnings = ["Part of the model computes in 16 bits, so the default rule is that coarse."]
    elif lacking := [name for name in floats if name not in floors and first.outputs[name].dtype.kind == "f"]:
        other_type = any(expectation.outputs[name].dtype not in (None, "float32") for name in lacking)
        reason = "it is not float32" if other_type else "rounding changes its shape, or leaves nothing finite"
        warnings = [_no_floor(lacking, reason)]
    return replace(expectation, samples=samples, rule_warnings=warnings)


def _no_floor(outputs: list[str], reason: str) -> str:
    return f"No rounding floor for {quoted(outputs)}, so the simple default rule holds: {reason}."


def _floors(model: RoundedModel, sample: Sample, precision: str) -> dict[str, Floor]:
    """The floor of each float32 output that has one, from the cache if it is there."""
    entry = model.cache_entry(f"floor {precision}", sample.inputs)
    rows = entry.read()
    if rows is None:
        try:
            found = _measure(model, sample.inputs, precision)
        except RuntimeRaisedError:
            if not (sample.derived and model.is_open):
                raise
            found = {}
        rows = [np.array(astuple(found[name]) if name in found else [math.nan]) for name in model.outputs]
        entry.write(rows)
    named = zip(model.outputs, (row.tolist() for row in rows), strict=True)
    return {name: Floor(row[0], row[1], int(row[2]), int(row[3]), *row[4:]) for name, row in named if len(row) > 1}


def _measure(model: RoundedModel, inputs: Tensors, precision: str) -> dict[str, Floor]:
    precision, traits = model.computes_at(precision), model.traits
    movements = {name: _Movement(x, precision) for name, x in model.exact(inputs).items() if x.dtype == np.float32}
    for bits, gain in _trials(precision):
        outputs = model.rounded(inputs, bits, gain)
        for name, movement in movements.items():
            movement.add(outputs[name])
    large = any(x.size >= _LARGE_INPUT for x in inputs.values())
    # In a quantised model the jumps are the floor: there are too many to tell apart.
    smooth = not traits.quantised
    allowed = _allowed_floors(precision, long_sums=smooth and (traits.wide_convolution or (traits.reduces and large)))
    found = {name: one.floor(allowed, without_jumps=smooth and traits.jumps) for name, one in movements.items()}
    return {name: floor for name, floor in found.items() if floor}


def _allowed_floors(precision: str, *, long_sums: bool) -> int:
    """How many floors a right answer may be off.

    Inside one f32 node, sums of many terms round many times. 16-bit devices add them up in f32.
    Winograd and FFT convolutions, and reductions over a whole picture, are right but round far more again.
    """
    if precision != "f32":
        return 4
    return 1000 if long_sums else 100


def _trials(precision: str) -> list[tuple[int, float]]:
    """Bits to drop, and the gain on the error, for each run that measures the floor."""
    if precision == "f32":
        # Nothing is finer than float32 here, so more is dropped and the result is scaled back.
        return [(bits, 1) for bits in (4, 5, 6)]
    # The second and third are errors of the same size with other values, as one number is a poor sample.
    bits = DROPPED_BITS[precision]
    return [(bits, 1), (bits - 1, 2), (bits - 2, -4)]


class _Movement:
    """How one output moved in each of the trials."""

    def __init__(self, exact: Array, precision: str) -> None:
        self._exact, self._precision = exact, precision
        self._masks = mask_bar(exact)
        self._split = find_minor_part(exact, self._masks)
        self._whole: list[Difference] = []
        self._minor: list[Difference] = []

    def add(self, rounded: Array) -> None:
        if rounded.shape == self._exact.shape:
            self._whole.append(measure(rounded, self._exact, masks=self._masks))
            self._minor += [measure_minor(rounded, self._exact, self._masks, *self._split)] if self._split else []

    def floor(self, allowed: int, *, without_jumps: bool) -> Floor | None:
        """The output's floor. None if rounding changed its shape, or left nothing finite."""
        if len(self._whole) < len(_trials(self._precision)) or not all(found.compared for found in self._whole):
            return None
        whole = Floor(*self._sizes(self._whole, allowed, without_jumps), allowed)
        if not self._split:
            return whole
        rms, linf = self._sizes(self._minor, allowed, without_jumps)
        return replace(whole, minor_axis=self._split[0], minor_below=self._split[1], minor_rms=rms, minor_linf=linf)

    def _sizes(self, found: list[Difference], allowed: int, without_jumps: bool) -> tuple[float, float]:
        own = found[0]
        if self._precision == "f32":
            scaled = [
                (one.rms / 2**bits, one.linf / 2**bits) for one, (bits, _) in zip(found, _trials("f32"), strict=True)
            ]
            rms, linf = (statistics.median(sizes) for sizes in zip(*scaled, strict=True))
            # A jump does not grow with the bits. Scaled back, it would let whole steps pass.
            if without_jumps and max(size for _, size in scaled) > 3 * min(size for _, size in scaled):
                rms = min(rms, SIMPLE_LIMITS["f32"]["l2_rel"] * own.expected_rms / allowed)
                linf = min(linf, SIMPLE_LIMITS["f32"]["rel_max"] * own.max_expected / allowed)
        else:
            rms, linf = max(one.rms for one in found), max(one.linf for one in found)
        # Never less than one rounding of the output itself.
        unit = 2.0 ** (DROPPED_BITS[self._precision] - 24)
        return max(rms, unit * own.expected_rms / 2), max(linf, unit * own.max_expected)
