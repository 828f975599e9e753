"""The diagnosis's time, and the runs that it is spent on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from normcheck.execute import execute
from normcheck.formats.onnx.cuts import Cut
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.plan.samples import Sample
from normcheck.records.placement import fallback_reason
from normcheck.runtimes.layers import Layer
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo, Tensors


class OutOfTimeError(Exception):
    """The diagnosis's time has ended, or the run was cancelled."""


class InferenceFailedError(RunError):
    """A runtime loaded the model, and then failed on its inputs."""


class Budget:
    """Executes models within what is left of the time. A runtime that fails raises `RunError`."""

    def __init__(self, plan: Plan, suspect: Target, supervision: Supervision) -> None:
        self._plan, self.suspect, self._seconds = plan, suspect, plan.spec.diagnose_time
        self._supervision = supervision.doing("diagnosing")
        # Waiting for the device, which is free between two runs of cuts, takes none of the time.
        self.clock = supervision.turns.clock
        self._started = self.clock()
        self._deadline = self._started + self._seconds

    @property
    def elapsed(self) -> float:
        return self.clock() - self._started

    def seconds_left(self) -> float:
        left = self._deadline - self.clock()
        if left <= 0 or self._supervision.cancel.is_set():
            raise OutOfTimeError
        return left

    @contextmanager
    def leaving(self, share: float) -> Iterator[None]:
        """Stop early, so that this share of the whole budget is left for later steps."""
        deadline, self._deadline = self._deadline, self._started + self._seconds * (1 - share)
        try:
            yield
        finally:
            self._deadline = deadline

    def without_children(self) -> Supervision:
        """End the children that were kept, to free their memory, and give a supervision that starts fresh ones."""
        if self._supervision.reuse:
            self._supervision.reuse.dismiss()
        return replace(self._supervision, reuse=None)

    def whole(self, model: Model, target: Target, inputs: Tensors, *, twice: bool = False) -> list[Tensors]:
        """The outputs of an untouched model, for each call."""
        return self._execute(model, target, model.in_file_order(inputs), twice=twice, in_place=twice)

    def cut(self, scratch: Model, target: Target, cut: Cut, *, in_place: bool = False) -> Tensors:
        """The outputs of a cut, which is written over the scratch model. With `in_place`, a fallback is a failure."""
        cut.save(scratch.path)
        inputs, model = cut.inputs, replace(scratch, outputs={name: TensorInfo(name) for name in cut.outputs})
        del cut  # its weights need not stay in memory while the child has them too
        return self._execute(model, target, inputs, twice=False, in_place=in_place)[0]

    def record(self, model: Model, target: Target, inputs: Tensors) -> Iterator[tuple[Layer, Tensors]]:
        """Each layer of one call with its outputs, from an adapter that can record them."""
        supervision = self._supervision.within(self._plan.spec.model_copy(update={"timeout": self.seconds_left()}))
        with stage(model) as staged, Session(target, supervision).started() as session:
            session.open(staged.setup(target, inputs))
            yield from session.record(inputs)
            session.close()

    @contextmanager
    def loaded(self, model: Model, target: Target, first: Tensors) -> Iterator[Callable[[Tensors], Tensors]]:
        """A model that is loaded once, and then called often. Nothing else may run until the block ends."""
        supervision = self._supervision.within(self._plan.spec.model_copy(update={"timeout": self.seconds_left()}))

        def call(inputs: Tensors) -> Tensors:
            self.seconds_left()
            return session.infer(inputs)

        try:
            with stage(model) as staged, Session(target, supervision).started() as session:
                session.open(staged.setup(target, first))
                yield call
                session.close()
        except RunError as error:
            if error.outcome in ("timeout", "cancelled"):
                raise OutOfTimeError from None
            raise

    def _execute(self, model: Model, target: Target, inputs: Tensors, *, twice: bool, in_place: bool) -> list[Tensors]:
        changes = {
            "checks": ["repeat"] * twice,
            "time": 0,
            "timeout": self.seconds_left(),
            "allow_arithmetic_fallback": True,
        }
        model = replace(model, as_truth=model.as_truth or target.runtime != self.suspect.runtime)
        plan = Plan(self._plan.spec.model_copy(update=changes), self._plan.locate, model, samples=[Sample("", inputs)])
        trace = execute(plan, target, self._supervision)
        if failure := trace.failure:
            if failure.outcome in ("timeout", "cancelled"):
                raise OutOfTimeError
            raise (InferenceFailedError if trace.signature else RunError)(failure.outcome, failure.message, failure.log)
        if in_place and (reason := fallback_reason(trace.target, trace.environment)):
            raise RunError("fallback", reason)
        return [call.outputs for call in trace.calls]
