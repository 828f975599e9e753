"""The first step: check a job against its files. It starts no runtime, so the API can do it too."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from normcheck import formats
from normcheck.datasets import open_dataset
from normcheck.datasets.base import DataSet
from normcheck.errors import InputError
from normcheck.plan import exports, pairing
from normcheck.plan.guidance import in_its_terms
from normcheck.plan.model import Model, ModelReader
from normcheck.plan.pairs import Pairing
from normcheck.plan.plan import Obstacle, Plan
from normcheck.schema.options import Declared, ImageOptions, Rule
from normcheck.schema.spec import Base, JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck.tensors.drawing import with_masks_following
from normcheck.tensors.pickled import is_pickled
from normcheck.tensors.shapes import rebind_shapes, spelt

__all__ = ["Plan", "make_plan"]

# Changes to a job's spec, for its other forms: the points of its sweep, and the sides of its comparison.
_Changes: TypeAlias = dict[str, object]
_ALONE: _Changes = {"base": None, "baseline": None, "sweep": [], "profile": False, "declared": Declared()}
_GENERATED: _Changes = {"inputs": [], "expected": [], "layouts": {}, "image": ImageOptions(), "zero_missing": False}
_GENERATED |= {"dataset": None, "preprocessor": None}
_ONLY_TIMED: _Changes = {"checks": [], "expected": [], "reference": None, "rule": Rule()}


def make_plan(
    spec: JobSpec, locate: Locate, installed_ops: Mapping[str, Path] | None = None, *, own_files: bool = False
) -> Plan:
    """Read a job's models and tensors. Bad input raises `InputError`.

    `own_files` says that `locate` gives the user's own paths, so that a data set may refer to the files around it.
    """
    reader = ModelReader(locate, installed_ops or {})
    model = reader.read(spec, spec.model, spec.config, spec.external_data)
    originals = _originals(spec, replace(reader, of_originals=True), model)
    original, between = originals[-1] if originals else None, tuple(originals[:-1])
    its_format = (original or model).format
    if spec.reference and its_format.name not in Target.parse(spec.reference).adapter.formats:
        raise InputError(
            f"the reference {spec.reference} does not read {its_format.title} models. "
            "Leave --reference out, or give --expected."
        )
    if spec.decodes or spec.dataset:
        from normcheck.plan import language  # with the readers of data sets, which other jobs need not wait for

        if language.is_for_language(spec, model):
            base_model = _base_model(spec, model, spec.base, reader) if spec.base else None
            return _plan_language(spec, locate, [model, *originals], base_model, own_files=own_files)
    if any(is_pickled(file, locate(file)) for file in (*spec.inputs, *spec.expected)):
        base = Plan(spec, locate, _base_model(spec, model, spec.base, reader)) if spec.base else None
        unread = Obstacle("error", "The job's tensors from torch.save have not been read.")
        return Plan(spec, locate, model, original, between, base=base, obstacle=unread, pickled_tensors=True)
    if spec.dataset:
        plan = _plan_on(open_dataset(spec, locate, own_files=own_files), spec, locate, model, original)
    else:
        plan = _plan(spec, locate, model, original)
        for step in between:
            pairing.inputs_of_original(plan, step)
    plan = replace(plan, between=between, sweep=[_sweep_point(plan, point) for point in spec.sweep])
    return _with_base(plan, spec.base, reader) if spec.base else plan


def _originals(spec: JobSpec, reader: ModelReader, model: Model) -> list[Model]:
    """The models of `--reference-model`, nearest first, each under a name of its own."""
    originals: list[Model] = []
    for files, name in zip(spec.originals, spec.chain_names()[1:], strict=True):
        original = replace(reader.read(spec, files.model, files.config, files.external_data), filename=name)
        if original.hashes == model.hashes:
            raise InputError(f"--reference-model {files.model.filename} is the model itself. Leave it out.")
        if same := next((one for one in originals if one.hashes == original.hashes), None):
            raise InputError(f"--reference-model names one model twice: {same.filename} and {name}. Leave one out.")
        originals.append(original)
    return originals


def _plan(spec: JobSpec, locate: Locate, model: Model, original: Model | None = None) -> Plan:
    plan = Plan(spec, locate, model)
    traced = exports.places_of_inputs(model, original) if original else []
    plan = plan if model.info.opaque else plan.with_signature(model.info.signature, traced)
    if original and not (original.info.opaque or model.info.opaque):
        plan = plan.guided_by(original, pairing.paired_inputs(plan, original))
    return pairing.with_original(plan, original) if original else plan


def _plan_on(dataset: DataSet, spec: JobSpec, locate: Locate, model: Model, original: Model | None) -> Plan:
    """Each model takes a data set in its own way, so the original need not pair with the job's model."""
    plan = Plan(spec, locate, model, original, dataset=dataset)
    if model.info.opaque:
        return plan
    plan = plan.with_signature(model.info.signature)
    if original:
        with suppress(InputError):
            return pairing.with_original(plan, original)
    return plan


