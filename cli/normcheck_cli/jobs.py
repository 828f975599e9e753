"""`run`, `compare` and `submit`: the same jobs, here or on the service."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from normcheck.engine.local import plan_here, run_jobs
from normcheck.engine.pickled_tensors import for_upload
from normcheck.errors import InputError
from normcheck.plan.flags import ChooseTargets, JobFlags
from normcheck.plan.jobfile import read_job_file
from normcheck.plan.request import JobRequest
from normcheck.schema.flags import Typed
from normcheck_cli.devices import default_targets
from normcheck_cli.flags import REPORTS, JsonFile, job_flags
from normcheck_cli.outputs import CsvFile, JunitFile, MarkdownFile, Outputs
from normcheck_cli.revision import find_repository, with_checkout, with_revision
from normcheck_cli.terminal import progress

JobFile = Annotated[
    Path | None,
    typer.Option("--file", "-f", metavar="FILE", help="A job file, in place of MODEL.", rich_help_panel="Job file"),
]
Reproducers = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Put reproducers here. Default: the cache, or the service.", rich_help_panel=REPORTS
    ),
]
Only = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Just this model of the job file.", rich_help_panel="Job file")
]


@job_flags()
def run(
    typed: Typed,
    file: JobFile = None,
    only: Only = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    csv: CsvFile = None,
    reproducers: Reproducers = None,
) -> None:
    """Check a model on this machine. With no --target, on every real device that opens here."""
    _run_here(typed, file, only, Outputs(json, junit, markdown, csv), reproducers, default_targets)


@job_flags(without=["model", "base_model", "baseline"])
def compare(
    typed: Typed,
    base: Annotated[str, typer.Argument(metavar="BASE", help="The model as it was.")],
    candidate: Annotated[str | None, typer.Argument(metavar="CANDIDATE", help="Default: BASE.")] = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    csv: CsvFile = None,
    reproducers: Reproducers = None,
) -> None:
    """Check a candidate, and fail if it is slower than the base or answers differently.

    The base is another model, or another target. On the service, use `submit CANDIDATE --base-model BASE`.
    """
    if candidate is None and "config" in typed:
        typed = {"base_config": typed["config"], **typed}
    typed = {"model": base if candidate is None else candidate, "base_model": base, **typed}
    _run_here(typed, None, None, Outputs(json, junit, markdown, csv), reproducers)


@job_flags()
def submit(
    typed: Typed,
    file: JobFile = None,
    only: Only = None,
    json: JsonFile = None,
    junit: JunitFile = None,
    markdown: MarkdownFile = None,
    csv: CsvFile = None,
    reproducers: Reproducers = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The same key gives the same job, as for a retried CI step.")
    ] = None,
) -> None:
    """Check a model on the service at NORMCHECK_URL, and wait for the verdict."""
    from normcheck_cli.remote import connect, save_reproducers, send_and_wait  # the service's client

    outputs = Outputs(json, junit, markdown, csv)
    outputs.check()
    with connect() as client, progress() as report:
        jobs = with_checkout([for_upload(job) for job in _requests(typed, file, only)])
        results = send_and_wait(client, jobs, report, idempotency_key)
        if reproducers:
            save_reproducers(client, results, reproducers)
    outputs.conclude(results, typed, file, client.url)


def _run_here(
    typed: Typed,
    file: Path | None,
    only: Sequence[str] | None,
    outputs: Outputs,
    reproducers: Path | None,
    choose_targets: ChooseTargets | None = None,
) -> NoReturn:
    outputs.check()
    with progress() as report:
        # All are checked before the first one runs.
        plans = [plan_here(job) for job in with_revision(_requests(typed, file, only, choose_targets))]
        results = run_jobs(plans, report, reproducers)
    repository = find_repository()
    for job in results:
        job.repository, job.project = repository, job.project or repository
    outputs.conclude(results, typed, file)


def _requests(
    typed: Typed, file: Path | None, only: Sequence[str] | None, choose_targets: ChooseTargets | None = None
) -> list[JobRequest]:
    if file is None:
        if only:
            raise InputError("--only chooses from a job file. Add -f FILE.")
        return [JobFlags(**typed).request(choose_targets=choose_targets)]

    if clash := [name for name in ("model", "config", "inputs", "expected", "sha256") if name in typed]:
        raise InputError(f"with -f, {clash[0]!r} belongs in the job file. To choose among its models, use --only.")
    return read_job_file(file, dict(typed), only or (), choose_targets)
