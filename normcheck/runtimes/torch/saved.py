"""The tensors in a file that `torch.save` wrote. Only a child imports this."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_FIX = "Save only tensors, alone or in tuples, lists and plain dicts."


def read_saved(path: str) -> tuple[list[list[str | int]], list[Array]]:
    """Give the keys and indexes that lead to each tensor, and the tensors, in the exporter's order."""
    try:
        # An open file, since PyTorch goes by a path's suffix. Tensors that were saved on a GPU need none to be read.
        with Path(path).open("rb") as file:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # PyTorch's own message advises to turn the protection off
        raise InputError(_why_unreadable(path)) from None
    leaves = list(_leaves(content, []))
    if not leaves:
        raise InputError("holds no tensor.")
    return [place for place, _ in leaves], [_as_array(tensor) for _, tensor in leaves]


def _why_unreadable(path: str) -> str:
    with suppress(Exception):
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return f"holds other objects than tensors, which are not unpickled: {quoted(sorted(classes))}. {_FIX}"
    return f"is damaged, or is not tensors that torch.save wrote with its default protocol. {_FIX}"


def _leaves(value: object, place: list[str | int]) -> Iterator[tuple[list[str | int], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield place, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, [*place, key if isinstance(key, int) else str(key)])
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, [*place, index])
    # An exported model has no input or output where the module had None.
    elif value is not None:
        where = " at " + "".join(f"[{step!r}]" for step in place) if place else ""
        raise InputError(f"holds a Python {type(value).__name__}{where}, which is no tensor. {_FIX}")


def _as_array(tensor: torch.Tensor) -> Array:
    # numpy has neither bfloat16 nor 8-bit floats, and float32 holds each of their values.
    is_narrow = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64)
    try:
        array: Array = (tensor.float() if is_narrow else tensor).to_dense().numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"holds a tensor that is no plain array ({error}). Save it as one.") from None
    return array
