"""Which layers hurt a quantised or 16-bit model, and how much it helps to keep them in float."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from normcheck.diagnosis import trust
from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.growth import rank_by_growth
from normcheck.diagnosis.incident import Incident
from normcheck.diagnosis.ranking import Ranker, Ranking, error_between, rows_in
from normcheck.diagnosis.remedy import Score, attempts, find_remedy
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.subject import Coarseness, Subject
from normcheck.diagnosis.trust import FindingError
from normcheck.formats import onnx
from normcheck.formats.onnx.mixing import input_ranges, write_mix
from normcheck.formats.onnx.rounded_layers import RoundedLayers, UnmixableError
from normcheck.formats.origins import module_of
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.plan.samples import Sample
from normcheck.sandbox.meter import diagnosing
from normcheck.sandbox.supervision import ReusedChildren, RunError, Supervision
from normcheck.schema.results import Diagnosis, LayerError, MetricResult, Remedy
from normcheck.schema.targets import Target
from normcheck.signature import Tensors

# The runs that a search for the remedy should have time for, with room for the reference's and for decoding.
_RUNS = 8
_FEWEST_SAMPLES = 16
_MOST_LISTED = 200
# Weights in 16 bits give no layer a larger error.
_MOST_IN_16_BITS = 2e-2
# A tensor of a quantised model that is off by less shows no fault.
_QUANTISED_NOISE = 0.1
# Calibration by percentile or entropy clips a smaller share of an input on purpose.
_MOST_CLIPPED = 0.05


class _Scorer(Protocol):
    """Runs variants of the job's model, all on the same samples."""

    name: str
    samples: int
    allowed: float

    def begin(self, model: Model | None, target: Target, affordable: int) -> Score:
        """Choose about that many samples, and score a model on them. None is the job's own, on its target."""

    def score(self, model: Model, target: Target) -> Score: ...

    def change(self, before: float, after: float) -> str: ...


def explain_drop(
    plan: Plan,
    target: Target,
    metric: MetricResult,
    inputs: Sequence[Tensors],
    score: Callable[[Model, Target, int], MetricResult],
    supervision: Supervision,
) -> Diagnosis:
    """Diagnose a metric that has dropped. `inputs` are some batches of its data set.

    `score` runs a variant of the job's model on a seeded sample of some size. Only a cancellation raises.
    """
    diagnosis = Diagnosis(cause="unknown", message="")
    with ReusedChildren() as reuse:
        budget = Budget(plan, target, replace(supervision, reuse=reuse))
        try:
            with diagnosing(plan.spec.diagnose_time):
                subject = Subject.of(plan, target)
                case = _Case(diagnosis, subject, budget, _ByMetric(plan.model, metric, score))
                if not case.explain_by_trials(inputs, _in_pieces(plan.model, inputs)):
                    case.explain_by_growth(inputs[0])
        except Exception as error:  # an odd graph must not cost the run its verdict
            diagnosis.message = diagnosis.message or _as_message(error)
        diagnosis.seconds = round(budget.elapsed, 2)
    if supervision.cancel.is_set():
        raise RunError("cancelled", "The run was cancelled.")
    return diagnosis


def explain_mismatch(
    diagnosis: Diagnosis, incident: Incident, sides: tuple[Side, Side], budget: Budget, find_fault: Callable[[], None]
) -> None:
    """Say why a wrong model differs from a right one: by its rounding, or else by the fault that `find_fault` finds."""
    wrong, right = sides
    coarseness = Coarseness.of(wrong.model)
    if wrong.failure or incident.crashed or coarseness <= Coarseness.of(right.model):
        find_fault()
        return
    subject = Subject(replace(wrong, target=incident.target) if wrong.is_candidate else wrong, right, coarseness)
    ranked = Diagnosis(cause="unknown", message="")
    case = _Case(ranked, subject, budget, _ByError(incident, budget))
    inputs = [incident.sample.inputs, *(one.inputs for one in _other_samples(incident))]
    failure = None
    # A quantised model fails by its rounding as a rule, and one in 16 bits by a fault. Where the ranking cannot be
    # made, the search for a fault gives its own account.
    if coarseness is Coarseness.QUANTISED:
        with suppress(Exception):
            if not case.explain_by_trials(inputs, inputs):
                with budget.leaving(0.6):
                    case.explain_by_growth(inputs[0])
    if not ranked.probes:
        try:
            find_fault()
        except FindingError as error:
            failure = error
    if coarseness is Coarseness.SIXTEEN_BITS:
        with suppress(Exception):
            case.explain_by_trials(inputs, inputs)
    if ranked.layers:
        _merge(diagnosis, ranked)
    elif failure:
        raise failure


