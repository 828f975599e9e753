"""Check a job against its files. All bad input is found here, before any runtime starts or any job is stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from normcheck import companions, formats, variants
from normcheck.errors import InputError, suggest
from normcheck.formats.base import Format, ModelInfo
from normcheck.schema.spec import JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE, Array, Signature, TensorInfo, Tensors
from normcheck.tensors.generate import check_generation
from normcheck.tensors.given import given_inputs, stored_outputs
from normcheck.tensors.sets import Unshaped
from normcheck.tensors.shapes import bind_shapes, spelt


@dataclass(frozen=True)
class Plan:
    """For a model whose signature only its runtime can read, the tensors stay empty until `with_signature`."""

    spec: JobSpec
    locate: Locate
    format: Format
    model: ModelInfo
    model_path: Path
    config_path: Path | None
    # By the relative path under which the model looks for each.
    external_data: dict[str, Path]
    # The files that targets name, by that name.
    attachments: dict[str, Path]
    custom_ops: dict[str, Path]
    # The tensors to compare.
    outputs: dict[str, TensorInfo] = field(default_factory=dict)
    # The user's input sets, or none if they are to be generated.
    given: list[Tensors] = field(default_factory=list)
    # The user's expected outputs, set by set. They may name an output that the model lacks.
    stored: list[Tensors] = field(default_factory=list)
    unshaped: dict[str, Unshaped] = field(default_factory=dict)
    # Of the first input set.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # For `--reference-model`. Its outputs are in the order of this plan's.
    reference_plan: "Plan | None" = None
    # The other side of a paired comparison. It only measures.
    base_plan: "Plan | None" = None
    # The candidate at the base's shapes, if the base cannot take the job's. It only measures too.
    matched_plan: "Plan | None" = None
    sweep_plans: list["Plan"] = field(default_factory=list)

    @property
    def needs_reference(self) -> bool:
        if not set(self.spec.checks) - {"signature"}:
            return False
        if self.model.opaque:
            return self.spec.reference is not None or not self.spec.expected
        changed_input_open = len(self.stored) == 1 and "changed_input" in self.spec.checks
        return not self.all_stored or (bool(self.spec.reference or self.reference_plan) and changed_input_open)

    @property
    def all_stored(self) -> bool:
        return bool(self.stored) and all(self.outputs.keys() <= stored.keys() for stored in self.stored)

    def choose_reference(self, available: Callable[[Target], bool]) -> Target | None:
        """The user's, or the first of the format's that is available."""
        if not self.needs_reference:
            return None
        if self.spec.reference:
            return Target.parse(self.spec.reference)
        candidates = [Target.parse(text) for text in (self.reference_plan or self).format.references]
        if not candidates:
            raise InputError(
                f"no other runtime reads {self.format.title} models, so there is no reference. "
                "Give --inputs and --expected, or only measure with --checks none."
            )
        return next(filter(available, candidates), candidates[0])

    def shaped(self, name: str, expected: Array, got: Array | None) -> Array:
        """An expected output, in the shape of the target's if its file had none."""
        if name in self.unshaped and got is not None and any(stored.get(name) is expected for stored in self.stored):
            return self.unshaped[name].shaped_like(expected, got)
        return expected

    def with_signature(self, signature: Signature) -> "Plan":
        """Read and check the job's tensors."""
        spec, model = self.spec, replace(self.model, signature=signature, opaque=False)
        outputs = _choose_outputs(spec, model)
        given = given_inputs(spec, self.format, model, self.locate)
        if given:
            shapes = {name: array.shape for name, array in given[0].items()}
        else:
            shapes = bind_shapes(model, spec.shapes)
            check_generation(model, shapes, spec.ranges)
        stored, unshaped = stored_outputs(spec, self.format, model, outputs, self.locate)
        if stored and len(stored) != max(len(given), 1):
            raise InputError(
                f"there are {len(given)} sets of inputs and {len(stored)} of expected outputs. Give one for each."
            )
        warnings = []
        if stored and shapes and not given:
            warnings = [f"--expected came without --inputs, so the inputs were generated from seed {spec.seed}."]
        return replace(
            self,
            model=model,
            outputs=outputs,
            given=given,
            stored=stored,
            unshaped=unshaped,
            shapes=shapes,
            warnings=warnings,
        )


