"""The calls of a generation, made from this side so that their tensors can be looked at."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normcheck.plan.model import Model, stage
from normcheck.runtimes.decoder import Decoder, Part
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Tensors


class StepCall(NamedTuple):
    """One file of a model, and its inputs at one step, with the cache."""

    model: Model
    inputs: Tensors


@dataclass
class _Recorder:
    model: Model
    session: Session
    # All files of the model note their calls here. Only the last is kept.
    last: list[StepCall] = field(repr=False)

    def step(self, inputs: Mapping[str, Any], kept: Collection[str]) -> dict[str, Any]:
        self.last[:] = [StepCall(self.model, self.model.in_file_order({name: x.copy() for name, x in inputs.items()}))]
        return self.session.infer(dict(inputs))

    def reset(self) -> None:
        """A fresh process has nothing to forget."""


def record_steps(
    model: Model,
    runtime: Target,
    prompt: list[int],
    tokens: list[int],
    wanted: Collection[int],
    supervision: Supervision,
) -> dict[int, StepCall]:
    """The last call of each of the wanted steps. A runtime that fails raises `RunError`."""
    last: list[StepCall] = []
    with ExitStack() as stack:
        parts = []
        for part in model.parts:
            assert part.wiring
            session = stack.enter_context(Session(runtime, supervision).started())
            session.open(stack.enter_context(stage(part)).setup(runtime, part.first_inputs(prompt)))
            parts.append(Part(_Recorder(part, session, last), part.wiring))
        decoder, found = Decoder(parts), {}
        for step in range(max(wanted) + 1):
            decoder.feed([tokens[step - 1]] if step else prompt)
            if step in wanted:
                found[step] = last[0]
        return found
