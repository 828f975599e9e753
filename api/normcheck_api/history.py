"""A series: which runs are comparable, and the documents that show them over time."""

import hashlib
import json
from datetime import datetime
from typing import Literal, Self, TypeAlias, get_args

from pydantic import Field

from normcheck.schema.results import Document, Environment, Norms, Outcome
from normcheck.schema.spec import File, JobSpec
from normcheck.schema.targets import Target

Fact: TypeAlias = Literal["model", "runtime", "driver", "host", "os", "reference"]
FACTS: tuple[Fact, ...] = get_args(Fact)
Metric: TypeAlias = Literal["latency", "error"]


class Series(Document):
    id: str = Field(description="A fingerprint of the name, the inputs, the target and the hardware.")
    name: str
    target: str = Field(description="Without `pool`, `env` and `index`, and with * for each file's name.")
    hardware: str
    inputs: str = Field(description="In words, as of the first run.")

    @classmethod
    def of(cls, spec: JobSpec, target: Target, environment: Environment) -> Self:
        hardware = environment.device_name or environment.host.cpu
        # Virtual machines of every size report the same processor.
        if target.device_type.kind == "cpu" and environment.host.cores:
            hardware += f", {environment.host.cores} cores"
        identity = {"name": spec.model_name, "target": series_target(target), "hardware": hardware}
        fingerprint = _digest([identity, _inputs(spec)])[:20]
        return cls(id=fingerprint, inputs=_inputs_in_words(spec), **identity)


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
        sources = [f"stored {_content(list(spec.expected))[:12]}" if spec.expected else None, reference]
        return cls(
            model=_content([file for file in spec.model_files() if file not in others_files]),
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


class Change(Document):
    what: Fact
    before: str | None
    after: str | None


class Shift(RunStamp):
    """A lasting change of level, at the first run that has the new one."""

    metric: Metric = Field(description="Latency is `p50_ms`, and error is `l2_rel`.")
    before: float
    after: float
    ratio: float
    within_tolerance: bool = Field(description="Whether no run at the new level is a mismatch.")
    changes: list[Change]
    message: str = Field(description="One sentence for a person.")


class History(Series):
    points: list[Point] = Field(description="Oldest first.")
    shifts: list[Shift] = Field(description="Among these points, oldest first.")
    error_growth: float | None = Field(description="The factor by which the error has grown while the runs still pass.")
    next_cursor: str | None = Field(description="Pass it as `cursor` for older points. Null if there are none.")


def series_target(target: Target) -> str:
    return str(target.without("pool", "env", "index").having(**dict.fromkeys(target.files, "*")))


def _inputs(spec: JobSpec) -> object:
    """Describe a job's inputs, for the key of its series.

    Defaults are left out, so that a new option does not split the histories that exist.
    """
    making = {"zero_missing", "layouts", "image"} if spec.inputs else {"seed", "ranges"}
    # The order of files matters only among those for the same tensor, or for none by name.
    files = sorted(((file.name or "", file.sha256) for file in spec.inputs), key=lambda pair: pair[0])
    return [files, spec.model_dump(mode="json", include={"shapes", *making}, exclude_defaults=True)]


def _inputs_in_words(spec: JobSpec) -> str:
    if spec.inputs:
        more = f" and {len(spec.inputs) - 1} more" if len(spec.inputs) > 1 else ""
        words = [f"{spec.inputs[0].filename}{more} ({_content(list(spec.inputs))[:8]})"]
    else:
        words = [f"seed {spec.seed}", *(f"{name}={low:g}:{high:g}" for name, (low, high) in spec.ranges.items())]
    return ", ".join(words + [f"{name}={'x'.join(map(str, shape))}" for name, shape in spec.shapes.items()])


def _content(files: list[File]) -> str:
    return files[0].sha256 if len(files) == 1 else _digest(sorted(file.sha256 for file in files))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
