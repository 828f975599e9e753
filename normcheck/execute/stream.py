"""Running a model over a whole data set: many calls to a request, and one answer to a sample."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, islice

import numpy as np

from normcheck.datasets.base import Batch, Feed, Item
from normcheck.errors import InputError
from normcheck.metrics import Answer
from normcheck.plan.model import Model
from normcheck.sandbox.session import Session
from normcheck.signature import Array, Tensors

# A request costs about half a millisecond, so it gets as many calls as fill this time. That bounds its memory too.
_SECONDS_A_REQUEST, _MOST_CALLS = 0.05, 256


def answers(
    session: Session, model: Model, feed: Feed, unreadable: dict[int, str], tell: Callable[[str], None]
) -> Generator[Answer]:
    """Load a staged model, and give its answer to each sample. Those that cannot be read are added to `unreadable`."""
    calls, done, started = 1, 0, time.monotonic()
    with closing(_readable(feed, unreadable)) as stream:
        if (first := next(stream, None)) is None:
            return
        session.open(model.setup(session.target, first.inputs))
        batches = chain([first], stream)
        while True:
            before = time.monotonic()
            if not (some := list(islice(batches, calls))):
                return
            tell(_so_far(done, feed.dataset.size, before - started))
            outputs = session.infer_each([batch.inputs for batch in some])
            is_short = time.monotonic() - before < _SECONDS_A_REQUEST
            calls = min(2 * calls, _MOST_CALLS) if is_short else max(calls // 2, 1)
            for batch, tensors in zip(some, outputs, strict=True):
                done += len(batch.items)
                yield from _apart(batch, _as_amounts(tensors, model))


def _readable(feed: Feed, unreadable: dict[int, str]) -> Generator[Batch]:
    for batch in feed.batches():
        unreadable |= batch.unreadable
        if batch.items:
            yield batch


def _so_far(done: int, total: int, seconds: float) -> str:
    left = f", about {(total - done) * seconds / done:,.0f} s left" if done and seconds > 2 else ""
    return f"{done:,} of {total:,} samples{left}"


def _as_amounts(outputs: Tensors, model: Model) -> Tensors:
    """Quantised outputs as the numbers that they stand for, which is how their original gives them."""
    quantised = ((name, *how) for name, how in model.info.quantised.items() if name in outputs)
    return outputs | {name: (outputs[name].astype(np.float32) - zero) * scale for name, scale, zero in quantised}


def _apart(batch: Batch, outputs: Tensors) -> Iterator[Answer]:
    """Split a call's outputs by sample. With one sample to a call, an output needs no axis for the batch."""
    rows = {name: x for name, x in outputs.items() if batch.rows and x.shape[:1] == (batch.rows,)}
    whole = outputs if batch.rows <= 1 else {}
    if not (rows or whole):
        raise InputError(f"no output has a row for each of the {batch.rows} samples of a call. Add --batch 1.")
    padded = max((x.shape[-1] for x in batch.inputs.values() if x.ndim), default=0)
    for at, item in enumerate(batch.items):
        own = {name: rows[name][at, ...] if name in rows else x for name, x in (whole or rows).items()}
        yield Answer({name: _unpadded(x, item, padded) for name, x in own.items()} if item.tokens else own, item)


def _unpadded(output: Array, item: Item, padded: int) -> Array:
    """An output for each token, without those of the padding, which depend on the other texts of the batch."""
    return output[: item.tokens] if output.ndim > 1 and len(output) == padded else output
