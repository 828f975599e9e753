"""The search for inputs that take other routes through a live module's Python code, or a program's conditions.

An exporter follows the route of its example, and writes down nothing of the others. So inputs that take another
route, or on which the code reads another value from a tensor, are those on which an export is likeliest to be wrong.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations, islice, zip_longest
from pathlib import PurePath
from typing import NamedTuple

from normcheck.flow import flow_of
from normcheck.plan import Plan
from normcheck.plan.model import stage
from normcheck.plan.samples import Sample
from normcheck.runtimes.torch.route import Decision, Reading, Route
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.signature import Tensors
from normcheck.tensors.drawing import Recipe
from normcheck.tensors.steering import steered

_MOST_SAMPLES = 8
# Calls of the module: in all, for one free size, and for one value that it reads.
_MOST_CALLS, _MOST_SIZES, _MOST_VALUES = 120, 12, 40
# No try may make a tensor with more elements, or an axis longer, than this or than four times the first's. The module
# runs in the user's process, and attention grows with the square of a length.
_MOST_ELEMENTS, _LONGEST = 2**23, 4097


class _Start(NamedTuple):
    """Inputs from which others are tried. Those whose values were changed have no recipe."""

    inputs: Tensors
    route: Route
    recipe: Recipe | None


class RouteSearch:
    """`takes` tells whether the module has a real answer for inputs. `doubts` names branches that went one way only."""

    def __init__(
        self, plan: Plan, supervision: Supervision, stack: ExitStack, takes: Callable[[Tensors], bool]
    ) -> None:
        self._plan, self._supervision, self._stack, self._takes = plan, supervision, stack, takes
        self._drawer = plan.drawers[0]
        self._session: Session | None = None
        self._calls = 0
        self._starts: list[_Start] = []
        self._samples: list[Sample] = []
        # Of the samples so far: each decision's sides, and each reading with its outcomes.
        self._sides: set[tuple[str, int]] = set()
        self._readings: dict[str, Reading] = {}
        self._outcomes: dict[str, set[int]] = {}
        self._searched: set[tuple[str, str]] = set()
        self.doubts: list[str] = []

    def run(self, own: Sequence[Sample], first: Recipe) -> list[Sample]:
        """More samples, for the routes that the job's own do not take. `first` is the recipe of the first of those."""
        for number, sample in enumerate(own):
            if route := self._follow(sample.inputs):
                self._note(_Start(sample.inputs, route, None if number else first))
        for start in self._starts:  # it grows with each find, since a branch may lie behind another
            if start.recipe:
                for key in start.recipe.sizes:
                    self._try_sizes(start, start.recipe, key)
            for key in start.route.readings:
                self._try_values(start, key)
        sketch = self._plan.model.info.sketch
        # A model that branches itself was scripted, and `paths.py` sees to its sides.
        if self._plan.reference_model.info.has_conditions or not (sketch and flow_of(sketch).forks):
            self.doubts = [
                f"The branch at {reading.place} depends on the inputs' values, and no input was found that takes its "
                "other side, which an export may have lost. Add a set of inputs that does. If none can, make the "
                "branch an assertion."
                for key, reading in self._readings.items()
                if reading.must_vary and len(self._outcomes[key]) == 1
            ]
        return self._samples

    def _try_values(self, start: _Start, key: str) -> None:
        if ("", key) in self._searched:
            return
        self._searched.add(("", key))
        reading = start.route.readings[key]
        pairs = self._plan.pairing.inputs
        ours = {pairs[name].name if name in pairs else name: name for name in start.inputs}
        names = sorted(ours[name] for name in reading.inputs if name in ours)
        trials = steered(self._drawer, start.inputs, names, reading.thresholds, reading.magnitude)
        for inputs in islice(trials, _MOST_VALUES):
            if len(self._outcomes[key]) > 1:
                return
            self._try(inputs, None)

    def _try_sizes(self, start: _Start, recipe: Recipe, key: str) -> None:
        """Change one size to learn which decisions involve it, and then try the sizes around their other numbers."""
        size, decisions = recipe.sizes[key], start.route.decisions
        counting = (name for name, one in decisions.items() if one.numbers or one.sizes)
        fresh = {name for name in counting if (key, name) not in self._searched}
        self._searched.update((key, name) for name in fresh)
        if not (fresh and size):
            return
        most = max(4 * size, min(_LONGEST, size * _MOST_ELEMENTS // max(start.route.largest, 1)))

        def attempt(new: int, blind: str | None = None) -> Route | None:
            trial = replace(recipe, sizes=self._drawer.axes.changed(recipe.sizes, {key: new}))
            return self._try(self._drawer.draw(trial), trial, blind)

        tried, involved = {size}, {}
        for new in dict.fromkeys([size + 1, 2 * size, max(size // 2, 1)]):
            if new in tried or not (route := attempt(new)):
                continue
            tried.add(new)
            for name in sorted(fresh & route.decisions.keys()):
                if sizes := list(_sizes_around(decisions[name], route.decisions[name], size)):
                    involved[name] = sizes
            if not route.raised:
                break
        # Each decision's likeliest size comes before any other's second.
        rows = zip_longest(*([(name, new) for new in sizes] for name, sizes in involved.items()))
        blind = {name: sizes[0] for name, sizes in involved.items() if not decisions[name].sides}
        for name, new in (pair for row in rows for pair in row if pair):
            if new not in tried and 1 <= new <= most and len(tried) <= _MOST_SIZES:
                tried.add(new)
                # What `min` or a stored comparison gave cannot be seen, so the size beyond its number is kept anyway.
                attempt(new, decisions[name].place if blind.get(name) == new else None)

    def _try(self, inputs: Tensors, recipe: Recipe | None, place: str | None = None) -> Route | None:
        """Follow these inputs, and make a sample of them if they do something new, or if a `place` is given."""
        if len(self._samples) >= _MOST_SAMPLES or not (route := self._follow(inputs)):
            return None
        turned = (one.place for key, one in route.decisions.items() if {(key, n) for n in one.sides} - self._sides)
        # A second outcome shows that the first was frozen. A third shows no more.
        read = [
            key
            for key, one in route.readings.items()
            if len(known := self._outcomes.get(key, ())) == 1 and one.outcome not in known
        ]
        place = next(turned, None) or next((route.readings[key].place for key in read), place)
        if route.raised:
            # The module refuses what lies on that side, so an export need not hold it.
            for key in read[-1:] if read and read[-1] == next(reversed(route.readings)) else ():
                self._readings[key].must_vary = False
        elif place and self._takes(inputs):
            label, labels = f"other way at {PurePath(place).name}", [sample.label for sample in self._samples]
            label += f" ({len(labels) + 1})" if label in labels else ""
            self._samples.append(Sample(label, inputs, derived=True))
            self._note(_Start(inputs, route, recipe))
        return route

    def _note(self, start: _Start) -> None:
        self._starts.append(start)
        self._sides.update((key, side) for key, one in start.route.decisions.items() for side in one.sides)
        for key, reading in start.route.readings.items():
            self._readings.setdefault(key, reading)
            self._outcomes.setdefault(key, set()).add(reading.outcome)

    def _follow(self, inputs: Tensors) -> Route | None:
        """The route of these inputs. None once the calls are spent, or the module has hung."""
        plan, inputs = self._plan, self._plan.to_reference(inputs)
        assert plan.reference
        if self._calls >= _MOST_CALLS:
            return None
        self._calls += 1
        try:
            if self._session is None:
                self._session = self._stack.enter_context(Session(plan.reference, self._supervision).started())
                model = self._stack.enter_context(stage(plan.reference_model))
                self._session.open(model.setup(plan.reference, inputs))
            return self._session.follow(inputs)
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            self._calls = _MOST_CALLS
            return None


def _sizes_around(before: Decision, after: Decision, size: int) -> Iterator[int]:
    """Sizes that may tip a decision, by what it involved at `size` and at another. None if that was the same."""
    if (before.numbers, before.sizes) == (after.numbers, after.sizes):
        return
    # What changed is the size itself, or a multiple of it such as the number of elements, or a share of it.
    changed = (before.numbers - after.numbers) | (before.sizes - after.sizes)
    measures = sorted((n for n in changed if n > 0), key=lambda n: (n != size, n))[:2] or [size]
    written = sorted((n for n in before.numbers & after.numbers if n > 1), reverse=True)
    products = [a * b for a, b in combinations(written[:3], 2)]
    bounds = [*written, *sorted(before.sizes & after.sizes, reverse=True), *products]
    for bound in bounds:
        for measure in measures:
            above, below = math.ceil((bound + 1) * size / measure), math.floor((bound - 1) * size / measure)
            yield above if measure <= bound else below
            yield round(bound * size / measure)
    yield from (1, 2, 4 * size, 16 * size)
