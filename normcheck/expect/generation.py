"""What a right generation is: the reference's logits at each step, and how far rounding may move them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from normcheck.expect.cache import OfMachine
from normcheck.expect.floors import ALL_PATTERNS
from normcheck.expect.movement import JUMP_PROBES, Movement
from normcheck.expect.predictions import Predicted, Readings, kept_predictions
from normcheck.expect.reference import open_as_truth
from normcheck.expect.rounded import RoundedModel, UnmeasurableError, open_rounded
from normcheck.expect.sharing import ask_maker, being_made, borrowed, subject_of
from normcheck.expect.simulations import allowances, is_on_arm
from normcheck.formats import onnx
from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.simulation import Simulation, Trial, Upstream
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.records.floor import Floor
from normcheck.records.placement import TargetFacts, fallback_reason
from normcheck.records.spool import Spool
from normcheck.sandbox.decoding import Decoding
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.schema.fleet import CloserLook
from normcheck.schema.targets import Target, coarsest
from normcheck.signature import Array

# Called, it gives each prompt's steps in turn. Those of one prompt must be read before the next is asked for.
ExpectedSteps: TypeAlias = Callable[[], Iterator[Iterator[Array]]]


class BrokenCacheError(RunError):
    """The reference raised an error on a cache that its model had left with the wrong length."""


@contextmanager
def expected_steps(plan: Plan, supervision: Supervision) -> Iterator[tuple[ExpectedSteps, str | None]]:
    """The reference's logits as it follows its own top tokens, and its version. They wait in a file."""
    language, model = plan.language, plan.reference_model
    assert language
    assert plan.reference

    def predict(decoding: Decoding) -> Iterator[Predicted]:
        for number, prompt in enumerate(language.prompts):
            step = 0
            try:
                for logits in decoding.freely(prompt.tokens, language.steps):
                    step += 1
                    yield Predicted(number, [logits])
            except RuntimeRaisedError as error:
                kind = BrokenCacheError if step and decoding.oddity else RunError
                raise kind("error", f"{error.message} That was at step {step} of {prompt.name}.", error.log) from None

    what = ["steps", language.steps, [prompt.tokens for prompt in language.prompts]]
    with kept_answers(what, plan, model, plan.reference, predict, supervision.doing("asking the reference")) as found:
        read, version = found
        by_prompt = attrgetter("sample")
        yield (lambda: ((one.predictions[0] for one in steps) for _, steps in groupby(read(), by_prompt))), version


@contextmanager
def kept_answers(
    what: object,
    plan: Plan,
    model: Model,
    target: Target,
    ask: Callable[[Decoding], Iterator[Predicted]],
    supervision: Supervision,
    *,
    is_truth: bool = True,
) -> Iterator[tuple[Callable[[], Iterator[Predicted]], str | None]]:
    """What a language model answers, from the cache if it is there. Its child ends before the block begins.

    Unless it `is_truth`, it is run as it is, as a base is.
    """
    assert plan.language
    prompt = plan.language.prompts[0].tokens

    def predict() -> tuple[Readings, Iterator[Predicted]]:
        decoding = Decoding(session)
        for part in model.parts:
            if is_truth:
                open_as_truth(session, part, part.first_inputs(prompt), running)
            else:
                session.open(running.enter_context(stage(part)).setup(target, part.first_inputs(prompt)))
            decoding.join(part.wiring)
        return [{}], answers(decoding)

    def answers(decoding: Decoding) -> Iterator[Predicted]:
        yield from ask(decoding)
        session.observe()
        if reason := fallback_reason(TargetFacts.of(target), session.environment):
            raise RunError("fallback", reason)

    with ExitStack() as stack:
        try:
            with ExitStack() as running:
                session = running.enter_context(Session(target, supervision.within(plan.spec)).started())
                seen, host = session.environment, session.environment.host
                facts = [
                    [what, is_truth, model.hashes, [part.wiring and asdict(part.wiring) for part in model.parts]],
                    str(target),
                    OfMachine((name, str(path), path.stat().st_mtime_ns) for name, path in model.custom_ops.items()),
                    OfMachine([seen.runtime_version, seen.device_name, seen.driver_version, host.cpu, host.normcheck]),
                ]
                _, read = stack.enter_context(kept_predictions(facts, predict))
        except RunError as error:
            if error.outcome != "cancelled":
                error.outcome, error.message = "error", f"No answer from {model.filename}, as {error.message}"
            raise
        if shared := being_made():
            shared.versions[str(target)] = seen.runtime_version
        yield read, (lent.versions if (lent := borrowed()) else {}).get(str(target), seen.runtime_version)


