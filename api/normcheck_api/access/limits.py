"""What one job may ask of the lab."""

import math
from collections.abc import Iterable, Sequence

from normcheck import datasets, formats
from normcheck.errors import InputError
from normcheck.formats.base import ModelInfo
from normcheck.plan import Plan, make_plan
from normcheck.plan.size import refuse_oversized
from normcheck.schema.spec import Base, JobSpec, Locate
from normcheck.tensors import image
from normcheck.tensors.extent import least_elements, picture_size
from normcheck.tensors.preprocessing import Preprocessing, configured
from normcheck_api.access.authenticator import Caller
from normcheck_api.settings import Settings


def check_targets(targets: Sequence[object], settings: Settings) -> None:
    _hold(len(targets), "the number of targets", settings, "max_targets")


def bound_options(spec: JobSpec, settings: Settings, caller: Caller) -> JobSpec:
    """Refuse a job whose options are over the service's limits. A default that is over them is lowered instead."""
    check_targets(spec.targets, settings)
    lowered: dict[str, float] = {}
    for option in ("timeout", "time", "compare_time", "diagnose_time"):
        seconds = getattr(spec, option)
        if seconds == JobSpec.model_fields[option].default and seconds > settings.max_run_seconds:
            lowered[option] = settings.max_run_seconds
        else:
            _hold(seconds, f"--{option.replace('_', '-')}", settings, "max_run_seconds")
    _hold(spec.time * (1 + len(spec.sweep)), "--time for all shapes of the sweep", settings, "max_run_seconds")
    if spec.memory_mb:
        _hold(spec.memory_mb, "--memory", settings, "max_memory_mb")
    elif "max_memory_mb" in settings.model_fields_set:
        lowered["memory_mb"] = settings.max_memory_mb
    if not caller.may("admin"):
        _hold(spec.priority, "--priority", settings, "max_priority")
    return spec.model_copy(update=lowered) if lowered else spec


def bounded_plan(spec: JobSpec, locate: Locate, settings: Settings) -> Plan:
    """Plan a job, and refuse it if its tensors are over the service's limit.

    `make_plan` reads every tensor, so sizes are held to the limit first as stated, and then as found.
    """

    def hold(what: str, counts: Iterable[int]) -> None:
        _hold(sum(counts), f"the number of elements in {what}", settings, "max_tensor_elements")

    for shapes in (spec.shapes, *spec.sweep):
        hold("the inputs", map(math.prod, shapes.values()))
    hold("the tensor files", (least_elements(file, locate(file)) for file in (*spec.inputs, *spec.expected)))
    model = _model(spec, spec, locate)
    for stated in (model, _model(spec.base, spec, locate)) if spec.base and spec.base.model else (model,):
        hold("the model's inputs", (_fixed(info.shape) for info in stated.signature.inputs))
        hold("the model's outputs", (_fixed(info.shape) for info in stated.signature.outputs))
    pictures = (picture_size(locate(file)) for file in spec.inputs if file.suffix in image.SUFFIXES)
    steps = configured(spec, locate).fitted(spec.image, None) if spec.inputs else Preprocessing()
    hold("the pictures as inputs", (_as_input(spec, model, steps, sides) for sides in pictures))

    # Planning reads a data set's index, its labels and its first batch, and each is measured before it is unpacked.
    with datasets.held_to(lambda what, amount: _hold(amount, what, settings, "max_tensor_elements")):
        plan = make_plan(spec, locate)
    hold("the tensor files", [plan.elements_read])
    for each in filter(None, (plan, plan.base, *plan.sweep)):
        hold("the inputs", map(math.prod, each.shapes.values()))
    if spec.memory_mb:
        refuse_oversized(plan, spec.memory_mb)
    if language := plan.language:
        hold("the prompts", (len(prompt.tokens) for prompt in language.prompts))
        # The reference's wait on a worker's disk.
        hold("the logits of all steps", [len(language.prompts) * language.steps * (language.vocabulary.size or 1)])
        hold(
            "the cache",
            (math.prod(one.shape) for part in plan.model.parts if part.wiring for one in part.wiring.carried),
        )
    return plan


def _model(side: JobSpec | Base, spec: JobSpec, locate: Locate) -> ModelInfo:
    assert side.model
    config = locate(side.config) if side.config else None
    targets = [side.target] if isinstance(side, Base) and side.target else spec.targets
    return formats.read_model(side.model.filename, locate(side.model), config, targets)[1].with_open_shapes()


def _fixed(shape: Sequence[object] | None) -> int:
    return math.prod(size for size in shape or () if isinstance(size, int))


def _as_input(spec: JobSpec, model: ModelInfo, steps: Preprocessing, sides: tuple[int, int]) -> int:
    """Estimate the most elements that a picture can become: it is resized, and repeated along a fixed batch."""
    most = 0
    if all(sides) and (steps.size or steps.shorter or steps.longer or steps.crop):
        most, sides = 3 * math.prod(steps.resized(sides)), steps.crop or steps.resized(sides)
    for info in model.signature.inputs:
        default = model.default_shapes.get(info.name)
        shape = spec.shapes.get(info.name) or (default and (None, *default[1:])) or info.shape or (None,) * 4
        if spec.image.size:
            most = max(most, _fixed(shape[:-3]) * 3 * math.prod(spec.image.size))
        else:
            open_axes = sum(not isinstance(size, int) for size in shape[-3:])
            most = max(most, _fixed(shape) * math.prod(sorted(sides, reverse=True)[:open_axes]))
    return most


def _hold(amount: float, what: str, settings: Settings, limit: str) -> None:
    most = getattr(settings, limit)
    if amount > most:
        shown = f"{amount:,.12g}" if amount < 1e12 else "over a trillion"
        raise InputError(f"{what} is {shown}, and this service's limit is {most:,.12g} (NORMCHECK_{limit.upper()}).")
