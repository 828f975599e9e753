"""The reference's model with every tensor rounded, on a plain runtime. Floors and jumps are both measured on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from normcheck.expect.cache import CacheEntry
from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage, stage_unwritten
from normcheck.records.floor import coarsest
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo, Tensors

# That module is imported only when a floor is not cached: onnx-ir brings SymPy, which doubles a small run's time.
if TYPE_CHECKING:
    from normcheck.formats.onnx.rounding import Traits

_MOST_SECONDS = 180
_PRECISIONS = {"float16": "f16", "bfloat16": "bf16"}


class UnmeasurableError(Exception):
    """The model's response to rounding cannot be measured. The message says why."""


@contextmanager
def open_rounded(plan: Plan, supervision: Supervision, not_on: Target | None) -> Iterator["RoundedModel"]:
    """The plan's rounded model. Whatever goes wrong with it, but a cancellation, is an `UnmeasurableError`."""
    plain = (Target.parse(text) for text in onnx.FORMAT.references)
    runtime = next((one for one in plain if is_installed(one) and not (not_on and not_on.kernels == one.kernels)), None)
    if plan.reference and str(plan.reference.without("env")) == onnx.FORMAT.references[0]:
        runtime = plan.reference
    if runtime is None:
        raise UnmeasurableError("there is no other plain runtime to measure it on")
    limited = replace(supervision.within(plan.spec), timeout=min(plan.spec.timeout, _MOST_SECONDS))
    try:
        with ExitStack() as stack:
            session = stack.enter_context(Session(runtime, limited).started())
            yield (model := RoundedModel(plan, session, stack))
            if model.is_open:
                session.close()
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        raise UnmeasurableError(error.message.rstrip(".")) from None


class RoundedModel:
    """Runs the model with as much rounding as is asked for. It is written only when first needed."""

    def __init__(self, plan: Plan, session: Session, stack: ExitStack) -> None:
        self._model, self._names = plan.reference_model, plan.reference_names
        self._session, self._stack = session, stack
        self.outputs = list(self._names)
        self.is_open = False

    @property
    def traits(self) -> "Traits":
        return self._written[1]

    def cache_entry(self, what: str, inputs: Tensors) -> CacheEntry:
        return CacheEntry(what, self._model, self._session, inputs)

    def computes_at(self, precision: str) -> str:
        """That precision, or a coarser one in which a part of the model computes."""
        return coarsest(precision, *(_PRECISIONS[name] for name in self.traits.narrow_types))

    def exact(self, inputs: Tensors) -> Tensors:
        return self.rounded(inputs, 1, 0)

    def rounded(self, inputs: Tensors, bits: int, gain: float) -> Tensors:
        """The outputs when every tensor is off by `gain` times the error of dropping that many bits."""
        from normcheck.formats.onnx.rounding import Rounding

        inputs = Rounding(bits, gain).feed(inputs)
        if not self.is_open:
            self._session.open(self._written[0].setup(self._session.target, inputs))
            self.is_open = True
        outputs = self._session.infer(inputs)
        return {ours: outputs[theirs] for ours, theirs in self._names.items()}

    @cached_property
    def _written(self) -> tuple[Model, "Traits"]:
        from normcheck.formats.onnx.rounding import TooOldError, write_rounded

        session, written = self._session, self._stack.enter_context(stage_unwritten(self._model))

        def ask_types(names: list[str]) -> dict[str, str]:
            session.open(replace(written, outputs={n: TensorInfo(n) for n in names}).setup(session.target, {}))
            outputs = session.signature().outputs
            session.close()
            return {info.name: info.dtype for info in outputs if info.dtype}

        with stage(self._model) as source:
            try:
                return written, write_rounded(source.path, written.path, ask_types)
            except RunError:
                raise
            except TooOldError as error:
                raise UnmeasurableError(str(error)) from None
            except Exception as error:  # ONNX's own tools refuse some models that runtimes accept
                raise UnmeasurableError(f"its graph could not be rewritten: {str(error).strip()[:200]}") from None
