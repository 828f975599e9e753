"""A job's other forms, as changes to its spec: its reference model, its base, and the points of its sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from normcheck import formats
from normcheck.errors import InputError, quoted
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import Declared, File, ImageOptions, JobSpec, Rule
from normcheck.signature import TensorInfo
from normcheck.tensors.shapes import bind_shapes, rebind_shapes

if TYPE_CHECKING:
    from normcheck.plan import Plan

_SINGLE: dict[str, object] = {"base": None, "baseline": None, "sweep": [], "profile": False}
_NO_FILES: dict[str, object] = {
    "inputs": [],
    "expected": [],
    "layouts": {},
    "image": ImageOptions(),
    "zero_missing": False,
}


def reference_spec(plan: "Plan") -> JobSpec:
    """The same job on the other model, which must take the same inputs. Outputs pair up by name, or else in order."""
    spec, original = plan.spec, plan.spec.reference_model
    assert original
    if original.sha256 == spec.model.sha256 and spec.reference_data == spec.external_data:
        raise InputError("--reference-model is the model itself. Leave it out.")
    _, model = formats.read_model(original.filename, plan.locate(original))
    if plan.model.opaque or model.opaque:
        raise InputError("--reference-model needs two models whose files state their signatures.")
    theirs = {info.name: info for info in model.with_open_shapes().signature.inputs}
    for info in plan.model.signature.inputs:
        fed = replace(info, shape=plan.shapes[info.name], layout=None)
        if theirs.keys() != plan.shapes.keys() or not fed.fits(theirs[info.name]):
            takes = ", ".join(f"{name!r} as {one}" for name, one in theirs.items())
            raise InputError(
                f"the reference model must take the same inputs, but takes {takes}; not {info.name!r} as {fed}."
            )
    outputs, names = [info.name for info in model.signature.outputs], list(plan.outputs)
    if not {*outputs, *model.inner}.issuperset(names):
        if spec.outputs or len(outputs) != len(names):
            raise InputError(
                f"the reference model gives {quoted(outputs)}, and not {quoted(names)}. Choose with --output."
            )
        names = outputs
    changes = _other_model(original, None, spec.reference_data) | _NO_FILES
    return spec.model_copy(update=changes | {"outputs": names, "shapes": _listed(plan.shapes), "ranges": {}})


def base_spec(plan: "Plan") -> tuple[JobSpec, dict[str, str] | None]:
    """The base as a job that only measures, and its name for each input; None if it cannot take the same ones."""
    spec, base = plan.spec, plan.spec.base
    assert base
    file, config, data = spec.model, spec.config, spec.external_data
    if base.model:
        # Two sets of weights for one prototxt are the usual case.
        shared = config if formats.format_by_suffix(base.model.filename) is plan.format else None
        file, config, data = base.model, base.config or shared, base.external_data
    targets = [base.target] if base.target else spec.targets
    _, model = formats.read_model(file.filename, plan.locate(file), plan.locate(config) if config else None, targets)
    changes = _other_model(file, config, data) | {"targets": targets, "reference": None, "checks": [], "expected": []}
    if model.opaque or plan.model.opaque:
        return spec.model_copy(update=changes), {}
    model = model.with_open_shapes()
    names = _same_inputs(plan, model)
    renamed = {"*": "*"} | (names or {name: name for name in model.input_names})
    known = {*model.inner, *(info.name for info in model.signature.outputs)}
    changes |= _NO_FILES | {
        "outputs": spec.outputs if known.issuperset(spec.outputs) else [],
        "shapes": _listed({new: plan.shapes[old] for old, new in names.items()}) if names else _nearest(plan, model),
        "ranges": {renamed[name]: limits for name, limits in spec.ranges.items() if name in renamed},
    }
    return spec.model_copy(update=changes), names


def matched_spec(plan: "Plan", base: "Plan") -> JobSpec | None:
    """The candidate at the base's shapes, where those differ from the job's and it can take them."""
    shapes = plan.shapes | {ours.name: base.shapes[theirs.name] for ours, theirs in _paired_inputs(plan, base.model)}
    if shapes == plan.shapes or not _takes(plan.model, shapes):
        return None
    spec = plan.spec
    changes = _other_model(spec.model, spec.config, spec.external_data) | _NO_FILES
    return spec.model_copy(update=changes | {"reference": None, "checks": [], "shapes": _listed(shapes)})


def sweep_spec(plan: "Plan", point: Mapping[str, Sequence[int]]) -> JobSpec:
    """The job's own tensors have its own shapes, so a point's are generated and checked against the reference."""
    if plan.model.opaque:
        raise InputError("--sweep needs a model whose file states its signature.")
    changes = _SINGLE | _NO_FILES | {"declared": Declared(), "diagnose": False}
    changes["shapes"] = _listed(rebind_shapes(plan.model, plan.shapes, point))
    if not (plan.spec.reference or (plan.reference_plan or plan).format.references):
        changes["checks"] = []
    return plan.spec.model_copy(update=changes)


def _other_model(model: File, config: File | None, data: list[File]) -> dict[str, object]:
    files = {"model": model, "config": config, "external_data": data, "reference_model": None}
    return _SINGLE | files | {"rule": Rule(), "declared": Declared()}


def _paired_inputs(plan: "Plan", other: ModelInfo) -> list[tuple[TensorInfo, TensorInfo]]:
    """The job's inputs at its shapes, each with the other model's: by name, or else in order."""
    ours = [replace(info, shape=plan.shapes[info.name]) for info in plan.model.signature.inputs]
    theirs = {info.name: info for info in other.signature.inputs}
    if len(ours) == len(theirs) and theirs.keys() != plan.shapes.keys():
        return list(zip(ours, theirs.values(), strict=True))
    return [(info, theirs[info.name]) for info in ours if info.name in theirs]


def _same_inputs(plan: "Plan", other: ModelInfo) -> dict[str, str] | None:
    pairs = _paired_inputs(plan, other)
    if len(pairs) == len(plan.shapes) == len(other.signature.inputs) and all(a.fits(b) for a, b in pairs):
        return {a.name: b.name for a, b in pairs}
    return None


def _nearest(plan: "Plan", other: ModelInfo) -> dict[str, list[int]]:
    """Shapes for the other model's inputs: the job's sizes, on each axis that it leaves open."""
    found = {}
    for ours, theirs in _paired_inputs(plan, other):
        sizes = plan.shapes[ours.name]
        declared = sizes if theirs.shape is None else theirs.shape
        if len(declared) == len(sizes):
            found[theirs.name] = [
                own if isinstance(own, int) else size for own, size in zip(declared, sizes, strict=True)
            ]
    return found if _takes(other, found) else {}


def _takes(model: ModelInfo, shapes: Mapping[str, Sequence[int]]) -> bool:
    try:
        bind_shapes(model, shapes)
    except InputError:
        return False
    return True


def _listed(shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in shapes.items()}
