"""Jobs as JUnit and Markdown, and runs as CSV."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from normcheck.reports.csv import METRIC_COLUMNS, RUN_COLUMNS, SPEED_COLUMNS, as_csv, csv_chunks, metric_cells
from normcheck.reports.junit import as_junit
from normcheck.reports.markdown import as_markdown
from normcheck.schema.codecs import split_label
from normcheck.schema.results import Job, Outcome
from normcheck.schema.targets import Target
from normcheck_api.history import History, Point
from normcheck_api.routes import TheCaller, TheService, problems
from normcheck_api.routes.history import get_series
from normcheck_api.routes.jobs import load_job
from normcheck_api.store import jobs

router = APIRouter(tags=["reports"], default_response_class=Response)
_XML, _MARKDOWN, _CSV = "application/xml", "text/markdown", "text/csv"
TheJob = Annotated[Job, Depends(load_job)]


class RunFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    project: str | None = None
    name: str | None = None
    branch: str | None = None
    commit: str | None = None
    target: str | None = None
    outcome: Outcome | None = None
    label: list[str] = Field(default=[], description="KEY=VALUE. All of them must match.")


def _answers(media_type: str, subject: str | None = None) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}, **problems({404: f"There is no such {subject}."} if subject else {})}


@router.get("/jobs/{job_id}/junit.xml", responses=_answers(_XML, "job"))
def get_junit(job: TheJob) -> Response:
    """Give a job as JUnit XML.

    A failure is the model's and an error the lab's. A run that has not ended is an error.
    """
    return Response(as_junit([job]), media_type=_XML)


@router.get("/jobs/{job_id}/summary.md", responses=_answers(_MARKDOWN, "job"))
def get_markdown(job: TheJob, request: Request) -> Response:
    """Give a job as Markdown for a pull request: the worst runs first, each with the command that repeats it."""
    return Response(as_markdown([job], service=str(request.base_url).rstrip("/")), media_type=_MARKDOWN)


@router.get("/jobs/{job_id}/runs.csv", responses=_answers(_CSV, "job"))
def get_job_csv(job: TheJob) -> Response:
    return Response(as_csv([job]), media_type=_CSV)


@router.get("/runs.csv", responses=_answers(_CSV))
def export_runs(service: TheService, caller: TheCaller, asked: Annotated[RunFilter, Query()]) -> Response:
    """Every run that matches, oldest first."""
    wanted = jobs.JobFilter(
        **asked.model_dump(exclude={"target", "label", "project"}),
        projects=caller.within(asked.project),
        target=str(Target.parse(asked.target)) if asked.target else None,
        labels=[split_label(text) for text in asked.label],
    )
    return _streamed(csv_chunks(RUN_COLUMNS, jobs.export(service.database, wanted)))


@router.get("/series/{series_id}/points.csv", responses=_answers(_CSV, "series"))
def get_series_csv(history: Annotated[History, Depends(get_series)]) -> Response:
    last = [*SPEED_COLUMNS, "commit_order"]
    columns = [*(name for name in Point.model_fields if name not in ("metrics", *last)), *METRIC_COLUMNS, *last]
    return _streamed(csv_chunks(columns, (dict(point) | metric_cells(point.metrics) for point in history.points)))


def _streamed(chunks: Iterator[str]) -> Response:
    # The first is made now, while a database that is down can still give an error status.
    return StreamingResponse(chain([next(chunks)], chunks), media_type=_CSV)
