"""The shapes of inputs: which sizes are free, which of them go together, and what they are at first."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from normcheck.errors import InputError, suggest
from normcheck.formats.base import InputRole, ModelInfo
from normcheck.runtimes.torch import formulas
from normcheck.runtimes.torch.formulas import Range
from normcheck.signature import Dimension, TensorInfo

Kind: TypeAlias = Literal["batch", "channels", "side", "length"]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
# Above 1, where broadcasting hides faults, and unlike each other, so that swapped axes show. A picture's side
# survives the five halvings of a typical convolutional net.
_USUAL: dict[Kind, int] = {"batch": 2, "channels": 3, "side": 64, "length": 16}
# What exporters write for "any size". Axes that share such a name need not share a size.
_PLACEHOLDER = re.compile(r"none|null|unk|unknown|dynamic|dyn|any|-1|[?*_]+", re.IGNORECASE)
# Converters number the axes that they know nothing of, also those that go together.
_NUMBERED = re.compile(r"unk_+\d+|.*dynamic.*\d", re.IGNORECASE)
# Traced sizes with more elements than this make a run slow, and the usual ones show as much.
_MOST_TRACED = 2**20


@dataclass(frozen=True)
class Axes:
    """The axes of a model's inputs. Each has a size that nothing may change, or the key of a free size."""

    of: dict[str, tuple[int | str, ...]]
    # Each free size's first value and its kind.
    start: dict[str, int]
    kinds: dict[str, Kind]
    # The free sizes that the user's own tensors have.
    held: frozenset[str]
    # Where the file declares ranges, an axis may also be a formula of free sizes and of those that `--shape` has set.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    pinned: Mapping[str, int] = field(default_factory=dict)

    def shapes(self, sizes: Mapping[str, int]) -> Shapes:
        def size(axis: int | str) -> int:
            if isinstance(axis, int):
                return axis
            return sizes[axis] if axis in sizes else max(0, formulas.evaluate(axis, {**self.pinned, **sizes}))

        return {name: tuple(map(size, axes)) for name, axes in self.of.items()}

    def changed(self, sizes: Mapping[str, int], changes: Mapping[str, int]) -> dict[str, int]:
        """`sizes` with these changes. A size that is named as a sum, such as `past + length`, follows its terms."""
        moved = {key: sum(changes[term] - sizes[term] for term in _terms(key) if term in changes) for key in sizes}
        wanted = {key: changes.get(key, max(0, size + moved[key])) for key, size in sizes.items()}
        return {
            key: size if size == sizes[key] else _within(size, self.ranges.get(key)) for key, size in wanted.items()
        }


def open_axes(model: ModelInfo, asked: Mapping[str, Sequence[int]], given: Mapping[str, Sequence[int]]) -> Axes:
    """The axes that `--shape` leaves free. `given` has the shapes of the user's tensors."""
    inputs = {info.name: info for info in model.signature.inputs}
    pinned = _asked_symbols(inputs, asked)
    if given and given.keys() < inputs.keys():
        _asked_symbols(inputs, {**asked, **given}, "--inputs with --shape" if asked else "--inputs")
    # The symbols that follow from the user's tensors, where the file declares ranges.
    implied: dict[str, int] = {}
    if model.size_ranges:
        pinned = _ranged_symbols(model, asked, "--shape")
        implied = _ranged_symbols(model, {**asked, **given}, "--inputs", as_torch=True)
    usual = _first_sizes(model)
    fixed = _fixed_by_the_file(model)
    for (name, axis), size in fixed.items():
        if name not in given and name not in asked and (symbol := _symbol(inputs[name], axis)):
            pinned.setdefault(symbol, size)
    of: dict[str, tuple[int | str, ...]] = {name: tuple(asked[name]) for name in inputs if name in asked}
    start: dict[str, int] = {}
    kinds: dict[str, Kind] = {}
    known = {name: shape for name, shape in {**asked, **given}.items() if name in inputs}

    def place(info: TensorInfo, axis: int) -> int | str:
        assert info.shape is not None
        declared, symbol, own = info.shape[axis], _symbol(info, axis), given.get(info.name)
        if isinstance(declared, int):
            return declared
        if declared and (symbols := [name for name in formulas.symbols_in(declared) if name in model.size_ranges]):
            for name in (name for name in symbols if name not in pinned):
                start.setdefault(name, implied.get(name, usual[name]))
                kinds.setdefault(name, _kind("", axis, len(info.shape)))
                held.update([name] if name in implied else [])
            return pinned.get(declared, declared)
        if (info.name, axis) in fixed or declared in pinned:
            return own[axis] if own else pinned.get(str(declared), fixed.get((info.name, axis), 0))
        # Inputs that are declared alike, such as the caches of all layers, most often have the same shape.
        key = symbol or f"axis {axis} of {info}{' mask' if is_named_mask(info) else ''}"
        if own and start.get(key, own[axis]) != own[axis]:
            key = f"axis {axis} of {info.name}"
        kind = _kind(declared or "", axis, len(info.shape))
        if key not in start:
            is_anonymous = not symbol or _NUMBERED.fullmatch(symbol)
            like = _like(inputs, known, info, axis) if is_anonymous else None
            start[key], kinds[key] = own[axis] if own else _USUAL[kind] if like is None else like, kind
        elif symbol and not own and kinds[key] == "batch" and info.shape.count(declared) > 1 and key not in held:
            start[key], kinds[key] = _USUAL["length"], "length"  # a square matrix
        return key

    held: set[str] = set()
    for info in sorted(inputs.values(), key=lambda info: info.name not in given):
        if info.name in asked:
            continue
        if info.shape is not None:
            of[info.name] = tuple(place(info, axis) for axis in range(len(info.shape)))
        elif info.name in given:
            of[info.name] = tuple(given[info.name])
        else:
            example = f"--shape {info.name}=1x3x224x224"
            raise InputError(f"the model declares no shape for input {info.name!r}. Give {example} or --inputs.")
        held.update(axis for axis in of[info.name] if isinstance(axis, str) and info.name in given)
    for key in start.keys() - held:
        if len(terms := _terms(key)) > 1 and not key.startswith("axis "):
            sizes = start | pinned
            start[key] = sum(int(term) if term.isdecimal() else sizes.get(term, _USUAL["length"]) for term in terms)
    of = {name: of[name] for name in inputs}
    return Axes(of, start, kinds, frozenset(held & start.keys()), model.size_ranges, pinned)


