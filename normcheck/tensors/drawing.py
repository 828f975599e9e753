"""Drawing a whole set of inputs: sizes that fit the graph, and values that fit each input's role at those sizes."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from normcheck.errors import InputError
from normcheck.flow import Flow, flow_of
from normcheck.flow.branches import Fork
from normcheck.flow.rehearsal import Rehearsal, known_input
from normcheck.flow.roles import MOST_SETTINGS
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.formats.sketch import Known
from normcheck.runtimes.values import from_bfloat16_bits, to_bfloat16_bits
from normcheck.schema.options import Options
from normcheck.signature import Array, Signature, TensorInfo, Tensors
from normcheck.tensors.fitting import fit
from normcheck.tensors.generate import STYLES, Style, check_generation, completed, generate, range_for
from normcheck.tensors.shapes import Shapes, is_named_mask, open_axes

# No search goes beyond this many elements in all inputs, unless it starts there.
MOST_ELEMENTS = 2**24
# A condition on a larger input is left to the reference, since the API plans too.
_MOST_REHEARSED = 2**20


class Change(NamedTuple):
    """What is done to an input's values to make a condition go the other way: `offset + scale * value`."""

    offset: float
    scale: float = 0
    # Of the value's magnitude.
    unsigned: bool = False

    def applied(self, array: Array) -> Array:
        values = (np.abs(array) if self.unsigned else array) * self.scale if self.scale else np.zeros(array.shape)
        return np.asarray(values + self.offset).astype(array.dtype)


@dataclass(frozen=True)
class Recipe:
    """What decides one set of inputs, beside the seed."""

    # The value of each free size.
    sizes: Mapping[str, int]
    # Another number gives other values.
    number: int = 0
    style: Style = STYLES[0]
    changes: Mapping[str, Change] = field(default_factory=dict)


