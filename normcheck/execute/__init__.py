"""The step that runs a plan on a target, and writes down what happened. It knows no right answer."""

from collections.abc import Callable
from itertools import islice, takewhile

from normcheck.execute.placement import observe_fallback, stage_for
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.plan.samples import Sample
from normcheck.records.placement import TargetFacts
from normcheck.records.trace import Call, Failure, Hints, Trace
from normcheck.runtimes.values import identical, structure_of
from normcheck.sandbox.machine import lacks_vnni
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.schema.options import CheckName
from normcheck.schema.targets import Target
from normcheck.signature import CONTAINERS, Array, Signature, TensorInfo, Tensors


def execute(plan: Plan, target: Target, supervision: Supervision, hints: Hints | None = None) -> Trace:
    """Make the calls of the plan's checks, and time the model. Whatever the runtime does ends up in the trace.

    All calls go to one process, because most checks are about what one call leaves for the next.
    """
    session = Session(target, supervision.within(plan.spec), timed=bool(plan.spec.time))
    recorder, failure, log = _Recorder(plan, session, hints or Hints()), None, ""
    try:
        with stage_for(plan, target) as model, session.started():
            recorder.run(model)
            log = session.log_tail()
    except RunError as error:
        failure = recorder.failure(error)
    saturates = session.processor.lacks_vnni if session.processor else lacks_vnni()
    return Trace(
        target=recorder.target,
        environment=session.environment,
        calls=recorder.calls,
        finished=recorder.finished,
        signature=recorder.signature,
        latency=session.latency if session.latency.load_ms is not None else None,
        failure=failure,
        log=log,
        saturating_kernels=target.device_type.kind == "cpu" and saturates,
    )


def readable_by(plan: Plan, target: Target, supervision: Supervision) -> Plan:
    """The plan, if the target reads its format. Otherwise it raises `RunError`.

    Where only a runtime can read the signature, the target is asked for it, and bad input is found only now.
    """
    if plan.model.format.name not in target.adapter.formats:
        raise RunError("unsupported", f"{target.runtime} does not read {plan.model.format.title} models.")
    if not plan.model.info.opaque:
        return plan
    with stage(plan.model) as model, Session(target, supervision.within(plan.spec)).started() as session:
        session.open(model.setup(target, {}))
        return plan.with_signature(session.signature())


class _Recorder:
    """Makes the calls of one session, and keeps them as it goes, so that they outlast a crash."""

    def __init__(self, plan: Plan, session: Session, hints: Hints) -> None:
        self._plan, self._session, self._first = plan, session, plan.first_sample()
        self._hints, self._last_label = hints, self._first.label
        # Each different answer to a sample, by label and output.
        self._seen: dict[tuple[str, str], list[Array]] = {}
        self.target = TargetFacts.of(session.target)
        self.calls: list[Call] = []
        self.finished: list[CheckName] = []
        self.signature: Signature | None = None

    def run(self, model: Model) -> None:
        session, first, spec = self._session, self._first, self._plan.spec
        session.open(model.setup(session.target, first.inputs))
        self.signature = session.signature()
        self._call("first_run", first)
        for name, got in self.calls[0].outputs.items():
            if (kind := model.outputs.get(name, TensorInfo(name)).dtype) in ("map", "sequence") and not structure_of(
                got
            ):
                raise RunError("unsupported", f"{session.target} gives the {kind} {name!r} as a plain tensor.")
        self.signature = _completed(self.signature, first.inputs, self.calls[0].outputs, model.info.signature)
        # Whatever another device does from here on says nothing of the one that was asked for.
        if observe_fallback(session, model, spec.fallback):
            return
        self._make("first_run", self._other_given_samples)
        self._make("changed_input", self._changed_samples)
        self._make("repeat", lambda check: self._call(check, first))
        self._make("swap_backends", self._swapped)
        if spec.time:
            self._last_label = first.label
            session.time(first.inputs, spec.time)
        self._make("after_timing", lambda check: self._call(check, first) if spec.time else None)
        # Again, since a runtime may give up on its device at any call.
        if not (spec.checks or spec.time) or not observe_fallback(session, model, spec.fallback):
            session.close()

    def failure(self, error: RunError) -> Failure:
        return Failure(error.outcome, error.message, error.log, self._last_label)

    def _make(self, check: CheckName, calls: Callable[[CheckName], None]) -> None:
        """Make a check's calls, if the plan has that check."""
        if check in self._plan.spec.checks:
            calls(check)
            self.finished.append(check)

    def _other_given_samples(self, check: CheckName) -> None:
        for sample in takewhile(lambda sample: not sample.derived, islice(self._plan.samples, 1, None)):
            self._call(check, sample)

    def _changed_samples(self, check: CheckName) -> None:
        has_changed = False
        for sample in islice(self._plan.samples, 1, None):
            if sample.derived:
                self._call(check, sample)
            elif not has_changed and self._hints.telling in (None, sample.label):
                self._call(check, self._first)  # so that the call before had other inputs
                self._call(check, sample)
                has_changed = True

    def _swapped(self, check: CheckName) -> None:
        self._last_label = self._first.label
        for outputs in self._session.infer_swapped(self._first.inputs):
            self._keep(check, self._first, outputs)

    def _call(self, check: CheckName, sample: Sample) -> None:
        self._last_label = sample.label
        try:
            self._keep(check, sample, self._session.infer(sample.inputs))
        except RuntimeRaisedError as error:
            if not sample.derived or sample.label in self._hints.valid:
                raise
            self.calls.append(Call(check, sample.label, failure=self.failure(error)))

    def _keep(self, check: CheckName, sample: Sample, outputs: Tensors) -> None:
        # Most calls repeat an earlier answer, which then takes memory only once.
        for name, got in outputs.items():
            seen = self._seen.setdefault((sample.label, name), [])
            outputs[name] = next((x for x in seen if identical(x, got)), got)
            if outputs[name] is got:
                seen.append(got)
        self.calls.append(Call(check, sample.label, outputs))


def _completed(seen: Signature, inputs: Tensors, outputs: Tensors, in_file: Signature) -> Signature:
    """A runtime's signature, filled in with what it really took or gave where it says nothing."""
    declared = {info.name: info for info in (*in_file.inputs, *in_file.outputs)}

    def complete(info: TensorInfo, tensors: Tensors) -> TensorInfo:
        own = declared.get(info.name, TensorInfo(info.name))
        if own.dtype in CONTAINERS:
            return own
        real = TensorInfo.of(info.name, tensors[info.name]) if info.name in tensors else info
        dtype = info.dtype or (own.dtype if own.as_held().dtype == real.dtype else real.dtype)
        shape = real.shape if info.shape is None else info.shape
        return TensorInfo(info.name, dtype, shape, info.layout or own.layout)

    return Signature(
        tuple(complete(info, inputs) for info in seen.inputs), tuple(complete(info, outputs) for info in seen.outputs)
    )
