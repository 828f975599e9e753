"""The expectation: what a right answer to a plan looks like."""

from dataclasses import dataclass, field

from normcheck.errors import quoted
from normcheck.formats.onnx.simulation import Simulation
from normcheck.plan.pairs import Pairing
from normcheck.records.floor import Floor, Jumps
from normcheck.records.folder import Record, RecordedArray
from normcheck.records.placement import TargetFacts
from normcheck.schema.options import CHECKS, CheckName, Declared, Fallback, Limits, Rule
from normcheck.signature import COMPARABLE, Array, Signature, TensorInfo
from normcheck.tensors.sets import Unshaped

_QUANTISED = ("int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Expected:
    """The right answer for one sample, and how far rounding may move it."""

    label: str
    # Empty where nothing says what the answer is.
    outputs: dict[str, RecordedArray]
    # The outputs that came from the user and not from a reference, and those of them whose file had no shape.
    stored: frozenset[str] = frozenset()
    unshaped: dict[str, Unshaped] = field(default_factory=dict)
    derived: bool = False
    # Of the sample's inputs: their shapes, and the names of the user's files.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    # Whether the reference computed it in float64, and so on other kernels than it has for the model's own types.
    widened: bool = False
    floors: dict[str, Floor] = field(default_factory=dict)
    # The outputs whose floor has had all its trials. That, and the jumps, are measured only for those that failed.
    thorough: frozenset[str] = frozenset()
    # None where nothing can jump, or where that cannot be measured.
    jumps: dict[str, Jumps | None] = field(default_factory=dict)

    def output_like(self, name: str, got: Array | None) -> Array:
        """An expected output, in the shape of the target's if its file had none."""
        if name in self.unshaped and got is not None:
            return self.unshaped[name].shaped_like(self.outputs[name], got)
        return self.outputs[name]


def input_set(sample: Expected) -> str:
    """How a message names a sample."""
    if sample.label.isdecimal():
        return f"input set {sample.label}" + (f" ({quoted(sample.files, 3)})" if sample.files else "")
    return f"input set {sample.label!r}"


@dataclass(frozen=True)
class Expectation(Record):
    """All that judging needs beside a trace. It serves any target of one precision."""

    samples: list[Expected]
    # The model's signature by its file, and the tensors that are compared.
    signature: Signature
    outputs: dict[str, TensorInfo]
    # The precision of its targets. An output's rule has a coarser one where a model or the reference does.
    target_precision: str = "f32"
    precisions: dict[str, str] = field(default_factory=dict)
    # What each output's floor simulates.
    simulations: dict[str, Simulation] = field(default_factory=dict)
    # The outputs that depend on an order which ONNX leaves open, with the axis along which it is, if there is one.
    unordered: dict[str, int | None] = field(default_factory=dict)
    checks: list[CheckName] = field(default_factory=lambda: list(CHECKS))
    rule: Rule = field(default_factory=Rule)
    declared: Declared = field(default_factory=Declared)
    fallback: Fallback = "shapes"
    # Inputs that a runtime may drop, and outputs that depend on random numbers.
    unused_inputs: frozenset[str] = frozenset()
    random: frozenset[str] = frozenset()
    # The nodes of a PyTorch model that draw those numbers.
    random_operators: tuple[str, ...] = ()
    # Outputs that hold indices, and those whose size depends on values, where the graph shows it.
    indices: frozenset[str] = frozenset()
    sized_by_values: frozenset[str] = frozenset()
    # None if the stored outputs say everything.
    reference: TargetFacts | None = None
    reference_version: str | None = None
    # The file name of the model that the reference ran, if that is another one.
    original: str | None = None
    pairing: Pairing = field(default_factory=Pairing)
    # Whether the user gave no inputs.
    generated: bool = False
    # Whether it is for a point of a sweep, whose inputs are generated whatever the user gave.
    in_sweep: bool = False
    # What the user should know of the inputs, and of the default rule.
    warnings: list[str] = field(default_factory=list)
    rule_warnings: list[str] = field(default_factory=list)

    @property
    def all_stored(self) -> bool:
        return all(self.outputs.keys() <= sample.stored for sample in self.samples if not sample.derived)

    @property
    def is_widened(self) -> bool:
        return all(sample.widened for sample in self.samples if not sample.derived)

    def precision_of(self, output: str) -> str:
        return self.precisions.get(output, self.target_precision)

    def has_default_rule(self, output: str) -> bool:
        return not self.limits_for(output)

    def limits_for(self, output: str) -> dict[str, float]:
        """The user's limits for one output. Of the plain ones, labels get only `agreement`, as the share `equal`."""
        if not self.holds_labels(output):
            return self.rule.limits_for(output)
        own = self.rule.outputs.get(output, Limits()).model_dump(exclude_none=True)
        if "top_k" in own:
            return own
        share = own.pop("agreement", None if own else self.rule.agreement)
        return own if share is None else own | {"equal": share}

    def holds_labels(self, output: str) -> bool:
        """Whether an output's values are labels or indices, for which a near miss is as wrong as any other.

        Narrow integers are quantised amounts instead, if there is no float output that a limit could be meant for.
        """
        if self._dtype(output) in _QUANTISED and output not in self.indices:
            return any("float" in self._dtype(name) for name in self.outputs)
        return self._dtype(output).startswith(("int", "uint", "bool", "str"))

    def _dtype(self, output: str) -> str:
        info, known = self.outputs.get(output), self.samples[0].outputs
        if info and info.dtype in COMPARABLE:
            return info.dtype
        return (TensorInfo.of(output, known[output]).dtype if output in known else None) or "float32"