class Drawer:
    """Completes one set of the user's inputs, which may be empty. Bad options raise `InputError`."""

    def __init__(self, model: ModelInfo, options: Options, given: Tensors) -> None:
        self.declared, self.options, self.given = model, options, given
        held = tuple(info.as_held() for info in model.signature.inputs)
        self.model = model = replace(model, signature=Signature(held, model.signature.outputs))
        self.axes = open_axes(model, options.shapes, {name: array.shape for name, array in given.items()})
        self.missing = [info for info in model.signature.inputs if info.name not in given]
        if self.missing or options.ranges:
            check_generation(self.missing, self.axes.shapes(self.axes.start), options.ranges)
        self._rehearsed: dict[str, tuple[Rehearsal, dict[str, InputRole]]] = {}

    @cached_property
    def first(self) -> Recipe:
        """The recipe of the first set. It has the sizes of the user's tensors."""
        return self.fitted(Recipe(self.axes.start), self.axes.held)

    @cached_property
    def forks(self) -> list[Fork]:
        return self._flow.forks if self._flow else []

    def shapes(self, recipe: Recipe) -> Shapes:
        return self.axes.shapes(recipe.sizes)

    def elements(self, recipe: Recipe) -> int:
        return sum(map(math.prod, self.shapes(recipe).values()))

    def draw(self, recipe: Recipe) -> Tensors:
        shapes = self.shapes(recipe)
        if not self.missing and all(array.shape == shapes[name] for name, array in self.given.items()):
            return dict(self.given)
        roles = self.roles(recipe)
        drawn = {info.name: self._tensor(info, recipe, roles[info.name]) for info in self.model.signature.inputs}
        return self.representable(drawn)

    def representable(self, inputs: Tensors) -> Tensors:
        """The inputs with those of type bfloat16, which are held as float32, rounded to it."""
        narrow = (info.name for info in self.declared.signature.inputs if info.dtype == "bfloat16")
        return inputs | {name: from_bfloat16_bits(to_bfloat16_bits(inputs[name])) for name in narrow}

    def roles(self, recipe: Recipe) -> dict[str, InputRole]:
        """Each input's role at the recipe's sizes."""
        shapes = self.shapes(recipe)
        inputs = self.missing if recipe.sizes == self.axes.start else self.model.signature.inputs
        # Only indices, lengths and parameters depend on the sizes of other tensors.
        if all(info.dtype == "float32" and math.prod(shapes[info.name]) > 2 * MOST_SETTINGS for info in inputs):
            return self._roles(self._known(shapes, {}), Rehearsal({}))
        return self._rehearse(recipe, None)[1]

    def rehearse(self, recipe: Recipe, told: Tensors | None = None) -> Rehearsal:
        return self._rehearse(recipe, told)[0]

    def fitted(self, recipe: Recipe, kept: Collection[str] = (), *, search: bool = True) -> Recipe:
        """The recipe with sizes that the graph can take, as far as any are found. The `kept` ones do not change."""
        keys = [key for key in recipe.sizes if key not in kept]
        recipe = replace(recipe, sizes={**recipe.sizes, **self._masks_over_caches(recipe, keys)})
        if not (search and keys and self.model.sketch):
            return recipe
        most = max(MOST_ELEMENTS, 4 * self.elements(recipe))

        def rehearse(sizes: Mapping[str, int]) -> Rehearsal | None:
            trial = replace(recipe, sizes=sizes)
            return self.rehearse(trial) if self.elements(trial) <= most else None

        return replace(recipe, sizes=fit(recipe.sizes, self._groups(keys), rehearse))

    @cached_property
    def cache_sizes(self) -> set[str]:
        """The free sizes that are the length of a decoder's cache."""
        lengths = (self.axes.of[name][axis] for name, axis in self._caches.items())
        return {key for key in lengths if isinstance(key, str) and key in self.axes.start}

    @cached_property
    def mask_sizes(self) -> set[str]:
        """The free sizes that only masks have, as their length."""
        masks = [axes for name, axes in self.axes.of.items() if name in self._masks]
        others = {axis for name, axes in self.axes.of.items() if name not in self._masks for axis in axes}
        return {key for *_, key in masks if isinstance(key, str) and key not in others}

    @cached_property
    def _caches(self) -> dict[str, int]:
        """Each input that is a decoder's cache, with the axis that grows."""
        found = {}
        for name, axes in self.axes.of.items():
            free = [axis for axis, key in enumerate(axes) if axis and isinstance(key, str)]
            if self._flow:
                axis = self._flow.roles.cache_axis(name, len(axes), free) if len(axes) > 1 else None
            else:
                axis = free[-1] if free and "past" in name.lower() else None
            if axis is not None:
                found[name] = axis
        return found

    @cached_property
    def _masks(self) -> set[str]:
        roles = self._roles(self._known(self.axes.shapes(self.axes.start), {}), Rehearsal({}))
        return {name for name, role in roles.items() if role.mask}

    def _masks_over_caches(self, recipe: Recipe, keys: Sequence[str]) -> dict[str, int]:
        """A mask covers the cache and the new tokens, also in a graph that would take a longer one."""
        if not (keys and self._caches):
            return {}
        shapes, (name, axis) = self.shapes(recipe), next(iter(self._caches.items()))
        new = [shape[1] for one, shape in shapes.items() if one not in {*self._caches, *self._masks} and len(shape) > 1]
        return {key: shapes[name][axis] + new[0] for key in self.mask_sizes if key in keys and new}

    def _groups(self, keys: Sequence[str]) -> list[list[str]]:
        """The free sizes in the order in which a search should change them: a mask's first, and the batch last."""
        kinds = self.axes.kinds
        singles = sorted(keys, key=lambda key: (kinds[key] == "batch", key not in self.mask_sizes and "+" not in key))
        together = [
            [key for key in dict.fromkeys(axes[start:end]) if isinstance(key, str) and key in keys]
            for axes in self.axes.of.values()
            if len(axes) > 3
            for start, end in ((2, None), (1, -1))
        ]
        together.append([key for key in keys if kinds[key] == "side"])
        sides = dict.fromkeys(tuple(group) for group in together if len(group) > 1)
        batches = [key for key in singles if kinds[key] == "batch"]
        others = [[key] for key in singles if key not in batches]
        return [*map(list, sides), *others, *[batches] * (len(batches) > 1), *([key] for key in batches)]

    def _rehearse(self, recipe: Recipe, told: Tensors | None) -> tuple[Rehearsal, dict[str, InputRole]]:
        """Rehearse, and draw the values that decide shapes or branches, until they no longer change."""
        key = repr((recipe, told))
        if key not in self._rehearsed:
            shapes, rehearsal = self.shapes(recipe), Rehearsal({})
            values: Tensors = {}
            roles = self._roles(self._known(shapes, values), rehearsal)
            for _ in range(4):
                drawn = {
                    info.name: self._tensor(info, recipe, roles[info.name])
                    for info in self.model.signature.inputs
                    if self._matters(info, shapes[info.name], roles[info.name])
                }
                if rehearsal.steps and _are_equal(drawn, values):
                    break
                inputs = self._known(shapes, values := drawn)
                rehearsal = self._flow.rehearser.rehearse(inputs, told) if self._flow else rehearsal
                roles = self._roles(inputs, rehearsal)
            # A search makes hundreds, and needs only the last few again.
            self._rehearsed = dict(list(self._rehearsed.items())[-3:]) | {key: (rehearsal, roles)}
        return self._rehearsed[key]

    def _matters(self, info: TensorInfo, shape: tuple[int, ...], role: InputRole) -> bool:
        """Whether a rehearsal needs an input's values. Until its role says what they must be, any would mislead."""
        if info.dtype == "str":
            return False
        if any(info.name in fork.inputs for fork in self.forks):
            return math.prod(shape) <= _MOST_REHEARSED
        is_set = role.values or info.name in self.given or info.name in self.options.ranges
        return bool(is_set) and math.prod(shape) <= 2 * MOST_SETTINGS

    def _tensor(self, info: TensorInfo, recipe: Recipe, role: InputRole) -> Array:
        shape, own = self.shapes(recipe)[info.name], self.given.get(info.name)
        if own is not None and all(recipe.sizes[key] == self.axes.start[key] for key in self.axes.held):
            return own
        if own is not None and own.size and not (role.length or role.mask or role.distinct):
            # The user's values are the ones that the model is meant for, so they are cropped or repeated.
            own = np.asarray(own[np.ix_(*(np.arange(new) % old for new, old in zip(shape, own.shape, strict=True)))])
            return own % role.table_size if role.table_size and own.max(initial=0) >= role.table_size else own
        info = info if own is None else TensorInfo.of(info.name, own)
        random = np.random.default_rng([self.options.seed, recipe.number, self.model.input_names.index(info.name)])
        bounds = range_for(info, self.options.ranges)
        values = generate(info, shape, role, bounds, recipe.style, random, first=recipe.number == 0)
        return recipe.changes[info.name].applied(values) if info.name in recipe.changes else values

    def _known(self, shapes: Shapes, values: Tensors) -> dict[str, Known]:
        inputs = self.model.signature.inputs
        return {info.name: known_input(info.dtype, shapes[info.name], values.get(info.name)) for info in inputs}

    def _roles(self, inputs: dict[str, Known], rehearsal: Rehearsal) -> dict[str, InputRole]:
        shapes = {name: tuple(size or 0 for size in known.shape or ()) for name, known in inputs.items()}
        found = {}
        for info in self.model.signature.inputs:
            role = self.model.roles.get(info.name, InputRole())
            if self._flow:
                role = self._flow.roles.of(info.name, inputs, rehearsal, silent=not self.model.noise_can_be_fixed)
            found[info.name] = completed(self.model, info, role, shapes)
        return found

    @cached_property
    def _flow(self) -> Flow | None:
        return flow_of(self.model.sketch) if self.model.sketch else None


