"""Pair the inner tensors of two models that ran on the same input.

Values are the best evidence, since converters reuse names for other tensors. Names and the exporter's metadata pair
what values cannot: the tensors that are far off.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, permutations
from typing import Literal, NamedTuple

import numpy as np

from normcheck.diagnosis.incident import distance
from normcheck.diagnosis.recording import Recording
from normcheck.signature import Array

# Tensors are compared at this many places first, in every order of their axes.
_PLACES, _MOST_AXES = 256, 5
# Unrelated tensors are further apart than this. Very small ones may be near by chance.
_NEAR, _NEAR_IF_SMALL, _SMALL = 0.7, 1e-3, 8
# Several tensors may share a counterpart if they are this near to it, as a cast's input and output are.
_SHARED = 2e-3
# The same values are in another order if they are this far apart in every order of the axes.
_SHUFFLED = 0.1
_MASK_BELOW = -9000


class Pair(NamedTuple):
    ours: str
    theirs: str
    # As l2_rel. It is infinite for another size, or where a NaN or an infinity does not match.
    error: float
    by: Literal["name", "metadata", "values", "place"]


class Facts(NamedTuple):
    """What the pairing shows of one tensor. `counterpart` is equal for a pair, and for all copies of its tensors."""

    error: float | None
    counterpart: Hashable
    is_telling: bool


@dataclass(frozen=True)
class _Print:
    """What is kept in memory of one tensor."""

    size: int
    shape: tuple[int, ...]
    # Equal for a tensor and for its reshaped or transposed copies.
    checksum: int
    # The orders of its axes, its own first, and in each a sample of its values.
    orders: list[tuple[int, ...]]
    samples: Array
    # Whether it shows that what it was made from is right. Integers and constant fills hide most errors.
    is_telling: bool

    @classmethod
    def of(cls, array: Array) -> "_Print":
        array = array.squeeze()
        axes = tuple(range(array.ndim))
        orders = list(permutations(axes)) if array.ndim <= _MOST_AXES else [axes]
        places = np.random.default_rng(0).integers(array.size, size=_PLACES) if array.size > _PLACES else slice(None)
        with np.errstate(all="ignore"):
            samples = np.stack([array.transpose(order).flat[places] for order in orders]).astype(np.float32)
        samples[~np.isfinite(samples) | (samples < _MASK_BELOW)] = 0
        checksum = int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))
        varies = bool(array.min() != array.max())
        is_telling = varies and (array.dtype.kind == "f" or array.itemsize <= 2)
        return cls(array.size, array.shape, checksum, orders, samples, is_telling)

    @property
    def content(self) -> tuple[int, int]:
        return self.size, self.checksum


class Counterparts:
    """`pairs` has the counterpart of each of our tensors that has one. `tick` is called often, and may raise."""

    def __init__(self, ours: Recording, theirs: Recording, tick: Callable[[], object], *, same_file: bool) -> None:
        self._ours, self._theirs, self._tick = ours, theirs, tick
        self._prints = self._printed(ours), self._printed(theirs)
        self.pairs = {} if same_file else self._by_values()
        self._add_named()
        if not same_file:
            self._part_shuffled()

    def our_facts(self) -> dict[str, Facts]:
        ours, theirs = self._prints
        return {name: Facts(None, None, one.is_telling) for name, one in ours.items()} | {
            name: Facts(pair.error, theirs[pair.theirs].content, ours[name].is_telling)
            for name, pair in self.pairs.items()
        }

    def their_facts(self) -> dict[str, Facts]:
        """A copy of a tensor has that one's error."""
        theirs, least = self._prints[1], dict[Hashable, float]()
        for pair in self.pairs.values():
            content = theirs[pair.theirs].content
            least[content] = min(pair.error, least.get(content, math.inf))
        return {name: Facts(least.get(one.content), one.content, one.is_telling) for name, one in theirs.items()}

    def shared(self) -> set[str]:
        """Their tensors that we have too."""
        return {name for name, one in self.their_facts().items() if one.error is not None and one.error < _SHARED}

    def error(self, ours: str, theirs: str) -> float:
        """How far one tensor is from the other, in the order of axes that suits best."""
        self._tick()
        one, other = self._prints[0].get(ours), self._prints[1].get(theirs)
        if not one or not other or one.size != other.size:
            return math.inf
        got, right = self._ours.values[ours].squeeze(), self._theirs.values[theirs].squeeze()
        turned, theirs_turned = _apart(one.samples, other.samples[0]), _apart(one.samples[0], other.samples)
        # A transposition must explain more than chance does.
        if min(turned.min(), theirs_turned.min()) < min(_NEAR, turned[0] / 2):
            if turned.min() <= theirs_turned.min():
                got = got.transpose(one.orders[turned.argmin()])
            else:
                right = right.transpose(other.orders[theirs_turned.argmin()])
        return distance({"": got.reshape(-1)}, {"": right.reshape(-1)})

    def _printed(self, recording: Recording) -> dict[str, _Print]:
        prints = {}
        for name in recording.tensors():
            self._tick()
            if (array := recording.values[name]).size and array.dtype.kind != "U":
                prints[name] = _Print.of(array)
        return prints

    def _by_values(self) -> dict[str, Pair]:
        """Take the nearest two tensors, then the nearest of the rest, and so on."""
        ours, theirs = self._prints
        found: dict[Hashable, Pair] = {}
        taken: set[Hashable] = set()
        for (apart, name), tied in groupby(sorted(self._near()), key=lambda near: near[:2]):
            free = [other for _, _, other in tied if apart < _SHARED or theirs[other].content not in taken]
            if free and ours[name].content not in found:
                # The sample may have missed the few values in which two of their tensors differ.
                error, other = min((self.error(name, other), other) for other in free[:3])
                found[ours[name].content] = Pair(name, other, error, "values")
                taken.add(theirs[other].content)
        return {name: found[one.content]._replace(ours=name) for name, one in ours.items() if one.content in found}

    def _near(self) -> Iterator[tuple[float, str, str]]:
        """The tensors whose samples are near. Of their copies, the first stands for all."""
        by_size: dict[int, dict[Hashable, str]] = defaultdict(dict)
        for name, one in self._prints[1].items():
            by_size[one.size].setdefault(one.content, name)
        stacks = {}
        for size, distinct in by_size.items():
            each = [self._prints[1][name].samples for name in distinct.values()]
            stacks[size] = np.concatenate(each), np.cumsum([0, *map(len, each[:-1])])
        for name, one in self._prints[0].items():
            self._tick()
            if one.size in stacks:
                samples, starts = stacks[one.size]
                theirs_turned = np.minimum.reduceat(_apart(one.samples[0], samples), starts)
                apart = np.minimum(theirs_turned, _apart(one.samples[:, None], samples[starts]).min(0))
                bar = _NEAR if one.size >= _SMALL and one.is_telling else _NEAR_IF_SMALL
                others = by_size[one.size].values()
                yield from ((float(x), name, other) for x, other in zip(apart, others, strict=True) if x < bar)

    def _add_named(self) -> None:
        """Pair by what survives a conversion, unless values have given either tensor a far better counterpart."""
        their_prints = self._prints[1]
        their_errors = {name: one.error for name, one in self.their_facts().items() if one.error is not None}
        their_keys = _keys(self._theirs)
        for key, name in _keys(self._ours).items():
            other, known = their_keys.get(key), self.pairs.get(name)
            if other not in their_prints or name not in self._prints[0] or (known and known.by != "values"):
                continue
            is_same = known and their_prints[known.theirs].content == their_prints[other].content
            error = known.error if known and is_same else self.error(name, other)
            if is_same or error <= 3 * min(known.error if known else math.inf, their_errors.get(other, math.inf)):
                self.pairs[name] = Pair(name, other, error, "name" if isinstance(key, str) else "metadata")

    def _part_shuffled(self) -> None:
        """A tensor took the pair of any other with its values. That hides a wrong order, as of a pixel shuffle."""
        ours, theirs = self._prints
        copies = defaultdict(list)
        for name, one in theirs.items():
            copies[one.content].append(name)
        for name, pair in self.pairs.items():
            self._tick()
            one, others = ours[name], copies[theirs[pair.theirs].content]
            alike = [other for other in others if theirs[other].shape == one.shape]
            if alike and one.is_telling and pair.error < _SHARED:
                turned = (_apart(one.samples[0], theirs[other].samples).min() for other in others)
                back = (_apart(one.samples, theirs[other].samples[0]).min() for other in others)
                if min(*turned, *back) > _SHUFFLED:
                    self.pairs[name] = Pair(name, alike[-1], self.error(name, alike[-1]), "place")


def _keys(recording: Recording) -> Mapping[Hashable, str]:
    """Tensors by their names, and by the line or the innermost module of which they are the result."""
    keys: dict[Hashable, str] = {}
    layers = [layer for layer in recording.layers if layer.outputs]
    if recording.has_lasting_names:
        keys |= {name: layer.outputs[0] for layer in layers for name in layer.former_names}
        keys |= {name: name for name in recording.tensors()}
    outer = {(layer.module or "").rpartition(".")[0] for layer in layers} | {None}
    for key in (lambda one: (one.module, one.source), lambda one: (one.module,)):
        runs = [(place, list(run)[-1]) for place, run in groupby(layers, key)]
        counts = Counter(place for place, _ in runs)
        for place, last in runs:
            # What runs twice, as a shared activation does, says nothing of which time it is.
            if counts[place] == 1 and (last.source if len(place) > 1 else last.module not in outer):
                keys[place] = last.outputs[0]
    return keys


def _apart(got: Array, right: Array) -> Array:
    """The l2_rel along the last axis."""
    with np.errstate(all="ignore"):
        apart = np.linalg.norm(got - right, axis=-1) / (np.linalg.norm(right, axis=-1) + 1e-30)
    return np.where(np.isnan(apart), math.inf, apart)
