"""Working out how a language model takes its tokens and its cache: by names, or else by its graph."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from normcheck.errors import InputError, quoted, suggest
from normcheck.formats.base import ModelInfo
from normcheck.plan.decoder_graph import DecoderGraph
from normcheck.runtimes.wiring import Carried, Port, Role, Wiring
from normcheck.signature import Dimension, TensorInfo

# By an input's name in lower case, without underscores. The first that matches counts.
_ROLES: dict[Role, str] = {
    "branch": "usecache",
    "mask": "^(?!.*(encoder|cross|pixel)).*mask",
    "places": "cachepos|cacheind",
    "last": "seqlensk",
    "past": "past(seq(uence)?)?len|writeind|startpos|npast|cachelen",
    "total": "total(seq(uence)?)?len|nonpadkvseqlen",
    "positions": "^(input)?pos(ition)?s?(ids?)?$",
    "zeros": "beamidx|tokentype",
    "tokens": "(input|token)ids?|^(ids|idx|tokens?)$",
}
_SIDE_WORDS = {"cache", "in", "input", "new", "next", "old", "out", "output", "past", "present", "prev", "updated"}
_SPELLINGS = {"k": "key", "keys": "key", "v": "value", "values": "value"}
_TAKES = "normcheck feeds token ids, an attention mask, positions, lengths, and a cache that an output continues"


def wire(info: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> Wiring:
    """The wiring of one file. `shapes` are the job's, and what is not understood raises `InputError`."""
    graph = DecoderGraph(info.sketch)
    inputs, outputs = _with_sizes(info, shapes)
    pairs = _pair(inputs, outputs, graph)
    ports = _ports([one for one in inputs if one.name not in pairs], graph, info.unused_inputs)
    by_role = {port.role: next(one for one in inputs if one.name == port.name).shape or () for port in ports}
    tokens = by_role["tokens"]
    wiring = Wiring(
        _logits([one for one in outputs if one not in pairs.values()]),
        ports,
        stateful=graph.uses("ReadValue"),
        tokens_per_call=_fixed(tokens[-1:]),
        mask_length=_fixed(by_role.get("mask", ())[-1:]),
        batch=_fixed(tokens[:-1][:1]) or 1,
    )
    if wiring.stateful and (wiring.tokens_per_call or 1) > 1:
        raise InputError("a stateful model must take one token at a time, or any number: padding would stay in it.")
    if not (pairs or wiring.stateful):
        return replace(wiring, tokens_per_call=wiring.tokens_per_call or wiring.mask_length)
    caches = [(one, pairs[one.name]) for one in inputs if one.name in pairs]
    return _with_cache(wiring, caches, tokens, graph) if caches else wiring


def as_first_part(wiring: Wiring, info: ModelInfo, rest: Wiring) -> Wiring:
    """The wiring of the file that takes the prompt, and gives the cache that `rest` goes on from."""
    outputs = {_stem(one.name): one.name for one in info.signature.outputs}
    if lacking := [one.past for one in rest.carried if _stem(one.present) not in outputs]:
        raise InputError(f"it has no output for {quoted(lacking)} of its other file.")
    carried = [replace(one, past="", present=outputs[_stem(one.present)]) for one in rest.carried]
    return replace(wiring, carried=carried, starts_only=True)


def check_shapes(shapes: Mapping[str, Sequence[int]], infos: Sequence[ModelInfo]) -> None:
    inputs = [one for info in infos for one in info.signature.inputs]
    known = {name for one in inputs for name in (one.name, *(one.shape or ())) if isinstance(name, str)}
    for name in shapes:
        if name not in known:
            raise InputError(f"--shape: the model has no input or dimension {name!r}: {suggest(name, sorted(known))}")


