"""Samples: the sets of inputs that a model is run on, each with any outputs that the user expects of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import Options
from normcheck.signature import Tensors
from normcheck.tensors.generate import generate, vary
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
    """The plain stream: a job's given sets or one generated set, and two more derived from it if it is alone."""

    model: ModelInfo
    shapes: Mapping[str, tuple[int, ...]]
    options: Options
    given: Sequence[Tensors] = ()
    stored: Sequence[Tensors] = ()
    unshaped: Mapping[str, Unshaped] = field(default_factory=dict)
    # The names of each given set's files.
    files: Sequence[tuple[str, ...]] = ()

    def __iter__(self) -> Iterator[Sample]:
        ranges, seed = self.options.ranges, self.options.seed
        sets = self.given or [generate(self.model, self.shapes, ranges, seed)]
        for number, inputs in enumerate(sets):
            stored = self.stored[number] if self.stored else {}
            unshaped = {name: how for name, how in self.unshaped.items() if name in stored}
            files = self.files[number] if self.files else ()
            yield Sample(str(number) if self.given else "generated", inputs, stored, unshaped, files=files)
        if "changed_input" in self.options.checks and len(sets) == 1:
            varied = vary(self.model, sets[0], ranges)
            if self.shapes and not self.given:
                varied.pop("shifted", None)
                varied["redrawn"] = generate(self.model, self.shapes, ranges, seed, 1)
            yield from (Sample(word, inputs, derived=True) for word, inputs in varied.items())
