"""Latency, error and metrics over time."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field

from normcheck_api.history import History, SeriesPage
from normcheck_api.routes import TheCaller, TheService, problems
from normcheck_api.store import series

router = APIRouter(tags=["history"])
_NO_SUCH_SERIES = problems({404: "There is no such series."})


class _Paged(BaseModel):
    # A misspelt filter would give an answer to another question.
    model_config = ConfigDict(extra="forbid")

    cursor: int | None = Field(default=None, ge=0, lt=2**63, description="The last answer's `next_cursor`.")


class SeriesFilter(_Paged):
    project: str | None = None
    name: str | None = Field(default=None, description="The model's name.")
    target: str | None = None
    job: str | None = Field(default=None, description="The series of this job's runs.")
    run: str | None = Field(default=None, description="The series of this run.")
    limit: int = Field(default=100, ge=1, le=1000)


class PointFilter(_Paged):
    branch: str | None = Field(default=None, description="Default: all, with the shifts of each found apart.")
    limit: int = Field(default=200, ge=1, le=5000)


@router.get("/series")
def list_series(service: TheService, caller: TheCaller, wanted: Annotated[SeriesFilter, Query()]) -> SeriesPage:
    """List the series.

    A series is the runs of one model name in one project, with the same inputs, on one target and one kind of hardware.
    """
    filters = wanted.model_dump(exclude={"cursor", "project"})
    return series.page(service.database, after=wanted.cursor, within=caller.within(wanted.project), **filters)


@router.get("/series/{series_id}", responses=_NO_SUCH_SERIES)
def get_series(
    series_id: str, service: TheService, caller: TheCaller, wanted: Annotated[PointFilter, Query()]
) -> History:
    """Give a series' newest runs, the lasting shifts among them, and what changed at each."""
    found = series.history(service.database, series_id, wanted.branch, wanted.cursor, wanted.limit, caller.projects)
    if found is None:
        raise HTTPException(404, f"there is no series {series_id!r}. GET /series lists them.")
    return found