def _other_samples(incident: Incident) -> list[Sample]:
    """The job's own input sets. Derived ones may lie far outside what the model was calibrated for."""
    return [one for one in incident.plan.samples if one.label != incident.sample.label and not one.derived]


def _merge(diagnosis: Diagnosis, ranked: Diagnosis) -> None:
    """Add a ranking to a diagnosis. A node at which an error leaps, or a value overflows, stays the one to blame."""
    diagnosis.layers, diagnosis.remedy = ranked.layers, ranked.remedy
    # Trials show that rounding is the cause, which a comparison of inner tensors cannot.
    is_slight = diagnosis.tensor and (diagnosis.tensor.l2_rel or 1) < min(ranked.layers[0].l2_rel / 2, _QUANTISED_NOISE)
    if diagnosis.cause == "node" and not (ranked.probes or is_slight):
        return
    if diagnosis.cause == "precision" and diagnosis.nodes and ranked.probes:
        diagnosis.message += f" {ranked.message}"
        return
    for name in ("cause", "message", "nodes", "details", "tensor", "module", "source", "complete", "witness", "probes"):
        setattr(diagnosis, name, getattr(ranked, name))


@dataclass(frozen=True)
class _Case:
    """One subject's diagnosis. Each finding is written at once, for when the time ends."""

    diagnosis: Diagnosis
    subject: Subject
    budget: Budget
    scorer: _Scorer

    def explain_by_trials(self, batches: Sequence[Tensors], pieces: Sequence[Tensors]) -> bool:
        """Rank the layers and try the advice. False if the subject's layers cannot be run one by one."""
        subject, target = self.subject, self.budget.suspect
        self.diagnosis.step = str(target) if subject.simulated else subject.rounded.model.filename
        plain = next(iter(trust.plain_runtimes(subject.exact.model)), None)
        if not (subject.can_be_mixed and plain):
            return False
        with suppress(UnmixableError), subject.layers(plain) as (layers, scratch):
            ranker = Ranker(subject, layers, scratch, plain, self.budget)
            try:
                ranker.rank(batches, pieces)
            except RunError:
                # Tensors of the same name may be unrelated in two exports, and then the mix does not load.
                return False
            except OutOfTimeError:
                if not ranker.found.layers:
                    raise
            if not ranker.found.layers:
                return False
            self._report(ranker.found, layers, plain)
            self.diagnosis.message += _outside_calibration(layers, subject.rounded.plan.to_reference(batches[0]))
            self._remedy(ranker.found, layers, scratch, plain)
            return True
        return False

    def explain_by_growth(self, inputs: Tensors) -> None:
        subject, diagnosis = self.subject, self.diagnosis
        ours, theirs = subject.rounded.model.filename, subject.exact.model.filename
        layers = [layer for layer in rank_by_growth(subject, inputs, self.budget) if layer.l2_rel]
        if not layers:
            raise FindingError("unknown", f"No inner tensor of {ours} has a counterpart in {theirs} that differs.")
        is_stored = subject.coarseness is Coarseness.SIXTEEN_BITS and not subject.simulated
        if is_stored and layers[0].l2_rel > _MOST_IN_16_BITS:
            raise FindingError(
                "unknown", f"{ours} departs from {theirs} by more than rounding to 16 bits does, at {layers[0].node!r}."
            )
        diagnosis.cause, diagnosis.layers, diagnosis.nodes = "precision", layers[:_MOST_LISTED], [layers[0].node]
        diagnosis.witness = str(subject.exact.target)
        diagnosis.message = (
            f"The error grows most at {_described(layers[0])}. That is from inner tensors, with errors at each layer's "
            "own output. Keeping it in float was not run, and a bug there would look the same: both need two ONNX "
            "models that share their tensors' names."
        )

    def _report(self, found: Ranking, layers: RoundedLayers, plain: Target) -> None:
        diagnosis, worst = self.diagnosis, found.layers[0]
        diagnosis.cause, diagnosis.layers, diagnosis.nodes = "precision", found.layers[:_MOST_LISTED], [worst.node]
        diagnosis.witness, diagnosis.probes, diagnosis.complete = str(plain), found.trials, not found.untried
        node = next((node for node in layers.blocks.theirs.nodes if node.name == worst.node), None)
        diagnosis.module = module_of(worst.node, {pair.key: pair.value for pair in node.metadata_props} if node else {})
        untried = f" The time ran out before {found.untried} less noisy layers were tried." * bool(found.untried)
        diagnosis.message = f"Rounding hurts most at {_described(worst)}.{untried}"
        if found.is_inflated:
            diagnosis.message += (
                " The two models seem to scale their inner tensors differently, which inflates the layers' errors: "
                "give the very model that was converted as --reference-model."
            )

    def _remedy(self, found: Ranking, layers: RoundedLayers, scratch: Model, plain: Target) -> None:
        diagnosis, subject, scorer = self.diagnosis, self.subject, self.scorer
        # A target with a precision of its own would round the layers that are meant to stay in float.
        target = plain if subject.simulated else self.budget.suspect
        if not (subject.rounded.plan.pairing.is_plain and onnx.FORMAT.name in target.adapter.formats):
            diagnosis.message += f" Keeping it in float was not run, since {target} cannot take that model's place."
            return

        def variant(names: Sequence[str]) -> Model:
            write_mix(layers, layers.excluding(names), scratch.path)
            change = f"at {subject.simulated}, with {list(names)} in float"
            return replace(scratch, hashes=(*scratch.hashes, *subject.exact.model.hashes, change))

        best, why = None, "the time ran out. See --diagnose-time"
        try:
            affordable = int(self.budget.seconds_left() / _RUNS / max(found.seconds, 1e-6))
            is_own = subject.rounded.is_candidate and not subject.simulated
            before = scorer.begin(None if is_own else variant(()), target, max(affordable, _FEWEST_SAMPLES))
            if before.is_enough or not (ladder := attempts(found.sources)):
                why = f"on {target}, the {scorer.samples:,} samples that were tried do not show the drop"
            else:
                best = find_remedy(
                    ladder, before.drop, scorer.allowed, lambda names: scorer.score(variant(names), target), self.budget
                )
        except OutOfTimeError:
            pass
        except RunError as error:
            why = error.message.rstrip(".")
        if not best:
            diagnosis.message += f" Keeping it in float is unconfirmed: {why}."
            return
        names, after = best
        diagnosis.nodes = names
        diagnosis.remedy = Remedy(
            nodes_to_exclude=names,
            metric=scorer.name,
            drop_before=before.drop,
            drop_after=after.drop,
            samples=scorer.samples,
            enough=after.is_enough,
        )
        diagnosis.message += f" {self._advice(diagnosis.remedy, layers)}"

    def _advice(self, remedy: Remedy, layers: RoundedLayers) -> str:
        names, subject = remedy.nodes_to_exclude, self.subject
        these = "this layer" if len(names) == 1 else f"these {len(names)} layers"
        keeping = f"In a simulation of {subject.simulated}, keeping" if subject.simulated else "Keeping"
        change = self.scorer.change(remedy.drop_before, remedy.drop_after)
        short = "" if remedy.enough else ", which is not enough"
        said = f"{keeping} {these} in float brings {change}{short}: {subject.option}={names!r}."
        if any(not node.name and not {*node.output}.isdisjoint(names) for node in layers.blocks.theirs.nodes):
            said += " Nodes with no name go by their first output here: name them so before you convert."
        return said


