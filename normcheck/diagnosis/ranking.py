"""Rank the layers of an ONNX model by the error that each adds when it alone is rounded."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile

import numpy as np

from normcheck.diagnosis.budget import Budget, OutOfTimeError
from normcheck.diagnosis.incident import distance
from normcheck.diagnosis.side import Side
from normcheck.diagnosis.subject import Coarseness, Subject
from normcheck.diagnosis.trust import FindingError
from normcheck.errors import quoted
from normcheck.formats.onnx.mixing import Reading, write_gauged, write_switched
from normcheck.formats.onnx.rounded_layers import Choice, RoundedLayer, RoundedLayers
from normcheck.plan.model import Model
from normcheck.sandbox.supervision import RunError
from normcheck.schema.results import LayerError
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo, Tensors

# Of the time that is left: for each step that runs a model on a few batches, for a trial of every layer, and for a
# closer look at the worst. The rest is for the remedy.
_GLANCE, _SCREENING, _CLOSER = 0.02, 0.15, 0.1
# A model that is slow even on one sample may use more, but not the last share of that time.
_KEPT = 0.4
_MOST_GLANCED, _LOOKED_AT = 16, 6
# Rounding explains an error if it gives this share of it, and leaves less than this share when it is off.
_EXPLAINED = 0.5
# A device also sums in 16 bits, which a processor's simulation of it does not.
_EXPLAINED_IN_16_BITS = 0.1
# Rounding some layers does not do this many times the harm of rounding all.
_INFLATED = 3
_REQUANTISED = ("Conv", "ConvTranspose", "Gemm")


class _RescaledError(Exception):
    """A mix is worse than either model, so one layer's change is undone by the next, as after an equalisation."""


@dataclass(frozen=True)
class Source:
    """One source of error, and the nodes that must stay in float for it to go."""

    error: float
    names: tuple[str, ...]
    # Some of them, which may be enough.
    fewer: tuple[str, ...] = ()


@dataclass
class Ranking:
    """The best finding so far, which is there when the time ends."""

    layers: list[LayerError] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    untried: int = 0
    trials: int = 0
    # Of one sample on the target.
    seconds: float = 0
    # The error with all layers rounded.
    together: float = 0

    @property
    def is_inflated(self) -> bool:
        return bool(self.together) and self.layers[0].l2_rel > max(_INFLATED * self.together, 1)


def error_between(answers: Iterable[Tensors], rights: Iterable[Tensors]) -> float:
    """The l2_rel of the worst output, as a root mean square of calls. NaN, infinity or a wrong shape count as 1."""
    found = [
        [distance(answer, {name: value}) for name, value in right.items()]
        for answer, right in zip(answers, rights, strict=False)
    ]
    return float(np.sqrt(np.mean(np.nan_to_num(found, posinf=1) ** 2, axis=0)).max())


def rows_in(inputs: Tensors) -> int:
    return min((len(value) for value in inputs.values() if value.ndim), default=1) or 1


