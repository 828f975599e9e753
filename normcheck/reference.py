"""Expected outputs from a reference runtime."""

from typing import NamedTuple

from normcheck.cases import Case
from normcheck.placement import fallback_reason
from normcheck.recall import Entry
from normcheck.sandbox.process import RunError, RuntimeRaisedError, Supervision
from normcheck.sandbox.session import Session
from normcheck.schema.targets import Target
from normcheck.signature import Tensors
from normcheck.staging import StagedModel


class Truth(NamedTuple):
    """Where right answers come from: the job's own model or its `--reference-model`, on the reference."""

    staged: StagedModel
    # That model's name for each compared output.
    names: dict[str, str]
    # None if stored outputs say everything.
    reference: Target | None


def consult_reference(truth: Truth, cases: list[Case], supervision: Supervision) -> str | None:
    """Complete each case's expected outputs, and give the reference's version. Stored outputs win."""
    assert truth.reference
    session = Session(truth.reference, supervision)
    try:
        with session.started():
            for case in cases:
                if not case.expected.keys() >= truth.names.keys():
                    case.expected = _answer(session, truth, case) | case.expected
            return session.environment.runtime_version
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        hint = " Name another --reference, or give --expected."
        if error.outcome == "unsupported" and session.latency.prepare_ms is not None and not truth.staged.plan.given:
            hint = " The generated inputs may not suit this model: see --shape, --range and --inputs."
        raise RunError("error", f"No expected outputs, as the reference {error.message}{hint}", error.log) from None


def _answer(session: Session, truth: Truth, case: Case) -> Tensors:
    entry = Entry("outputs", truth.staged.plan, session, case.inputs)
    if (arrays := entry.read()) is not None:
        return dict(zip(truth.names, arrays, strict=True))
    if session.latency.prepare_ms is None:
        session.open(truth.staged.setup(session.target))
    try:
        outputs = session.infer(case.inputs)
    except RuntimeRaisedError:
        if case.derived:
            return {}
        raise
    if session.environment.device is None:
        session.observe()
    if reason := fallback_reason(session.target, session.environment, allow_partial=True):
        raise RunError("fallback", reason)
    if absent := [name for name in truth.names.values() if name not in outputs]:
        raise RunError("error", f"{session.target} gave no output {absent[0]!r}.")
    entry.write([outputs[name] for name in truth.names.values()])
    return {ours: outputs[theirs] for ours, theirs in truth.names.items()}
