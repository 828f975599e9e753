"""The search for sizes that a model can take. It is guided by how far a rehearsal gets, and by what stops it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from normcheck.flow.demands import Demand
from normcheck.flow.rehearsal import Misfit, Rehearsal

Binding = Mapping[str, int]
# Counted in steps and not in seconds, so that every machine finds the same sizes. It is about two seconds' worth.
_MOST_STEPS = 150_000
_MOST_REHEARSALS = 600
_LARGEST_SIZE = 2**19


class _SpentError(Exception):
    """The search has used up its steps."""


def fit(
    start: Binding, groups: Sequence[Sequence[str]], rehearse: Callable[[Binding], Rehearsal | None]
) -> dict[str, int]:
    """Sizes near `start` with which a rehearsal gets as far as it can.

    Each group names sizes that may change, all to one value, and the first groups are tried first. `rehearse` gives
    None for sizes that are too large to try.
    """
    search = _Search(dict(start), groups, rehearse)
    with suppress(_SpentError):
        search.run()
    return search.sizes


class _Search:
    def __init__(
        self, sizes: dict[str, int], groups: Sequence[Sequence[str]], rehearse: Callable[[Binding], Rehearsal | None]
    ) -> None:
        self.sizes, self._groups, self._rehearse = sizes, groups, rehearse
        self._steps = 0
        self._seen: dict[tuple[int, ...], Misfit | None] = {}

    def run(self) -> None:
        grown: dict[Sequence[str], None] = {}
        while misfit := self._misfit((), 0):
            move = next((move for move in self._moves(misfit) if self._gets_past(misfit, *move)), None)
            if move is None:
                return
            group, size = move
            # Sides change together only if one alone will not do.
            alone = ([key] for key in group if self._misfit([key], size) == self._misfit(move[0], size))
            group = next(alone, group)
            if misfit.demand and misfit.demand.relation == "least" and size > self.sizes[group[0]]:
                grown[tuple(group)] = None
            self.sizes |= dict.fromkeys(group, size)
        # What only just fits leaves one frame or pixel at the end, on which a wrong stride or pad would not show.
        for group in grown:
            roomy = (self.sizes[group[0]] * factor for factor in ((4, 2) if len(group) == 1 else (2,)))
            if size := next((size for size in roomy if not self._misfit(group, size)), 0):
                self.sizes |= dict.fromkeys(group, size)

    def _moves(self, misfit: Misfit) -> Iterator[tuple[Sequence[str], int]]:
        for group in self._groups:
            yield from ((group, size) for size in _solutions(self.sizes[group[0]], misfit.demand) if size > 1)
            yield from ((group, size) for size in self._ladder(group, misfit))
        # A size of 1 broadcasts, and so gets past many misfits without mending them.
        yield from ((group, 1) for group in self._groups)

    def _ladder(self, group: Sequence[str], misfit: Misfit) -> Iterator[int]:
        """Ever larger sizes, then ever smaller ones, and those between two that miss on either side."""
        start = self.sizes[group[0]]
        power = 1 << start.bit_length()
        rising = [power << shift for shift in range(_LARGEST_SIZE.bit_length()) if power << shift <= _LARGEST_SIZE]
        falling = [power >> shift for shift in range(1, power.bit_length()) if 1 < power >> shift < start]
        for sizes in (rising, falling):
            last, side = start, _side(misfit, misfit)
            for size in sizes:
                yield size
                now = _side(self._misfit(group, size), misfit)
                if side and now == -side:
                    yield from self._between(group, misfit, last, size)
                    break
                last = size if now else last

    def _between(self, group: Sequence[str], misfit: Misfit, near: int, far: int) -> Iterator[int]:
        while abs(far - near) > 1:
            yield (size := _roundest(*sorted((near, far))))
            side = _side(self._misfit(group, size), misfit)
            if not side:
                return
            near, far = (size, far) if side == _side(misfit, misfit) else (near, size)

    def _gets_past(self, misfit: Misfit, group: Sequence[str], size: int) -> bool:
        found = self._misfit(group, size)
        if found is None or found.place != misfit.place:
            return found is None or found.place > misfit.place
        # One step may object to several sizes, one after the other.
        return bool(found.demand and misfit.demand and found.demand.order > misfit.demand.order)

    def _misfit(self, group: Sequence[str], size: int) -> Misfit | None:
        sizes = self.sizes | dict.fromkeys(group, size)
        key = tuple(sizes.values())
        if key not in self._seen:
            if self._steps > _MOST_STEPS or len(self._seen) > _MOST_REHEARSALS:
                raise _SpentError
            found = self._rehearse(sizes)
            self._steps += found.steps if found else 0
            self._seen[key] = found.misfit if found else Misfit(-1)
        return self._seen[key]


def _solutions(size: int, demand: Demand | None) -> list[int]:
    """The sizes that would meet a demand, if what it is about is this size plus something, or times something."""
    if demand is None or demand.relation == "least":
        return []
    got, wanted = demand.got, demand.wanted
    if demand.relation == "multiple":
        factor = wanted // math.gcd(got, wanted)
        return [-(-size // wanted) * wanted, size * factor, size + -got % wanted]
    ratios = [size * a // b for a, b in ((wanted, got), (got, wanted)) if b and size * a % b == 0]
    return [one for one in (*ratios, size + wanted - got, size + got - wanted) if one <= _LARGEST_SIZE]


def _side(found: Misfit | None, misfit: Misfit) -> int:
    """1 if the size that `misfit` is about is now too large, -1 if too small, and 0 if that cannot be told."""
    if not (found and found.demand and misfit.demand) or found.demand.relation != "equal":
        return 0
    if (found.place, found.demand.order) != (misfit.place, misfit.demand.order):
        return 0
    return 1 if found.demand.got > found.demand.wanted else -1


def _roundest(low: int, high: int) -> int:
    """The number between two that the highest power of 2 divides. Of 224 to 239, a model is meant for 224."""
    shift = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> shift << shift
