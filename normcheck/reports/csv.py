"""CSV with one row for each run. A measurement that is missing is an empty cell."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from normcheck.schema.results import Job, Latency, Norms

RUN_COLUMNS = (
    *("job_id", "name", "branch", "commit", "run_id", "target", "outcome", "suspect", "finished_at"),
    *Norms.model_fields,
    *("load_ms", "prepare_ms", "first_ms", "p50_ms", "p90_ms", "p99_ms", "peak_memory_mb", "ratio", "message"),
)
_CHUNK = 2**16


def as_csv(jobs: Sequence[Job]) -> str:
    rows = (
        dict(job)
        | dict(run)
        | dict(run.worst_norms())
        | dict(run.latency or Latency())
        | {"job_id": job.id, "run_id": run.id, "ratio": run.comparison and run.comparison.ratio}
        for job in jobs
        for run in job.runs
    )
    return "".join(csv_chunks(RUN_COLUMNS, rows))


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