def measure_floors(
    plan: Plan,
    target: Target,
    texts: Mapping[int, tuple[list[int], list[int]]],
    supervision: Supervision,
    *,
    thorough: bool,
) -> dict[int, list[Floor]]:
    """The floor of each step of the reference's model, for each prompt with the tokens that followed it.

    An original is rounded throughout in the target's precision.
    It raises `UnmeasurableError` if there is none.
    """
    plan, simulation, subject = simulated(plan, target, supervision)
    trials, found = [Trial(pattern) for pattern in range(ALL_PATTERNS if thorough else 1)], {}
    with open_rounded(plan, simulation, supervision.doing("measuring the floors"), target) as rounded:
        measured = _RoundedDecoder(rounded, plan.model)
        what = f"floors of steps in {len(trials)} patterns, for {plan.model.wiring}"
        entries = {
            number: rounded.cache_entry(what, {"prompt": np.array(prompt), "tokens": np.array(following)})
            for number, (prompt, following) in texts.items()
        }
        if lacking := {number: texts[number] for number, entry in entries.items() if entry.read_json() is None}:
            ask_maker(CloserLook(target=str(target), subject=subject, texts=lacking, thorough=thorough), supervision)
        for number, entry in entries.items():
            if (kept := entry.read_json()) is None:
                kept = entry.write_json({"floors": list(map(asdict, measured.floors(*texts[number], trials)))})
            found[number] = [Floor(**fields) for fields in kept["floors"]]
    return found


def simulated(plan: Plan, target: Target, supervision: Supervision) -> tuple[Plan, Simulation, str]:
    """The plan of the model that is rounded for a target's floors, how it is rounded, and the subject of those two."""
    device, plan = None if plan.original else target, replace(plan, model=plan.reference_model, original=None)
    if plan.model.format is not onnx.FORMAT:
        raise UnmeasurableError(f"{plan.model.format.title} models cannot be rewritten")
    simulations, _ = allowances(plan, target.precision, device, lambda: is_on_arm(target, supervision))
    return plan, simulations[next(iter(plan.model.outputs))], subject_of(plan, simulations)


class _RoundedDecoder:
    """The rounded model as a language model. It is written and loaded only when first needed."""

    def __init__(self, rounded: RoundedModel, model: Model) -> None:
        self._rounded, self._model = rounded, model
        self._decoding, self._upstream = Decoding(rounded.session), Upstream()

    def floors(self, prompt: list[int], tokens: list[int], trials: list[Trial]) -> list[Floor]:
        if not self._rounded.is_open:
            self._open(prompt)
        stored = next(iter(self._model.outputs.values())).dtype or "float32"
        own = coarsest(NARROW_TYPES.get(stored, "f32"), self._rounded.simulation.tensors)
        # The exact run is its own, and not the reference's: a fault of the cache must not count as rounding.
        with Spool() as exact:
            movements = []
            for logits in self._run(Trial(size=0), prompt, tokens):
                exact.add(logits)
                movements.append(Movement(logits, self._upstream, own))
            for trial in (*trials, *(JUMP_PROBES if movements[0].needs_probes else ())):
                sized = replace(trial, narrow_size=movements[0].narrow_size)
                for step, logits in enumerate(self._run(sized, prompt, tokens)):
                    movements[step].add(trial, logits, exact[step])
        if len(floors := [floor for movement in movements if (floor := movement.floor())]) < len(tokens):
            raise UnmeasurableError("rounding leaves nothing finite")
        return floors

    def _run(self, trial: Trial, prompt: list[int], tokens: list[int]) -> Iterator[Array]:
        self._decoding.hold(trial.feed())
        return self._decoding.quickly(prompt, tokens)

    def _open(self, prompt: list[int]) -> None:
        session, written = self._rounded.session, [self._rounded.write(part) for part in self._model.parts]
        for part, _ in written:
            session.open(part.setup(session.target, part.first_inputs(prompt) | Trial().feed()))
            self._decoding.join(part.wiring)
        self._upstream = Upstream.joined(upstream[next(iter(part.outputs))] for part, upstream in written)
        self._rounded.is_open = True
