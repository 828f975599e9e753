"""What the parent sends to have a program run with rounding errors, and the extra output that it gets back."""

from typing import NamedTuple

# An input that holds a `Rounding`'s numbers.
ROUNDING = "normcheck::rounding"
# For each output in turn, whether a tiny change on the way to it can become a large one.
JUMPS = "normcheck::jumps"


class Rounding(NamedTuple):
    """One trial. A split is 2 to the power of the bits that a float32 drops, and a gain multiplies that error."""

    tensor_split: float
    tensor_gain: float
    # Of what is computed from weights and constants alone.
    constant_split: float
    constant_gain: float
    # Whether the weights themselves are rounded so too.
    rounds_weights: float
    # A sum of K terms is off by sqrt(1 + K * this) roundings, in a product and in a reduction, up to a limit.
    per_term: float
    per_reduced_term: float
    most_growth: float
    # Whether tensors are held in float32. Only then do the roundings of a Winograd convolution count.
    is_fine: float
    winograd: float
    # The error of a float32 kernel that is accurate next to 1, however small its result.
    offset: float
