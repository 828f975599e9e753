"""The model whose layers are ranked, and the float model that it is held against."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

from onnx import TensorProto

from normcheck.diagnosis import trust
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.steps import conversions_of
from normcheck.diagnosis.trust import FindingError
from normcheck.expect.outlined import outlined
from normcheck.formats import onnx, openvino_ir
from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.formats.onnx.proto import inlined, outline, parts
from normcheck.formats.onnx.rounded_layers import QUANTISED_OPERATOR, RoundedLayers, layers_between
from normcheck.formats.onnx.wiring import with_inner
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.plan.pairs import Counterpart
from normcheck.schema.targets import Target

# A quantiser, or a matrix of weights in 8 bits or fewer.
_QUANTISED_IR = re.compile(rb'type="Fake(Quantize|Convert)"|element_type="([iu][48]|nf4|f8\w+)" shape="\d+, ?\d+')


class Coarseness(IntEnum):
    FLOAT = 0
    SIXTEEN_BITS = 1
    QUANTISED = 2

    @classmethod
    def of(cls, model: Model) -> "Coarseness":
        is_quantised = bool(model.info.steps)
        if model.format is onnx.FORMAT:
            nodes = with_inner(inlined(outline(model.path)).graph.node)
            is_quantised = any(QUANTISED_OPERATOR.search(node.op_type) for node in nodes)
        elif model.format is openvino_ir.FORMAT:
            is_quantised = bool(_QUANTISED_IR.search(model.path.read_bytes()))
        return cls.QUANTISED if is_quantised else cls.SIXTEEN_BITS if model.info.narrowing else cls.FLOAT


@dataclass(frozen=True)
class Subject:
    rounded: Side
    exact: Side
    coarseness: Coarseness
    # The target's precision, if that is what rounds. Both sides then have the same model.
    simulated: str | None = None

    @classmethod
    def of(cls, plan: Plan, target: Target) -> "Subject":
        """The step of a job that rounds most coarsely. Raises `FindingError` if none does."""
        plans = [plan, *(one for _, one in conversions_of(plan) if isinstance(one, Plan))] if plan.original else [plan]
        sides = [Side(one, _runtime_for(one, plan, target)) for one in plans]
        levels = [Coarseness.of(side.model) for side in sides]
        steps = [
            cls(rounded, exact, level)
            for (exact, before), (rounded, level) in pairwise(zip(sides, levels, strict=True))
            if level > before
        ]
        if steps and (steps[-1].coarseness is Coarseness.QUANTISED or steps[-1].can_be_mixed):
            return steps[-1]
        if target.precision in NARROW_TYPES.values() and levels[-1] < Coarseness.QUANTISED:
            exact = replace(sides[-1], target=next(iter(trust.plain_runtimes(plan.model)), target))
            return cls(sides[-1], exact, Coarseness.SIXTEEN_BITS, target.precision)
        if steps:
            return steps[-1]
        ours, theirs = plan.model.filename, plan.reference_model.filename
        if levels[-1]:
            raise FindingError(
                "unknown",
                f"No layer is blamed, since {ours} is rounded no more coarsely than {theirs}. "
                "To rank its layers, give its float model as --reference-model.",
            )
        raise FindingError(
            "unknown", f"{ours} is neither quantised nor in 16 bits, so rounding is not why it differs from {theirs}."
        )

    @property
    def can_be_mixed(self) -> bool:
        return self.rounded.model.format is self.exact.model.format is onnx.FORMAT

    @property
    def option(self) -> str:
        """The argument by which ONNX Runtime's tools are told to leave nodes in float."""
        return "nodes_to_exclude" if self.coarseness is Coarseness.QUANTISED else "node_block_list"

    @contextmanager
    def layers(self, reader: Target) -> Iterator[tuple[RoundedLayers, Model]]:
        """Its layers, and a model at whose path a mix of them can be written. The weights of both lie beside that."""
        with outlined(self.rounded.model, reader) as (scratch, ours), outlined(self.exact.model, reader) as original:
            folder, (staged, theirs) = scratch.path.parent, original
            # Both may have a file of the same name.
            inside = staged.path.parent.name
            moved = {f"{inside}/{location}": folder / inside / location for location in staged.external_data}
            for location, path in zip(staged.external_data, moved.values(), strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                (staged.path.parent / location).rename(path)
            for part in (part for part in parts(theirs) if isinstance(part, TensorProto)):
                for entry in (entry for entry in part.external_data if entry.key == "location"):
                    entry.value = f"{inside}/{entry.value}"
            layers = layers_between(ours, theirs, folder, dict(self._ends()), self.simulated)
            yield layers, replace(scratch, external_data=scratch.external_data | moved)

    def _ends(self) -> Iterator[tuple[str, str]]:
        """Both models' names for each input and output that has the same layout in both."""
        plans = self.rounded.plan, self.exact.plan
        for name in plans[0].model.info.input_names:
            ours, theirs = (plan.pairing.inputs.get(name, Counterpart(name)) for plan in plans)
            yield from [(ours.name, theirs.name)] * (ours.axes == theirs.axes)
        for name in plans[0].model.outputs:
            ours, theirs = (plan.pairing.outputs.get(name, Counterpart(name)) for plan in plans)
            yield from [(plans[0].reference_names[name], plans[1].reference_names[name])] * (ours.axes == theirs.axes)


def _runtime_for(its: Plan, plan: Plan, target: Target) -> Target:
    if its.original is None:
        return target
    if its is plan and plan.reference:
        return plan.reference
    return next(iter(trust.plain_runtimes(its.reference_model)), target)
