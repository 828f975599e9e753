"""The list of jobs."""

from typing import Annotated, NamedTuple, get_args

from fastapi import APIRouter, Depends, Query, Request, Response

from normcheck.schema.results import State
from normcheck.schema.service import JobSummary
from normcheck_api.dashboard.filters import Filters, Form
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.routes import TheService
from normcheck_api.store import jobs
from normcheck_api.store.database import Database

router = APIRouter(route_class=PageRoute)
Cursor = Annotated[int | None, Query(ge=0, lt=2**63)]
_SHOWN = {"": "all jobs", "fail": "failed", "inconclusive": "inconclusive", "pass": "passed", "measured": "measured"}
_SHOWN |= {state: state for state in ("running", "queued", "cancelled")}
_FORM = Form("Jobs", has_one_branch=False, menus={"show": ("Show", _SHOWN)})


class Listed(NamedTuple):
    """One page of jobs, with the cursors of its neighbours. That of the first page is None."""

    jobs: list[JobSummary]
    older: str | None
    is_first: bool
    newer: int | None


@router.get("/ui/jobs")
def jobs_page(
    request: Request, service: TheService, filters: Annotated[Filters, Depends(_FORM)], cursor: Cursor = None
) -> Response:
    tag = unless_unchanged(request, service)
    show = filters.chosen("show")
    wanted = filters.of_jobs().model_copy(update={"state" if show in get_args(State) else "verdict": show or None})
    return render(request, "jobs.html", tag=tag, page=list_page(service.database, wanted, cursor, 50))


def list_page(database: Database, wanted: jobs.JobFilter, cursor: int | None, size: int) -> Listed:
    page = jobs.page(database, wanted, cursor, size)
    newer = None if cursor is None else jobs.newer_page(database, wanted, cursor, size)
    return Listed(page.jobs, page.next_cursor, cursor is None, newer)
