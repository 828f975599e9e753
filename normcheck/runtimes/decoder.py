"""Decoding with a language model: each call's inputs, and the cache that it leaves for the next."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from normcheck.runtimes.wiring import Carried, Port, Wiring
from normcheck.signature import Array, Tensors


class Stepper(Protocol):
    """What a decoder needs of an adapter."""

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]: ...

    def reset(self) -> None: ...


class Part(NamedTuple):
    """One loaded file of a model."""

    stepper: Stepper
    wiring: Wiring


class Decoder:
    """One text at a time, on a model of one part, or of one for the prompt and one for the tokens after it.

    A cache of fixed length is kept in one of two ways. Either each token has the slot of its position, or the newest
    token is the last and the others slide towards the start.
    """

    def __init__(self, parts: Sequence[Part], constants: Tensors | None = None) -> None:
        """`constants` are more inputs, which every call gets."""
        self._parts, self._constants = parts, constants or {}
        self._wiring = wiring = parts[-1].wiring
        self._slides = bool(wiring.slots and (wiring.mask_length or 0) > wiring.slots)
        self._is_in_place, self._steps_singly = False, steps_singly([part.wiring for part in parts])
        self._tokens: list[int] = []
        self._cache = empty_cache(wiring)
        if wiring.slots and not self._slides:
            self._learn_where_tokens_go()

    def restart(self, *, clears: bool = True) -> None:
        """Begin another text. Unless it `clears`, a fixed cache keeps what it held, and so stays on its device."""
        if clears or not self._wiring.slots:
            self._cache = empty_cache(self._wiring)
        else:
            self._cache |= {one.past: _empty(one) for one in self._wiring.carried if one.axis is None}
        self._tokens = []
        for part in self._parts:
            part.stepper.reset()

    def feed(self, tokens: Sequence[int], rows: int = 1) -> Array:
        """Add tokens to the text, in as few calls as the model allows, and give the logits of its last `rows` tokens.

        A model that has logits only for a call's last token gives one row. It is valid until the next call.
        """
        if not self._wiring.has_cache:
            self._tokens += tokens
            return self._call(self._parts[0], self._tokens, 0)[-rows:]
        found: list[Array] = []
        while tokens:
            part = self._parts[-1 if self._tokens else 0]
            count = part.wiring.tokens_per_call or (1 if self._tokens and self._steps_singly else len(tokens))
            piece, tokens = tokens[:count], tokens[count:]
            logits = self._call(part, piece, len(self._tokens))
            self._tokens += piece
            found = [] if len(logits) < len(piece) else found
            if len(tokens) < rows:
                found.append(logits[len(tokens) - rows :].copy() if tokens else logits[-rows:])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def spoil(self, length: int) -> None:
        """Put noise into the slots of an empty, fixed cache that a text of this length does not use."""
        random, first = (
            np.random.default_rng(0),
            0 if self._slides else length + (self._wiring.tokens_per_call or 1) - 1,
        )
        for one, entries in self._entries() if self._wiring.slots else ():
            noise = random.normal(size=entries[first:].shape)
            entries[first:] = noise if "float" in one.dtype else np.abs(noise) * 16

    def oddity(self) -> str | None:
        """How a cache that began empty fails to have an entry for each token. A device's own is not looked at."""
        count, slots, width = len(self._tokens), self._wiring.slots, self._wiring.tokens_per_call or 1
        for one, entries in self._entries():
            if not slots:
                if len(entries) != count:
                    return f"{one.present!r} has {len(entries)} of the {count} entries that it should have"
                continue
            filled = np.asarray(entries.any(axis=tuple(range(1, entries.ndim))))
            filled, tokens = (filled[::-1], self._tokens[::-1]) if self._slides else (filled, self._tokens)
            # One token may rightly leave zeros: transformers gives the padding token an embedding of zeros.
            if len({token for token, is_filled in zip(tokens, filled, strict=False) if not is_filled}) > 1:
                return f"{one.present!r} has {filled[:count].sum()} of the {count} entries that it should have"
            if not filled[0] and filled[count + width - 1 :].any():
                return f"{one.present!r} has its entries in other slots than their tokens'"
        return None

    def _entries(self) -> Iterator[tuple[Carried, Array]]:
        """Each tensor of the cache that is in host memory, with the axis of its tokens first."""
        for one in self._wiring.carried:
            if one.axis is not None and isinstance(held := self._cache[one.past], np.ndarray):
                yield one, np.moveaxis(held, one.axis, 0)

    def _call(self, part: Part, tokens: Sequence[int], past: int) -> Array:
        """One call on the tokens that follow `past` others. It gives the logits of those that are no padding."""
        wiring, count = part.wiring, len(tokens)
        width = wiring.tokens_per_call or count
        inputs: dict[str, Any] = call_inputs(wiring, tokens, past, slides=self._slides) | self._constants
        if not wiring.starts_only:
            inputs |= self._cache
        # The device keeps the cache if it goes to the next call just as it came.
        is_whole = count == width and not (wiring.slots or wiring.gives_new_entries) and len(self._parts) == 1
        outputs = part.stepper.step(inputs, wiring.outputs[1:] if is_whole or self._is_in_place else ())
        for given, taken in zip(wiring.carried, self._wiring.carried, strict=True):
            present = outputs[given.present]
            if isinstance(present, np.ndarray):
                present = self._next_past(taken, present, past, count, width).astype(taken.dtype, copy=False)
            self._cache[taken.past] = present
        logits = np.asarray(outputs[wiring.logits])
        rows: Array = logits.reshape(wiring.batch, -1, logits.shape[-1])[0]
        if count < width and len(rows) < width:
            raise ValueError(f"{wiring.logits!r} is of the last of {width} tokens only, and here that one is padding")
        return rows[:count] if len(rows) == width else rows[-1:]

    def _next_past(self, one: Carried, present: Array, past: int, count: int, width: int) -> Array:
        """What the next call takes, after `count` tokens that were padded to `width`."""
        axis, slots = one.axis, self._wiring.slots
        if axis is None:
            return present
        length = present.shape[axis]

        def cut(array: Array, start: int, end: int | None = None) -> Array:
            return array[(slice(None),) * axis + (slice(start, end),)]

        if not slots:
            if self._wiring.gives_new_entries:
                return np.concatenate([self._cache[one.past], cut(present, 0, count)], axis)
            return present if count == width else np.ascontiguousarray(cut(present, 0, length - width + count))
        if length == slots + width and self._slides:
            return np.ascontiguousarray(cut(present, count, slots + count))
        if length == slots and (count == width or not self._slides):
            # After a call with padding, the old entries are read when the runtime may have written over its output.
            return present.copy() if self._slides and width > 1 else present
        old, new = self._cache[one.past], cut(cut(present, length - width), 0, count)
        if self._slides:
            return np.concatenate([cut(old, count), new], axis)
        cut(old, past, past + count)[...] = new
        return np.asarray(old)

    def _learn_where_tokens_go(self) -> None:
        """Only a call shows where a model puts a token, if its mask is no longer than its cache."""
        stepper, wiring = self._parts[-1]
        width = wiring.tokens_per_call or 1
        inputs = call_inputs(wiring, [1] * width, 0, slides=False) | self._constants | self._cache
        one = next(one for one in wiring.carried if one.axis is not None)
        present = np.moveaxis(stepper.step(inputs, ())[one.present], one.axis or 0, 0)
        self._slides = len(present) > width and bool(present[-1].any()) and not present[0].any()
        self._is_in_place = len(present) == wiring.slots and not self._slides


