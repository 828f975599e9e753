"""The Ifs of a sketch, and what their conditions depend on."""

from collections.abc import Iterator
from dataclasses import dataclass

from normcheck.flow.uses import Links
from normcheck.formats.sketch import Body, Step

_MOST_NUMBERS = 12


@dataclass(frozen=True)
class Fork:
    """An If whose condition depends on the model's inputs."""

    step: Step
    # The inputs whose values decide it, and whether any input's sizes do.
    inputs: tuple[str, ...]
    on_sizes: bool
    # The constants on the way from the inputs to the condition, the nearest to the condition first.
    numbers: tuple[float, ...]
    # The tensors on that way.
    tensors: frozenset[str]
    # No valid input need take both sides: an If around it asks about the same inputs, or it guards against NaN.
    may_be_dead: bool

    @property
    def name(self) -> str:
        return self.step.name or self.step.outputs[0].partition("\0")[0]


def forks(links: Links) -> list[Fork]:
    """Every If on an input, each before those inside it. Those inside a loop are left out."""
    return list(_forks(links, links.sketch.body, frozenset()))


def _forks(links: Links, body: Body, asked: frozenset[str]) -> Iterator[Fork]:
    for step in body.steps:
        if step.operator == "If" and len(step.bodies) == 2 and len(step.inputs) == 1 and step.outputs:
            fork = _fork(links, step, asked)
            if fork.inputs or fork.on_sizes:
                yield fork
            for inner in step.bodies:
                yield from _forks(links, inner, asked.union(fork.inputs))


def _fork(links: Links, step: Step, asked: frozenset[str]) -> Fork:
    tensors, seen, on_sizes = [step.inputs[0]], {step.inputs[0]}, False
    for name in tensors:
        maker = links.makers.get(name)
        if maker and maker.operator in ("Shape", "Size"):
            on_sizes = True
        elif maker:
            read = [*maker.inputs, *(output for body in maker.bodies for output in body.outputs)]
            tensors += [one for one in dict.fromkeys(read) if one and one not in seen]
            seen.update(read)
    inputs = tuple(name for name, tensor in links.sketch.inputs.items() if tensor in seen)
    numbers = dict.fromkeys(number for name in tensors if (number := links.number(name)) is not None)
    guards = any(maker.operator in ("IsInf", "IsNaN") for name in tensors[:8] if (maker := links.makers.get(name)))
    may_be_dead = guards or asked.issuperset(inputs)
    return Fork(step, inputs, on_sizes, tuple(numbers)[:_MOST_NUMBERS], frozenset(seen), may_be_dead)
