"""A series: which runs are comparable, and the documents that show them over time."""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Literal, Self, TypeAlias, TypeVar, get_args

from pydantic import Field

from normcheck.errors import InputError
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import DataSetUse, Document, Environment, MetricResult, Norms, Outcome
from normcheck.schema.service import MetricSummary
from normcheck.schema.spec import File, JobSpec
from normcheck.schema.targets import Target

Fact: TypeAlias = Literal["model", "runtime", "driver", "host", "os", "reference"]
FACTS: tuple[Fact, ...] = get_args(Fact)
_Metric = TypeVar("_Metric", MetricResult, MetricSummary)


class Series(Document):
    id: str = Field(description="A fingerprint of the project, the name, the inputs, the target and the hardware.")
    project: str
    name: str
    target: str = Field(description="Without `pool`, `env` and `index`, and with * for each file's name.")
    hardware: str
    inputs: str = Field(description="In words, as of the first run.")

    @classmethod
    def of(
        cls,
        spec: JobSpec,
        target: Target,
        environment: Environment,
        dataset: DataSetUse | None = None,
        project: str = DEFAULT_PROJECT,
    ) -> Self:
        hardware = environment.device_name or environment.host.cpu
        # Virtual machines of every size report the same processor.
        if target.device_type.kind == "cpu" and environment.host.cores:
            hardware += f", {environment.host.cores} cores"
        identity = {"name": spec.model_name, "target": series_target(target), "hardware": hardware}
        # The default project is left out, as it is of the series that began before there were projects.
        fingerprint = _digest([identity, _inputs(spec, dataset), *{project} - {DEFAULT_PROJECT}])[:20]
        return cls(id=fingerprint, project=project, inputs=_inputs_in_words(spec, dataset), **identity)


class SeriesPage(Document):
    series: list[Series]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last.")


class Facts(Document):
    """What may change within a series."""

    model: str = Field(description="The model's SHA-256, or one over all its files.")
    runtime: str | None = Field(description="Its version.")
    driver: str | None = Field(description="Its version.")
    host: str
    os: str
    reference: str | None = Field(description="Where the expected outputs came from.")

    @classmethod
    def of(cls, spec: JobSpec, target: Target, environment: Environment, reference: str | None) -> Self:
        others_files = [file for file in spec.attachments if file.filename not in target.files.values()]
        sources = [f"stored {content(list(spec.expected))[:12]}" if spec.expected else None, reference]
        if (spec.dataset or spec.generate) and spec.originals:  # a metric with no labels moves when the original does
            sources.append(f"original {content(spec.originals[-1].files())[:12]}")
        return cls(
            model=content([file for file in spec.model_files() if file not in others_files]),
            runtime=environment.runtime_version,
            driver=environment.driver_version,
            host=environment.host.name,
            os=environment.host.os,
            reference=" ".join(filter(None, [*sources, environment.reference_version])) or None,
        )


class RunStamp(Document):
    run_id: str
    job_id: str
    finished_at: datetime
    branch: str | None
    commit: str | None


class Point(Facts, Norms, RunStamp):
    outcome: Outcome
    suspect: bool
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    first_token_ms: float | None = None
    tokens_per_s: float | None = None
    metrics: list[MetricSummary] = Field(default=[], description="Of a run on a data set.")
    commit_order: int = Field(default=0, description="Lower for an earlier commit of its branch.")


class Change(Document):
    what: Fact
    before: str | None
    after: str | None


class Shift(RunStamp):
    """A lasting change of level, at the first run that has the new one."""

    metric: str = Field(
        description="'latency' is `p50_ms`, 'error' is `l2_rel`, and any other is a point's field or metric."
    )
    before: float
    after: float
    ratio: float | None = Field(description="Null for one of `metrics`.")
    drop: float | None = Field(default=None, description="Only for one of `metrics`: by how much it got worse.")
    within_tolerance: bool = Field(description="Whether most of the first runs at the new level are no mismatch.")
    changes: list[Change]
    message: str = Field(description="One sentence for a person.")


class History(Series):
    points: list[Point] = Field(description="The oldest commit first.")
    shifts: list[Shift] = Field(description="Among these points, oldest first.")
    error_growth: float | None = Field(description="The factor by which the error has grown while the runs still pass.")
    next_cursor: str | None = Field(description="Pass it as `cursor` for older points. Null if there are none.")


def series_target(target: Target) -> str:
    return str(target.without("pool", "env", "index").having(**dict.fromkeys(target.files, "*")))


@lru_cache(1024)
def series_target_of(run_target: str) -> str:
    """Do the same for a stored run's target, whose runtime only a worker may know by now."""
    try:
        return series_target(Target.parse(run_target))
    except InputError:
        return run_target


def by_name(metrics: Iterable[_Metric]) -> dict[str, _Metric]:
    """Give each of a run's metrics once. The last is against the original, which stays the same as bases move on."""
    return {metric.name: metric for metric in metrics}


def _inputs(spec: JobSpec, dataset: DataSetUse | None) -> object:
    """Describe a job's inputs, for the key of its series.

    Defaults are left out, so that a new option does not split the histories that exist.
    """
    if spec.generate:
        hashes = [file and file.sha256 for file in (spec.prompts, spec.tokenizer)]
        return [spec.generate, spec.prompt, hashes, spec.seed, spec.shapes, dataset and dataset.key]
    if dataset:
        # The samples decide the metrics, and the timed batch decides the latency.
        return [dataset.key, dataset.timed_batch_size, spec.shapes]
    if spec.dataset:  # the run ended before the data set was read
        return [spec.dataset.sha256, spec.shapes]
    making = {"zero_missing", "layouts", "image"} if spec.inputs else {"seed", "ranges"}
    # The order of files matters only among those for the same tensor, or for none by name.
    files = sorted(((file.name or "", file.sha256) for file in spec.inputs), key=lambda pair: pair[0])
    return [files, spec.model_dump(mode="json", include={"shapes", *making}, exclude_defaults=True)]


def _inputs_in_words(spec: JobSpec, dataset: DataSetUse | None) -> str:
    if dataset:
        words = [
            f"{dataset.name} ({dataset.key[:8]})",
            f"{dataset.samples:,} samples",
            f"batch {dataset.timed_batch_size}",
        ]
    elif spec.dataset:
        words = [f"{spec.dataset.filename}, not read"]
    elif spec.inputs:
        more = f" and {len(spec.inputs) - 1} more" if len(spec.inputs) > 1 else ""
        words = [f"{spec.inputs[0].filename}{more} ({content(list(spec.inputs))[:8]})"]
    elif spec.generate:
        words = []
    else:
        words = [f"seed {spec.seed}", *(f"{name}={low:g}:{high:g}" for name, (low, high) in spec.ranges.items())]
    if spec.generate:
        given = [*(repr(text[:24]) for text in spec.prompt[:1]), *([spec.prompts.filename] if spec.prompts else [])]
        words.append(f"{spec.generate:,} tokens after {' and '.join(given) or 'the default prompts'}")
    return ", ".join(words + [f"{name}={'x'.join(map(str, shape))}" for name, shape in spec.shapes.items()])


def content(files: list[File]) -> str:
    return files[0].sha256 if len(files) == 1 else _digest(sorted(file.sha256 for file in files))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
