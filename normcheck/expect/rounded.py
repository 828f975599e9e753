"""The reference's model with every tensor rounded, on a plain runtime. Floors and jumps are both measured on it."""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np

from normcheck.expect.cache import CacheEntry
from normcheck.expect.outlined import outlined
from normcheck.expect.sharing import borrowed
from normcheck.formats import onnx
from normcheck.formats.onnx.simulation import MOST_GROWTH, PER_REDUCED_TERM, PER_TERM, Simulation, Trial, Upstream
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage
from normcheck.records.expectation import Expectation
from normcheck.runtimes.torch.trial import JUMPS, ROUNDING, Rounding
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.targets import Target, coarsest
from normcheck.signature import TensorInfo, Tensors
from normcheck.tensors.norms import in_order


class UnmeasurableError(Exception):
    """The model's response to rounding cannot be measured. The message says why."""


def can_be_rounded(model: Model) -> bool:
    return model.format is onnx.FORMAT or model.format.is_pytorch


def by_simulation(expectation: Expectation, names: Collection[str]) -> dict[Simulation, list[str]]:
    """These outputs, grouped by the rounded model that serves them. Nearly always there is one."""
    groups: dict[Simulation, list[str]] = {}
    for name, simulation in expectation.simulations.items():
        if name in names:
            groups.setdefault(simulation, []).append(name)
    return groups


@contextmanager
def open_rounded(
    plan: Plan, simulation: Simulation, supervision: Supervision, not_on: Target | None
) -> Iterator["RoundedModel"]:
    """The plan's rounded model. Whatever goes wrong with it, but a cancellation, is an `UnmeasurableError`."""
    its_format = plan.reference_model.format
    plain = (Target.parse(text) for text in its_format.references)
    # Nothing but torch runs a PyTorch model. A floor compares it with itself, so a fault of its kernels cancels out.
    avoided = not_on.kernels if not_on and not its_format.is_pytorch else None
    runtime = next((one for one in plain if is_installed(one) and one.kernels != avoided), None)
    if plan.reference and str(plan.reference.without("env")) == its_format.references[0]:
        runtime = plan.reference
    if runtime is None:
        raise UnmeasurableError("there is no other plain runtime to measure it on")
    try:
        with ExitStack() as stack:
            session = stack.enter_context(Session(runtime, supervision.within(plan.spec)).started())
            kind = RoundedProgram if its_format.is_pytorch else RoundedModel
            yield (model := kind(plan, simulation, session, stack))
            if model.is_open:
                session.close()
    except RunError as error:
        if error.outcome == "cancelled":
            raise
        raise UnmeasurableError(error.message.rstrip(".")) from None


