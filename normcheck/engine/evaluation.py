"""A run on a data set: the target's metrics against those of its references, and the layers behind a drop."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from inspect import getfile
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from normcheck.datasets import open_dataset
from normcheck.datasets.base import DataSet, Feed
from normcheck.errors import InputError
from normcheck.execute import readable_by
from normcheck.execute.placement import observe_fallback, stage_for
from normcheck.execute.stream import answers
from normcheck.expect.cache import OfMachine
from normcheck.expect.predictions import Predicted, Readings, kept_predictions
from normcheck.judge.tally import Tally
from normcheck.metrics import Answer, choose_metrics, load_metric, uses_labels
from normcheck.plan import Plan
from normcheck.plan.data import feed_for, one_by_one
from normcheck.plan.model import Model, stage
from normcheck.plan.pairing import paired_inputs, with_original
from normcheck.sandbox.host import is_installed, this_host
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.results import DataSetUse, MetricResult
from normcheck.schema.spec import Feeding, JobSpec
from normcheck.schema.targets import Target
from normcheck.signature import Array

# A metric works out how to read a model from its answers to this many samples, or to as many as fill these bytes.
_STUDIED, _STUDIED_BYTES = 32, 2**27
_MOST_NAMED = 100


class Rival(NamedTuple):
    """A model whose value is a metric's reference, and where it runs."""

    model: Model
    target: Target
    # How a baseline's own job fed it.
    feeding: Feeding | None = None

    def __str__(self) -> str:
        return f"{self.model.filename} on {self.target}"


def rivals_of(plan: Plan, target: Target, supervision: Supervision) -> list[Rival]:
    """The base and the original. With neither it is the model itself, if its reference has other kernels."""
    found, reference = [], plan.reference
    if plan.base and plan.spec.base:
        where = Target.parse(plan.spec.base.target) if plan.spec.base.target else target
        found.append(Rival(readable_by(plan.base, where, supervision).model, where, plan.spec.base.feeding))
    if plan.original and reference:
        # ONNX's evaluator takes seconds for one picture.
        quick = Target.parse("openvino:cpu")
        is_slow = reference.runtime == "onnx" and not plan.spec.reference and is_installed(quick)
        is_right = quick.adapter.ignores.isdisjoint(plan.original.info.features)
        found.append(Rival(plan.original, quick if is_slow and is_right else reference))
    elif reference and not found and reference.kernels != target.kernels:
        found.append(Rival(plan.model, reference))
    return found


class _Opinion:
    """A rival's predictions, as they come from its file."""

    def __init__(self, rival: Rival, readings: Readings, predicted: Iterator[Predicted], *, is_paired: bool) -> None:
        self.rival, self.readings, self.is_paired = rival, readings, is_paired
        self._predicted, self._next = predicted, next(predicted, None)

    def on(self, sample: int) -> Sequence[Array] | None:
        """Samples are asked for in order. None for one that could not be read for this model."""
        while self._next and self._next.sample < sample:
            self._next = next(self._predicted, None)
        return self._next.predictions if self._next and self._next.sample == sample else None


