"""Other recipes than the first, the likeliest first: for when it gives no answer, and to take a model's other paths.

Only a run can tell whether a recipe is valid, so whoever has a reference chooses among them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, permutations, product

import numpy as np

from normcheck.flow.branches import Fork
from normcheck.signature import TensorInfo
from normcheck.tensors.drawing import MOST_ELEMENTS, Change, Drawer, Recipe
from normcheck.tensors.generate import LOUD, QUIET, STYLES, extremes, range_for

# The sizes that models are commonly made for.
_COMMON = {"side": (224, 256, 128, 32, 320, 384, 512, 640), "length": (1, 128, 512, 1024, 2048, 16000, 65536)}
# A model whose tensors are all smaller costs so little that a larger batch does not matter.
_SMALL = 2**16
# One row of a table takes one path through a tree, so there the batch grows by more.
_TINY, _MORE_ROWS = 2**9, 17
_MOST_CHANGES = 400


def other_values(recipe: Recipe, *, louder: bool = False, quieter: bool = False) -> Iterator[Recipe]:
    styles = dict.fromkeys([*(LOUD if louder else [QUIET] if quieter else []), *STYLES[1:]])
    yield from (replace(recipe, style=style) for style in styles)
    yield from (replace(recipe, number=recipe.number + 10 * step) for step in (1, 2))


def other_sizes(drawer: Drawer, recipe: Recipe) -> Iterator[Recipe]:
    """For models whose graph is not known, or hides what it needs behind an operator that is not."""
    axes = drawer.axes
    free = [key for key in axes.start if key not in axes.held]
    batches, rest = ([key for key in free if (axes.kinds[key] == "batch") == side] for side in (True, False))
    alone = dict.fromkeys(batches, 1)
    changes = [{}, alone, dict.fromkeys(free, 1), dict.fromkeys(free, 16)]
    if caches := drawer.cache_sizes:  # one new token, and a mask that covers it and the cache
        changes.append({key: 16 if key in caches else 17 if key in drawer.mask_sizes else 1 for key in free})
    changes += [{key: size} | alone for key in rest[:3] for size in (1, 3)]
    for kind, sizes in _COMMON.items():
        keys = [key for key in rest if axes.kinds[key] == kind] or (batches if not rest else [])
        changes += [alone | dict.fromkeys(keys, size) for size in sizes]
    seen = [dict(recipe.sizes)]
    for change in changes:
        trial = replace(recipe, sizes=axes.changed(axes.start, change))
        if trial.sizes not in seen and drawer.elements(trial) <= MOST_ELEMENTS:
            seen.append(dict(trial.sizes))
            yield trial


def resizings(drawer: Drawer, recipe: Recipe) -> list[dict[str, int]]:
    """Ways to change every free size. Sizes grow where that is cheap, since a frozen slice shows only then."""
    kinds, sizes = drawer.axes.kinds, recipe.sizes
    largest = max(drawer.elements(recipe), drawer.rehearse(recipe).largest())
    batches = {size for key, size in sizes.items() if kinds[key] == "batch"}
    # An unnamed size that was fitted to the batch, as in a recurrent state, is the batch.
    kinds = kinds | {key: "batch" for key, size in sizes.items() if size in batches and size != drawer.axes.start[key]}
    odd, round_, other = {}, {}, {}
    for place, (key, size) in enumerate(sizes.items()):
        if "+" in key and any(term.strip() in sizes for term in key.split("+")):
            continue
        grows = largest <= _SMALL or size <= (1 if kinds[key] == "batch" else 64)
        round_[key] = max(2 * size, 2) if grows else size // 2
        other[key] = size // 2 if grows and size > 1 else 2 * size + 1
        if kinds[key] == "batch":
            odd[key] = size + (_MORE_ROWS if largest <= _TINY else 1) if grows else 1
        elif kinds[key] == "side":  # unlike its neighbour, so that swapped sides show
            odd[key] = (size * 3 // 2 + 1) // 2 * 2 if grows and place % 2 else round_[key]
        else:
            odd[key] = size * 3 // 2 - 1 if grows and size > 4 else round_[key]
            odd[key] += 2 * (key in drawer.cache_sizes)  # unlike the number of new tokens
    return [odd, round_, other] if odd else []


def resized(drawer: Drawer, recipe: Recipe, changes: Mapping[str, int], *, keep: bool = False) -> Recipe:
    """The recipe with changed sizes, and then fitted. With `keep`, fitting leaves the changed ones alone."""
    changed = replace(recipe, sizes=drawer.axes.changed(recipe.sizes, changes))
    return drawer.fitted(changed, changes if keep else (), search=not drawer.model.may_be_frozen)


def steerings(drawer: Drawer, recipe: Recipe, fork: Fork) -> Iterator[Recipe]:
    """Recipes that may send an If the other way, by values or sizes around the numbers in its condition."""
    free = [info for info in drawer.missing if info.name in fork.inputs and info.dtype != "str"]
    shapes = drawer.shapes(recipe)
    options = {info.name: _changes(drawer, info, shapes[info.name], fork) for info in free}
    singles = ({name: change} for name, changes in options.items() for change in changes)
    several = (dict(zip(options, each, strict=True)) for each in product(*(own[:7] for own in options.values())))
    for changes in islice((*singles, *islice(several if len(options) > 1 else (), _MOST_CHANGES)), _MOST_CHANGES):
        yield replace(recipe, changes={**recipe.changes, **changes})
    if fork.on_sizes:
        sizes = dict.fromkeys(int(n) + step for n in fork.numbers if n >= 1 for step in (0, 1, -1))
        for size, key in product(filter(None, sizes), recipe.sizes):
            trial = replace(recipe, sizes=drawer.axes.changed(recipe.sizes, {key: size}))
            if key not in drawer.axes.held and drawer.elements(trial) <= MOST_ELEMENTS:
                yield trial


def _changes(drawer: Drawer, info: TensorInfo, shape: tuple[int, ...], fork: Fork) -> list[Change]:
    dtype, bounds = np.dtype(info.dtype), range_for(info, drawer.options.ranges)
    numbers = [*fork.numbers, 0, 1]
    # What is compared may have been computed from the input with another of the numbers.
    numbers += [n for a, b in permutations(fork.numbers[:4], 2) for n in (a * b, a + b, a - b, b and a / b)]
    if dtype.kind == "b":
        values = [1.0, 0.0]
    elif dtype.kind == "f":
        # Away from the boundary first, where rounding cannot change the side.
        values = [value for n in numbers for value in (n + abs(n) / 2 + 0.25, n - abs(n) / 2 - 0.25, n)]
    else:
        values = [value for n in map(int, numbers) for value in (n, n // 2, n + 1, n - 1, 2 * n)]
    least, most = bounds or extremes(dtype)
    values = [value for value in dict.fromkeys(values) if least <= value <= most]
    if bounds or dtype.kind != "f" or np.prod(shape) <= 1:
        return [Change(value) for value in values]
    # Data stays varied, unless only one value will do.
    signs = [Change(0, scale, unsigned) for scale, unsigned in ((-1, False), (1, True), (-1, True), (10, False))]
    return [*signs, *(Change(value, scale) for scale in (0.1, 0.001, 0) for value in values[:9])]
