"""Narrow a failure down to the fewest nodes in which it survives. It knows nothing of operators."""

import math
from collections.abc import Callable, Sequence

from normcheck.formats.onnx.cuts import Graph

# A part must do this share of the whole's damage, or it is some other, smaller fault.
_REAL_SHARE = 0.2
# With this share in the first half, the second is not asked.
_MOST = 0.7
_SAME = 0.02
_LARGEST_FUSION = 16


class Search:
    """A bisection of the graph's nodes. `best` is a failing set at every moment, so the search can be cut short."""

    def __init__(self, graph: Graph, damage: Callable[[Sequence[int]], float], whole_damage: float) -> None:
        """Start from all nodes. `damage` is how wrong the outputs are with only some on the target; 0 if not wrong."""
        self._graph, self._damage, self._current = graph, damage, whole_damage
        self.best = list(range(len(graph)))

    def narrow(self) -> None:
        while len(self.best) > 1:
            if not self._halve():
                # First to the nodes that give the same wrong answer: a part of a bad fusion may be another one.
                self._trim(lambda damage: math.isclose(damage, self._current, rel_tol=_SAME))
                if len(self.best) > _LARGEST_FUSION:
                    self._trim(self._survives)
                return

    def _halve(self) -> bool:
        middle = len(self.best) // 2
        half, damage = self.best[:middle], self._damage(self.best[:middle])
        if damage < _MOST * self._current and (second := self._damage(self.best[middle:])) > damage:
            half, damage = self.best[middle:], second
        if not self._survives(damage):
            return False
        self.best, self._current = half, damage
        return True

    def _trim(self, enough: Callable[[float], bool]) -> None:
        """Take nodes off the end, off the start, then off the sides, for a fault that needs nodes of both halves."""
        self._drop_most(enough, self.best[:0:-1])
        self._drop_most(enough, self.best[:-1])
        feeding_last = set(self._graph.before(self.best[-1:]))
        self._drop_most(enough, [place for place in reversed(self.best[:-1]) if place not in feeding_last])
        fed_by_first = set(self._graph.after(self.best[:1]))
        self._drop_most(enough, [place for place in self.best[1:-1] if place not in fed_by_first])

    def _drop_most(self, enough: Callable[[float], bool], order: Sequence[int]) -> None:
        """Remove the longest start of `order` without which the failure survives."""
        start, low, high = self.best, 0, len(order)
        while low < high:
            count = (low + high + 1) // 2
            dropped = set(order[:count])
            kept = [place for place in start if place not in dropped]
            if enough(self._damage(kept)):
                self.best, low = kept, count
            else:
                high = count - 1

    def _survives(self, damage: float) -> bool:
        return damage > 0 and damage >= _REAL_SHARE * self._current
