"""Letting the reference choose a plan's generated inputs.

The graph says what should be valid, and only a run shows what is. Inputs on which the reference raises, or gives an
empty or non-finite answer, are drawn again. Samples at other sizes and on other branches are added if it takes them.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from normcheck.errors import quoted
from normcheck.expect.cache import CacheEntry
from normcheck.expect.paths import BranchSearch
from normcheck.expect.reference import Reference, open_reference
from normcheck.plan import Plan
from normcheck.plan.plan import Obstacle
from normcheck.plan.samples import Sample, same_shape_samples
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.signature import Tensors
from normcheck.tensors import variants
from normcheck.tensors.drawing import Drawer, Recipe
from normcheck.tensors.norms import measure
from normcheck.tensors.shapes import spelt

# Calls of the reference for one purpose.
_MOST_TRIES = 6
# An answer that moves by this share is another one under any rule that can fail.
_PLAINLY_OTHER = 0.5


def settle(plan: Plan, supervision: Supervision) -> Plan:
    """The plan with the samples that its reference takes. The choice is cached, so only a cold run asks."""
    drawers, spec = plan.drawers, plan.spec
    explores = "changed_input" in spec.checks and any(drawer.axes.start for drawer in drawers[:1])
    if plan.reference is None or not (explores or any(drawer.missing for drawer in drawers)):
        return plan
    samples = list(plan.samples)
    facts = [
        plan.model.hashes,
        str(plan.reference),
        spec.seed,
        spec.shapes,
        spec.ranges,
        "changed_input" in spec.checks,
    ]
    facts += [plan.stored_sets, [list(drawer.given) for drawer in drawers]]
    own = {f"{one.label} {name}": x for one in samples if not one.derived for name, x in one.inputs.items()}
    entry = CacheEntry(f"draws {json.dumps(facts)}", plan.reference_model, None, own)
    if (arrays := entry.read()) is not None:
        chosen, doubts = _unpacked(arrays, samples)
        return plan.with_samples(chosen, doubts)
    try:
        with ExitStack() as stack:
            search = _Search(plan, _Oracle(plan, supervision.within(spec).doing("trying inputs"), stack), samples)
            chosen, doubts = search.run()
    except _CannotLoadError:
        return plan  # whoever asks for the expected outputs reports that
    except RunError as error:
        return replace(plan, obstacle=Obstacle(error.outcome, error.message, error.log))
    if not search.oracle.broke_down:
        entry.write(_packed(chosen, doubts, samples))
    return plan.with_samples(chosen, doubts)


class _CannotLoadError(Exception):
    """The reference fails whatever the inputs are."""


class _Flaw(NamedTuple):
    """Why an answer will not do. One that is `mild` is taken if there is no better."""

    text: str
    raised: bool = False
    mild: bool = False
    log: str = ""


class _Oracle:
    """The reference, asked whether inputs are valid. It is started again if they bring it down."""

    def __init__(self, plan: Plan, supervision: Supervision, stack: ExitStack) -> None:
        self.plan, self.supervision, self.stack = plan, supervision, stack
        self._own = stack.enter_context(ExitStack())
        self._reference: Reference | None = None
        self.has_loaded = self.broke_down = False

    def ask(self, sample: Sample) -> Tensors | _Flaw:
        try:
            self._reference = self._reference or self._own.enter_context(open_reference(self.plan, self.supervision))
            outputs = self._reference(sample)
        except RuntimeRaisedError as error:
            self.has_loaded |= bool(self._reference and self._reference.is_open)
            # Some runtimes fix the shapes as they load, but none that is a reference for ONNX does.
            if not self.has_loaded and self.plan.reference_model.format.name == "onnx":
                raise _CannotLoadError from None
            return _Flaw(error.message.rstrip("."), raised=True, log=error.log)
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            if not sample.derived:
                message = f"No expected outputs, as the reference {error.message}"
                raise RunError("error", f"{message} Name another --reference, or give --expected.", error.log) from None
            self._own.close()
            self._reference, self.broke_down = None, True
            return _Flaw(error.message, raised=True)
        self.has_loaded = True
        return outputs


class _Search:
    def __init__(self, plan: Plan, oracle: _Oracle, samples: list[Sample]) -> None:
        self._plan, self.oracle, self._samples = plan, oracle, samples
        self._drawer = plan.drawers[0]
        # The outputs that are empty or infinite on the first sample whatever is drawn.
        self._forgiven: set[str] = set()

    def run(self) -> tuple[list[Sample], list[str]]:
        """The samples to run, and what they leave in doubt."""
        own = [sample for sample in self._samples if not sample.derived]
        recipes = [drawer.first for drawer in self._plan.drawers]
        for place, drawer in enumerate(self._plan.drawers):
            if drawer.missing and not own[place].stored:
                own[place], recipes[place] = self._valid(drawer, own[place])
        if "changed_input" not in self._plan.spec.checks:
            return own, []
        first, answer = recipes[0], self.oracle.ask(own[0])
        if isinstance(answer, _Flaw):
            return self._samples, []
        self._forgiven = set(_odd_outputs(answer))
        is_one_shape = all(one.inputs[name].shape == x.shape for one in own for name, x in own[0].inputs.items())
        extra = dict(self._resized(first)) if is_one_shape else {}
        extra |= self._empty_cache(first)
        branches = BranchSearch(self._plan, self.oracle.supervision, self.oracle.stack, self._takes)
        extra |= branches.run([*recipes[:1], *extra.values()])
        derived = self._same_shape(own[0], first, answer, "resized" in extra) if len(own) == 1 else []
        derived += [Sample(label, self._drawer.draw(recipe), derived=True) for label, recipe in extra.items()]
        return own + derived, branches.doubts

    def _valid(self, drawer: Drawer, sample: Sample) -> tuple[Sample, Recipe]:
        """The first draw that the reference has a real answer to: with other values, and then at other sizes."""
        first, flaws = drawer.first, []
        fallback = None
        for recipe, inputs in _distinct(
            drawer, chain([first], variants.other_values(first), variants.other_sizes(drawer, first))
        ):
            if fallback and recipe.sizes != first.sizes:
                break
            trial = replace(sample, inputs=inputs)
            flaw = self._flaw(self.oracle.ask(trial), trial)
            if flaw is None:
                return trial, recipe
            flaws.append(flaw)
            fallback = fallback or ((trial, recipe) if flaw.mild else None)
            if flaw.mild and (misfit := drawer.rehearse(recipe).misfit) and misfit.is_empty_output:
                break  # the sizes alone make it empty
        if fallback:
            return fallback
        if not self.oracle.has_loaded:
            raise _CannotLoadError
        shapes = {info.name: sample.inputs[info.name].shape for info in drawer.missing}
        raise RunError(
            "inconclusive",
            f"No generated inputs suit this model, of {len(flaws)} that were tried. At {spelt(shapes)}, the reference "
            f"{flaws[0].text}. Give {quoted(_suspects(drawer))} with --inputs, or set --shape or --range.",
            flaws[0].log,
        )

    def _flaw(self, answer: Tensors | _Flaw, sample: Sample) -> _Flaw | None:
        if isinstance(answer, _Flaw):
            return answer
        odd = {name: how for name, how in _odd_outputs(answer).items() if name not in self._forgiven}
        has_numbers = any(x.size and (x.dtype.kind != "f" or np.isfinite(x).any()) for x in answer.values())
        if has_numbers and any(x.size == 0 for x in sample.inputs.values()):
            odd = {name: how for name, how in odd.items() if how != "empty"}
        for name, how in sorted(odd.items(), key=lambda item: item[1] != "NaN"):
            # An infinity may be a mask, and an empty list the right one.
            return _Flaw(f"gave an output {name!r} that is {how}", mild=has_numbers and how != "NaN")
        return None

    def _takes(self, recipe: Recipe) -> bool:
        sample = Sample("", self._drawer.draw(recipe), derived=True)
        flaw = self._flaw(self.oracle.ask(sample), sample)
        return flaw is None or flaw.mild

    def _same_shape(self, sample: Sample, first: Recipe, answer: Tensors, has_resized: bool) -> list[Sample]:
        found = []
        for one in same_shape_samples(self._drawer, first, sample.inputs):
            if not self._drawer.missing:
                found.append(one)
                continue
            others = (replace(one, inputs=self._drawer.draw(replace(first, number=n))) for n in (2, 3))
            for trial in chain([one], others if one.label == "redrawn" else ()):
                outputs = self.oracle.ask(trial)
                if not isinstance(outputs, _Flaw) and not self._flaw(outputs, trial):
                    found.append(trial)
                    # Then a stale answer shows already, and the resized sample has other values too.
                    if has_resized and _all_moved(sample.inputs, trial.inputs) and _all_moved(answer, outputs):
                        return found
                    break
        return found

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
            trial = variants.resized(drawer, best, change)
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


def _odd_outputs(answer: Tensors) -> dict[str, str]:
    odd = {name: "empty" for name, x in answer.items() if not x.size}
    for name, x in answer.items():
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            odd[name] = "NaN" if np.isnan(x).any() else "infinite"
    return odd


def _all_moved(before: Tensors, after: Tensors) -> bool:
    return all(
        x.dtype.kind == "f" and x.shape == after[name].shape and measure(after[name], x).l2_rel > _PLAINLY_OTHER
        for name, x in before.items()
    )


def _suspects(drawer: Drawer) -> list[str]:
    """The generated inputs that are likeliest to be at fault: a few numbers of which the graph says nothing."""
    shapes, names = drawer.shapes(drawer.first), [info.name for info in drawer.missing]
    used = [name for name in names if name not in drawer.model.unused_inputs] or names
    return sorted(used, key=lambda name: np.prod(shapes[name]))


def _packed(chosen: list[Sample], doubts: list[str], planned: list[Sample]) -> list[np.ndarray]:
    """The choice as arrays, of which the first describes it. Tensors that the plan has anyway are left out."""
    before = {(one.label, name): x for one in planned for name, x in one.inputs.items()}
    new = {
        (one.label, name): x
        for one in chosen
        for name, x in one.inputs.items()
        if (one.label, name) not in before or not np.array_equal(x, before[one.label, name])
    }
    return [np.array(json.dumps([[one.label for one in chosen], list(new), doubts])), *new.values()]


def _unpacked(arrays: list[np.ndarray], planned: list[Sample]) -> tuple[list[Sample], list[str]]:
    labels, places, doubts = json.loads(arrays[0].item())
    before, chosen = {one.label: one for one in planned}, []
    for label in labels:
        sample = before.get(label) or Sample(label, {}, derived=True)
        new = {name: x for (own, name), x in zip(places, arrays[1:], strict=True) if own == label}
        chosen.append(replace(sample, inputs=sample.inputs | new))
    return chosen, doubts