def misfit(model: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Why a model that declares ranges does not take inputs of these shapes. None if it does."""
    try:
        _ranged_symbols(model, shapes, "", as_torch=True)
    except InputError as error:
        return str(error).removeprefix(": ")
    return None


def _ranged_symbols(
    model: ModelInfo, asked: Mapping[str, Sequence[int]], flag: str, *, as_torch: bool = False
) -> dict[str, int]:
    """The symbols that these shapes or named sizes set. What the model's ranges or formulas rule out is refused.

    Torch itself takes less than a least size of 2. That is allowed `as_torch`, and for a size with no greatest.
    """
    inputs = {info.name: info for info in model.signature.inputs}
    axes: dict[str, int] = {}
    users: dict[str, str] = {}
    try:
        for name, sizes in asked.items():
            for declared, size in zip((inputs[name].shape or ()) if name in inputs else [name], sizes, strict=False):
                if isinstance(declared, str) and (symbols := formulas.symbols_in(declared)):
                    if {*symbols} <= model.size_ranges.keys() and axes.setdefault(declared, size) != size:
                        raise ValueError(f"the size {declared} cannot be both {axes[declared]} and {size}")
                    users |= dict.fromkeys(symbols, f" in input {name!r}, {inputs[name]}," if name in inputs else "")
        found = formulas.bind(axes)
    except ValueError as error:
        takes = ", ".join(f"{name!r} as {inputs[name]}" for name in asked if name in inputs)
        raise InputError(f"{flag}: {error}." + (f" The model takes {takes}." if takes else "")) from None
    for symbol, size in found.items():
        limits = model.size_ranges[symbol]
        is_lenient = as_torch or limits[1] is None
        if not (formulas.is_within(size, limits) and (is_lenient or size >= limits[0])):
            raise InputError(
                f"{flag}: the size {symbol}{users[symbol]} is {size}, and was exported for "
                f"{formulas.spelt_range(limits)}."
            )
    return found


def _first_sizes(model: ModelInfo) -> dict[str, int]:
    """A first value for each size that has a range. The traced one is known to suit the model."""
    found: dict[str, int] = {}
    traced = model.traced_sizes
    shapes = [info.shape or () for info in model.signature.inputs]
    elements = sum(math.prod(n if isinstance(n, int) else traced.get(n or "", 1) for n in shape) for shape in shapes)
    for shape in shapes if model.size_ranges else ():
        for axis, declared in enumerate(shape):
            for name in (name for name in formulas.symbols_in(str(declared)) if name in model.size_ranges):
                usual = _USUAL[kind := _kind("", axis, len(shape))]
                # The sides of a picture are the likeliest to have conditions that no range shows.
                is_kept = name in traced and (elements <= _MOST_TRACED or kind == "side" or traced[name] < usual)
                found.setdefault(name, _within(traced[name] if is_kept else usual, model.size_ranges[name]))
    return found


def _within(size: int, limits: Range | None) -> int:
    low, high = limits or (0, None)
    return max(size, low) if high is None else min(max(size, low), high)


def bind_shapes(model: ModelInfo, asked: Mapping[str, Sequence[int]]) -> Shapes:
    """A shape for each input by its declaration alone. Sizes that the model cannot be asked for raise `InputError`."""
    axes = open_axes(model, asked, {})
    return axes.shapes(axes.start)


def is_named_mask(info: TensorInfo) -> bool:
    return bool(re.search("masks?(?![a-z])", info.name.lower()))


def rebind_shapes(
    model: ModelInfo, shapes: Mapping[str, tuple[int, ...]], changes: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """`shapes` with the changes of one point of a sweep. What shares a dimension with a change follows it."""
    inputs = {info.name: info for info in model.signature.inputs}
    named = {size for info in inputs.values() for size in info.shape or ()}
    changes = dict(changes)
    # Whatever the model calls its first axis.
    batch = changes.pop("batch")[0] if len(changes.get("batch", ())) == 1 and "batch" not in {*inputs, *named} else None
    symbols = _asked_symbols(inputs, changes, "--sweep")
    batched = [
        name for name, info in inputs.items() if shapes[name] and not isinstance((info.shape or (None,))[0], int)
    ]
    if batch is not None and not batched:
        raise InputError("--sweep: the model's batch size is fixed. Export it with an open first dimension.")
    if batch is not None and model.size_ranges:  # another input's first axis may be a formula of it, or a length
        symbols[str(next(iter(inputs[batched[0]].shape or ()), None))], batched = batch, []
    elif batch is not None:
        symbols |= {first: batch for name in batched if isinstance(first := (inputs[name].shape or (0,))[0], str)}
    before = _asked_symbols(inputs, shapes)
    ranged: dict[str, int] = {}
    if model.size_ranges:
        ranged = _ranged_symbols(model, shapes, "--sweep", as_torch=True)
        ranged |= _ranged_symbols(model, {name: [size] for name, size in symbols.items()}, "--sweep")

    def resized(declared: Dimension, size: int) -> int:
        if isinstance(declared, str) and ranged.keys() & formulas.symbols_in(declared):
            return formulas.evaluate(declared, ranged)
        terms = _terms(declared) if isinstance(declared, str) else []
        moved = sum(symbols[term] - before[term] for term in terms if term in symbols and term in before)
        return symbols.get(str(declared), size + moved) if terms else size

    found = {}
    for name, info in inputs.items():
        sizes = list(map(resized, info.shape or shapes[name], shapes[name]))
        found[name] = tuple(
            changes.get(name) or ([batch, *sizes[1:]] if batch is not None and name in batched else sizes)
        )
    return found


def spelt(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _fixed_by_the_file(model: ModelInfo) -> dict[tuple[str, int], int]:
    """The sizes of open axes that the file has a default for, or that its weights fix."""
    fixed = {}
    for info in model.signature.inputs:
        rank = len(info.shape or ())
        sizes = {
            **dict(enumerate(model.default_shapes.get(info.name, ()))),
            **model.roles.get(info.name, InputRole()).sizes,
        }
        for axis, size in sizes.items():
            if isinstance(size, int) and -rank <= axis < rank:
                fixed[info.name, axis % rank] = size
    return fixed


def _symbol(info: TensorInfo, axis: int) -> str | None:
    """An axis's name, if it says that the size is shared."""
    shape = info.shape or ()
    name = shape[axis]
    if not isinstance(name, str) or _PLACEHOLDER.fullmatch(name):
        return None
    # No model takes only as many pictures as they have rows.
    return None if len(shape) > 3 and name == shape[0] and shape.count(name) > 1 else name


def _like(
    inputs: Mapping[str, TensorInfo], known: Mapping[str, Sequence[int]], info: TensorInfo, axis: int
) -> int | None:
    """The size that the user gave to the same open axis of another input."""
    for name, sizes in known.items():
        shape = inputs[name].shape or ()
        if shape and (axis == 0 or len(shape) == len(info.shape or ())) and not isinstance(shape[axis], int):
            return sizes[axis]
    return None


def _kind(name: str, axis: int, rank: int) -> Kind:
    name = name.lower()
    if "seq" in name or "len" in name:
        return "length"
    if "batch" in name or axis == 0:
        return "batch"
    if "channel" in name:
        return "channels"
    return "side" if rank == 4 else "length"


def _terms(name: str) -> list[str]:
    return [term.strip() for term in name.split("+")]


def _asked_symbols(
    inputs: Mapping[str, TensorInfo], asked: Mapping[str, Sequence[int]], flag: str = "--shape"
) -> dict[str, int]:
    known = {size: None for info in inputs.values() for size in info.shape or () if isinstance(size, str)}
    symbols: dict[str, int] = {}
    # A symbol may occur only in formulas.
    known |= {name: None for size in known for name in formulas.symbols_in(size) if " " in size}
    for name, sizes in asked.items():
        dimensions: Sequence[Dimension]
        if name in inputs:
            if not inputs[name].shape_fits(given := TensorInfo(name, shape=tuple(sizes))):
                raise InputError(f"{flag} for input {name!r}: got {given}, the model takes {inputs[name]}.")
            shape = inputs[name].shape or ()
            # A name that stands twice in one input binds nothing if the sizes differ.
            dimensions = [
                _symbol(inputs[name], axis)
                if len({n for n, d in zip(sizes, shape, strict=True) if d == own}) == 1
                else None
                for axis, own in enumerate(shape)
            ]
        elif name in known and len(sizes) == 1:
            dimensions = [name]
        else:
            raise InputError(f"{flag} names no input or dimension {name!r}: {suggest(name, [*inputs, *known])}")
        for symbol, size in zip(dimensions, sizes, strict=False):
            if isinstance(symbol, str) and symbols.setdefault(symbol, size) != size:
                raise InputError(f"{flag} gives dimension {symbol!r} both {symbols[symbol]} and {size}.")
    return symbols
