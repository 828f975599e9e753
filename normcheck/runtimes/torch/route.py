"""The route that one call takes through a live module's Python code, or through a program's `torch.cond`.

It is plain data, which `following.py` and `conditions.py` record. A traced export holds one route only, and
`expect/routes.py` looks for inputs that take others.
"""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Decision:
    """One place at which Python code branches or compares, over all the times that a call came to it."""

    # As `FILE:LINE`.
    place: str
    # The instructions that came next. A comparison that is no branch, or a call of `min` or `max`, has none.
    sides: set[int] = field(default_factory=set)
    # The constants and the values of variables on its line, and the sizes of the tensors that were measured there.
    numbers: set[float] = field(default_factory=set)
    sizes: set[float] = field(default_factory=set)


@dataclass
class Reading:
    """One place at which a value that depends on the inputs left the tensors, as `.item()` or `if` makes it."""

    place: str
    inputs: set[str] = field(default_factory=set)
    # A hash of what came of it each time: of the values, or of the sides that a branch took.
    outcome: int = 0
    # What the value was compared with, and the size that it had.
    thresholds: set[float] = field(default_factory=set)
    magnitude: float = 0
    # It is a branch in the user's own code, so its other side is unchecked until some input takes it.
    must_vary: bool = False


@dataclass
class Route:
    # Both by a key that is the same in every call.
    decisions: dict[str, Decision] = field(default_factory=dict)
    readings: dict[str, Reading] = field(default_factory=dict)
    # The number of elements in the largest tensor that was computed from the inputs.
    largest: int = 0
    raised: bool = False

    def as_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda fields: {k: sorted(x) if isinstance(x, set) else x for k, x in fields})
