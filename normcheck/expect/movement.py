"""From how far an output moved in some trials to its rounding floor."""

import math
from dataclasses import replace
from typing import NamedTuple

from normcheck.formats.onnx.simulation import TRIAL_BITS, Trial, Upstream
from normcheck.records.floor import DROPPED_BITS, SIMPLE_LIMITS, Floor, find_minor_part, masks_in, measure_minor
from normcheck.signature import Array
from normcheck.tensors.norms import Difference, measure

# How many floors a right answer may be off. At f32 one node rounds many times inside, which no trial simulates.
_ALLOWED_FINE, _ALLOWED_COARSE = 100, 4
# Behind quantisers, larger errors hardly move an output further. So the trials have them large, and the limit is near.
_ALLOWED_QUANTISED = 1.5
# Errors that are 64 times apart move an output as far apart, unless it jumps.
JUMP_PROBES = (Trial(more_bits=-3), Trial(more_bits=3))
_LEAST_SPREAD, _OUTLIER = 4, 10
# Devices may flush what is smaller to zero.
_SMALLEST_NORMAL = {"f16": 2.0**-14}


class _Sizes(NamedTuple):
    rms: float
    linf: float


class Movement:
    """How one output moved in each trial. `own` is the precision in which the output itself may be held."""

    def __init__(self, exact: Array, upstream: Upstream, own: str) -> None:
        self._size, self._is_float = exact.size, exact.dtype.kind == "f"
        self._upstream, self._own = upstream, own
        self._is_fine = upstream.precision == "f32"
        self._allowed: float = _ALLOWED_FINE if self._is_fine else _ALLOWED_COARSE
        # The trials' factor on 16-bit errors. It keeps their whole allowance under the quantisers' nearer limit.
        self.narrow_size = 1.0
        if upstream.quantised and not self._is_fine:
            self._allowed = _ALLOWED_QUANTISED
            if upstream.precision != "tf32":
                self.narrow_size = _ALLOWED_COARSE / _ALLOWED_QUANTISED
        self._masks = masks_in(exact, upstream.precision)
        self._split = find_minor_part(exact, self._masks)
        self._whole: dict[Trial, Difference] = {}
        self._minor: dict[Trial, Difference] = {}

    @property
    def needs_probes(self) -> bool:
        """Whether a trial may jump where a device would not, since float32's errors are simulated too large."""
        return self._is_fine and self._upstream.jumps

    @property
    def takes_gentler_trial(self) -> bool:
        """Whether no trial so far has counted, and none of another size has been made."""
        return not (self._whole or self._is_fine) and self._size > 0

    def add(self, trial: Trial, rounded: Array, exact: Array) -> None:
        if rounded.shape != exact.shape or (trial in JUMP_PROBES and not self.needs_probes):
            return
        if (whole := measure(rounded, exact, masks=self._masks)).compared:
            self._whole[trial] = whole
            if self._split:
                self._minor[trial] = measure_minor(rounded, exact, self._masks, *self._split)

    def floor(self) -> Floor | None:
        """The output's floor. None if every trial changed its shape, or left nothing finite."""
        if not self._whole:
            return None
        upstream = self._upstream
        whole = Floor(*self._sizes(self._whole), self._allowed, upstream.precision, quantised=upstream.quantised)
        if not self._split:
            return whole
        # Some trained channels are so nearly dead that f16 cannot hold their weights.
        lost = _SMALLEST_NORMAL.get(upstream.precision, 0) / self._allowed
        rms, linf = (max(size, lost) for size in self._sizes(self._minor))
        return replace(whole, minor_axis=self._split[0], minor_below=self._split[1], minor_rms=rms, minor_linf=linf)

    def _sizes(self, found: dict[Trial, Difference]) -> _Sizes:
        scaled = {}
        for trial, one in found.items():
            too_large = 2.0 ** (TRIAL_BITS["f32"] + trial.more_bits) if self._is_fine else 1
            scaled[trial] = _Sizes(one.rms / too_large, one.linf / too_large)
        own = next(iter(found.values()))
        least = self._least(own)
        kept = self._without_jumps(scaled, found, least) if self.needs_probes else list(scaled.values())
        return _Sizes(*map(max, zip(least, *kept, strict=True)))

    def _without_jumps(
        self, scaled: dict[Trial, _Sizes], found: dict[Trial, Difference], least: _Sizes
    ) -> list[_Sizes]:
        """The sizes of the trials that did not jump. Scaled back, a jump would let whole steps pass."""
        largest, own = [one.linf for one in found.values()], next(iter(found.values()))
        if len(found) < len(JUMP_PROBES) + 1 or max(largest) < _LEAST_SPREAD * min(largest):
            # They all jump, so they say no more than the simple rule does.
            simple = SIMPLE_LIMITS["f32"]
            most = simple["l2_rel"] * own.expected_rms, simple["rel_max"] * own.max_expected
            if len(found) > 1:
                return [
                    _Sizes(*(min(x, y / self._allowed) for x, y in zip(one, most, strict=True)))
                    for one in scaled.values()
                ]
        bar = _OUTLIER * max(least.linf, min(one.linf for one in scaled.values()))
        smooth = {trial: one for trial, one in scaled.items() if one.linf <= bar}
        # In the finest probe, float32's own errors count too.
        return [one for trial, one in smooth.items() if trial != JUMP_PROBES[0]] or list(smooth.values())

    def _least(self, own: Difference) -> _Sizes:
        """The least floor: one rounding of the output itself, and never 0."""
        if not self._is_float:  # one element may be one step off
            return _Sizes(1.01 / math.sqrt(own.compared) / self._allowed, 1 / self._allowed)
        scale = _ALLOWED_FINE / self._allowed if self._own == "f32" else self.narrow_size
        unit = 2.0 ** (DROPPED_BITS[self._own] - 24) * scale
        if not own.max_expected:  # nothing tells its scale
            return _Sizes(*[2.0**-24 * _ALLOWED_FINE / self._allowed] * 2)
        flushed = _SMALLEST_NORMAL.get(self._own, 2.0**-126)
        return _Sizes(
            max(unit * own.expected_rms / 2, min(flushed, own.expected_rms) / self._allowed),
            max(unit * own.max_expected, flushed / self._allowed),
        )
