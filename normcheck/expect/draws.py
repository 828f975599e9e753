"""Letting the reference choose a plan's generated inputs.

The graph says what should be valid, and only a run shows what is. Inputs on which the reference raises, or gives an
empty or non-finite answer, are drawn again. Samples at other sizes and on other branches are added if it takes them.

Other values are also tried if an answer is above 1e7, all below 0.001 as when a detector sees nothing, or probabilities
that are all nearly certain.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from normcheck.errors import quoted
from normcheck.expect.cache import CacheEntry
from normcheck.expect.oracle import CannotLoadError, Flaw, Oracle
from normcheck.expect.paths import BranchSearch
from normcheck.expect.routes import RouteSearch
from normcheck.formats import module
from normcheck.plan import Plan
from normcheck.plan.plan import Obstacle
from normcheck.plan.samples import Sample, same_shape_samples
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.signature import Array, Tensors
from normcheck.tensors import variants
from normcheck.tensors.drawing import Drawer, Recipe
from normcheck.tensors.norms import measure

# Calls of the reference for one purpose.
_MOST_TRIES = 6
# An answer that moves by this share is another one under any rule that can fail.
_PLAINLY_OTHER = 0.5


def settle(plan: Plan, supervision: Supervision) -> Plan:
    """The plan with the samples that its reference takes. The choice is cached, so only a cold run asks."""
    drawers, spec = plan.drawers, plan.spec
    explores = "changed_input" in spec.checks and any(drawer.axes.start or _has_routes(plan) for drawer in drawers[:1])
    if plan.reference is None or not (explores or any(drawer.missing for drawer in drawers)):
        return plan
    samples = list(plan.samples)
    options = spec.model_dump(include={"seed", "shapes", "ranges", "checks"})
    facts = [plan.model.hashes, str(plan.reference), options, plan.stored_sets, [list(one.given) for one in drawers]]
    facts.append(plan.in_sweep)
    own = {f"{one.label} {name}": x for one in samples if not one.derived for name, x in one.inputs.items()}
    entry = CacheEntry(f"draws {json.dumps(facts)}", plan.reference_model, None, own)
    if (arrays := entry.read()) is not None:
        chosen, doubts = _unpacked(arrays, samples)
        return plan.with_samples(chosen, doubts)
    try:
        with ExitStack() as stack:
            search = _Search(plan, samples, supervision.within(spec).doing("trying inputs"), stack)
            chosen, doubts = search.run()
    except CannotLoadError:
        return plan  # whoever asks for the expected outputs reports that
    except RunError as error:
        return replace(plan, obstacle=Obstacle(error.outcome, error.message, error.log))
    if not search.oracle.broke_down:
        entry.write(_packed(chosen, doubts, samples))
    return plan.with_samples(chosen, doubts)


def _is_live(plan: Plan) -> bool:
    return plan.reference_model.format is module.FORMAT


def _has_routes(plan: Plan) -> bool:
    is_torch = bool(plan.reference and plan.reference.adapter.module == "torch")
    return is_torch and (_is_live(plan) or plan.reference_model.info.has_conditions)


class _Search:
    def __init__(self, plan: Plan, samples: list[Sample], supervision: Supervision, stack: ExitStack) -> None:
        self._plan, self._samples, self._drawer = plan, samples, plan.drawers[0]
        self.oracle = Oracle(plan, supervision, stack)
        self._branches = BranchSearch(plan, supervision, stack, self._takes)
        self._routes = RouteSearch(plan, supervision, stack, self._answers)
        # What does not speak against a derived sample: the flaws of the first, and that it moves the outputs little.
        self._forgiven = [Flaw("faint", mild=True)]

    def run(self) -> tuple[list[Sample], list[str]]:
        """The samples to run, and what they leave in doubt."""
        own = [sample for sample in self._samples if not sample.derived]
        recipes = [drawer.first for drawer in self._plan.drawers]
        for place, drawer in enumerate(self._plan.drawers):
            if drawer.missing and not own[place].stored:
                own[place], recipes[place] = self._valid(drawer, own[place])
        if "changed_input" not in self._plan.spec.checks:
            return own, []
        first, reply = recipes[0], self.oracle.ask(own[0])
        if not reply.outputs:
            return self._samples, []
        self._forgiven += reply.flaws
        is_one_shape = all(one.inputs[name].shape == x.shape for one in own for name, x in own[0].inputs.items())
        extra = dict(self._resized(first)) if is_one_shape else {}
        extra |= self._empty_cache(first)
        extra |= self._branches.run([first, *extra.values()])
        derived = self._same_shape(own[0], first, reply.outputs, "resized" in extra) if len(own) == 1 else []
        derived += [Sample(label, self._drawer.draw(recipe), derived=True) for label, recipe in extra.items()]
        derived += self._routes.run(own, first) if _has_routes(self._plan) else []
        # An export's Ifs are then the program's conditions, whose sides the search for routes has seen to.
        unsteered = [] if self._plan.reference_model.info.has_conditions else self._branches.doubts
        return own + derived, unsteered + self._routes.doubts

    def _valid(self, drawer: Drawer, sample: Sample) -> tuple[Sample, Recipe]:
        """The first draw that the reference has a real answer to: with other values, and then at other sizes."""
        first, flaw = drawer.first, self.oracle.ask(sample).flaw()
        misfit = drawer.rehearse(first).misfit if flaw and flaw.kind == "empty" else None
        if flaw is None or (flaw.mild and misfit and misfit.is_empty_output):  # no values would fill that output
            return sample, first
        fallback = (sample, first) if flaw.mild else None
        values = variants.other_values(
            first, louder=flaw.kind in ("faint", "empty"), quieter=flaw.kind in ("huge", "infinite")
        )
        for recipe, inputs in islice(
            _distinct(drawer, chain([first], values, variants.other_sizes(drawer, first))), 1, None
        ):
            if fallback and recipe.sizes != first.sizes:
                break
            trial = replace(sample, inputs=inputs)
            # Marked as derived, so that a crash only ends this try.
            other = self.oracle.ask(replace(trial, derived=True)).flaw()
            if other is None:
                return trial, recipe
            fallback = fallback or ((trial, recipe) if other.mild else None)
        if fallback:
            return fallback
        if not self.oracle.has_loaded:
            raise CannotLoadError
        advice = f"Give {quoted(_suspects(drawer))} with --inputs, or set --shape or --range."
        advice = "A sweep generates its inputs: try --range, or other shapes." if self._plan.in_sweep else advice
        raise RunError("inconclusive", f"No generated inputs suit this model: the reference {flaw}. {advice}", flaw.log)

    def _takes(self, recipe: Recipe) -> bool:
        return self._answers(self._drawer.draw(recipe))

    def _answers(self, inputs: Tensors) -> bool:
        flaw = self.oracle.ask(Sample("", inputs, derived=True)).flaw(self._forgiven)
        return flaw is None or (flaw.mild and flaw.kind != "huge")

    def _same_shape(self, sample: Sample, first: Recipe, answer: Tensors, has_resized: bool) -> list[Sample]:
        """The samples for a stale answer. Generated ones are drawn again until one has another answer."""
        planned = list(same_shape_samples(self._drawer, first, sample.inputs))
        if not self._drawer.missing:
            return planned
        redrawn = chain([replace(first, number=first.number + 2)], variants.other_values(replace(first, number=3)))
        more = (Sample("redrawn", inputs, derived=True) for _, inputs in _distinct(self._drawer, redrawn))
        found: dict[str, Sample] = {}
        differs = False
        for trial in chain(planned, more):
            reply = self.oracle.ask(trial)
            if reply.flaw(self._forgiven) or reply.dwarfs(answer):
                continue
            found[trial.label] = trial
            differs |= any(not np.array_equal(x, answer[name]) for name, x in reply.outputs.items())
            # After that a stale answer shows already, and the resized sample has other values too.
            is_enough = has_resized and _all_moved(sample.inputs, trial.inputs) and _all_moved(answer, reply.outputs)
            if is_enough or (differs and trial.label == "redrawn"):
                break
        return list(found.values())

    def _resized(self, first: Recipe) -> Iterator[tuple[str, Recipe]]:
        """A recipe in which as many free sizes as possible differ from the first's."""
        drawer, best = self._drawer, replace(first, number=4)
        ways = variants.resizings(drawer, first)
        # All sizes at once, and then each that is still the same on its own.
        singles = ({key: way[key]} for way in ways for key in way)
        tried, wanted = [dict(first.sizes)], len(first.sizes)

        def changed(recipe: Recipe) -> int:
            return sum(size != first.sizes[key] for key, size in recipe.sizes.items())

        for change in chain(ways, islice(singles, 3 * _MOST_TRIES)):
            if changed(best) == wanted or len(tried) > 2 * _MOST_TRIES:
                break
            if all(best.sizes[key] != first.sizes[key] for key in change):
                continue
            # A live module has no graph, and sizes that are fitted to its export's would be those that tracing froze.
            asked = replace(best, sizes=drawer.axes.changed(best.sizes, change))
            unfitted = [drawer.fitted(asked, search=False)] if _is_live(self._plan) else []
            for trial in (*unfitted, variants.resized(drawer, best, change)):
                if changed(trial) > changed(best) and trial.sizes not in tried:
                    tried.append(dict(trial.sizes))
                    # One sequence that is shorter than its padding is valid for few models.
                    both = (trial, replace(trial, style=trial.style._replace(padded=False)))
                    best = next((one for one, _ in _distinct(drawer, both) if self._takes(one)), best)
        if changed(best):
            yield "resized", best

    def _empty_cache(self, first: Recipe) -> dict[str, Recipe]:
        drawer = self._drawer
        caches = {key: 0 for key in drawer.cache_sizes if first.sizes[key]}
        if not caches:
            return {}
        start = replace(first, number=5)
        # A decoder that has both paths in one graph must be told which one to take.
        steered = (one for fork in drawer.forks[:1] for one in islice(variants.steerings(drawer, start, fork), 2))
        recipes = (variants.resized(drawer, one, caches, keep=True) for one in chain([start], steered))
        found = next(filter(self._takes, recipes), None)
        return {"empty cache": found} if found else {}


