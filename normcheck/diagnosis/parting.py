"""Where two models part: the first pair of inner tensors that differs while what it is made from agrees.

A converter splits and fuses layers, so many tensors have no counterpart. Such a tensor, or one that seems to differ, is
right if something made from it agrees. What is left begins at the fault.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

from normcheck.diagnosis.counterparts import Counterparts, Facts, Pair
from normcheck.diagnosis.recording import Recording
from normcheck.runtimes.layers import Layer

# An error that is this many times that of the inputs was made here, and not merely passed on.
LEAP = 5
# The most layers that one layer of the other model is split into.
_LONGEST = 24
_GROSS = 0.3


class Noise(NamedTuple):
    """The l2_rel between two right tensors: after one layer, and at most."""

    least: float
    most: float


@dataclass(frozen=True)
class Parting:
    # None if the other model has no layer there.
    pair: Pair | None
    # The layers that lead from tensors which agree to the pair, in each model.
    ours: list[Layer]
    theirs: list[Layer]
    # Their first layer that reads a tensor which ours read too.
    fork: Layer | None
    # The pair's error over that of its inputs.
    leap: float


def find_parting(ours: Recording, theirs: Recording, paired: Counterparts, noise: Noise) -> Parting | None:
    """The parting, or None if all tensors agree.

    A small error may be magnified layer by layer before it passes for one. So the bar is lowered until one leaps.
    """
    best, bar = None, noise.most
    while (found := _Sides(ours, theirs, paired, bar).parting(noise.least)) or bar > 3 * noise.least:
        best = found if found and (not best or found.leap > best.leap) else best
        if (best and best.leap >= LEAP) or bar <= 3 * noise.least:
            break
        bar /= 3
    return best


class _Side:
    """One model's layers, with the tensors that are right at some bar."""

    def __init__(self, recording: Recording, facts: Mapping[str, Facts], bar: float) -> None:
        self.layers, self.facts = recording.layers, facts
        self.agreeing = {name for name, one in facts.items() if one.error is not None and one.error <= bar}
        proven = {name for name in self.agreeing if facts[name].is_telling}
        for layer in reversed(self.layers):
            for name in proven.intersection(layer.outputs):
                # A sum that merely equals one of its terms says nothing of the other, which may have become 0.
                same = facts[name].counterpart if name in self.agreeing else None
                passed_on = [one for one in self.agreeing.intersection(layer.inputs) if facts[one].counterpart == same]
                proven.update(passed_on or layer.inputs)
        self.right = self.agreeing | proven | set(recording.inputs)

    def doubtful(self) -> list[Layer]:
        """The layers that are not right, but for the conditions of branches, and for work on masks and indices."""
        conditions, needed, found = set[str](), set[str](), []
        for layer in reversed(self.layers):
            is_condition = not layer.outputs or (needed.isdisjoint(layer.outputs) and conditions & {*layer.outputs})
            (conditions if is_condition else needed).update(layer.inputs)
            has_data = any(name in self.facts and self.facts[name].is_telling for name in layer.inputs + layer.outputs)
            found += [layer] if has_data and not is_condition and self.right.isdisjoint(layer.outputs) else []
        return found[::-1]

    def leading_to(self, tensor: str) -> list[Layer]:
        """The layers between what is right and a tensor."""
        wanted, found = {tensor}, []
        for layer in reversed(self.layers):
            if not wanted.isdisjoint(layer.outputs):
                found.append(layer)
                wanted.update(name for name in layer.inputs if name not in self.right)
        return found[::-1]

    def sources(self, layers: Iterable[Layer]) -> set[str]:
        """The nearest tensors that agree, behind the inputs of these layers."""
        wanted = {name for layer in layers for name in layer.inputs}
        for layer in reversed(self.layers):
            if any(name in wanted and name not in self.agreeing for name in layer.outputs):
                wanted.update(layer.inputs)
        return wanted & self.agreeing


class _Sides:
    def __init__(self, ours: Recording, theirs: Recording, paired: Counterparts, bar: float) -> None:
        self._paired = paired
        self._ours, self._theirs = _Side(ours, paired.our_facts(), bar), _Side(theirs, paired.their_facts(), bar)

    def parting(self, least: float) -> Parting | None:
        ours, theirs, pairs = self._ours, self._theirs, self._paired.pairs
        made = (name for layer in ours.layers for name in layer.outputs)
        for pair in (pairs[name] for name in made if name in pairs and name not in ours.right):
            stretches = ours.leading_to(pair.ours), theirs.leading_to(pair.theirs)
            if max(map(len, stretches)) > _LONGEST:
                break
            if pair.by != "values" or pair.theirs not in theirs.right:
                return self._earlier(self._at(pair, *stretches, least), least)
        return self._by_place(least)

    def _earlier(self, parting: Parting, least: float) -> Parting:
        """A gross error leaves tensors that values cannot pair. Then it begins where both models leave what agrees."""
        several = parting.ours[1:] and parting.fork and parting.fork is not parting.theirs[-1]
        if several and parting.pair and parting.pair.error > _GROSS:
            found = self._by_place(least)
            if found and found.pair and _GROSS < found.pair.error < math.inf:
                return found
        return parting

    def _by_place(self, least: float) -> Parting | None:
        """With no pair near the fault, the first doubtful layers of both models are taken to be one."""
        doubtful = self._ours.doubtful()
        if not doubtful:
            return None
        theirs = self._theirs.doubtful()[: 4 * _LONGEST]
        forks = ((layer, self._fork([layer], theirs)) for layer in doubtful[:_LONGEST])
        first, fork = next((found for found in forks if found[1]), (doubtful[0], None))
        if not fork:
            return Parting(None, [first], [], None, LEAP)
        if _is_attention(fork) and not _is_attention(first):
            first = _end_of_attention(doubtful[doubtful.index(first) :][:_LONGEST]) or first
        names = first.outputs[0], fork.outputs[0]
        pair = Pair(*names, self._paired.error(*names), "place")
        return self._at(pair, self._ours.leading_to(pair.ours), [fork], least)

    def _at(self, pair: Pair, ours: list[Layer], theirs: list[Layer], least: float) -> Parting:
        inherited = max((self._ours.facts[name].error or 0 for name in self._ours.sources(ours)), default=0)
        leap = pair.error / max(inherited, least) if math.isfinite(pair.error) else math.inf
        return Parting(pair, ours, theirs, self._fork(ours, theirs), leap)

    def _fork(self, ours: list[Layer], theirs: list[Layer]) -> Layer | None:
        def read(side: _Side, layers: list[Layer]) -> set[Hashable]:
            return {side.facts[name].counterpart for name in side.sources(layers)}

        shared = read(self._ours, ours)
        return next((layer for layer in theirs if shared & read(self._theirs, [layer])), None)


def _is_attention(layer: Layer) -> bool:
    return "attention" in layer.operator.lower()


def _end_of_attention(layers: list[Layer]) -> Layer | None:
    """Where attention is written out, its result is that of the product after the softmax."""
    after = dropwhile(lambda layer: layer.operator.lower() != "softmax", layers)
    return next((layer for layer in after if layer.operator == "MatMul"), None)
