"""Ask a runtime where the model ran, and find the real arithmetic among the nodes that left the device."""

from collections.abc import Iterator
from contextlib import contextmanager

from normcheck.formats import onnx
from normcheck.formats.onnx.arithmetic import NO_ARITHMETIC, has_unnamed_nodes, light_nodes, name_nodes
from normcheck.formats.onnx.proto import outline
from normcheck.plan import Plan
from normcheck.plan.model import Model, stage, stage_unwritten
from normcheck.records.placement import TargetFacts, fallback_reason
from normcheck.runtimes.base import Observation
from normcheck.sandbox.session import MOST_NAMED_NODES, Session
from normcheck.schema.options import Fallback
from normcheck.schema.targets import Target


@contextmanager
def stage_for(plan: Plan, target: Target) -> Iterator[Model]:
    """Stage the plan's model. Runtimes report nodes by name, so each gets one where it matters which of them left."""
    with stage(plan.model) as model:
        matters = plan.spec.fallback == "shapes" and target.device_type.kind != "cpu" and model.format is onnx.FORMAT
        if not matters or target.device_type.minds_names or not has_unnamed_nodes(outline(model.path)):
            yield model
            return
        with stage_unwritten(model) as named:
            name_nodes(model.path, named.path)
            yield named


def observe_fallback(session: Session, model: Model, allowed: Fallback) -> str | None:
    """Note in the session's environment where the model ran. Gives the reason if that is not as it was asked for."""
    before, seen = session.environment.placement, session.observe()
    if session.environment.placement != before:
        session.environment.fallback_arithmetic = _arithmetic_elsewhere(seen, model)[:MOST_NAMED_NODES]
    return fallback_reason(TargetFacts.of(session.target), session.environment, allowed)


def _arithmetic_elsewhere(seen: Observation, model: Model) -> list[str]:
    """A node counts as arithmetic unless the graph or the runtime's own operator shows that it is none."""
    light = {}
    if seen.elsewhere and model.format is onnx.FORMAT:
        light = light_nodes(outline(model.path), {node for nodes in seen.placement.values() for node in nodes})

    def is_light(node: str) -> bool:
        operator = seen.operators.get(node)
        # A fused node may keep the name of one of its parts, but then has another operator.
        if node in light and operator in (None, light[node]):
            return True
        return operator in NO_ARITHMETIC and not operator.startswith("Scatter")

    return [node for node in seen.elsewhere if not is_light(node)]