def _plan_language(spec: JobSpec, locate: Locate, chain: list[Model], base: Model | None, *, own_files: bool) -> Plan:
    """Each model is wired by itself, so they need only share their token ids."""
    from normcheck.plan.language import open_texts, plan_language, wired

    model, *originals = (wired(one, spec, is_own=one is chain[0]) for one in chain)
    base = base and wired(base, spec)
    models = [model, *originals, *filter(None, [base])]
    language = plan_language(spec, locate, models, open_texts(spec, locate, own_files=own_files))
    plan = Plan(spec, locate, model, originals[-1] if originals else None, tuple(originals[:-1]), language=language)
    if not (base and spec.base):
        return plan
    if not (spec.time or spec.dataset):
        raise InputError("a comparison of latency needs --time above 0.")
    changes = _ALONE | _ONLY_TIMED | ({"targets": [spec.base.target]} if spec.base.target else {})
    return replace(plan, base=Plan(spec.model_copy(update=changes), locate, base, language=language))


def _sweep_point(plan: Plan, point: Mapping[str, Sequence[int]]) -> Plan:
    """The job at other shapes. Its own tensors have its own shapes, so a point's are generated."""
    if plan.model.info.opaque:
        raise InputError("--sweep needs a model whose file states its signature.")
    if plan.dataset:  # no metric can say how far the original may be at another shape
        plan = replace(plan, original=None)
    info = plan.model.info
    if plan.original and plan.original.info.size_ranges:  # its formulas say which sizes follow a changed one
        info = plan.drawers[0].declared
        point = in_its_terms(point, plan.model.info, info, "--sweep")
    shapes = with_masks_following(info, rebind_shapes(info, plan.shapes, point), point)
    changes = _ALONE | _GENERATED | {"shapes": _listed(shapes), "diagnose": False}
    if not (plan.spec.reference or plan.reference_model.format.references):
        changes["checks"] = []
    return replace(_plan(plan.spec.model_copy(update=changes), plan.locate, plan.model, plan.original), in_sweep=True)


def _with_base(plan: Plan, base: Base, reader: ModelReader) -> Plan:
    """The plan with the other side of its comparison, on the same inputs wherever that side can take them."""
    if not (plan.spec.time or plan.dataset):
        raise InputError("a comparison of latency needs --time above 0.")
    try:
        other, paired = _base(plan, base, reader)
    except InputError as error:
        raise InputError(f"the base: {error}") from None
    if paired is None:
        matched = None
        if shapes := pairing.shapes_like(plan, other.model, other.shapes):
            spec = plan.spec.model_copy(update=_ALONE | _GENERATED | _ONLY_TIMED | {"shapes": _listed(shapes)})
            matched = _plan(spec, plan.locate, plan.model)
        warning = (
            "The base takes other inputs than the job's, so its own were generated. The comparison timed it at "
            f"{spelt(other.shapes)}, and the candidate at {spelt((matched or plan).shapes)}."
        )
        return replace(plan, base=replace(other, warnings=[warning]), at_base_shapes=matched)
    plan = replace(plan, base=other, base_inputs=paired if paired.inputs else None)
    return plan.with_base_fed(plan.first_sample()) if plan.spec.has_own_inputs else plan


def _base(plan: Plan, base: Base, reader: ModelReader) -> tuple[Plan, Pairing | None]:
    """The base as a job that only measures, and how it takes the job's inputs; None if it cannot."""
    spec = plan.spec.model_copy(update=_ALONE | _ONLY_TIMED | ({"targets": [base.target]} if base.target else {}))
    model = _base_model(spec, plan.model, base, reader)
    info = model.info
    if info.opaque or plan.model.info.opaque:
        own = (
            _plan_on(plan.dataset, spec, plan.locate, model, None) if plan.dataset else _plan(spec, plan.locate, model)
        )
        return own, Pairing()
    renamed = {"*": "*"} | {name: its.name for name, its in pairing.paired_inputs(plan, model).inputs.items()}
    known = {*info.inner, *(output.name for output in info.signature.outputs)}
    changes = _GENERATED | {
        "outputs": spec.outputs if known.issuperset(spec.outputs) else [],
        "shapes": pairing.nearest_shapes(plan, model),
        "ranges": {renamed[name]: limits for name, limits in spec.ranges.items() if name in renamed},
    }
    return _plan(spec.model_copy(update=changes), plan.locate, model), pairing.same_inputs(plan, model)


def _base_model(spec: JobSpec, candidate: Model, base: Base, reader: ModelReader) -> Model:
    its_own = {file.filename: file for file in base.attachments}
    spec = spec.model_copy(update={"attachments": [its_own.get(file.filename, file) for file in spec.attachments]})
    if not base.model:
        return reader.read(spec, spec.model, spec.config, spec.external_data)
    # Two sets of weights for one prototxt are the usual case.
    shared = spec.config if formats.format_by_suffix(base.model.filename) is candidate.format else None
    return reader.read(spec, base.model, base.config or shared, base.external_data)


def _listed(shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in shapes.items()}