class Evaluation:
    """One pass of a plan's model over a data set. Bad input raises `InputError`, and a failing runtime `RunError`."""

    def __init__(self, plan: Plan, dataset: DataSet, supervision: Supervision) -> None:
        self._plan, self._dataset, self._supervision = plan, dataset, supervision.within(plan.spec)
        self._names = choose_metrics(plan.spec.metrics, dataset.label_kind, plan.model.outputs.values())
        self._labelled = [uses_labels(name, dataset.label_kind) for name in self._names]
        # Many detectors give the boxes of a whole batch in one list, with labels or without.
        self._spec = one_by_one(plan.spec, plan.model) if "map" in self._names else plan.spec
        self._feed = feed_for(dataset, self._spec, plan.locate, plan.model)
        self._unreadable: dict[int, str] = {}
        self._seconds = 0.0
        # After `run`, the outputs that a metric has read.
        self.scored: set[str] = set()

    def run(self, target: Target, rivals: Sequence[Rival]) -> list[MetricResult]:
        """Each metric against each rival in turn. Those are asked first, so that only one model is loaded at a time."""
        plan, dataset = self._plan, self._dataset
        if not (rivals or all(self._labelled)):
            raise InputError(f"{dataset.name} has no labels for this metric, so it needs a --reference-model.")
        with ExitStack() as stack:
            opinions = [stack.enter_context(self._opinion(rival)) for rival in rivals]
            session = stack.enter_context(self._session(target))
            model = stack.enter_context(stage_for(plan, target))
            started = time.monotonic()
            # A model that is read by its reference's rules cannot hide that its outputs have changed their form.
            shared = next((one.readings for one in opinions if one.is_paired), None)
            readings, stream = self._studied(self._answers(session, model, self._feed, stack), shared)
            for name, reading in zip(self._names, readings, strict=True):
                self.scored |= load_metric(name).outputs_read(reading) or set(model.outputs)
            tallies = self._tally(stream, readings, opinions)
            loading = (session.latency.load_ms or 0) + (session.latency.prepare_ms or 0)
            self._seconds = time.monotonic() - started - loading / 1000
            if reason := observe_fallback(session, model, plan.spec.fallback):
                raise RunError("fallback", reason)
        self._supervision.progress("judging the metrics")
        return [self._result(tally) for tally in tallies]

    def ask(self, rival: Rival) -> None:
        """Only have a rival's predictions made and kept."""
        with self._opinion(rival):
            pass

    def _tally(self, stream: Iterator[Answer], readings: Readings, opinions: Sequence[_Opinion]) -> list[Tally]:
        classes, metrics = self._dataset.classes, list(zip(self._names, readings, self._labelled, strict=True))
        readers = [load_metric(name)(classes, reading) for name, reading, _ in metrics]
        rivals: list[str | None] = [str(one.rival) for one in opinions]
        tallies = [
            [Tally(name, classes, reading, against, labelled=labelled) for name, reading, labelled in metrics]
            for against in rivals or [None]
        ]
        for answer in stream:
            index = answer.item.index
            theirs = [opinion.on(index) for opinion in opinions]
            if any(one is None for one in theirs):
                self._unreadable.setdefault(
                    index, f"{self._dataset.sample_name(index)}: it does not suit the reference."
                )
                continue
            for at, reader in enumerate(readers):
                with self._scoring(at, index):
                    ours = reader.predict(_seen_by(answer, labelled=self._labelled[at]))
                    for row, other in zip(tallies, theirs or [None], strict=True):
                        row[at].update(answer.item, ours, None if other is None else other[at])
        return list(chain(*tallies))

    @contextmanager
    def _opinion(self, rival: Rival) -> Iterator[_Opinion]:
        plan, spec, paired = self._plan, self._spec, None
        with suppress(InputError):  # then its outputs are read by themselves
            paired = plan if rival.model is plan.model else with_original(plan, rival.model)
        model = paired.reference_model if paired else rival.model.returning([])
        aliases = {its.name: name for name, its in paired_inputs(plan, model).inputs.items()}
        spec = self._fed_as(rival.feeding) if rival.feeding else spec
        # Its own fixed sizes hold, and the job's shapes go by the names of the job's model.
        spec = spec if model is plan.model else spec.model_copy(update={"shapes": {}})
        spec = spec.model_copy(update={"batch": None}) if model.info.signature.batch_size else spec
        try:
            feed = feed_for(self._dataset, spec, plan.locate, model, aliases)
        except InputError as error:
            raise InputError(f"{model.filename}: {error}") from None

        def predict() -> tuple[Readings, Iterator[Predicted]]:
            stream = self._answers(session, running.enter_context(stage(model)), feed, running, "the reference ")
            renamed = (Answer(paired.from_reference(one.outputs), one.item) for one in stream) if paired else stream
            readings, studied = self._studied(renamed, None)
            return readings, self._predicted(studied, readings)

        with ExitStack() as stack:
            try:
                with ExitStack() as running:
                    session = running.enter_context(self._session(rival.target))
                    seen, host = session.environment, this_host()
                    facts = [
                        [self._key(feed, spec), feed.batch_size, self._names, _versions(self._names)],
                        [model.hashes, list(model.outputs), paired and repr(paired.pairing.outputs)],
                        str(rival.target),
                        OfMachine((name, str(at), at.stat().st_mtime_ns) for name, at in model.custom_ops.items()),
                        OfMachine([seen.runtime_version, seen.device_name, seen.driver_version]),
                        OfMachine([host.cpu, host.normcheck]),
                    ]
                    readings, predicted = stack.enter_context(kept_predictions(facts, predict))
            except RunError as error:
                if error.outcome == "cancelled":
                    raise
                raise RunError(
                    "error", f"No reference value from {model.filename}, as {error.message}", error.log
                ) from None
            yield _Opinion(rival, readings, predicted(), is_paired=bool(paired))

    def _fed_as(self, feeding: Feeding) -> JobSpec:
        spec, dataset = feeding.applied_to(self._spec), self._dataset
        if spec.classes != self._spec.classes and open_dataset(spec, self._plan.locate).classes != dataset.classes:
            raise InputError("the baseline has its classes in another order. Submit a job without --baseline first.")
        return spec

    @contextmanager
    def _session(self, target: Target) -> Iterator[Session]:
        # The steps of a request would crowd out the count of samples.
        with Session(target, replace(self._supervision, progress=lambda step: None)).started() as session:
            yield session

    def _answers(
        self, session: Session, model: Model, feed: Feed, stack: ExitStack, role: str = ""
    ) -> Iterator[Answer]:
        def tell(step: str) -> None:
            self._supervision.progress(f"{role}{model.filename} on {session.target}: {step}")

        stream = answers(session, model, feed, self._unreadable, tell)
        stack.callback(stream.close)
        return stream

    def _studied(self, stream: Iterator[Answer], known: Readings | None) -> tuple[Readings, Iterator[Answer]]:
        """How each metric reads these answers, unless that is known, and all the answers."""
        if known:
            return known, stream
        first = list(islice(stream, 1))
        if not first:
            raise InputError(f"no sample of {self._dataset.name} can be read.")
        size = sum(x.nbytes for x in first[0].outputs.values())
        first += islice(stream, min(_STUDIED, _STUDIED_BYTES // max(size, 1) + 1) - 1)
        readings = [
            load_metric(name).study([_seen_by(one, labelled=labelled) for one in first], self._dataset.classes)
            for name, labelled in zip(self._names, self._labelled, strict=True)
        ]
        return json.loads(json.dumps(readings)), chain(first, stream)

    def _predicted(self, stream: Iterator[Answer], readings: Readings) -> Iterator[Predicted]:
        readers = [
            load_metric(name)(self._dataset.classes, one) for name, one in zip(self._names, readings, strict=True)
        ]
        for answer in stream:
            predictions = []
            for at, reader in enumerate(readers):
                with self._scoring(at, answer.item.index):
                    predictions.append(reader.predict(_seen_by(answer, labelled=self._labelled[at])))
            yield Predicted(answer.item.index, predictions)

    @contextmanager
    def _scoring(self, metric: int, sample: int) -> Iterator[None]:
        """A metric may be another package's code, and may raise anything."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            name, where = self._names[metric], self._dataset.sample_name(sample)
            hint = " With no labels, it gets its `as_label` of the reference's answer." * (not self._labelled[metric])
            raise InputError(f"the metric {name!r} fails on {where}: {error!r}.{hint}") from None

    def _result(self, tally: Tally) -> MetricResult:
        result, flipped = tally.result(self._spec.max_drop), tally.flipped()
        for (index, one), preview in zip(flipped.items(), self._dataset.previews(list(flipped)), strict=True):
            result.flipped.append(
                one.model_copy(update={"name": self._dataset.sample_name(index), **preview._asdict()})
            )
        return result

    def _key(self, feed: Feed, spec: JobSpec) -> str:
        dataset = self._dataset
        files = [file and file.sha256 for file in (spec.dataset, spec.classes, spec.tokenizer)]
        drawn = [spec.limit, dataset.size, spec.seed] if dataset.size < dataset.total else None
        facts = [files, drawn, list(dataset.classes), feed.preprocessing, spec.zero_missing, spec.layouts]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def use(self) -> DataSetUse:
        """How the data set is read and, after `run`, what came of that."""
        dataset, feed, unreadable = self._dataset, self._feed, sorted(self._unreadable.items())
        return DataSetUse(
            name=dataset.name,
            key=self._key(feed, self._spec),
            samples=dataset.size,
            total=dataset.total,
            class_order=dataset.class_order,
            preprocessing=feed.preprocessing,
            batch_size=feed.batch_size,
            timed_batch_size=feed_for(
                dataset, one_by_one(self._spec, self._plan.model), self._plan.locate, self._plan.model
            ).batch_size,
            unreadable=[reason for _, reason in unreadable[:_MOST_NAMED]],
            unreadable_count=len(unreadable),
            samples_per_second=(dataset.size - len(unreadable)) / self._seconds if self._seconds > 0 else None,
        )


def _seen_by(answer: Answer, *, labelled: bool) -> Answer:
    """An answer without its label, for a metric that does not go by that."""
    return answer if labelled or answer.item.label is None else Answer(answer.outputs, replace(answer.item, label=None))


def _versions(names: Sequence[str]) -> list[str]:
    """What a plug-in's predictions depend on. Its author edits it more often than its version."""
    return [hashlib.sha256(Path(getfile(load_metric(name))).read_bytes()).hexdigest() for name in names]