class _ByMetric:
    """Scores by the job's metric, on all of its data set or on a sample."""

    def __init__(self, own: Model, metric: MetricResult, score: Callable[[Model, Target, int], MetricResult]) -> None:
        self._own, self._metric, self._score = own, metric, score
        self.name, self.samples, self.allowed = metric.name, metric.samples, metric.max_drop or 0
        # The size to ask for. A sample that cannot be read is drawn, but may not be counted.
        self._size = 2**31

    def begin(self, model: Model | None, target: Target, affordable: int) -> Score:
        if affordable < self._metric.samples:
            self._size = affordable
        elif model is None:
            return self._taken(self._metric)
        return self.score(model or self._own, target)

    def score(self, model: Model, target: Target) -> Score:
        return self._taken(self._score(model, target, self._size))

    def _taken(self, result: MetricResult) -> Score:
        if result.drop is None:
            raise RunError("error", result.message or "the metric has no value for that model")
        self.samples = result.samples
        return Score(result.drop, result.drop <= (result.max_drop or 0))

    def change(self, before: float, after: float) -> str:
        some = f" on {self.samples:,} samples" if self.samples < self._metric.samples else ""
        if self._metric.bounded:
            return f"the drop from {_figure(100 * before)} to {_figure(100 * after)} points{some}"
        return f"the drop of {self.name} from {_figure(before)} to {_figure(after)}{some}"