def _with_sizes(info: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> tuple[list[TensorInfo], list[TensorInfo]]:
    def sized(one: TensorInfo) -> TensorInfo:
        own = one.shape and tuple(
            shapes[size][0] if isinstance(size, str) and len(shapes.get(size, ())) == 1 else size for size in one.shape
        )
        return replace(one, shape=tuple(shapes[one.name]) if one.name in shapes else own)

    return list(map(sized, info.signature.inputs)), list(map(sized, info.signature.outputs))


def _stem(name: str) -> tuple[str, ...]:
    """What a name has in common with that of the other side of a cache, as `0 key` in `present.0.key`."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"key_?values(?=.)", "", name.lower()))
    words = [_SPELLINGS.get(word, word) for word in words if word not in _SIDE_WORDS]
    return tuple(sorted(words, key=lambda word: (word.isdecimal(), "" if word.isdecimal() else word)))


def _pair(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], graph: DecoderGraph) -> dict[str, TensorInfo]:
    """The output that continues each input of the cache."""
    free = {one.name: one for one in outputs if "logit" not in one.name.lower()}
    candidates = [one for one in inputs if not _named_role(one) and (one.shape is None or len(one.shape) > 1)]
    pairs: dict[str, TensorInfo] = {}
    for one in candidates:
        alike = [name for name in free if _stem(name) == _stem(one.name)]
        # `input` and `output` have a stem in common too.
        if len(alike) == 1 and len(free) + len(pairs) + (len(free) < len(outputs)) > 1 and not _holds_ids(one):
            pairs[one.name] = free.pop(alike[0])
    for one in candidates:
        if one.name not in pairs and not _holds_ids(one) and (name := graph.continuation(one.name, free)):
            pairs[one.name] = free.pop(name)
    return pairs


def _holds_ids(one: TensorInfo) -> bool:
    return one.dtype in ("int32", "int64") and len(one.shape or ()) <= 2


def _named_role(one: TensorInfo) -> Role | None:
    name = re.sub(r"^serving_default_|:0$|_", "", one.name.lower())
    return next((role for role, words in _ROLES.items() if re.search(words, name)), None)


def _ports(inputs: Sequence[TensorInfo], graph: DecoderGraph, unused: frozenset[str]) -> list[Port]:
    roles = {one.name: graph.role_of(one.name) or _named_role(one) for one in inputs}
    unnamed = [one.name for one in inputs if not roles[one.name] and _holds_ids(one) and one.name not in unused]
    if "tokens" not in roles.values() and len(unnamed) == 1:
        roles[unnamed[0]] = "tokens"
    ports = []
    for one in inputs:
        role = roles[one.name] or ("zeros" if one.name in unused else None)
        if role is None:
            is_cache = len(one.shape or ()) > 2 and re.search("past|cache", one.name.lower())
            why = "no output continues it" if is_cache else _TAKES
            raise InputError(f"input {one.name!r} ({one}) was not understood: {why}.")
        usual_rank = 2 if role in ("tokens", "mask", "positions") else 1
        ports.append(Port(one.name, role, one.as_held().dtype or "int64", len(one.shape or "") or usual_rank))
        ports[-1] = replace(ports[-1], rank=0) if one.shape == () else ports[-1]
    if len(tokens := [port.name for port in ports if port.role == "tokens"]) != 1:
        found = f"{quoted(tokens)} all look like token ids" if tokens else "none of its inputs takes token ids"
        raise InputError(f"{found}. Name the one that does 'input_ids'.")
    return ports


def _logits(outputs: Sequence[TensorInfo]) -> str:
    able = [one for one in outputs if "float" in (one.dtype or "float") and len(one.shape or "..") in (2, 3)]
    named = [one for one in able if "logit" in one.name.lower()] or able
    if len(named) != 1:
        raise InputError(f"it is not clear which of {quoted(one.name for one in outputs)} has the logits. Name it so.")
    return named[0].name


def _with_cache(
    wiring: Wiring, caches: list[tuple[TensorInfo, TensorInfo]], tokens: tuple[Dimension, ...], graph: DecoderGraph
) -> Wiring:
    carried = [_carried(past, present, tokens, wiring.batch, graph) for past, present in caches]
    if growing := [(one, present) for one, (_, present) in zip(carried, caches, strict=True) if one.axis is not None]:
        one, present = growing[0]
        made = present.shape[one.axis or 0] if present.shape and tokens else None
        is_new = made is not None and made == tokens[-1] and (isinstance(made, str) or made == 1)
        return replace(wiring, carried=carried, gives_new_entries=is_new)
    attended = [pair for pair in caches if {"key", "value", "kv"} & set(_stem(pair[0].name))]
    if not (attended := attended or [pair for pair in caches if len(pair[0].shape or ()) > 3]):
        return replace(wiring, carried=carried)
    slots = _slots(attended, wiring)
    axes = {past.name: _slot_axis(past, present, slots) for past, present in attended}
    wiring = replace(wiring, carried=[replace(one, axis=axes.get(one.past)) for one in carried], slots=slots)
    past, present = attended[0]
    is_in_place = graph.uses("GroupQueryAttention") or _changed_axis(past, present) is None
    if wiring.has("mask") and not wiring.mask_length:
        wiring = replace(wiring, mask_length=slots + (0 if is_in_place else wiring.tokens_per_call or 1))
    beyond = (wiring.mask_length or 0) - slots
    return replace(wiring, tokens_per_call=wiring.tokens_per_call or beyond) if beyond > 0 else wiring


def _carried(
    past: TensorInfo, present: TensorInfo, tokens: tuple[Dimension, ...], batch: int, graph: DecoderGraph
) -> Carried:
    """One tensor of the cache. It has an axis only if that grows."""
    if past.shape is None:
        raise InputError(f"input {past.name!r} was not understood: it states no shape. Give one with --shape.")
    sizes = {axis: size for axis, size in enumerate(past.shape) if isinstance(size, int)}
    unknown = {axis: size for axis, size in enumerate(past.shape) if axis not in sizes}
    for axis, size in list(unknown.items()):
        is_batch = size == tokens[0] if size and len(tokens) > 1 and size in tokens else not axis
        if (is_batch or "batch" in str(size)) and "head" not in str(size):
            sizes[axis] = batch
            del unknown[axis]
    if (last := len(past.shape) - 1) in unknown and (head := graph.head_size(past.name)):
        sizes[last] = head
        del unknown[last]
    if len(unknown) > 1:
        names = [str(size) for size in unknown.values() if not re.search("past|seq|len", str(size))] or ["NAME"]
        raise InputError(
            f"input {past.name!r} ({past}) was not understood: only its length may be open. "
            f"Give the other sizes, as in --shape '{names[0]}=64'."
        )
    # --shape gives an empty cache a length of 0.
    axis_or_none = next(iter([*unknown, *(axis for axis, size in sizes.items() if not size)]), None)
    shape = [sizes.get(axis, 0) for axis in range(len(past.shape))]
    return Carried(past.name, present.name, past.as_held().dtype or "float32", shape, axis_or_none)


def _changed_axis(past: TensorInfo, present: TensorInfo) -> int | None:
    pairs = list(enumerate(zip(past.shape or (), present.shape or (), strict=False)))[1:]
    changed = [(not isinstance(after, int), axis) for axis, (before, after) in pairs if before != after]
    # Sizes that are open after the call may be any, and then the usual axis is the best guess.
    return min(changed, key=lambda one: (one[0], one[1] != len(pairs) - 1))[1] if changed else None


def _slots(caches: list[tuple[TensorInfo, TensorInfo]], wiring: Wiring) -> int:
    """The length of a fixed cache: by the mask's, by the axis that a call changes, or else its largest size."""
    past, present = caches[0]
    sizes = [size for size in (past.shape or ())[1:] if isinstance(size, int)]
    if length := wiring.mask_length:
        for slots in (length - (wiring.tokens_per_call or 1), length):
            if slots in sizes:
                return slots
        raise InputError(f"input {past.name!r} ({past}) was not understood: no size suits the mask's {length}.")
    axis = _changed_axis(past, present)
    return sizes[axis - 1] if axis else max(size for one, _ in caches for size in _but_last(one))


def _but_last(one: TensorInfo) -> list[int]:
    return [size for size in (one.shape or ())[1:-1] if isinstance(size, int)] or [1]


def _slot_axis(past: TensorInfo, present: TensorInfo, slots: int) -> int | None:
    shape = past.shape or ()
    likely = (_changed_axis(past, present), len(shape) - 2, *range(1, len(shape)))
    return next((axis for axis in likely if axis and shape[axis] == slots), None)


def _fixed(sizes: Sequence[Dimension]) -> int | None:
    return next((size for size in sizes if isinstance(size, int)), None)
