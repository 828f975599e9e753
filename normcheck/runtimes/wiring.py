"""How a language model takes its tokens and its cache. `plan/wiring.py` works that out, and `decoder.py` acts on it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

# What an input holds. "places" are the slots of the cache that a call's tokens go to, "past" and "total" the number of
# tokens before and after the call, "last" the position of its last token, and "branch" whether there is a past.
Role: TypeAlias = Literal["tokens", "mask", "positions", "places", "past", "total", "last", "branch", "zeros"]


@dataclass(frozen=True)
class Port:
    """An input that is no part of the cache."""

    name: str
    role: Role
    dtype: str
    rank: int


@dataclass(frozen=True)
class Carried:
    """One tensor of the cache, which a call gives as `present` and the next takes as `past`."""

    past: str
    present: str
    dtype: str
    # Before the first token.
    shape: list[int]
    # The axis that counts tokens. None for a state that has none, such as a recurrent layer's.
    axis: int | None


@dataclass(frozen=True)
class Wiring:
    logits: str
    ports: list[Port]
    carried: list[Carried] = field(default_factory=list)
    # The runtime holds the cache itself, as for OpenVINO's stateful models.
    stateful: bool = False
    # These are set where the model fixes them: the tokens of one call, the slots of the cache, the mask's length.
    tokens_per_call: int | None = None
    slots: int | None = None
    mask_length: int | None = None
    batch: int = 1
    # It declares that each `present` has only the entries of a call's own tokens.
    gives_new_entries: bool = False
    # The first of two files. It gives a cache and takes none, so its `carried` have no `past`.
    starts_only: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Wiring":
        ports, carried = [Port(**one) for one in fields["ports"]], [Carried(**one) for one in fields["carried"]]
        return replace(cls(**fields), ports=ports, carried=carried)

    @property
    def has_cache(self) -> bool:
        return self.stateful or bool(self.carried)

    @property
    def outputs(self) -> list[str]:
        return [self.logits, *(one.present for one in self.carried)]

    def has(self, role: Role) -> bool:
        return any(port.role == role for port in self.ports)
