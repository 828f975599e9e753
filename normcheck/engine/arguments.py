"""`verify`'s tensors as PyTorch's users have them, and how they go with the inputs of a model and with a `forward`."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from inspect import Signature as Parameters
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import numpy as np

from normcheck.errors import InputError, quoted, suggest
from normcheck.plan.matching import converts_to
from normcheck.runtimes.torch.calls import Call, Place, Slot, is_tensor, is_value, leaves, mapped, unused_name
from normcheck.signature import Array, TensorInfo, Tensors
from normcheck.tensors.shapes import is_named_mask

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_MOST_CHOICES = 2000


class Leaf(NamedTuple):
    """One tensor or number of a set."""

    place: Place
    # As torch.export names it: its parameter, and the keys and positions within that.
    name: str
    value: Any


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_array(value: Any, wanted: TensorInfo | None = None) -> Array:
    """A tensor as an array. Torch's, and numbers, get the wanted type if that is what a conversion made of theirs."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if is_tensor(value):
        from normcheck.runtimes.torch.program import to_array

        if value.is_meta or value.is_quantized or value.is_sparse or value.is_nested:
            raise InputError("a tensor is sparse, quantised, nested or on the meta device. Give a plain one.")
        value = to_array(value, None)
    array, dtype = np.array(value), wanted.as_held().dtype if wanted else None
    return array.astype(dtype) if dtype and converts_to(TensorInfo.of("", array), TensorInfo("", dtype)) else array


def split(given: Any, side: str, count: int, takes: Callable[[int], bool], names: Collection[str]) -> list[Any]:
    """The sets in a value of `inputs` or `expected`. Each is a path, a mapping, or a tuple of arguments.

    The model has `count` tensors on that side. `takes` tells whether a number of arguments may be one set, and `names`
    has the keys by which a mapping is known to be a set, and not one argument.
    """
    if given is None:
        return []
    if is_path(given) or isinstance(given, Mapping):
        return [given]
    if is_tensor(given) or not isinstance(given, Iterable):
        sets: list[Any] = [(given,)]
    elif not (items := list(given)):
        return []
    elif all(map(is_path, items)):
        return items
    elif isinstance(given, tuple):
        are_named = all(is_path(one) or (isinstance(one, Mapping) and one.keys() & names) for one in items)
        are_unknown = all(isinstance(one, Mapping) and one for one in items) and len(_tensors(items)) != count
        sets = items if are_named or are_unknown else [given]
    elif all(is_path(one) or isinstance(one, Mapping | tuple | list) for one in items):
        is_nested = not isinstance(items[0], Mapping) and 1 < len(_tensors(items[0])) < len(_tensors(items)) == count
        sets = [items] if is_nested and not any(map(is_path, items)) else items
    else:
        are_sets = count == 1 and all(map(is_tensor, items)) and not takes(len(items))
        sets = [(one,) for one in items] if are_sets else [items]
    if not all(is_path(one) or isinstance(one, Mapping) or _tensors(one) for one in sets):
        raise InputError(f"{side} takes paths, tensors, a tuple of them, or arrays by name such as {{'x': array}}.")
    return [tuple(one) if isinstance(one, list) else one for one in sets]


def by_name(one: Any, side: str, infos: Sequence[TensorInfo], originals: Sequence[str] = ()) -> dict[str, Any]:
    """A set under the model's names, where no module is called on it. `originals` are its original's for them."""
    known = {info.name: info for info in infos}
    if isinstance(one, Mapping):
        one = {key: value for key, value in one.items() if value is not None}
        is_nested = any(isinstance(value, tuple | Mapping) and _tensors(value) for value in one.values())
        is_foreign = one.keys() - known.keys() and (is_nested or one.keys() <= set(originals) or side == "expected")
        if not is_foreign or (side == "expected" and not is_nested and not _are_torch(one, len(known))):
            return {key: _converted(value, known.get(key)) for key, value in one.items()}
    found = _leaves(one, ())
    if isinstance(one, Mapping) and all(leaf.name in originals for leaf in found):
        found.sort(key=lambda leaf: originals.index(leaf.name))
    elif len(tensors := [leaf for leaf in found if is_tensor(leaf.value)]) == len(originals):
        found = [leaf._replace(name=name) for leaf, name in zip(tensors, originals, strict=True)]
    elif len(tensors) > len(infos):
        raise InputError(f"{side} has {len(tensors)} tensors, and the model has {len(infos)}: {quoted(known)}.")
    return {name: as_array(leaf.value, known[name]) for name, leaf in bind(found, infos).items()}


