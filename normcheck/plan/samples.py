"""Samples: the sets of inputs that a model is run on, each with any outputs that the user expects of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from normcheck.signature import Tensors
from normcheck.tensors.drawing import Drawer, Recipe
from normcheck.tensors.generate import vary
from normcheck.tensors.sets import Unshaped


@dataclass(frozen=True)
class Sample:
    """One set of inputs. Results call it an input set, and know it by its label."""

    label: str
    inputs: Tensors
    # The user's expected outputs. They may name an output that the model lacks.
    stored: Tensors = field(default_factory=dict)
    # Those of them that came from a file with no shape.
    unshaped: dict[str, Unshaped] = field(default_factory=dict)
    # Made by changing another sample. Such inputs may be invalid through no fault of the user's.
    derived: bool = False
    # The names of the user's files that hold the inputs.
    files: tuple[str, ...] = ()


# A stream that gives the same samples each time that it is read, the derived ones last. The steps of a run only
# iterate over it, and keep the inputs of no sample but the first.
Samples: TypeAlias = Iterable[Sample]


@dataclass(frozen=True)
class InputSets:
    """The plain stream: a job's sets with what they lack generated, and two more derived from one that is alone."""

    # One for each given set, or one that has nothing given.
    drawers: Sequence[Drawer]
    stored: Sequence[Tensors] = ()
    unshaped: Mapping[str, Unshaped] = field(default_factory=dict)
    # The names of each given set's files.
    files: Sequence[tuple[str, ...]] = ()

    def __iter__(self) -> Iterator[Sample]:
        for number, drawer in enumerate(self.drawers):
            stored = self.stored[number] if self.stored else {}
            unshaped = {name: how for name, how in self.unshaped.items() if name in stored}
            label = str(number) if drawer.given or drawer.options.zero_missing else "generated"
            inputs = drawer.draw(drawer.first)
            yield Sample(label, inputs, stored, unshaped, files=self.files[number] if self.files else ())
            if len(self.drawers) == 1 and "changed_input" in drawer.options.checks:
                yield from same_shape_samples(drawer, drawer.first, inputs)


def same_shape_samples(drawer: Drawer, recipe: Recipe, inputs: Tensors) -> Iterator[Sample]:
    """Samples on which a stale answer shows, derived from the inputs that a recipe gave."""
    varied = vary(drawer.model, inputs, drawer.roles(recipe), drawer.options.ranges)
    if drawer.missing:
        shifted = varied.pop("shifted", inputs)
        redrawn = drawer.draw(replace(recipe, number=recipe.number + 1))
        varied["redrawn"] = redrawn | {name: shifted[name] for name in drawer.given}
    return (Sample(word, drawer.representable(changed), derived=True) for word, changed in varied.items())
