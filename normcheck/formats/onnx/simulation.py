"""What a rounded model simulates, and the inputs that set it for one trial. `rounding.py` writes such a model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from normcheck.schema.targets import coarsest
from normcheck.signature import Tensors

# The bits that a trial drops from a float32 to stand for each precision. Nothing is finer than float32 here, so its
# own rounding is simulated too large, and the result is scaled back.
TRIAL_BITS = {"f32": 5, "tf32": 13, "f16": 13, "bf16": 16}
# A sum of K terms that is accumulated in its own type is off by about sqrt(K / 2) roundings. bf16 and tf32 devices
# accumulate in float32. At f32 the limit has room for ordinary sums, so only long ones count.
PER_TERM = {"f16": 1 / 2, "f32": 1 / 2048, "tf32": 0, "bf16": 0}
# The terms of a reduction often share a sign or a value, and then their errors add up.
PER_REDUCED_TERM = PER_TERM | {"f32": 1 / 8}
# Kernels split longer sums into parts, so the square of the gain grows no further.
MOST_GROWTH = 2500
# An input that replaces each NaN on its way into an operator that takes a maximum or a minimum.
NAN_FILL = "normcheck::nan_fill"


@dataclass(frozen=True)
class Simulation:
    """What a device or a conversion may do beyond what the model's own types ask for."""

    # The precision in which it may hold the model's float32 tensors, and its float32 weights.
    tensors: str = "f32"
    weights: str = "f32"
    # Whether it may accumulate the sums of f16 tensors in f16.
    narrow_sums: bool = False
    # The roundings that a convolution is worth if it may compute it by Winograd's algorithm.
    winograd: int = 0


@dataclass(frozen=True)
class Upstream:
    """What the simulation does on the way to one tensor."""

    # The coarsest precision that it rounds to.
    precision: str = "f32"
    # Somewhere a tiny change can become a large one: a comparison, a cast to integers, a quantiser.
    jumps: bool = False
    quantised: bool = False
    # There are int8 weights that use more than seven bits.
    full_int8: bool = False
    # An operator picks among values, and ONNX does not say what it picks if one is NaN.
    picks: bool = False
    # The tensor itself holds a quantiser's integers.
    counts_steps: bool = False

    @classmethod
    def joined(cls, parts: Iterable["Upstream | None"]) -> "Upstream":
        found = {cls(), *filter(None, parts)}
        flags = {
            name: any(getattr(one, name) for one in found) for name in ("jumps", "quantised", "full_int8", "picks")
        }
        return cls(coarsest(*(one.precision for one in found)), **flags)


@dataclass(frozen=True)
class Trial:
    """One setting of a rounded model."""

    # Trials with different patterns make errors of the same size with other values.
    pattern: int = 0
    # A factor on every error. With 0 the model is exact.
    size: float = 1
    # Bits to drop beyond the usual from float32 tensors, each of which doubles their errors.
    more_bits: int = 0
    nan_fill: float = float("nan")
    # A further factor on the errors of 16-bit tensors.
    narrow_size: float = 1

    def feed(self) -> Tensors:
        """The inputs that a rounded model takes beside its own."""
        values = {NAN_FILL: self.nan_fill}
        for precision in TRIAL_BITS:
            values |= zip(settings(precision), self.split_and_gain(precision), strict=True)
        return {name: np.asarray(value, np.float32) for name, value in values.items()}

    def split_and_gain(self, precision: str) -> tuple[float, float]:
        # Another pattern comes from dropping other bits, with a gain that makes up for it.
        other = self.pattern if precision == "f32" else -self.pattern
        bits = TRIAL_BITS[precision] + other + (self.more_bits if precision == "f32" else 0)
        return 2.0**bits, self.size * (self.narrow_size if precision in ("f16", "bf16") else 1) * 2.0**-other


def settings(precision: str) -> tuple[str, str]:
    """The names of the two inputs that set a precision's rounding: 2 to the bits that it drops, and its gain."""
    return f"normcheck::split_{precision}", f"normcheck::gain_{precision}"