def call_of(one: Any, parameters: Parameters, infos: Sequence[TensorInfo], idle: Collection[Place] = ()) -> Call:
    """How a module is called on a set, which is empty if all inputs are generated. `idle` tensors change nothing."""
    known = {info.name: info for info in infos}
    args, kwargs, loose = _arguments(one, parameters, known)
    positional = [p.name for p in parameters.parameters.values() if p.kind in _POSITIONAL]
    names = [*positional, *(f"args_{number}" for number in range(len(args)))]
    # The tracing exporter makes inputs of defaults too.
    unset = list(parameters.parameters.values())[len(args) :]
    defaults = {p.name: p.default for p in unset if p.kind in _NAMED and p.name not in kwargs and is_value(p.default)}
    order, kwargs = [*parameters.parameters, *kwargs], kwargs | defaults
    found = [leaf for n, value in enumerate(args) for leaf in _leaves(value, (0, n), names[n])]
    found += [leaf for key in sorted(kwargs, key=order.index) for leaf in _leaves(kwargs[key], (1, key), key)]
    bound = bind(found, [info for info in infos if info.name not in loose], idle)
    slots = {leaf.place: _slot(name, leaf.value) for name, leaf in bound.items()}
    held: Tensors = {}
    for leaf in found:
        if is_tensor(leaf.value) and leaf.place not in slots:
            slots[leaf.place] = _slot(name := unused_name(leaf.name, {*known, *held}), leaf.value)
            held[name] = as_array(leaf.value)
    args, kwargs = mapped((args, kwargs), lambda place, leaf: slots.get(place, leaf))
    kwargs = {key: value for key, value in kwargs.items() if key not in defaults or isinstance(value, Slot)}
    rest = [_slot(name, loose[name]) if name in loose else Slot(name) for name in known if name not in bound]
    args, kwargs = _with_rest(list(args), kwargs, rest, parameters)
    values = loose | {name: leaf.value for name, leaf in bound.items()}
    return Call(args, kwargs, {name: as_array(value, known[name]) for name, value in values.items()}, held)


def bind(found: Sequence[Leaf], infos: Sequence[TensorInfo], idle: Collection[Place] = ()) -> dict[str, Leaf]:
    """The leaf for each of the model's tensors that has one: by name, and the rest in order.

    The tracing exporter drops the tensors that are not used, and makes inputs of the numbers that are. So where there
    are leaves to spare, those are taken that fit best.
    """
    bound: dict[str, Leaf] = {}
    for names in ([leaf.name for leaf in found], [leaf.place[-1] for leaf in found]):
        for info in infos:
            # The tracing exporter numbers a name that it uses twice, as in `x.1`.
            spellings = info.name, re.sub(r"\.\d+$", "", info.name)
            same = [leaf for leaf, name in zip(found, names, strict=True) if name in spellings]
            if len(same) == 1 and info.name not in bound and all(same[0] is not leaf for leaf in bound.values()):
                bound[info.name] = same[0]
    left = [info for info in infos if info.name not in bound]
    spare = [leaf for leaf in found if all(leaf is not taken for taken in bound.values())]
    spare = [leaf for leaf in spare if is_tensor(leaf.value) or any(_fits(leaf, info) for info in left)]
    count = min(len(spare), len(left))
    ways = (list(zip(*way, strict=True)) for way in product(*(_choices(side, count) for side in (left, spare))))

    def worth(pairs: list[tuple[TensorInfo, Leaf]]) -> tuple[int, ...]:
        fitting = sum(_fits(leaf, info) for info, leaf in pairs)
        needed = sum(is_tensor(leaf.value) and leaf.place not in idle for _, leaf in pairs)
        return fitting, needed, sum(is_named_mask(info) == is_named_mask(TensorInfo(leaf.name)) for info, leaf in pairs)

    return bound | {info.name: leaf for info, leaf in max(ways, key=worth)}


def _choices(items: Sequence[Any], count: int) -> Iterable[tuple[Any, ...]]:
    return islice(combinations(items, count), _MOST_CHOICES)


def takes(parameters: Parameters, count: int) -> bool:
    """Whether a call may have so many positional arguments."""
    kinds = [one.kind for one in parameters.parameters.values()]
    return Parameter.VAR_POSITIONAL in kinds or count <= sum(kind in _POSITIONAL for kind in kinds)


