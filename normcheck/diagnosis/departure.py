"""Explain where a wrong model departs from a right one, or a target from a trusted runtime, by their inner tensors.

1. Swapped inputs and outputs are tried first.
2. Both sides' inner tensors go to disk. They are paired by their values, in any order of up to five axes. Those that
   are far off are paired by name, by the exporter's module and line, or by their place behind tensors that agree.
3. The fault lies before the first pair that differs while its inputs agree. Its module and line come from the
   original's layer there, or else from the export's metadata.
4. The same values are tried at other sizes: the job's, the export's, and those that nearby constants hold. If the model
   is right at one only, the constant is named that holds that size, its last index or its square root.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, islice, permutations

from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.cause import layers_in_words
from normcheck.diagnosis.counterparts import Counterparts
from normcheck.diagnosis.frozen import Frozen, SizeSearch
from normcheck.diagnosis.incident import Incident, distance
from normcheck.diagnosis.origin import Origin, find_origin
from normcheck.diagnosis.parting import LEAP, Noise, Parting, find_parting
from normcheck.diagnosis.recording import Recording, record
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.trust import FindingError
from normcheck.runtimes.layers import Layer
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import Diagnosis, NodeError, TensorPair
from normcheck.schema.targets import coarsest

_NOISE = {"f32": Noise(3e-7, 1e-4), "tf32": Noise(3e-4, 2e-2), "f16": Noise(3e-4, 2e-2), "bf16": Noise(2e-3, 1e-1)}
_QUANTISED_NOISE = Noise(1e-2, 1e-1)
_MOST_SWAPS = 10


def explain_model(diagnosis: Diagnosis, incident: Incident, wrong: Side, right: Side, budget: Budget) -> None:
    """Say how a model differs from the one that it was made from."""
    ours, theirs, noise = wrong.model.filename, right.model.filename, _noise(incident, wrong, right)
    # What the search for the step has said stands, unless it only named the model.
    before = diagnosis.message if diagnosis.step != ours else ""
    if swapped := next(_swaps(incident, wrong, right, budget), None):
        diagnosis.cause, diagnosis.complete, diagnosis.message = "node", True, f"{ours} has its {swapped} swapped."
        return
    inputs = incident.sample.inputs
    # Noise that is fixed hides its operator behind other nodes, and is of use only if both models draw it.
    wrong = wrong if right.model.info.random_operators else wrong.with_own_noise()
    with record(right, inputs, budget) as their_tensors, record(wrong, inputs, budget) as our_tensors:
        found = _Departure(diagnosis, incident, (wrong, right), (our_tensors, their_tensors), budget)
        where = found.locate(noise, theirs)
        diagnosis.message = f"{before} {ours} {where}".lstrip() if where else diagnosis.message
        with suppress(OutOfTimeError):
            if frozen := SizeSearch(incident, wrong, right, budget, noise.most).find(our_tensors, found.layers):
                diagnosis.message = found.blame_size(frozen, diagnosis.message)
                return
    if not where:
        raise FindingError("unknown", f"No inner tensor shows where it departs from {theirs}.")


def explain_target(diagnosis: Diagnosis, incident: Incident, target: Side, trusted: Side, budget: Budget) -> None:
    """Name the first tensor that a target gets wrong, in a model that cannot be cut."""
    if incident.crashed:
        raise FindingError("unknown", f"{trusted.target} runs the model. A crash is traced to a node only in ONNX.")
    inputs, noise = incident.sample.inputs, _noise(incident, target, trusted)
    with record(trusted, inputs, budget) as their_tensors, record(target, inputs, budget) as our_tensors:
        found = _Departure(diagnosis, incident, (target, trusted), (our_tensors, their_tensors), budget)
        if not (where := found.locate(noise, str(trusted.target))):
            raise FindingError(
                "fusion", f"{target.target} is right once it returns every inner tensor, so it probably fuses wrongly."
            )
        diagnosis.message = f"{target.target} {where}"
        if target.target.precision != "f32" and any(map(our_tensors.overflows, found.layers)):
            diagnosis.cause = "precision"


class _Departure:
    """Two recordings, of which the first is wrong. `layers` are those of it that are blamed."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        incident: Incident,
        sides: tuple[Side, Side],
        recordings: tuple[Recording, Recording],
        budget: Budget,
    ) -> None:
        names = sides[0].plan.reference_names
        self._outputs = [names[name] for name in incident.judged]
        self._diagnosis, self._sides = diagnosis, sides
        self._ours, self._theirs = recordings[0].leading_to(self._outputs), recordings[1]
        self._is_one_file = sides[0].model.hashes == sides[1].model.hashes
        if self._is_one_file:
            self._ours.has_lasting_names = self._theirs.has_lasting_names = True
        self._paired = Counterparts(self._ours, self._theirs, budget.seconds_left, same_file=self._is_one_file)
        self.layers: list[Layer] = []
        self._origin = Origin()

    def locate(self, noise: Noise, against: str) -> str | None:
        """Blame the layers at which the two part, and say so in words that follow the wrong one's name."""
        diagnosis, ours = self._diagnosis, self._ours
        diagnosis.witness, diagnosis.errors_by_node = str(self._sides[1].target), list(self._errors_by_node())
        parting = None if ours.stopped_at else find_parting(ours, self._theirs, self._paired, noise)
        if ours.stopped_at:
            return f"fails at {self._blame([ours.stopped_at])}, on inputs that {against} takes."
        if not parting:
            return self._rearranged(against)
        if overflowing := next(filter(ours.overflows, parting.ours), None):
            where = self._blame([overflowing], parting, against)
            diagnosis.cause = "precision"
            return f"overflows float16 at {where}: a value there is beyond 65,504."
        if parting.leap < LEAP and parting.pair:
            where = self._blame(parting.ours, parting, against)
            diagnosis.cause = "precision"
            return f"drifts from {against} a little at each layer, as rounding does. That first shows at {where}."
        training = [layer for layer in parting.ours if self._is_training(layer)][:1]
        where = self._blame(training or parting.ours, parting, against)
        why = " It is in training mode: call eval() before the export." if training else ""
        if frozen := self._origin.frozen:
            does = "chooses a branch" if frozen == "branch" else "takes a value from a tensor into Python"
            why = f" The original {does} there, and tracing keeps only the one that it saw."
        return f"departs from {against} at {where}{self._first_wrong()}.{why}"

    def blame_size(self, frozen: Frozen, message: str) -> str:
        """The message with what the sizes add to it. A constant that holds the size says all."""
        right, wrong = (
            " and ".join(f"{name} is {size}" for name, size in sizes.items()) for sizes in (frozen.right, frozen.wrong)
        )
        said = f"is right where {right}, and wrong where {wrong}"
        if not (constant := frozen.constant):
            return f"{message} It {said}, as when tracing has frozen a size, or a loop or branch on one."
        if constant.reader not in self.layers:
            self._blame([constant.reader])
        where = self._where([constant.reader])
        self._diagnosis.cause = "node"
        name = self._sides[0].model.filename
        return f"{name} {said}. Tracing froze that size into the constant {constant}, which goes into {where}."

    def _blame(self, layers: list[Layer], parting: Parting | None = None, against: str = "") -> str:
        diagnosis, self.layers = self._diagnosis, layers
        diagnosis.cause, diagnosis.complete = "node", True
        diagnosis.nodes, diagnosis.details = [layer.name for layer in layers], list(map(self._ours.describe, layers))
        self._origin = find_origin(layers, parting, self._ours, self._theirs, self._paired)
        diagnosis.module, diagnosis.source, diagnosis.tensor = self._origin.module, self._origin.source, None
        if parting and self._is_no_pair(parting):
            self._origin = self._origin._replace(theirs=parting.theirs[-1].operator)
        elif parting and (pair := parting.pair):
            l2_rel, problem = (pair.error, None) if math.isfinite(pair.error) else (None, self._problem(*pair[:2]))
            diagnosis.tensor = TensorPair(
                name=pair.ours,
                counterpart=pair.theirs,
                against=against,
                paired_by=pair.by,
                l2_rel=l2_rel,
                problem=problem,
            )
        return self._where(layers)

    def _is_no_pair(self, parting: Parting) -> bool:
        """Whether only their place joins two tensors that differ in size, and that unlike operators make."""
        if not (pair := parting.pair) or pair.by != "place" or not (parting.ours and parting.theirs):
            return False
        got, right = self._ours.values.get(pair.ours), self._theirs.values.get(pair.theirs)
        # Formats spell an operator's name alike at its start: Conv, conv2d, CONV_2D, Convolution.
        are_alike = parting.ours[-1].operator[:4].lower() == parting.theirs[-1].operator[:4].lower()
        return got is not None and right is not None and got.size != right.size and not are_alike

    def _where(self, layers: list[Layer]) -> str:
        module, theirs = self._origin.module, self._origin.theirs
        place = " ".join(
            filter(None, [theirs and f"where the original runs {theirs}", module and f"in module {module!r}"])
        )
        return layers_in_words(layers) + (f", {place}" if place else "")

    def _rearranged(self, against: str) -> str | None:
        """Where all values agree, an output's may still lie in another order or shape."""
        makers = [layer for layer in self._ours.layers if not set(self._outputs).isdisjoint(layer.outputs)]
        if self._is_one_file or not makers or self._sides[0].failure:
            return None
        return f"has the values of {against}, but in another order or shape, after {self._blame(makers[:1])}."

    def _first_wrong(self) -> str:
        if not (tensor := self._diagnosis.tensor):
            return "" if self._origin.theirs else ", which the other has nothing like"
        wrong = f"has {tensor.problem}" if tensor.problem else f"is off by {tensor.l2_rel:.2g} (l2_rel)"
        return f": the inputs there agree, and tensor {tensor.name!r} {wrong}"

    def _is_training(self, layer: Layer) -> bool:
        ours, theirs = (side.model.info.random_operators for side in self._sides)
        drops = "dropout" in layer.operator.lower() and bool(ours) and not theirs
        return drops or bool(self._ours.describe(layer).attributes.get("training_mode"))

    def _problem(self, ours: str, theirs: str) -> str:
        got, right = self._ours.values.get(ours), self._theirs.values.get(theirs)
        if got is None or right is None or got.size == right.size:
            return "NaN or infinity that does not match"
        return f"shape {list(got.shape)}, expected {list(right.shape)}"

    def _errors_by_node(self) -> Iterator[NodeError]:
        for layer in self._ours.layers:
            for pair in filter(None, map(self._paired.pairs.get, layer.outputs[:1])):
                l2_rel, problem = (pair.error, None) if math.isfinite(pair.error) else (None, self._problem(*pair[:2]))
                yield NodeError(node=layer.name, operator=layer.operator, l2_rel=l2_rel, problem=problem)


