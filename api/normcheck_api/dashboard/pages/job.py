"""A job's pages: the form that submits it, and the job with one run in full (the worst, unless one is asked for)."""

from collections import defaultdict
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Request, Response

from normcheck.reports.command import reproduce
from normcheck.reports.wording import step_standing, whereabouts
from normcheck.schema.fleet import Device
from normcheck.schema.options import DATA, LANGUAGE
from normcheck.schema.results import Job, OutputResult, Run, StepError
from normcheck.schema.spec import FILE_FLAGS, FLAGS
from normcheck_api.dashboard import wording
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
_DATA_FILES = ("dataset", "classes", "preprocessor", "tokenizer")


class Gauge(NamedTuple):
    """One limit on an output. `used` is 1 at the limit, and None where that has no meaning."""

    norm: str
    value: str
    limit: str
    used: float | None = None


@router.get("/ui/submit")
def submit_page(request: Request, service: TheService) -> Response:
    """Show the form for a new job. The browser posts it to `POST /jobs`, as curl would."""
    offered: dict[str, list[Device]] = defaultdict(list)
    for worker in workers.list_all(service.database):
        if worker.state in ("idle", "busy"):
            for device in worker.devices:
                offered[device.target].append(device)
    shown = [flag for flag in FLAGS.values() if flag.page]
    of_data = [flag for flag in shown if flag.group == DATA or flag.key in _DATA_FILES]
    of_data += [flag for flag in shown if flag.place[0] == "image"]
    of_language = [flag for flag in shown if flag.group == LANGUAGE or flag.key == "prompts"]
    sections = {
        "A language model": of_language,
        "A data set, and how pictures are prepared": of_data,
        "Inputs, limits and labels": [flag for flag in shown if flag not in of_data + of_language],
    }
    return render(request, "submit.html", offered=dict(sorted(offered.items())), sections=sections, files=FILE_FLAGS)


@router.get("/ui/jobs/{job_id}")
def job_page(job_id: str, request: Request, service: TheService) -> Response:
    job = load_job(request, service, job_id)
    follow(request, job)
    return _render(request, job, min(job.runs, key=wording.rank), whole_job=True)


@router.get("/ui/runs/{run_id}")
def run_page(run_id: str, request: Request, service: TheService) -> Response:
    return _render(request, *load_run(request, service, run_id), whole_job=False)


def load_run(request: Request, service: Service, run_id: str) -> tuple[Job, Run]:
    named = overview.run_names(service.database, [run_id]).get(run_id)
    job = named and jobs.get(service.database, named.job_id, request.state.caller.projects)
    if job is None:
        raise HTTPException(404, f"there is no run {run_id!r}.")
    follow(request, job)
    return with_links(request, job), next(run for run in job.runs if run.id == run_id)


@actions.post("/ui/jobs/{job_id}/rerun", status_code=202)
def rerun_job(job_id: str, request: Request, service: TheService, caller: TheCaller) -> dict[str, str]:
    """Submit a job again. The browser could post the spec itself, but JavaScript would round a large seed."""
    try:
        return {"id": service.rerun(load_job(request, service, job_id), caller).id}
    except QueueFullError as error:
        raise HTTPException(429, str(error)) from None


def _render(request: Request, job: Job, run: Run, *, whole_job: bool) -> Response:
    outputs = [(check.name, output) for check in run.checks for output in check.outputs]
    # One comparison for each output: the first that fails, or else the first.
    outputs.sort(key=lambda pair: pair[1].passed is not False)
    worst: dict[str, tuple[str, OutputResult]] = {}
    for check, output in outputs:
        if output.worst or output.histogram:
            worst.setdefault(output.name, (check, output))
    return render(
        request,
        "job.html",
        job=job,
        run=run,
        whole_job=whole_job,
        worst_outputs=list(worst.values()),
        steps=_steps(job, run),
        whereabouts=whereabouts,
        gauges=_gauges,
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


def _gauges(output: OutputResult) -> list[Gauge]:
    limits, found = output.limits, []

    def at_most(norm: str, value: float | None, limit: float) -> Gauge:
        used = value / limit if value is not None and limit else None
        return Gauge(norm, wording.figure(value), f"limit {wording.figure(limit)}", used)

    if output.floors is not None and "floors" in limits:
        return [at_most("floors", output.floors, limits["floors"])]
    found += [at_most(norm, getattr(output, norm), limits[norm]) for norm in ("l1", "linf", "l2_rel") if norm in limits]
    if "rel_max" in limits and output.max_expected is not None:
        found.append(at_most("linf", output.linf, limits["rel_max"] * output.max_expected))
    if "cosine" in limits:
        cosine = wording.MISSING if output.cosine is None else f"{output.cosine:.7g}"
        found.append(Gauge("cosine", cosine, f"at least {limits['cosine']:g}"))
    if "top_k" in limits or "agreement" in limits:
        agreement, least = wording.figure(output.top_k_agreement), limits.get("agreement", 1)
        found.append(Gauge(f"top-{limits.get('top_k', 1):g}", agreement, f"at least {least:g}"))
    if "rtol" in limits or "atol" in limits:
        found.append(Gauge("each error", "", f"limit {limits.get('atol', 0):g} + {limits.get('rtol', 0):g}·|expected|"))
    return found
