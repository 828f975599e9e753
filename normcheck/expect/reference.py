"""Expected outputs: those that the user stored, and the reference's for the rest."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import numpy as np
from onnx.shape_inference import InferenceError

from normcheck.expect.cache import CacheEntry
from normcheck.expect.outlined import outlined
from normcheck.formats import module, onnx
from normcheck.formats.onnx.folding import fold_weights
from normcheck.formats.onnx.proto import save
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.plan.samples import Sample
from normcheck.records.expectation import Expected, input_set
from normcheck.records.placement import TargetFacts, fallback_reason
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, RuntimeRaisedError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import Tensors

# These runtimes read external data, and so can be given a model in outline.
_READ_OUTLINES = ("onnxruntime", "openvino", "onnx")
# A smaller file is parsed faster than it is outlined.
_LARGE_BYTES = 2**25


class ExpectedOutputs:
    """The expected outputs of one plan, or how its reference failed. The reference is asked only once."""

    def __init__(self) -> None:
        self._found: tuple[list[Expected], str | None] | RunError | None = None

    def get(self, plan: Plan, supervision: Supervision) -> tuple[list[Expected], str | None]:
        """Each sample's expected outputs, and the reference's version."""
        if plan.reference is None:
            return [_expected(sample, {}) for sample in plan.samples], None
        try:
            self._found = self._found or _ask(plan, supervision)
        except RunError as error:
            self._found = error
        if isinstance(self._found, RunError):
            raise self._found
        return self._found


def _ask(plan: Plan, supervision: Supervision) -> tuple[list[Expected], str | None]:
    found, answer = [], None
    try:
        with open_reference(plan, supervision) as answer:
            for sample in plan.samples:
                try:
                    outputs = {} if sample.stored.keys() >= plan.model.outputs.keys() else answer(sample)
                except RuntimeRaisedError:
                    if not (sample.derived and answer.is_open):
                        raise
                    outputs = {}
                found.append(replace(_expected(sample, outputs), widened=bool(outputs) and answer.was_widened))
            return found, answer.version
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        hint = other_reference_hint(plan)
        generated = not plan.spec.has_own_inputs
        if error.outcome == "unsupported" and answer and answer.is_open and generated:
            hint = " The generated inputs may not suit this model: see --shape, --range and --inputs."
            hint = " A sweep generates its inputs: try --range, or other shapes." if plan.in_sweep else hint
        fed = list(plan.samples)[len(found) :][:1] if answer and answer.is_open else []
        where = "".join(f" That was on {input_set(_expected(sample, {}))}." for sample in fed)
        message = f"No expected outputs, as the reference {error.message}{where}{hint}"
        raise RunError("error", message, error.log) from None


def other_reference_hint(plan: Plan) -> str:
    """The end of a message about a reference that failed. Nothing else could run a live module."""
    return "" if plan.reference_model.format is module.FORMAT else " Name another --reference, or give --expected."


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


@contextmanager
def open_reference(plan: Plan, supervision: Supervision) -> Iterator["Reference"]:
    assert plan.reference
    supervision = supervision.doing("asking the reference")
    with ExitStack() as stack:
        yield Reference(plan, stack.enter_context(Session(plan.reference, supervision).started()), stack)


class Reference:
    """A plan's reference. Called with a sample, it gives the outputs. It loads the model only if the cache has none."""

    def __init__(self, plan: Plan, session: Session, stack: ExitStack) -> None:
        self._plan, self._session, self._stack = plan, session, stack
        self.version = session.environment.runtime_version
        self.is_open = False
        # Whether the last outputs were computed in float64.
        self.was_widened = False

    def __call__(self, sample: Sample) -> Tensors:
        plan, model, session = self._plan, self._plan.reference_model, self._session
        inputs = plan.to_reference(sample.inputs)
        entry = CacheEntry("truth, and whether it was widened", model, session, inputs)
        if (arrays := entry.read()) is not None:
            self.was_widened, self.version = bool(arrays.pop()), entry.version
            return plan.from_reference(dict(zip(model.outputs, arrays, strict=True)))
        if not self.is_open:
            open_as_truth(session, model, inputs, self._stack)
            self.is_open = True
        outputs = session.infer(inputs)
        # PyTorch widens each call if it can.
        if session.environment.device is None or model.format.is_pytorch:
            session.observe()
        self.was_widened = session.environment.precision == "f64"
        if reason := fallback_reason(TargetFacts.of(session.target), session.environment):
            raise RunError("fallback", reason)
        if absent := [name for name in model.outputs if name not in outputs]:
            raise RunError("error", f"{session.target} gave no output {absent[0]!r}.")
        entry.write([*(outputs[name] for name in model.outputs), np.array(self.was_widened)])
        return plan.from_reference(outputs)


def open_as_truth(session: Session, model: Model, inputs: Tensors, stack: ExitStack) -> None:
    """Load a model, widened to float32 if it asks for 16 bits: a 16-bit run is one more approximation."""
    model, target = replace(model, as_truth=True), session.target
    widens = target.precision == "f32" and any(one.computed != "f32" for one in model.info.narrowing.values())
    is_large = model.path.stat().st_size > _LARGE_BYTES or (model.wiring and model.external_data)
    if model.format is onnx.FORMAT and target.runtime in _READ_OUTLINES and (widens or is_large):
        # An operator may have no float32 kernel, and ONNX's tools refuse some models that runtimes accept.
        with suppress(RuntimeRaisedError, ValueError, LookupError, InferenceError):
            session.open(_rewritten(model, target, stack, widens=widens).setup(target, inputs))
            return
    session.open(stack.enter_context(stage(model)).setup(target, inputs))


def _rewritten(model: Model, target: Target, stack: ExitStack, *, widens: bool) -> Model:
    written, proto = stack.enter_context(outlined(model, target))
    if widens:
        from normcheck.formats.onnx.widening import widened  # with onnx-ir, which is slow to import

        proto = widened(proto)
    if model.wiring:
        fold_weights(proto, folded := written.path.with_suffix(".folded"))
        written = replace(written, external_data=written.external_data | {folded.name: folded})
    save(proto, written.path)
    return replace(written, info=replace(written.info, precision="f32")) if widens else written