def _noise(incident: Incident, *sides: Side) -> Noise:
    """How far two right tensors may lie apart. The bar stays well under the error that is to be explained."""
    narrowing = (one.precision for side in sides for one in side.model.info.narrowing.values())
    noise = _NOISE[coarsest(*(side.target.precision for side in sides), *narrowing)]
    if any(side.model.info.steps or _has_quantisers(side) for side in sides):
        noise = _QUANTISED_NOISE
    got = sides[0].outputs or incident.got
    wrong_by = distance(got, {name: incident.expected.output_like(name, got.get(name)) for name in incident.judged})
    return noise._replace(most=min(noise.most, wrong_by / 4) or noise.most)


def _has_quantisers(side: Side) -> bool:
    sketch = side.model.info.sketch
    return bool(sketch and any("uantize" in step.operator for step in sketch.steps()))


def _swaps(incident: Incident, wrong: Side, right: Side, budget: Budget) -> Iterator[str]:
    """Two outputs or inputs with which, in each other's place, the model is right."""
    got, inputs = wrong.outputs or {}, incident.sample.inputs
    names = [name for name in incident.judged if name in got]
    for order in islice(permutations(names), 1, 24):
        if incident.accepts(got | {name: got[other] for name, other in zip(names, order, strict=True)}):
            moved = [wrong.plan.reference_names[one] for one, other in zip(names, order, strict=True) if one != other]
            yield f"outputs {_listed(moved)}"
    alike = (pair for pair in combinations(inputs, 2) if len({(inputs[n].shape, inputs[n].dtype) for n in pair}) == 1)
    for one, other in islice(alike, _MOST_SWAPS):
        with suppress(RunError):
            if incident.accepts(wrong.answer(inputs | {one: inputs[other], other: inputs[one]}, budget)):
                yield f"inputs {_listed(list(wrong.plan.pairing.to_other({one: inputs[one], other: inputs[other]})))}"


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(map(repr, names[:-1]))} and {names[-1]!r}"
