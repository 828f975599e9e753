"""The search for inputs that take each side of every If that depends on one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

from normcheck.errors import quoted
from normcheck.expect.reference import Reference, open_reference
from normcheck.flow.branches import Fork
from normcheck.formats.sketch import Step
from normcheck.plan import Plan
from normcheck.plan.pairs import Pairing
from normcheck.plan.samples import Sample
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.signature import Tensors
from normcheck.tensors import variants
from normcheck.tensors.drawing import Recipe
from normcheck.tensors.generate import range_for

_MOST_SAMPLES = 12
# For one side of one If: calls of the reference that may be refused, and those that only ask for the condition.
_MOST_REFUSALS, _MOST_QUESTIONS = 4, 16
_MOST_STEPS = 200_000


class BranchSearch:
    """`takes` tells whether the reference has an answer for a recipe. `doubts` names the sides that no input took."""

    def __init__(self, plan: Plan, supervision: Supervision, stack: ExitStack, takes: Callable[[Recipe], bool]) -> None:
        self._plan, self._supervision, self._stack, self._takes = plan, supervision, stack, takes
        self._drawer = plan.drawers[0]
        self._reference: Reference | None = None
        self._steps = self._questions = 0
        self.doubts: list[str] = []

    def run(self, recipes: Sequence[Recipe]) -> dict[str, Recipe]:
        """More recipes, by their samples' labels, for the sides that these do not take."""
        forks = [fork for fork in self._drawer.forks if fork.on_sizes or self._generated(fork)]
        paths = [(recipe, self._path(recipe)) for recipe in recipes] if forks else []
        found: dict[str, Recipe] = {}
        for fork in forks:
            for side in (True, False):
                reaching = [recipe for recipe, path in paths if fork.step in path]
                if not reaching or any(path.get(fork.step) is side for _, path in paths):
                    continue
                recipe = self._steered(reaching[0], fork, side) if len(found) < _MOST_SAMPLES else None
                word = "then" if side else "else"
                if recipe:
                    found[f"{word} branch" + (f" {len(found) + 1}" if found else "")] = recipe
                    paths.append((recipe, self._path(recipe)))
                elif self._must_be_taken(fork):
                    unchecked = f"No generated input is known to take the {word} branch of If {fork.name!r}"
                    self.doubts.append(f"{unchecked}, so it is unchecked. {self._advice(fork)}")
        return found

    def _advice(self, fork: Fork) -> str:
        if self._plan.in_sweep:
            return f"A sweep generates its inputs: choose a branch with --range for {quoted(fork.inputs)}."
        return f"Give {quoted(fork.inputs)} with --inputs, in a set for each branch that matters."

    def _generated(self, fork: Fork) -> list[str]:
        return [info.name for info in self._drawer.missing if info.name in fork.inputs]

    def _must_be_taken(self, fork: Fork) -> bool:
        """Whether the side is ours to reach. One that the user's tensors or ranges rule out is not."""
        ranges = self._plan.spec.ranges
        free = {info.name for info in self._drawer.missing if not range_for(info, ranges)}
        return bool(fork.inputs) and free.issuperset(fork.inputs) and not fork.may_be_dead

    def _steered(self, start: Recipe, fork: Fork, side: bool) -> Recipe | None:
        self._questions = 0
        return next(filter(self._takes, islice(self._candidates(start, fork, side), _MOST_REFUSALS)), None)

    def _candidates(self, start: Recipe, fork: Fork, side: bool) -> Iterator[Recipe]:
        drawer = self._drawer
        for recipe in variants.steerings(drawer, start, fork):
            if self._steps > _MOST_STEPS or self._questions > _MOST_QUESTIONS:
                return
            if self._path(recipe).get(fork.step) is side:
                # The other branch may need other sizes.
                kept = {key for key, size in recipe.sizes.items() if size != start.sizes[key]} | drawer.axes.held
                fitted = drawer.fitted(recipe, kept)
                self._steps += 20 * drawer.rehearse(fitted).steps * (fitted != recipe)
                if self._path(fitted).get(fork.step) is side:
                    yield fitted

    def _path(self, recipe: Recipe) -> dict[Step, bool | None]:
        """The side that each If takes which a recipe reaches. None where that cannot be told."""
        rehearsal = self._drawer.rehearse(recipe)
        self._steps += rehearsal.steps
        if any(fork.step in rehearsal.undecided and self._generated(fork) for fork in self._drawer.forks):
            rehearsal = self._drawer.rehearse(recipe, self._conditions(recipe))
        return {**dict.fromkeys(rehearsal.undecided), **rehearsal.taken}

    def _conditions(self, recipe: Recipe) -> Tensors:
        """The conditions as the reference computes them, for those that lie behind weights."""
        plan, model = self._plan, self._plan.reference_model
        names = list(
            {fork.step.inputs[0]: None for fork in self._drawer.forks if fork.step.inputs[0] in model.info.inner}
        )
        self._questions += 1
        if not names:
            return {}
        try:
            if self._reference is None:
                probe = replace(
                    model.returning(names), staged=False, fixed_noise=model.fixed_noise and not model.staged
                )
                asking = replace(plan, model=probe, original=None, pairing=Pairing())
                self._reference = self._stack.enter_context(open_reference(asking, self._supervision))
            return self._reference(Sample("", plan.to_reference(self._drawer.draw(recipe))))
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            return {}
