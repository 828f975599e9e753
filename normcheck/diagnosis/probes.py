"""Probes, the experiment that the search repeats: run some nodes on the suspect and all others on a trusted runtime.

A part is judged by what it does to the model's own outputs, under the job's own rule. So a harmless difference
blames nothing, and a tiny error that is magnified later blames the node that made it.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from normcheck.diagnosis.activations import Activations
from normcheck.diagnosis.budget import Budget
from normcheck.diagnosis.incident import Incident, distance
from normcheck.formats import onnx
from normcheck.formats.onnx.cuts import Graph, passing_through
from normcheck.judge.rules import judge_output
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.runtimes.values import identical
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import NodeError
from normcheck.schema.targets import Target
from normcheck.signature import Array, TensorInfo, Tensors
from normcheck.tensors.norms import measure


class Probes:
    """The probes of one incident. `values` has every inner tensor as the trusted runtime computes it."""

    def __init__(
        self, incident: Incident, suspect: Target, trusted: Target, budget: Budget, scratch: tuple[Model, Model]
    ) -> None:
        """Compute every inner tensor. Cuts of the job's model and of the reference's are written over `scratch`."""
        self.incident, self.suspect, self.trusted = incident, suspect, trusted
        self._budget, (self.scratch, self._true_scratch) = budget, scratch
        self.count = 0
        self.graph = self._true_graph = Graph(incident.plan.model.path, incident.wrong)
        if original := incident.plan.original:
            self._true_graph = Graph(original.path, incident.wrong)
        self.values = values = Activations(self.scratch.path.parent, incident.sample.inputs)
        for _ in values.compute(self._true_graph, lambda places, names: self._on_trusted(places, names, values)):
            pass

    def with_roles_swapped(self) -> "Probes":
        return Probes(self.incident, self.trusted, self.suspect, self._budget, (self.scratch, self._true_scratch))

    def damage(self, places: Sequence[int], target: Target | None = None) -> float:
        """How wrong the outputs are with these nodes on the suspect, or on another target; 0 if they pass.

        A part that the suspect refuses, or on which it fails in another way, shows nothing. Another target raises.
        """
        names = self.graph.leaving(places)
        if not names:
            return 0
        self.count += 1
        try:
            outputs = self.run(places, names, target or self.suspect, in_place=target is not None)
        except RunError as error:
            if self.incident.crashed and error.outcome == "crash":
                return math.inf
            if target:
                raise
            return 0
        return 0 if self.incident.crashed else self._effect(places, names, outputs)

    def run(self, places: Sequence[int], names: list[str], target: Target, *, in_place: bool = False) -> Tensors:
        """The named tensors, from these nodes alone on a target."""
        outputs = self._budget.cut(
            self.scratch, target, self.graph.cut(places, names, self.values, typed=True), in_place=in_place
        )
        return self._conformed(outputs, target)

    def _effect(self, places: Sequence[int], names: list[str], outputs: Tensors) -> float:
        changed = {}
        for name in names:
            right = self.values[name]
            if name not in outputs or TensorInfo.of(name, outputs[name]).dtype != TensorInfo.of(name, right).dtype:
                return math.inf
            if not identical(outputs[name], right):
                changed[name] = outputs[name]
        incident, rest = self.incident, self._true_graph.after(places)
        finals = {name: changed[name] for name in incident.wrong if name in changed}
        wanted = [name for name in self._true_graph.made_by(rest) if name in incident.wrong]
        if changed and wanted:
            try:
                finals |= self._on_trusted(rest, wanted, _preferring(changed, self.values))
            except RunError:
                # The rest cannot take what this part made: a wrong shape, or an index out of range.
                broken = any(x.shape != self.values[n].shape or x.dtype.kind != "f" for n, x in changed.items())
                return math.inf if broken else 0
        right_finals = {name: self.values[name] for name in finals}
        return distance(finals, right_finals) if not incident.passes(finals, right_finals) else 0

    def fails_on_anything(self) -> bool:
        """Whether the suspect cannot even copy a tensor. Some node would otherwise be blamed for that."""
        value = np.linspace(-1, 1, 24, dtype=np.float32).reshape(1, 2, 3, 4)
        try:
            got = self._budget.cut(self.scratch, self.suspect, passing_through(value)).get("y")
        except RunError as error:
            return error.outcome == "crash" and self.incident.crashed
        loose, precision = self.suspect.adapter.loose_tensors, self.suspect.precision
        return not judge_output(TensorInfo.of("y", value), "", got, value, {}, precision, loose=loose).passed

    def errors_by_node(self) -> Iterator[NodeError]:
        """How the error builds up with every tensor exposed. That can undo a fusion, and with it the fault."""
        own = Activations(self.scratch.path.parent, self.incident.sample.inputs)

        def on_suspect(places: Sequence[int], names: list[str]) -> Tensors:
            fed = _preferring(own, self.values)
            outputs = self._budget.cut(self.scratch, self.suspect, self.graph.cut(places, names, fed, typed=True))
            return self._conformed(outputs, self.suspect)

        with suppress(RunError):
            for stretch in own.compute(self.graph, on_suspect):
                for place in stretch:
                    for name in (name for name in self.graph.made_by([place])[:1] if name in own):
                        yield _node_error(self.graph, place, own[name], self.values[name])

    def _on_trusted(self, places: Sequence[int], names: list[str], values: Mapping[str, Array]) -> Tensors:
        return self._budget.cut(
            self._true_scratch, self.trusted, self._true_graph.cut(places, names, values).runnable()
        )

    def _conformed(self, outputs: Tensors, target: Target) -> Tensors:
        """Undo a loose runtime's harmless changes of shape and type, where that loses nothing."""
        if not target.adapter.loose_tensors:
            return outputs
        conformed = {}
        for name, got in outputs.items():
            right = self.values[name]
            if got.squeeze().shape == right.squeeze().shape:
                got = got.reshape(right.shape)
            with np.errstate(all="ignore"):
                if right.dtype.kind != "f" and np.array_equal(right.astype(got.dtype), got):
                    got = right
                elif right.dtype.kind == "f" or np.array_equal(got.astype(right.dtype), got):
                    got = got.astype(right.dtype)
            conformed[name] = got
        return conformed


def have_one_graph(plan: Plan, outputs: Sequence[str]) -> bool:
    """Whether the job's model and its original differ only inside their nodes, so that probes can mix them."""
    models = plan.model, plan.reference_model
    if not plan.pairing.is_plain or any(model.format is not onnx.FORMAT for model in models):
        return False
    ours, theirs = (Graph(model.path, outputs) for model in models)
    return len(ours) == len(theirs) and ours.made_by(range(len(ours))) == theirs.made_by(range(len(theirs)))


def _preferring(first: Any, second: Any) -> Mapping[str, Array]:
    """Both mappings as one, in which the first wins. It is only read, so neither need be mutable."""
    return ChainMap(first, second)


def _node_error(graph: Graph, place: int, got: Array, right: Array) -> NodeError:
    error = NodeError(node=graph.name(place), operator=graph.operator(place))
    if got.shape != right.shape:
        error.problem = f"shape {list(got.shape)}, expected {list(right.shape)}"
    elif right.dtype.kind != "U":
        found = measure(got, right)
        error.l2_rel, error.linf = (x if math.isfinite(x) else None for x in (found.l2_rel, found.linf))
        error.problem = "NaN or infinity does not match" if found.nonfinite_mismatches else None
    return error
