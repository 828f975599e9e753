"""A language model on a target: opening it, seeing where it ran, and timing it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median

import numpy as np

from normcheck.execute.placement import observe_fallback, stage_for
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.sandbox.decoding import Decoding
from normcheck.sandbox.sampling import percentile
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Generation
from normcheck.signature import Signature

_MOST_SAMPLES = 10_000


class Generator(Decoding):
    """A plan's model, loaded as it is."""

    def __init__(self, plan: Plan, session: Session, stack: ExitStack) -> None:
        super().__init__(session)
        assert plan.language
        self._plan, self._language, self._parts = plan, plan.language, list[Model]()
        # The runtime's view of the job's own file.
        self.signature: Signature | None = None
        for part in plan.model.parts:
            if part.format.name not in session.target.adapter.formats:
                raise RunError("unsupported", f"{session.target.runtime} does not read {part.format.title} models.")
            self._parts.append(staged := stack.enter_context(stage_for(replace(plan, model=part), session.target)))
            session.open(staged.setup(session.target, staged.first_inputs(self._language.prompts[0].tokens)))
            self.signature = session.signature() if part.path == plan.model.path else self.signature
            self.join(part.wiring)

    def confirm_placement(self) -> None:
        """Raise `RunError` unless each file ran where it was asked to."""
        for number, part in enumerate(self._parts):
            self.session.select(number)
            if reason := observe_fallback(self.session, part, self._plan.spec.fallback):
                raise RunError("fallback", reason, self.session.log_tail())

    def add_times(self, generation: Generation) -> None:
        """Time the first prompt's generation. The session's latency gets the times of its single tokens."""
        times = np.array(self.time(self._language.prompts[0].tokens, self._language.steps, self._plan.spec.time))
        generation.first_token_ms, later = float(np.median(times[:, 0])), times[:, 1:]
        if later.size:
            generation.tokens_per_s = median(1000 * len(one) / sum(one) for one in later.tolist())
            generation.token_ms = np.median(later, axis=0).round(6).tolist()
        latency, samples = self.session.latency, (later if later.size else times).ravel().tolist()
        latency.warmup_calls, latency.samples_ms = self._language.steps, samples[:_MOST_SAMPLES]
        latency.p50_ms, latency.p90_ms, latency.p99_ms = (percentile(samples, rank) for rank in (50, 90, 99))


@contextmanager
def open_generator(plan: Plan, session: Session) -> Iterator[Generator]:
    with ExitStack() as stack:
        stack.enter_context(session.started())
        yield Generator(plan, session, stack)


def describe_cache(model: Model) -> str:
    wiring = model.parts[-1].wiring
    assert wiring
    if not wiring.has_cache:
        return "none: each step takes the whole text"
    kind = f"of {wiring.slots:,} slots" if wiring.slots else "that grow"
    words = ["held by the runtime" if wiring.stateful else f"{len(wiring.carried)} tensors {kind}"]
    words += [f"calls of {wiring.tokens_per_call}"] * bool(wiring.tokens_per_call)
    return ", ".join([*words, f"in two files, with {model.partner.filename}"] if model.partner else words)