class _ByError:
    """Scores by the job's rule, on the input sets that failed it."""

    name, allowed = "l2_rel", 0.0

    def __init__(self, incident: Incident, budget: Budget) -> None:
        pairs = zip(incident.plan.samples, incident.rule.expectation.samples, strict=True)
        self._budget, self._own = budget, incident.plan.model
        labels = incident.failed.intersection(one.label for one in _other_samples(incident))
        self._sets = [incident, *(replace(incident, sample=s, expected=e) for s, e in pairs if s.label in labels)]
        self.samples = len(self._sets)

    def begin(self, model: Model | None, target: Target, affordable: int) -> Score:
        self._sets = self._sets[: max(affordable // rows_in(self._sets[0].sample.inputs), 1)]
        self.samples = len(self._sets)
        return self.score(model or self._own, target)._replace(is_enough=False)

    def score(self, model: Model, target: Target) -> Score:
        answers = [one.rerun(model, target, self._budget)[0] for one in self._sets]
        pairs = list(zip(self._sets, answers, strict=True))
        rights = [one.expected_like(answer) for one, answer in pairs]
        return Score(error_between(answers, rights), all(one.accepts(answer) for one, answer in pairs))

    def change(self, before: float, after: float) -> str:
        return f"l2_rel from {before:.2g} to {after:.2g}"


def _in_pieces(model: Model, batches: Sequence[Tensors]) -> list[Tensors]:
    """The batches with the first in single samples if the model takes those, since a slow one can afford few."""
    first, rows = batches[0], rows_in(batches[0])
    is_open = all(info.shape and not isinstance(info.shape[0], int) for info in model.info.signature.inputs)
    if not is_open or any(len(value) != rows for value in first.values()):
        return list(batches)
    return [*({name: value[row : row + 1] for name, value in first.items()} for row in range(rows)), *batches[1:]]


def _outside_calibration(layers: RoundedLayers, inputs: Tensors) -> str:
    """What to say if the inputs are not what the model was calibrated for, which makes every layer look bad."""
    for name, (low, high) in input_ranges(layers).items():
        values = inputs[name]
        if values.size and (share := np.mean((values < low) | (values > high))) > _MOST_CLIPPED:
            return (
                f" But {share:.0%} of input {name!r}, which runs from {values.min():.3g} to {values.max():.3g}, lies "
                f"outside the {round(low, 2) + 0:g} to {round(high, 2):g} that it was calibrated for. "
                "First check the preprocessing, and the calibration's."
            )
    return ""


def _described(layer: LayerError) -> str:
    facts = [layer.operator]
    facts += [f"{layer.snr_db:.0f} dB of signal to noise"] if layer.snr_db is not None else []
    facts += (
        [f"{_figure(100 * layer.clipped)}% of its values clipped"]
        if (layer.clipped or 0) >= 1e-4 and layer.clipped
        else []
    )
    return f"{layer.node!r} ({', '.join(facts)})"


def _figure(value: float) -> str:
    return f"{value:.1g}" if 1e-3 <= abs(value) < 0.1 else f"{round(value, 1) + 0:.1f}"


def _as_message(error: Exception) -> str:
    if isinstance(error, FindingError):
        return error.message
    if isinstance(error, OutOfTimeError):
        return "The time ran out before any layer was ranked. See --diagnose-time."
    return f"The layers could not be ranked: {error.message if isinstance(error, RunError) else repr(error)}"
