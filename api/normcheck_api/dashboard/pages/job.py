"""A job, with one run in full: the worst, unless one is asked for."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request, Response

from normcheck.reports.command import reproduce
from normcheck.reports.wording import step_standing, whereabouts, worst_first
from normcheck.schema.results import Job, Run, StepError
from normcheck.schema.worst import count_outputs, wrong_outputs
from normcheck_api.dashboard import outputs, story, wording
from normcheck_api.dashboard.pages.submit import offered
from normcheck_api.dashboard.rendering import PageRoute, render
from normcheck_api.dashboard.switch import follow
from normcheck_api.routes import TheCaller, TheService
from normcheck_api.routes.jobs import load_job, with_links
from normcheck_api.service import Service
from normcheck_api.store import jobs, overview, workers
from normcheck_api.store.jobs import QueueFullError

router = APIRouter(route_class=PageRoute)
# A script calls these, so their errors stay JSON.
actions = APIRouter()


@router.get("/ui/jobs/{job_id}")
def job_page(job_id: str, request: Request, service: TheService) -> Response:
    job = load_job(request, service, job_id)
    follow(request, job)
    return _render(request, service, job, None)


@router.get("/ui/runs/{run_id}")
def run_page(run_id: str, request: Request, service: TheService) -> Response:
    return _render(request, service, *load_run(request, service, run_id))


def load_run(request: Request, service: Service, run_id: str) -> tuple[Job, Run]:
    named = overview.run_names(service.database, [run_id]).get(run_id)
    job = named and jobs.get(service.database, named.job_id, request.state.caller.projects)
    if job is None:
        raise HTTPException(404, f"there is no run {run_id!r}.")
    follow(request, job)
    return with_links(request, job), next(run for run in job.runs if run.id == run_id)


def bases_of(request: Request, service: Service, shown: Iterable[Job]) -> dict[str, overview.Origin]:
    """Give the jobs that these jobs' baselines led to, by their ids."""
    ids = [job.spec.base.job for job in shown if job.spec.base and job.spec.base.job]
    return overview.origins(service.database, ids, request.state.caller.projects) if ids else {}


@actions.post("/ui/jobs/{job_id}/rerun", status_code=202)
def rerun_job(
    job_id: str,
    request: Request,
    service: TheService,
    caller: TheCaller,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> dict[str, str]:
    """Submit a job again. The browser could post the spec itself, but JavaScript would round a large seed."""
    try:
        return {"id": service.rerun(load_job(request, service, job_id), caller, idempotency_key).id}
    except jobs.KeyReusedError as error:
        raise HTTPException(409, str(error)) from None
    except QueueFullError as error:
        raise HTTPException(429, str(error)) from None


def _render(request: Request, service: Service, job: Job, asked: Run | None) -> Response:
    in_order = [each for _, each in worst_first([job])]
    run = asked or in_order[0]
    with service.database.snapshot() as database:
        around = story.surroundings(database, job, run)
        fleet = workers.list_all(database) if run.outcome == "unavailable" else []
    return render(
        request,
        "job.html",
        job=job,
        run=run,
        runs=in_order,
        whole_job=asked is None,
        counts=Counter(map(wording.status, in_order)),
        branch=story.branch_of(job),
        around=around,
        on_offer=[target for target, offer in offered(fleet).items() if not offer.absence],
        wrong=wrong_outputs(run.checks),
        output_count=count_outputs(run.checks),
        outputs=outputs,
        bases=bases_of(request, service, [job]),
        steps=_steps(job, run),
        whereabouts=whereabouts,
        command=reproduce(job, run),
    )


def _steps(job: Job, run: Run) -> list[tuple[StepError, str]]:
    """The way from the original to the target, each step with its standing. Only a diagnosis knows more than names."""
    diagnosis = run.diagnosis
    if diagnosis and diagnosis.steps:
        return [(step, step_standing(diagnosis, step)) for step in diagnosis.steps]
    # A metric names its own reference.
    names = [*reversed(job.spec.chain_names()), run.target] if job.spec.reference_model and not run.metrics else []
    at_fault = diagnosis and diagnosis.step
    return [
        (StepError(name=name), "at fault" if name == at_fault else "" if number else "the truth")
        for number, name in enumerate(names)
    ]