class Ranker:
    """Runs mixes of a subject's two models on a plain runtime. They are written over the scratch model."""

    def __init__(self, subject: Subject, layers: RoundedLayers, scratch: Model, plain: Target, budget: Budget) -> None:
        self._subject, self._layers, self._plain, self._budget = subject, layers, plain, budget
        self._scratch = replace(scratch, as_truth=True)
        self.found = Ranking()

    def rank(self, batches: Sequence[Tensors], pieces: Sequence[Tensors]) -> None:
        """Fill `found`, or raise `FindingError` if rounding is not what sets the two models apart.

        `pieces` has the samples of `batches`, the first of them in smaller calls.
        """
        try:
            self._rank(batches, pieces)
        except _RescaledError:
            self._layers.admit_changed()
            self._rank(batches, pieces)

    def _rank(self, batches: Sequence[Tensors], pieces: Sequence[Tensors]) -> None:
        subject, layers = self._subject, self._layers
        rights, _ = self._answers(subject.exact, batches)
        answers, self.found.seconds = self._answers(subject.rounded, batches[: len(rights)])
        feeds = [subject.rounded.plan.to_reference(inputs) for inputs in pieces]
        readings = self._readings(feeds) if layers.layers else {}
        watched, inner = self._watched()
        switches = write_switched(layers, self._scratch.path, inner)
        model = replace(self._scratch, outputs=self._scratch.outputs | {name: TensorInfo(name) for name in inner})
        with self._budget.loaded(model, self._plain, feeds[0] | switches(Choice())) as call:

            def run(choice: Choice, inputs: Tensors) -> Tensors:
                return call(inputs | switches(layers.only(choice)))

            self._check_that_rounding_explains(run, batches[: len(answers)], answers, rights)
            trials = _Trials(lambda choice, inputs: _unpadded(run(choice, inputs), watched, inputs))
            trials.prepare(feeds, self._budget.seconds_left() * _CLOSER / _LOOKED_AT)
            self._try_each(trials, readings)

    def _answers(self, side: Side, batches: Sequence[Tensors]) -> tuple[list[Tensors], float]:
        """A side's answers to the first few batches, and its seconds for one sample."""
        feeds, answers, costs = [side.plan.to_reference(inputs) for inputs in batches[:_MOST_GLANCED]], [], []
        with self._budget.loaded(side.as_run_by(self._budget), side.target, feeds[0]) as call:
            deadline = time.monotonic() + self._budget.seconds_left() * _GLANCE
            # A runtime that compiles for the first shapes may refuse others.
            for inputs in takewhile(lambda one: _shapes(one) == _shapes(feeds[0]), feeds):
                started = time.monotonic()
                answers.append(side.plan.from_reference(call(inputs)))
                costs.append((time.monotonic() - started) / rows_in(inputs))
                if time.monotonic() > deadline:
                    break
        return answers, float(np.median(costs))

    def _readings(self, feeds: Sequence[Tensors]) -> dict[str, Reading]:
        """What each layer does to its own result. The ranking stands without that."""
        name, read = write_gauged(self._layers, self._scratch.path)
        model, found = replace(self._scratch, outputs={name: TensorInfo(name)}), []
        with suppress(RunError), self._budget.loaded(model, self._plain, feeds[0]) as call:
            deadline = time.monotonic() + self._budget.seconds_left() * 2 * _GLANCE
            for inputs in feeds:
                found.append(read(call(inputs)[name]))
                if time.monotonic() > deadline:
                    break
        means = np.average(found, axis=0, weights=[rows_in(one) for one in feeds[: len(found)]]) if found else ()
        return {layer.name: Reading(*mean) for layer, mean in zip(self._layers.layers, means, strict=False)}

    def _watched(self) -> tuple[set[str], list[str]]:
        """The tensors at which errors are measured, and those of them that are no outputs.

        The rows of a detector's output come and go with the least change, so it is watched before it picks them.
        """
        blocks, model = self._layers.blocks, self._subject.rounded.model
        counted = model.info.sized_by_values
        picking, sources = set(counted), set[str]()
        for name, block in reversed(blocks.all.items()):
            for source in (tap.block for tap in block.ours.taps.values() if name in picking):
                dtype = blocks.all[source].dtype or "float"
                picking.update([source] if dtype == "bool" else ())
                sources.update([source] if "float" in dtype and source not in counted else ())
        outputs = {name for name in model.outputs if name not in counted}
        sources = sources - {*blocks.ours.inputs} if len(outputs) < len(model.outputs) else set()
        inner = sorted(sources.difference(blocks.ours.outputs))
        return {*outputs, *inner} or {*model.outputs}, inner

    def _check_that_rounding_explains(
        self,
        run: Callable[[Choice, Tensors], Tensors],
        batches: Sequence[Tensors],
        answers: Sequence[Tensors],
        rights: Sequence[Tensors],
    ) -> None:
        subject, layers, plan = self._subject, self._layers, self._subject.rounded.plan
        ours, theirs, real = (
            subject.rounded.model.filename,
            subject.exact.model.filename,
            error_between(answers, rights),
        )
        in_float, rounded = (
            error_between((plan.from_reference(run(choice, plan.to_reference(one))) for one in batches), rights)
            for choice in (Choice(), layers.excluding(()))
        )
        self.found.together = rounded
        if in_float > _INFLATED * real and any(layers.blocks.all[name].theirs for name in layers.changed):
            raise _RescaledError
        if in_float > _EXPLAINED * max(real, rounded):
            names = [layers.names[block][0] for block in layers.changed]
            why = f"It differs by more than rounding at {quoted(names)}" if names else "Its float nodes differ"
            raise FindingError(
                "unknown",
                f"Rounding does not explain it: with its rounded layers in float, {ours} is still off from {theirs} by "
                f"{in_float:.2g} (l2_rel), against {real:.2g} as it is. {why}, as after a retraining, an "
                "equalisation or a bug.",
            )
        is_quantised = subject.coarseness is Coarseness.QUANTISED
        if rounded < real * (_EXPLAINED if is_quantised else _EXPLAINED_IN_16_BITS):
            hint = " On x86 without VNNI, int8 sums saturate: quantise with reduce_range=True." * is_quantised
            raise FindingError(
                "unknown",
                f"Rounding does not explain it: that puts {ours} off by {rounded:.2g} (l2_rel), but on "
                f"{subject.rounded.target} it is off by {real:.2g}.{hint}",
            )

    def _try_each(self, trials: "_Trials", readings: dict[str, Reading]) -> None:
        """Try every layer on a few samples, the noisiest first in case the time ends, and then the worst on more."""
        layers, budget = self._layers.layers, self._budget
        errors: dict[str, float] = {}
        shares: dict[str, dict[str, float]] = {}
        try:
            left = budget.seconds_left()
            count = trials.affordable(left * _SCREENING / max(len(layers), 1))
            for layer in sorted(layers, key=lambda one: _snr(readings.get(one.name), exact=math.inf) or -math.inf):
                errors[layer.name] = trials.error(layer.alone, count)
                if budget.seconds_left() < left * _KEPT:
                    break
            tried = [layer for layer in layers if layer.name in errors]
            worst = sorted(tried, key=lambda layer: -errors[layer.name])[:_LOOKED_AT]
            runs = sum(1 + len(layer.quantisers) for layer in worst)
            count = max(count, trials.affordable(budget.seconds_left() * _CLOSER / max(runs, 1)))
            errors |= {layer.name: trials.error(layer.alone, count) for layer in worst}
            self._trace_outliers(worst, errors, lambda choice: trials.error(choice, count))
            for layer in worst:
                alone = {name: Choice(quantisers=frozenset([name])) for name in layer.quantisers}
                shares[layer.name] = {name: trials.error(choice, count) for name, choice in alone.items()}
        except OutOfTimeError:
            if not errors:
                raise
        finally:
            ranked = sorted((one for one in layers if one.name in errors), key=lambda one: -errors[one.name])
            found = self.found
            found.untried, found.trials = len(layers) - len(errors), trials.count
            found.layers = [self._described(one, errors[one.name], readings.get(one.name)) for one in ranked]
            found.sources = [s for one in ranked for s in self._sources(one, errors[one.name], shares.get(one.name))]

    def _trace_outliers(
        self, worst: Sequence[RoundedLayer], errors: dict[str, float], error: Callable[[Choice], float]
    ) -> None:
        """Blame the layer that makes an outlier for the later ranges that it stretches, as that of a sum.

        Both layers then destroy the same values, so together they do little more harm than one does alone.
        """
        for layer in reversed([one for one in self._layers.layers if one in worst]):
            feeders = (one for one in self._layers.feeders(layer) if one in worst)
            feeder = max(feeders, key=lambda one: errors[one.name], default=None)
            if feeder and errors[feeder.name] > errors[layer.name] / 2:
                less, more = sorted((errors[feeder.name], errors[layer.name]))
                both = Choice(*(ours | theirs for ours, theirs in zip(feeder.alone, layer.alone, strict=True)))
                if error(both) ** 2 < more**2 + less**2 / 2:
                    self._layers.hand_over(layer, feeder)
                    errors |= {one.name: error(one.alone) for one in (layer, feeder)}

    def _described(self, layer: RoundedLayer, error: float, reading: Reading | None) -> LayerError:
        checks = (self._layers.checks.get(name) for name in layer.blocks)
        shares = [*(check.clipped for check in checks if check), reading and reading.clipped]
        clipped = max((share for share in shares if isinstance(share, float) and math.isfinite(share)), default=None)
        return LayerError(node=layer.name, operator=layer.operator, l2_rel=error, snr_db=_snr(reading), clipped=clipped)

    def _sources(self, layer: RoundedLayer, error: float, shares: dict[str, float] | None) -> list[Source]:
        """A layer's error by its parts, where `shares` has that of each quantiser. The rest is its weights'."""
        layers = self._layers

        def names(blocks: Iterable[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for block in blocks for name in layers.names.get(block, ())))

        if shares is None:
            return [Source(error, names([*layer.blocks, *(b for q in layer.quantisers for b in layers.askers(q))]))]
        rest = math.sqrt(max(error**2 - sum(share**2 for share in shares.values()), 0))
        found = [Source(min(share, error), names(layers.askers(name))) for name, share in shares.items()]
        own, last = names(layer.blocks), layer.blocks[-1]
        # As it loads a model, ONNX Runtime quantises the float weights of these if they lie between two quantisers.
        is_requantised = self._budget.suspect.runtime == "onnxruntime" and layer.operator in _REQUANTISED
        if is_requantised and last in shares and layers.shares_quantisers:
            return [Source(rest, names([*layer.blocks, *layers.askers(last)]), own), *found]
        return [Source(rest, own), *found]


