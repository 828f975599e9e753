"""What a correct target, and a faithful conversion, may do to each output."""

import platform

from normcheck.formats.narrowing import Narrowing
from normcheck.formats.onnx.simulation import Simulation
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.schema.targets import Target, coarsest


def allowances(plan: Plan, precision: str, target: Target | None) -> tuple[dict[str, Simulation], dict[str, str]]:
    """For each output, what its floor simulates, and the coarsest precision on the way to it."""
    devices = [one for one in (target, plan.reference) if one]
    # A runtime that keeps the model's types is at 16 bits only because the model is, and only where it is.
    keeps_types = target and target.device_type.keeps_types and precision != "tf32"
    device = coarsest("f32" if keeps_types else precision, plan.reference.precision if plan.reference else "f32")
    winograd = max((one.device_type.winograd for one in devices), default=0)
    # Processors widen an f16 model to f32 inside, but those of Arm have f16 kernels.
    narrow_sums = "f16" in (precision, device) or platform.machine().lower() in ("aarch64", "arm64")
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
        simulations[name] = Simulation(tensors, weights, narrow_sums and "f16" in (tensors, theirs.computed), winograd)
        precisions[name] = coarsest(weights, ours.computed, theirs.computed, *{ours.stored} ^ {theirs.stored})
        if is_converted and name in stored:
            precisions[name] = coarsest(precisions[name], ours.stored)
    return simulations, precisions


def _narrowing(model: Model, name: str) -> Narrowing:
    return model.info.narrowing.get(name, Narrowing())
