"""Expected outputs: those that the user stored, and the reference's for the rest."""

from normcheck.expect.cache import CacheEntry
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expected
from normcheck.records.placement import TargetFacts, fallback_reason
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Tensors


class ExpectedOutputs:
    """The expected outputs of one plan, or how its reference failed. The reference is asked only once."""

    def __init__(self) -> None:
        self._found: tuple[list[Expected], str | None] | RunError | None = None

    def get(self, plan: Plan, supervision: Supervision) -> tuple[list[Expected], str | None]:
        """Each sample's expected outputs, and the reference's version."""
        if plan.reference is None:
            return [_expected(sample, {}) for sample in plan.samples], None
        try:
            self._found = self._found or _ask(plan, plan.reference, supervision)
        except RunError as error:
            self._found = error
        if isinstance(self._found, RunError):
            raise self._found
        return self._found


def _ask(plan: Plan, reference: Target, supervision: Supervision) -> tuple[list[Expected], str | None]:
    session, names, found = Session(reference, supervision), plan.reference_names, []
    try:
        with stage(plan.reference_model) as model, session.started():
            for sample in plan.samples:
                answer = {} if sample.stored.keys() >= names.keys() else _answer(session, model, sample)
                found.append(_expected(sample, {ours: answer[theirs] for ours, theirs in names.items() if answer}))
        return found, session.environment.runtime_version
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        hint = " Name another --reference, or give --expected."
        generated = not (plan.spec.inputs or plan.spec.zero_missing)
        if error.outcome == "unsupported" and session.latency.prepare_ms is not None and generated:
            hint = " The generated inputs may not suit this model: see --shape, --range and --inputs."
        raise RunError("error", f"No expected outputs, as the reference {error.message}{hint}", error.log) from None


def _expected(sample: Sample, answer: Tensors) -> Expected:
    """One sample's expected outputs. Stored ones win over the reference's."""
    return Expected(
        sample.label,
        answer | sample.stored,
        frozenset(sample.stored),
        sample.unshaped,
        sample.derived,
        shapes={name: array.shape for name, array in sample.inputs.items()},
        files=sample.files,
    )


def _answer(session: Session, model: Model, sample: Sample) -> Tensors:
    """The reference's outputs for one sample, from the cache if it has them. Empty if it refuses a derived one."""
    inputs = model.in_file_order(sample.inputs)
    entry = CacheEntry("outputs", model, session, inputs)
    if (arrays := entry.read()) is not None:
        return dict(zip(model.outputs, arrays, strict=True))
    if session.latency.prepare_ms is None:
        session.open(model.setup(session.target, inputs))
    try:
        outputs = session.infer(inputs)
    except RuntimeRaisedError:
        if sample.derived:
            return {}
        raise
    if session.environment.device is None:
        session.observe()
    if reason := fallback_reason(TargetFacts.of(session.target), session.environment):
        raise RunError("fallback", reason)
    if absent := [name for name in model.outputs if name not in outputs]:
        raise RunError("error", f"{session.target} gave no output {absent[0]!r}.")
    entry.write([outputs[name] for name in model.outputs])
    return outputs