def make_plan(spec: JobSpec, locate: Locate, installed_ops: Mapping[str, Path] | None = None) -> Plan:
    config = locate(spec.config) if spec.config else None
    model_format, model = formats.read_model(spec.model.filename, locate(spec.model), config, spec.targets)
    if (
        spec.reference
        and not spec.reference_model
        and model_format.name not in Target.parse(spec.reference).adapter.formats
    ):
        raise InputError(
            f"the reference {spec.reference} does not read {model_format.title} models. "
            "Leave --reference out, or give --expected."
        )
    libraries = {op.name: locate(op.file) if op.file else (installed_ops or {}).get(op.name) for op in spec.custom_ops}
    plan = Plan(
        spec=spec,
        locate=locate,
        format=model_format,
        model=model.with_open_shapes(),
        model_path=locate(spec.model),
        config_path=companions.config_path(spec, model_format, model, locate),
        external_data=companions.external_data(spec, model, locate),
        attachments=companions.attachments(spec, model_format, model, locate),
        custom_ops={name: path for name, path in libraries.items() if path},
    )
    plan = plan if model.opaque else plan.with_signature(plan.model.signature)
    if spec.reference_model:
        original = make_plan(variants.reference_spec(plan), locate, installed_ops)
        plan = replace(plan, reference_plan=replace(original, given=plan.given))
    points = [make_plan(variants.sweep_spec(plan, point), locate, installed_ops) for point in spec.sweep]
    plan = replace(plan, sweep_plans=points)
    return _with_base(plan, installed_ops) if spec.base else plan


def _with_base(plan: Plan, installed_ops: Mapping[str, Path] | None) -> Plan:
    if not plan.spec.time:
        raise InputError("a comparison of latency needs --time above 0.")
    try:
        spec, names = variants.base_spec(plan)
        base = make_plan(spec, plan.locate, installed_ops)
    except InputError as error:
        raise InputError(f"the base: {error}") from None
    if names is None:
        matched = None
        if matched_spec := variants.matched_spec(plan, base):
            matched = make_plan(matched_spec, plan.locate, installed_ops)
        warning = (
            "The base takes other inputs than the job's, so its own were generated. The comparison timed it at "
            f"{spelt(base.shapes)}, and the candidate at {spelt((matched or plan).shapes)}."
        )
        return replace(plan, base_plan=replace(base, warnings=[warning]), matched_plan=matched)
    if names and plan.given:
        base = replace(base, given=[{names[name]: array for name, array in plan.given[0].items()}])
    return replace(plan, base_plan=base)


def _choose_outputs(spec: JobSpec, model: ModelInfo) -> dict[str, TensorInfo]:
    final = {info.name: info for info in model.signature.outputs}
    known = final | {name: info for name, info in model.inner.items() if name not in final}
    for name in spec.outputs:
        if name not in known:
            raise InputError(f"--output: the model has no tensor {name!r}: {suggest(name, known)}")
    outputs = {name: known[name] for name in spec.outputs} or final
    for name in spec.rule.outputs:
        if name not in outputs:
            raise InputError(f"a limit is set for {name!r}, which is not compared: {suggest(name, outputs)}")
    for info in (*model.signature.inputs, *outputs.values()):
        if info.dtype and info.dtype not in COMPARABLE:
            raise InputError(
                f"{info.name!r} is of type {info.dtype}, and normcheck handles tensors of numpy's own types only. "
                + ("Choose other tensors with --output." if info.name in outputs else "Export it as one of those.")
            )
    return outputs
