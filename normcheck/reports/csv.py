"""CSV with one row for each run. A measurement that is missing is an empty cell."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from normcheck.reports.metrics import AnyMetric
from normcheck.schema.results import Job, Latency, Norms

# A run's first metric, and then the others in one cell, so that all exports have the same columns.
METRIC_COLUMNS = (
    "metric",
    "metric_value",
    "metric_reference",
    "drop",
    "drop_low",
    "drop_high",
    "max_drop",
    "samples",
    "other_metrics",
)
SPEED_COLUMNS = ("first_token_ms", "tokens_per_s")
RUN_COLUMNS = (
    *("job_id", "name", "branch", "commit", "run_id", "target", "outcome", "suspect", "finished_at"),
    *Norms.model_fields,
    *("load_ms", "prepare_ms", "first_ms", "p50_ms", "p90_ms", "p99_ms", "peak_memory_mb", "ratio", "message"),
    *("dataset", *METRIC_COLUMNS, *SPEED_COLUMNS, "project"),
)
_CHUNK = 2**16


def as_csv(jobs: Sequence[Job]) -> str:
    rows = (
        dict(job)
        | dict(run)
        | dict(run.worst_norms())
        | dict(run.latency or Latency())
        | {"job_id": job.id, "run_id": run.id, "ratio": run.comparison and run.comparison.ratio}
        | {"dataset": run.dataset and run.dataset.name}
        | metric_cells(run.metrics)
        | {name: run.generation and getattr(run.generation, name) for name in SPEED_COLUMNS}
        for job in jobs
        for run in job.runs
    )
    return "".join(csv_chunks(RUN_COLUMNS, rows))


def metric_cells(metrics: Sequence[AnyMetric]) -> dict[str, object]:
    if not metrics:
        return dict.fromkeys(METRIC_COLUMNS)
    first, *others = metrics
    rest = (f"{one.name}={one.value}" + ("" if one.drop is None else f" drop={one.drop}") for one in others)
    drops = (first.drop, *(first.interval or (None, None)), first.max_drop)
    cells = (first.name, first.value, first.reference, *drops, first.samples, "; ".join(rest))
    return dict(zip(METRIC_COLUMNS, cells, strict=True))


def csv_chunks(columns: Sequence[str], rows: Iterable[Mapping[Any, Any]]) -> Iterator[str]:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        writer.writerow(_cell(row[column]) for column in columns)
        if text.tell() > _CHUNK:
            yield text.getvalue()
            text.seek(0)
            text.truncate()
    yield text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run these as formulas.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, bool):
        return str(value).lower()
    return value.isoformat() if isinstance(value, datetime) else value