def _arguments(
    one: Any, parameters: Parameters, known: Mapping[str, TensorInfo]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """A set's positional and keyword arguments, and the tensors that only have the model's names."""
    own = [p.name for p in parameters.parameters.values() if p.kind in _NAMED]
    takes_any_key = any(p.kind is p.VAR_KEYWORD for p in parameters.parameters.values())
    if not isinstance(one, Mapping):
        # As for torch.onnx.export, a last dict holds keyword arguments, unless `forward` has no such parameters.
        last = one[-1] if isinstance(one[-1], Mapping) else None
        if last is not None and (set(last) <= set(own[len(one) - 1 :]) or not takes(parameters, len(one))):
            return tuple(one[:-1]), dict(last), {}
        if not takes(parameters, len(one)) and len(_tensors(one)) == len(known) and takes(parameters, 1):
            return (list(one),), {}, {}
        return tuple(one), {}, {}
    # Lists of numbers, as a tokenizer gives them without `return_tensors`, are tensors.
    values = {
        key: as_array(value, known[key]) if key in known and isinstance(value, list) and not _tensors(value) else value
        for key, value in one.items()
    }
    loose = {key: value for key, value in values.items() if key in known and key not in own and is_value(value)}
    kwargs = {key: value for key, value in values.items() if key not in loose}
    unknown = [] if takes_any_key else [key for key in kwargs if key not in own]
    is_too_many = len(loose) > 1 and not (takes(parameters, len(loose)) or takes_any_key)
    needed = [p for p in parameters.parameters.values() if p.kind in _POSITIONAL and p.default is p.empty]
    if (unknown or is_too_many) and len(needed) == 1 and set(own).isdisjoint(values) and len(values) > 1:
        return (one,), {}, {}
    if unknown:
        name = str(unknown[0])
        raise InputError(f"neither the model nor the module has an input {name!r}: {suggest(name, [*known, *own])}")
    return (), kwargs, loose


def _with_rest(
    args: list[Any], kwargs: dict[str, Any], rest: Sequence[Slot], parameters: Parameters
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with the model's other inputs: by name where `forward` has that name, and else in order."""
    every = list(parameters.parameters.values())
    positional = [p.name for p in every if p.kind in _POSITIONAL]
    free = [p.name for p in every if p.kind in _NAMED and p.name not in (*positional[: len(args)], *kwargs)]
    kwargs = kwargs | {slot.name: slot for slot in rest if slot.name in free}
    for slot in (slot for slot in rest if slot.name not in free):
        # Hooks see only positional arguments, so as many as possible are passed that way.
        while len(args) < len(positional) and positional[len(args)] in kwargs:
            args.append(kwargs.pop(positional[len(args)]))
        if takes(parameters, len(args) + 1):
            args.append(slot)
        elif any(p.kind is p.VAR_KEYWORD for p in every):
            kwargs[slot.name] = slot
        else:
            raise InputError(
                f"the model has an input {slot.name!r}, for which the module's forward{_spelt(parameters)} has no "
                "parameter. Give inputs= with the arguments that it was exported with."
            )
    while len(args) < len(positional) and any(kwargs.get(positional[len(args)]) is slot for slot in rest):
        args.append(kwargs.pop(positional[len(args)]))
    try:
        parameters.bind(*args, **kwargs)
    except TypeError as error:
        advice = "Give inputs= with the arguments that it was exported with."
        raise InputError(f"the module's forward{_spelt(parameters)} cannot be called: {error}. {advice}") from None
    return tuple(args), kwargs


def _spelt(parameters: Parameters) -> str:
    return f"({', '.join(parameters.parameters)})"


def _leaves(value: Any, place: Place, name: str = "") -> list[Leaf]:
    return [
        Leaf((*place, *inner), "_".join(map(str, (name, *inner) if name else inner)), leaf)
        for inner, leaf in leaves(value)
        if is_value(leaf)
    ]


def _tensors(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if is_tensor(leaf)]


def _are_torch(value: Any, count: int) -> bool:
    """Whether it holds so many tensors, all of torch. It is then what a module returned, under the module's names."""
    found = _tensors(value)
    return len(found) == count and not any(isinstance(one, np.ndarray | np.generic) for one in found)


def _converted(value: Any, wanted: TensorInfo | None) -> Any:
    return mapped(value, lambda place, leaf: as_array(leaf, wanted) if is_tensor(leaf) else leaf)


def _dtype(value: Any) -> str:
    return str(value.dtype if is_tensor(value) else np.asarray(value).dtype).removeprefix("torch.")


def _fits(leaf: Leaf, info: TensorInfo) -> bool:
    own = TensorInfo(leaf.name, _dtype(leaf.value), tuple(getattr(leaf.value, "shape", ())))
    return own.shape_fits(info) and converts_to(own, info)


def _slot(name: str, value: Any) -> Slot:
    if not is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        return Slot(name, is_number=not is_tensor(value), dtype=_dtype(value))
    return Slot(name, _dtype(value), str(value.device))