def steps_singly(wirings: Sequence[Wiring]) -> bool:
    """Whether a model has a file or a branch of its own for a call with a past. That is traced on one token."""
    return len(wirings) > 1 or wirings[0].has("branch")


def in_pieces(feed: Callable[[list[int], int, bool], Array], text: list[int], first: int, most: int) -> Iterator[Array]:
    """The logits of a text's tokens from the `first` on, `most` rows at a time.

    `feed` takes tokens, the number of rows that are wanted, and whether the text begins.
    """
    end = min(len(text), first + most)
    if len(rows := feed(text[:end], end - first, True)) < end - first:  # the model gives only a call's last row
        most, end = 1, first + 1
        rows = feed(text[:end], 1, True)
    yield rows
    for start in range(end, len(text), most):
        piece = text[start : start + most]
        yield feed(piece, len(piece), False)


def empty_cache(wiring: Wiring) -> dict[str, Any]:
    return {} if wiring.starts_only else {one.past: _empty(one) for one in wiring.carried}


def _empty(one: Carried) -> Array:
    return np.zeros(one.shape, one.dtype)


def call_inputs(wiring: Wiring, tokens: Sequence[int], past: int, *, slides: bool = False) -> Tensors:
    """All inputs but the cache. Padding follows the tokens, where the causal mask hides it from them."""
    width = wiring.tokens_per_call or len(tokens)
    inputs = {}
    for port in wiring.ports:
        value: Any
        match port.role:
            case "mask":
                inputs[port.name] = _mask(port, wiring, past, width, len(tokens), slides)
                continue
            case "tokens":
                value = [*tokens, *[0] * (width - len(tokens))]
            case "places" if slides and wiring.has("positions"):
                value = np.arange(width) + (wiring.slots or 0)
            case "positions" | "places":
                value = np.arange(past, past + width)
            case "zeros":
                value = [0] * (width if port.rank > 1 else wiring.batch)
            case _:
                value = {"past": past, "total": past + width, "last": past + width - 1, "branch": past > 0}[port.role]
        inputs[port.name] = _batched(np.array(value, port.dtype, ndmin=port.rank), wiring.batch)
    return inputs


def _mask(port: Port, wiring: Wiring, past: int, width: int, count: int, slides: bool) -> Array:
    """A mask of two axes is 1 for each token. One with more has a row for each, and is added to scores if a float."""
    length = wiring.mask_length or ((wiring.slots + width * slides) if wiring.slots else past + width)
    positions = np.arange(length) - (length - width - past if slides else 0)
    if port.rank <= 2:
        # Attention operators count the ones to find the place of a call's tokens, so with a cache padding counts too.
        seen = (positions >= 0) & (positions < past + (width if wiring.has_cache else count))
    else:
        seen = (positions >= 0) & (positions <= np.arange(past, past + width)[:, None])
        if "float" in port.dtype:
            seen = np.where(seen, 0, np.finfo(np.float16).min)
    return _batched(np.array(seen, port.dtype, ndmin=port.rank), wiring.batch)


def _batched(array: Array, batch: int) -> Array:
    return np.repeat(array, batch, 0) if batch > 1 and array.ndim > 1 else array
