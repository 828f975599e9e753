"""A target's way through the prompts. Each step's logits are compared as they come, and only their errors are kept."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from normcheck.execute.generation import Generator, describe_cache, open_generator
from normcheck.expect.generation import ExpectedSteps
from normcheck.judge.generation import OPENING
from normcheck.judge.logits import StepError, compare_logits
from normcheck.plan import Plan
from normcheck.records.spool import Spool
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.options import CheckName
from normcheck.schema.results import Generation
from normcheck.schema.targets import Target
from normcheck.signature import Array, Signature

# Of the prompts on which the target would choose another token, so many are also generated freely.
MOST_TEXTS = 8


@dataclass
class Walk:
    """Everything that was seen of one target. It holds no verdict. Prompts go by their numbers from 0."""

    session: Session
    generation: Generation
    steps: dict[CheckName, dict[int, list[StepError]]] = field(default_factory=dict)
    # The tokens that the steps were fed, which are the reference's if there is one, and the target's own where those
    # differ.
    tokens: dict[int, list[int]] = field(default_factory=dict)
    own_tokens: dict[int, list[int]] = field(default_factory=dict)
    # The first step, with its prompt, that took a cache of the wrong length, and what was odd about that.
    oddity: tuple[int, int, str] | None = None
    # False if a pass over a whole text went in pieces, or left steps out.
    was_whole: bool = True
    signature: Signature | None = None
    # What ended it early, and the prompt and the step that it had reached.
    failure: RunError | None = None
    reached: tuple[int, int] | None = None
    log: str = ""

    @classmethod
    def before(cls, plan: Plan, target: Target, supervision: Supervision) -> "Walk":
        """The walk of a target that has not been started."""
        language = plan.language
        assert language
        generation = Generation(
            steps=language.steps,
            prompts=len(language.prompts),
            prompt_tokens=len(language.prompts[0].tokens),
            cache=describe_cache(plan.model),
        )
        return cls(Session(target, supervision.within(plan.spec), timed=bool(plan.spec.time)), generation)


def call_width(plan: Plan) -> int | None:
    """The number of tokens in the first call of a model that has a cache, if it fixes that."""
    wiring = plan.model.parts[0].wiring
    return wiring.tokens_per_call if wiring and wiring.has_cache else None


def walk(
    plan: Plan, target: Target, expected: ExpectedSteps | None, supervision: Supervision, *, again: Walk | None = None
) -> Walk:
    """Make the calls of the plan's checks, and time the first prompt. Whatever the runtime does ends up in the walk.

    With no `expected` steps the target follows its own tokens. If it goes `again` the way of an earlier walk, it is fed
    that one's tokens, and each pass over a whole text is really one.
    """
    found = Walk.before(plan, target, supervision)
    try:
        with open_generator(plan, found.session) as generator:
            found.signature = generator.signature
            _Walker(plan, generator, found, again).run(expected() if expected else None)
            found.log = found.session.log_tail()
            found.session.close()
    except RunError as error:
        found.failure = error
    # The pass over a whole text takes memory that no generation does.
    found.session.latency.peak_memory_mb = found.generation.peak_memory_mb or found.session.latency.peak_memory_mb
    return found


class _Walker:
    def __init__(self, plan: Plan, generator: Generator, found: Walk, again: Walk | None) -> None:
        assert plan.language
        self._plan, self._language, self._generator, self._found = plan, plan.language, generator, found
        self._again, self._name = again, next(iter(plan.model.outputs))
        self._limits = plan.spec.rule.limits_for(self._name)

    def run(self, expected: Iterator[Iterator[Array]] | None) -> None:
        spec, generator, found = self._plan.spec, self._generator, self._found
        with Spool() as first:
            for number in range(len(self._language.prompts) if spec.checks else 1):
                with ExitStack() as stack:
                    own = stack.enter_context(Spool()) if number else first
                    self._follow(number, next(expected) if expected else None, own)
                    if not number:
                        self._measure()
                    if spec.checks_cache:
                        self._check_cache(number, own)
            if repeats := [name for name in spec.checks if name in ("repeat", "after_timing")]:
                self._repeat("repeat" if "repeat" in repeats else "after_timing", first)
        found.reached = None
        self._generate_freely()
        generator.confirm_placement()

    def _follow(self, number: int, expected: Iterator[Array] | None, own: Spool) -> None:
        """Decode one prompt step by step."""
        found, tokens, errors, before = self._found, list[int](), list[StepError](), None
        found.tokens[number] = tokens
        rows = islice(expected, self._language.steps) if expected else None
        for step in range(self._language.steps):
            own.add(got := self._step(number, step, tokens))
            right = next(rows) if rows else got
            tokens.append(self._again.tokens[number][step] if self._again else int(right.argmax()))
            if rows:
                errors.append(compare_logits(step, self._name, got, right, before, self._limits))
                found.steps.setdefault("first_run", {})[number], before = errors, right
            if self._generator.oddity and not found.oddity and step + 1 < self._language.steps:
                found.oddity = number, step + 1, self._generator.oddity
        found.reached = None

    def _measure(self) -> None:
        self._generator.confirm_placement()
        if self._plan.spec.time:
            self._generator.add_times(self._found.generation)
        self._found.generation.peak_memory_mb = self._found.session.latency.peak_memory_mb

    def _check_cache(self, number: int, own: Spool) -> None:
        width, prompt = call_width(self._plan), self._language.prompts[number].tokens
        if width == 1:
            self._change_a_token(number, own[0])
            return
        if self._language.steps > 1:
            self._in_one_pass(number, prompt, own)
        # A pass over more tokens than fit one call goes through the cache too, and could share its fault.
        if width and not number and (opening := (prompt + self._found.tokens[0])[1 : width + 1])[1:]:
            self._found.tokens[OPENING] = opening
            with Spool() as steps:
                steps.add(self._generator.start(prompt[:1]))
                for token in opening[:-1]:
                    steps.add(self._generator.step(token))
                self._in_one_pass(OPENING, prompt[:1], steps)

    def _change_a_token(self, number: int, logits: Array) -> None:
        """With no whole pass, it can still be seen whether the last token attends to the one before it."""
        *start, last = self._language.prompts[number].tokens
        if start and not self._found.oddity:
            other = self._generator.start([*start[:-1], abs(start[-1] - 1), last])
            if np.array_equal(other, logits):
                self._found.oddity = number, 0, "the logits stay the same when the token before the last is changed"

    def _in_one_pass(self, number: int, prompt: list[int], own: Spool) -> None:
        tokens = self._found.tokens[number]
        errors, before = [], None
        for step, right in self._generator.in_one_pass(prompt, tokens, thorough=bool(self._again)):
            errors.append(compare_logits(step, self._name, own[step], right, before, {}))
            before = right
        self._found.steps.setdefault("cache", {})[number] = errors
        self._found.was_whole &= self._generator.was_whole

    def _repeat(self, check: CheckName, first: Spool) -> None:
        """The first prompt again, after all else, and with noise in the unused slots of a fixed cache."""
        tokens, errors = self._found.tokens[0], []
        for step in range(self._language.steps):
            got, before = self._step(0, step, tokens, spoils=True), first[step - 1] if step else None
            errors.append(compare_logits(step, self._name, got, first[step], before, {}))
        self._found.steps[check] = {0: errors}

    def _generate_freely(self) -> None:
        by_prompt = self._found.steps.get("first_run", {})
        parting = [number for number, errors in by_prompt.items() if not all(one.agrees for one in errors)]
        parting.sort(key=lambda number: -sum(one.kl for one in by_prompt[number]))
        for number in dict.fromkeys(parting[:1] + sorted(parting)[: MOST_TEXTS - 1]):
            steps = self._generator.freely(self._language.prompts[number].tokens, self._language.steps)
            self._found.own_tokens[number] = [int(logits.argmax()) for logits in steps]

    def _step(self, number: int, step: int, tokens: list[int], *, spoils: bool = False) -> Array:
        self._found.reached = number, step
        if step:
            return self._generator.step(tokens[step - 1])
        prompt = self._language.prompts[number].tokens
        return self._generator.start(prompt, spoils=spoils * (len(prompt) + self._language.steps - 1))