class _Trials:
    """Measures mixes against the one in which nothing rounds."""

    def __init__(self, run: Callable[[Choice, Tensors], Tensors]) -> None:
        self._run, self.count = run, 0
        self._feeds: list[Tensors] = []
        self._rights: list[Tensors] = []
        self._costs: list[float] = []
        self._answers: dict[tuple[Choice, int], float] = {}

    def prepare(self, feeds: Sequence[Tensors], seconds: float) -> None:
        """Take as many of these as one trial can run in that time."""
        for inputs in feeds:
            started = time.monotonic()
            self._rights.append(self._run(Choice(), inputs))
            self._feeds.append(inputs)
            self._costs.append(time.monotonic() - started)
            if sum(self._costs) > seconds:
                break

    def affordable(self, seconds: float) -> int:
        return max(sum(total <= seconds for total in accumulate(self._costs)), 1)

    def error(self, choice: Choice, count: int) -> float:
        """Of the first feeds, each weighed by its samples."""
        self.count += 1
        for place, inputs in enumerate(self._feeds[:count]):
            if (choice, place) not in self._answers:
                self._answers[choice, place] = error_between([self._run(choice, inputs)], [self._rights[place]])
        squares = [self._answers[choice, place] ** 2 for place in range(count)]
        error = math.sqrt(np.average(squares, weights=[rows_in(one) for one in self._feeds[:count]]))
        # The layers that make and read an overflow then tie, and keep their order in the graph.
        return float(f"{error:.3g}")


def _unpadded(outputs: Tensors, names: set[str], inputs: Tensors) -> Tensors:
    """The named outputs, without their rows for the padding of a text. No metric reads those."""
    mask = inputs.get("attention_mask")
    return {
        name: value[mask != 0] if mask is not None and value.ndim == 3 and value.shape[:2] == mask.shape else value
        for name, value in outputs.items()
        if name in names
    }


def _shapes(inputs: Tensors) -> list[tuple[int, ...]]:
    return [value.shape for value in inputs.values()]


def _snr(reading: Reading | None, exact: float | None = None) -> float | None:
    """In decibels. None where the noise is not finite, as after an overflow, and `exact` where there is none."""
    if reading is None or not (0 < reading.signal < math.inf and math.isfinite(reading.noise)):
        return None
    return round(10 * math.log10(reading.signal / reading.noise), 2) if reading.noise else exact
