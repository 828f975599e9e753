"""Submitting, watching, listing and cancelling jobs."""

from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError
from pydantic_core import from_json

from normcheck.errors import InputError, explain, suggest
from normcheck.schema.codecs import split_label
from normcheck.schema.results import Job, Outcome, State, Verdict
from normcheck.schema.service import Checkout, JobPage
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.access.limits import check_targets
from normcheck_api.routes import TheCaller, TheService, problems
from normcheck_api.routes.form import form_schema, read_form, spec_from_form
from normcheck_api.service import Service
from normcheck_api.store import jobs

router = APIRouter(tags=["jobs"])
_NO_SUCH_JOB = problems({404: "There is no such job."})
_LONGEST_WAIT = 3600
_MOST_ERRORS = 10
_FILTERS = ("branch", "commit", "cursor", "label", "limit", "name", "outcome", "project", "state", "target", "verdict")
_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": {"$ref": "#/components/schemas/JobSpec"}},
        "multipart/form-data": {"schema": form_schema()},
    },
}


@router.post(
    "/jobs",
    status_code=202,
    openapi_extra={"requestBody": _BODY},
    responses=problems(
        {
            400: "The multipart body is malformed.",
            409: "The Idempotency-Key belongs to a different request.",
            415: "The body is neither JSON nor multipart.",
            429: "The token has as many jobs queued as it may. Try again after `Retry-After` seconds.",
        }
    ),
)
async def submit_job(
    request: Request,
    response: Response,
    checkout: Annotated[Checkout, Query()],
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Job:
    """Queue one run for each target. The same Idempotency-Key with the same request gives the same job."""
    # Not as dependencies: solving those costs a twentieth of this route's time.
    service, caller = request.app.state.service, request.state.caller
    spec = await _read_spec(request, service)
    try:
        job = await run_in_threadpool(service.submit, spec, idempotency_key, caller, checkout)
    except jobs.KeyReusedError as error:
        raise HTTPException(409, str(error)) from None
    except jobs.QueueFullError as error:
        raise HTTPException(429, str(error), {"Retry-After": "5"}) from None
    response.headers["Location"] = f"/jobs/{job.id}"
    return with_links(request, job)


@router.get("/jobs")
def list_jobs(
    request: Request,
    service: TheService,
    caller: TheCaller,
    project: Annotated[str | None, Query(description="Default: all that the token can see.")] = None,
    state: State | None = None,
    verdict: Verdict | None = None,
    name: str | None = None,
    branch: str | None = None,
    commit: str | None = None,
    target: Annotated[str | None, Query(description="Jobs with a run on this target.")] = None,
    outcome: Annotated[Outcome | None, Query(description="Jobs with such a run; on `target`, if given.")] = None,
    label: Annotated[list[str] | None, Query(description="KEY=VALUE. All of them must match.")] = None,
    cursor: Annotated[str | None, Query(pattern="^[0-9]{1,18}$", description="A page's `next_cursor`.")] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> JobPage:
    """List the jobs that match, newest first."""
    for key in request.query_params.keys() - _FILTERS:
        raise InputError(f"unknown filter {key!r}: {suggest(key, _FILTERS)}")
    wanted = jobs.JobFilter(
        projects=caller.within(project),
        state=state,
        verdict=verdict,
        name=name,
        branch=branch,
        commit=commit,
        target=str(Target.parse(target)) if target else None,
        outcome=outcome,
        labels=[split_label(text) for text in label or ()],
    )
    return jobs.page(service.database, wanted, int(cursor) if cursor else None, limit)


@router.get("/jobs/{job_id}", responses=_NO_SUCH_JOB)
async def get_job(
    job_id: str,
    request: Request,
    service: TheService,
    wait: Annotated[float, Query(ge=0, le=_LONGEST_WAIT, description="Seconds to wait for the job to end.")] = 0,
) -> Job:
    if wait:
        if request.state.caller.projects is not None:  # or the wait would tell that another project has this job
            await run_in_threadpool(load_job, request, service, job_id)
        await request.app.state.long_polls.wait(job_id, wait, request.is_disconnected)
    return await run_in_threadpool(load_job, request, service, job_id)


@router.post("/jobs/{job_id}/cancel", responses=_NO_SUCH_JOB)
def cancel_job(job_id: str, request: Request, service: TheService, caller: TheCaller) -> Job:
    """End the runs that are still open. A running one is killed at its worker's next heartbeat."""
    service.cancel(load_job(request, service, job_id), caller)
    return load_job(request, service, job_id)


def load_job(request: Request, service: TheService, job_id: str) -> Job:
    """Read a job that the request's token may see."""
    job = jobs.get(service.database, job_id, request.state.caller.projects)
    if job is None:
        raise HTTPException(404, f"there is no job {job_id!r}.")
    return with_links(request, job)


def with_links(request: Request, job: Job) -> Job:
    for run in job.runs:
        if run.diagnosis and run.diagnosis.command:
            run.diagnosis.reproducer = str(request.url_for("get_reproducer", run_id=run.id))
    return job


async def _read_spec(request: Request, service: Service) -> JobSpec:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if kind == "application/json":
            body = await request.body()
            # Counted before they are parsed, since each wrong one costs a search for what was meant.
            match from_json(body or b"null"):
                case {"targets": list(targets)}:
                    check_targets(targets, service.settings)
            return JobSpec.model_validate_json(body)
        if kind == "multipart/form-data":
            async with read_form(request) as form:
                return await run_in_threadpool(spec_from_form, form, service, request.state.caller)
    except ValidationError as error:
        raise InputError(explain(error.errors()[:_MOST_ERRORS])) from None
    raise HTTPException(415, "send multipart/form-data (curl -F), or JSON with Content-Type: application/json.")