def drawer_for(model: ModelInfo, options: Options, given: Tensors) -> Drawer:
    """A drawer that takes the names of sizes at their word, unless the graph then fits no sizes.

    Exporters often give one name to sizes that differ, such as those of a decoder's tokens and of its mask.
    """

    def fault(one: Drawer) -> int:
        """2 if no sizes fit, and 1 if a length fits only as 1, which broadcasts."""
        shrunk = (
            size == 1 != one.axes.start[key] for key, size in one.first.sizes.items() if one.axes.kinds[key] == "length"
        )
        return 2 if one.rehearse(one.first).misfit else any(shrunk)

    drawer = Drawer(model, options, given)
    if not (drawer.missing and drawer.axes.start and model.sketch and fault(drawer)):
        return drawer

    def unnamed(info: TensorInfo) -> TensorInfo:
        kept = [name for name in options.shapes if not (is_named_mask(info) and (info.shape or ())[-1:] == (name,))]
        shape = info.shape and tuple(None if isinstance(n, str) and n not in kept else n for n in info.shape)
        return replace(info, shape=shape)

    signature = Signature(tuple(map(unnamed, model.signature.inputs)), model.signature.outputs)
    with suppress(InputError):  # --shape names a size that only a mask has
        other = Drawer(replace(model, signature=signature), options, given)
        return min(drawer, other, key=fault)
    return drawer


def with_zeros(model: ModelInfo, options: Options, given: Tensors) -> Tensors:
    """The user's inputs with zeros for the others, in shapes that agree with them."""
    drawer = drawer_for(model, options, given)
    shapes = drawer.shapes(drawer.first)
    zeros = {info.name: np.zeros(shapes[info.name], info.dtype) for info in drawer.missing}
    return {name: (given | zeros)[name] for name in model.input_names}


def with_masks_following(model: ModelInfo, shapes: Shapes, asked: Collection[str]) -> Shapes:
    """The shapes with a decoder's mask as long as its cache and its new tokens, unless the mask is `asked` for."""
    blanks = {info.name: np.broadcast_to(np.float32(0), shapes[info.name]) for info in model.signature.inputs}
    drawer = Drawer(model, Options(), blanks)
    named = {*asked, *(axis for name in asked for axis in drawer.axes.of.get(name, ()))}
    recipe = Recipe(drawer.axes.start)
    return drawer.shapes(drawer.fitted(recipe, recipe.sizes.keys() - (drawer.mask_sizes - named), search=False))


def _are_equal(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(array, other[name]) for name, array in one.items())