class RoundedModel:
    """Runs the model with as much rounding as is asked for. It is written only when first needed.

    Its inputs and outputs go by the names and layouts of the job's model.
    """

    def __init__(self, plan: Plan, simulation: Simulation, session: Session, stack: ExitStack) -> None:
        self._plan, self.session, self._stack = plan, session, stack
        self.simulation = simulation
        # Then the reference's outputs are this model's exact ones. Another machine's would add its own rounding.
        self.is_on_reference = session.target == plan.reference and not borrowed()
        self.is_open = False

    @cached_property
    def upstream(self) -> dict[str, Upstream]:
        """What the simulation does on the way to each output."""
        entry = self.cache_entry("upstream", {})
        found = entry.read_json() or entry.write_json({name: asdict(one) for name, one in self._written[1].items()})
        return {ours: Upstream(**found[theirs]) for ours, theirs in self._plan.reference_names.items()}

    def cache_entry(self, what: str, inputs: Tensors) -> CacheEntry:
        plan = self._plan
        return CacheEntry(
            f"{what} {self.simulation} {plan.pairing} {plan.reference_names}",
            plan.reference_model,
            self.session,
            inputs,
        )

    def run(self, inputs: Tensors, trial: Trial) -> Tensors:
        inputs = self._plan.to_reference(inputs) | trial.feed()
        if not self.is_open:
            self.session.open(self._written[0].setup(self.session.target, inputs))
            self.is_open = True
        outputs, unordered = self._plan.from_reference(self.session.infer(inputs)), self._plan.unordered
        return {name: in_order(array, unordered.get(name)) for name, array in outputs.items()}

    @cached_property
    def _written(self) -> tuple[Model, dict[str, Upstream]]:
        return self.write(self._plan.reference_model)

    def write(self, model: Model) -> tuple[Model, dict[str, Upstream]]:
        """Write one file with its roundings. It uses the session, in which no model may be open."""
        # Imported only when a floor is not cached: onnx-ir brings SymPy, which doubles a small run's time.
        from normcheck.formats.onnx.rounding import TooOldError, write_rounded

        session = self.session
        written, proto = self._stack.enter_context(outlined(model, session.target))
        written = replace(written, as_truth=True)

        def ask_types(names: list[str]) -> dict[str, str]:
            session.open(replace(written, outputs={n: TensorInfo(n) for n in names}).setup(session.target, {}))
            outputs = session.signature().outputs
            session.close()
            return {info.name: info.dtype for info in outputs if info.dtype}

        try:
            return written, write_rounded(proto, self.simulation, written.path, ask_types)
        except RunError:
            raise
        except TooOldError as error:
            raise UnmeasurableError(str(error)) from None
        except Exception as error:  # ONNX's own tools refuse some models that runtimes accept
            raise UnmeasurableError(f"its graph could not be rewritten: {str(error).strip()[:200]}") from None


class RoundedProgram(RoundedModel):
    """A PyTorch model, exported or live. Its adapter makes the errors as it runs, so no file is written."""

    def __init__(self, plan: Plan, simulation: Simulation, session: Session, stack: ExitStack) -> None:
        super().__init__(plan, simulation, session, stack)
        # The reference computes in float64, and the trials in float32.
        self.is_on_reference = False
        self._jumps: list[bool] = []

    @cached_property
    def upstream(self) -> dict[str, Upstream]:
        entry, precision = self.cache_entry("upstream", {}), coarsest(self.simulation.tensors, self.simulation.weights)
        if (found := entry.read_json()) is None:
            if not self._jumps:
                self.run(self._plan.first_sample().inputs, Trial(size=0))
            found = entry.write_json(dict(zip(self._plan.reference_names, self._jumps, strict=True)))
        return {name: Upstream(precision, jumps) for name, jumps in found.items()}

    def run(self, inputs: Tensors, trial: Trial) -> Tensors:
        inputs, session = self._plan.to_reference(inputs), self.session
        if not self.is_open:
            model = self._stack.enter_context(stage(replace(self._plan.reference_model, as_truth=True)))
            session.open(model.setup(session.target, inputs))
            self.is_open = True
        outputs = session.infer(inputs | {ROUNDING: np.array(self._rounding(trial), np.float64)})
        self._jumps = outputs.pop(JUMPS).tolist()
        unordered = self._plan.unordered
        return {name: in_order(x, unordered.get(name)) for name, x in self._plan.from_reference(outputs).items()}

    def _rounding(self, trial: Trial) -> Rounding:
        simulation, tensors = self.simulation, self.simulation.tensors
        sums = tensors == "f32" or simulation.narrow_sums
        return Rounding(
            *trial.split_and_gain(tensors),
            *trial.split_and_gain(simulation.weights),
            rounds_weights=simulation.weights != "f32",
            per_term=PER_TERM[tensors] if sums else 0,
            per_reduced_term=PER_REDUCED_TERM[tensors] if sums else 0,
            most_growth=MOST_GROWTH,
            is_fine=tensors == "f32",
            winograd=simulation.winograd,
            offset=abs(math.prod(trial.split_and_gain("f32"))) * 2.0**-26,
        )