def _distinct(drawer: Drawer, recipes: Iterable[Recipe]) -> Iterator[tuple[Recipe, Tensors]]:
    """Each recipe with its inputs, unless an earlier one gave the same."""
    seen = set()
    for recipe in recipes:
        inputs = drawer.draw(recipe)
        if (mark := tuple((x.shape, hash(x.tobytes())) for x in inputs.values())) not in seen:
            seen.add(mark)
            yield recipe, inputs


def _all_moved(before: Tensors, after: Tensors) -> bool:
    return all(
        x.dtype.kind == "f" and x.shape == after[name].shape and measure(after[name], x).l2_rel > _PLAINLY_OTHER
        for name, x in before.items()
    )


def _suspects(drawer: Drawer) -> list[str]:
    """The generated inputs that are likeliest to be at fault: the smallest, which are parameters."""
    shapes, names = drawer.shapes(drawer.first), [info.name for info in drawer.missing]
    used = [name for name in names if name not in drawer.model.unused_inputs] or names
    return sorted(used, key=lambda name: np.prod(shapes[name]))


def _packed(chosen: list[Sample], doubts: list[str], planned: list[Sample]) -> list[Array]:
    """The choice as arrays, of which the first describes it. Tensors that the plan has anyway are left out."""
    before = {(one.label, name): x for one in planned for name, x in one.inputs.items()}
    new = {
        (one.label, name): x
        for one in chosen
        for name, x in one.inputs.items()
        if (one.label, name) not in before or not np.array_equal(x, before[one.label, name])
    }
    return [np.array(json.dumps([[one.label for one in chosen], list(new), doubts])), *new.values()]


def _unpacked(arrays: list[Array], planned: list[Sample]) -> tuple[list[Sample], list[str]]:
    labels, places, doubts = json.loads(arrays[0].item())
    before, chosen = {one.label: one for one in planned}, []
    for label in labels:
        sample = before.get(label) or Sample(label, {}, derived=True)
        new = {name: x for (own, name), x in zip(places, arrays[1:], strict=True) if own == label}
        chosen.append(replace(sample, inputs=sample.inputs | new))
    return chosen, doubts
