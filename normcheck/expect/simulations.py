"""What a correct target, and a faithful conversion, may do to each output."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from normcheck.formats.narrowing import Narrowing
from normcheck.formats.onnx.simulation import Simulation
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.sandbox import machine
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.targets import Target, coarsest


def is_on_arm(target: Target | None, supervision: Supervision) -> bool:
    """Whether a target's processor is Arm's. One that has its own Python is started to tell."""
    if supervision.on_arm is not None:
        return supervision.on_arm
    if not (target and target.has_own_python):
        return machine.is_arm()
    with Session(target, replace(supervision, reuse=None)).imported() as session:
        return bool(session.processor and session.processor.is_arm)


def allowances(
    plan: Plan, precision: str, target: Target | None, on_arm: Callable[[], bool]
) -> tuple[dict[str, Simulation], dict[str, str]]:
    """For each output, what its floor simulates, and the coarsest precision on the way to it.

    `on_arm` tells of the target's processor. It is asked only for a model in f16, and only once.
    """
    devices = [one for one in (target, plan.reference) if one]
    # A runtime that keeps the model's types is at 16 bits only because the model is, and only where it is.
    keeps_types = target and target.device_type.keeps_types and precision != "tf32"
    device = coarsest("f32" if keeps_types else precision, plan.reference.precision if plan.reference else "f32")
    winograd = max((one.device_type.winograd for one in devices), default=0)
    on_arm = cache(on_arm)
    model, original = plan.model, plan.reference_model
    # Only converters write these formats, so stored outputs may be those of a model with all its weights' bits.
    is_converted = model.format.name in ("circle", "openvino", "tflite")
    stored = {name for sample in plan.samples for name in sample.stored}
    simulations, precisions = {}, {}
    for name, their_name in plan.reference_names.items():
        ours, theirs = _narrowing(model, name), _narrowing(original, their_name)
        # The floor is measured on the original, whose own 16-bit tensors are rounded in any case.
        narrower = ours.computed != theirs.computed or model.info.precision != original.info.precision
        tensors = coarsest(device, ours.computed if narrower else "f32")
        if original.format.is_pytorch:  # it is widened as it runs, and then shows no more which tensors those are
            tensors = coarsest(tensors, theirs.computed)
        weights = coarsest(tensors, ours.stored if ours.stored != theirs.stored else "f32")
        # Processors widen an f16 model to f32 inside, but those of Arm have f16 kernels.
        narrow_sums = "f16" in (tensors, theirs.computed) and ("f16" in (precision, device) or on_arm())
        simulations[name] = Simulation(tensors, weights, narrow_sums, winograd)
        precisions[name] = coarsest(weights, ours.computed, theirs.computed, *{ours.stored} ^ {theirs.stored})
        if is_converted and name in stored:
            precisions[name] = coarsest(precisions[name], ours.stored)
    return simulations, precisions


def _narrowing(model: Model, name: str) -> Narrowing:
    return model.info.narrowing.get(name, Narrowing())
