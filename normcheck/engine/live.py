"""Making a live module the original of a job: how it is called, what it returns, and the file that stands for it.

This is imported only once the user has handed over a module, and so has imported torch.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from normcheck.engine.arguments import call_of, is_path
from normcheck.errors import InputError
from normcheck.plan import Plan
from normcheck.runtimes.torch.calls import Call, Place, Slot, leaves, named_outputs
from normcheck.runtimes.torch.eager import LiveModule
from normcheck.runtimes.torch.live import standing_for
from normcheck.runtimes.torch.program import dtype_name, to_array
from normcheck.sandbox.thread import call_within
from normcheck.signature import Array, Signature, TensorInfo, Tensors
from normcheck.tensors import variants

_MOST_DRAWS = 24


class Original:
    """A live module, on its way to being the original of one model."""

    def __init__(self, forward: Callable[..., Any], model: Signature, seconds: float) -> None:
        self._live, self._model, self._seconds = LiveModule(forward), model, seconds
        self.parameters = self._live.parameters()
        # The inputs that the module's answer depends on, and that the model lacks.
        self._lost: dict[str, TensorInfo] = {}

    def take(self, sets: Sequence[Any]) -> list[Any]:
        """Learn how the user's sets are passed to the module. Gives them as the model takes them."""
        calls = {number: self._call(one) for number, one in enumerate(sets) if not is_path(one)}
        self._live.calls = list(calls.values()) or [self._call({})]
        return [calls[number].given if number in calls else one for number, one in enumerate(sets)]

    def file(self, plan: Plan, folder: Path) -> AbstractContextManager[Path]:
        """The file that stands for the module. `plan` is the job's without an original."""
        live, call = self._live, self._live.calls[0]
        inputs = tuple(_as_taken(info, call) for info in self._model.inputs)
        # If the module raises on every set, the run will say why.
        outputs = tuple(TensorInfo(info.name) for info in self._model.outputs)
        with suppress(TimeoutError):
            outputs = next(filter(None, map(self._outputs, _trials(plan, call))), outputs)
        live.signature = Signature((*inputs, *self._lost.values()), outputs)
        name = getattr(live.forward, "__name__", type(live.forward).__name__)
        return standing_for(live, folder / f"{re.sub(r'[^A-Za-z0-9_]', '', name)[:100] or 'live'}.module")

    def _call(self, one: Any) -> Call:
        call = self._typed(call_of(one, self.parameters, self._model.inputs))
        if call.held:
            idle = self._idle(call)
            call = self._typed(call_of(one, self.parameters, self._model.inputs, idle))
            for place, slot in _slots(call):
                if slot.name in call.held and place not in idle:
                    self._lost[slot.name] = TensorInfo(slot.name, slot.dtype, (None,) * call.held[slot.name].ndim)
        return call

    def _typed(self, call: Call) -> Call:
        """The call with a type for each generated input. A float has that of the weights, whatever the model's is."""
        slots = call.slots
        for info in self._model.inputs:
            is_float = "float" in (info.dtype or "")
            slots[info.name].dtype = slots[info.name].dtype or (is_float and self._live.float_type) or info.dtype
        return call

    def _idle(self, call: Call) -> set[Place]:
        """The places of those tensors on which the module's answer is not seen to depend."""
        arrays, free = call.given | call.held, replace(call, held={})
        # Inputs that will be generated have no values yet. Ones are valid for nearly any.
        for info in (info for info in self._model.inputs if info.name not in arrays):
            like = next((x.shape for x in arrays.values() if x.ndim == len(info.shape or ())), None)
            shape = [n if isinstance(n, int) else like[axis] if like else 1 for axis, n in enumerate(info.shape or ())]
            arrays[info.name] = np.ones(shape, info.as_held().dtype)
        used = set()
        with suppress(TimeoutError):
            usual = self._answer(arrays, free)
            for name, array in arrays.items() if usual else ():
                answers = (self._answer(arrays | {name: other}, free) for other in _others(array))
                if any(answer and not _are_same(answer, usual) for answer in answers):
                    used.add(name)
        return {place for place, slot in _slots(call) if slot.name not in used}

    def _outputs(self, inputs: Tensors) -> tuple[TensorInfo, ...]:
        """What the module returns for these inputs, or nothing if it raises."""
        live = self._live
        try:
            result = call_within(self._seconds, lambda: live(live.tensors(inputs), seed=0))
        except TimeoutError:
            raise
        except Exception:
            return ()
        values, live.invented_names = named_outputs(result)
        if not values:
            raise InputError(f"reference_model returned {type(result).__name__}, in which no tensor was found.")
        arrays, other = _arrays(values), self._answer(inputs, live.calls[0], seed=1)
        live.random = frozenset(name for name in other if not _are_same({name: other[name]}, arrays))
        types = {name: dtype_name(getattr(value, "dtype", arrays[name].dtype)) for name, value in values.items()}
        return tuple(TensorInfo(name, types[name], array.shape) for name, array in arrays.items())

    def _answer(self, inputs: Tensors, call: Call, seed: int = 0) -> Tensors:
        """The module's outputs, or none if it raises."""
        live = self._live
        try:
            result = call_within(self._seconds, lambda: live(live.tensors(inputs, call), call=call, seed=seed))
        except TimeoutError:
            raise
        except Exception:
            return {}
        return _arrays(named_outputs(result)[0])


def _slots(call: Call) -> list[tuple[Place, Slot]]:
    return [(place, leaf) for place, leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, Slot)]


def _as_taken(info: TensorInfo, call: Call) -> TensorInfo:
    """One of the model's inputs as the module takes it. The user's tensor may show that its layout is another."""
    given = call.given.get(info.name)
    if given is None or TensorInfo.of(info.name, given).shape_fits(info):
        return TensorInfo(info.name, call.slots[info.name].dtype, info.shape)
    return TensorInfo(info.name, call.slots[info.name].dtype, (None, *given.shape[1:]))


def _trials(plan: Plan, call: Call) -> Iterator[Tensors]:
    """The first set and, if some of it is generated, others that the module may take instead."""
    yield plan.first_sample().inputs | call.given
    if (drawer := plan.drawers[0]).missing:
        recipes = chain(variants.other_values(drawer.first), variants.other_sizes(drawer, drawer.first))
        yield from map(drawer.draw, islice(recipes, _MOST_DRAWS))


def _others(array: Array) -> Iterator[Array]:
    """Other values for an input, of which one is likely to be valid and to matter."""
    # Every other element, since a mask that is changed as a whole, or shifted, may mean the same.
    odd = (np.arange(array.size) % 2 == (array.size > 1)).reshape(array.shape)
    for other in (array == 0, array / 2 - 1 if array.dtype.kind == "f" else array // 2, array + 1):
        yield np.where(odd, other, array).astype(array.dtype)
    yield np.zeros_like(array)


def _arrays(values: dict[str, Any]) -> Tensors:
    return {name: to_array(value, None) for name, value in values.items()}


def _are_same(one: Tensors, other: Tensors) -> bool:
    return all(name in other and np.array_equal(x, other[name], equal_nan=True) for name, x in one.items())
