"""The `cancel` command, which ends jobs on the service by their ids or by a filter."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from normcheck.client import AccessError, Client, NotFoundError
from normcheck.errors import InputError, quoted
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import JobHeader
from normcheck.schema.service import JobPage, ProjectList
from normcheck_cli.remote import connect
from normcheck_cli.revision import find_repository
from normcheck_cli.terminal import note, say

_FILTERS = "Filters"


def _filter(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=_FILTERS)


def cancel(
    jobs: Annotated[list[str] | None, typer.Argument(metavar="JOB", help="A job's id, or its page's address.")] = None,
    project: Annotated[str | None, _filter("NAME", "Default: the repository, or the only one that matches.")] = None,
    name: Annotated[str | None, _filter("NAME", "The model's name.")] = None,
    branch: Annotated[str | None, _filter("NAME", "The model's branch.")] = None,
    commit: Annotated[str | None, _filter("HASH", "The model's commit, in full.")] = None,
    target: Annotated[str | None, _filter("RUNTIME:DEVICE", "Jobs with a run on this target.")] = None,
    label: Annotated[list[str] | None, _filter("KEY=VALUE", "Repeat for more. All must match.")] = None,
    state: Annotated[Literal["queued", "running"] | None, _filter("queued|running", "Default: both.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="With no other filter: every job of the project.", rich_help_panel=_FILTERS)
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say which jobs are meant.")] = False,
) -> None:
    """Cancel jobs on the service at NORMCHECK_URL, by their ids or by filters."""
    given = {"project": project, "name": name, "branch": branch, "commit": commit, "target": target, "state": state}
    pairs = [*given.items(), *(("label", one) for one in label or ())]
    filters = [(key, os.fsencode(value).decode(errors="replace")) for key, value in pairs if value is not None]
    # A variable that is not set must not widen a filter to every job.
    for key in (key for key, value in filters if not value.strip()):
        raise InputError(f"--{key} is empty.")
    if bool(jobs) == bool(filters or every):
        raise InputError("name jobs by their ids or by filters, such as --branch NAME or --all, and not by both.")
    with connect(admin=True) as client:
        found = [_named(client, text) for text in jobs] if jobs else _in_one_project(client, filters)
        refused = [job for job in found if not _cancel(client, job, dry_run=dry_run)]
    if not found:
        say("No queued or running job matches.")
    if refused:
        raise InputError(
            f"{len(refused)} of {len(found)} jobs go on: only their own token or an admin's may cancel them."
        )


def _named(client: Client, text: str) -> JobHeader:
    if named := re.fullmatch(r"(?:.*/jobs/)?([0-9a-f]{32})/?(?:[?#].*)?", text.strip()):
        try:
            return client.job(named[1])
        except NotFoundError:
            raise InputError(f"there is no job {named[1]}.") from None
    raise InputError(f"{text!r} is not a job's id, which has 32 hexadecimal digits, nor a job's address.")


def _in_one_project(client: Client, filters: list[tuple[str, str]]) -> list[JobHeader]:
    """Find the open jobs that match. Teams share names of models and branches, so a filter never spans projects."""
    found = list({job.id: job for job in _open_jobs(client, filters)}.values())
    if "project" in dict(filters) or not found:
        return found
    projects = sorted({job.project or DEFAULT_PROJECT for job in found})
    repository = find_repository()
    if repository and len(client.ask(ProjectList, "GET", "/projects").projects) > 1:
        own = [
            job for job in found if repository.lower() in {str(one).lower() for one in (job.project, job.repository)}
        ]
        if len({job.project for job in own}) == 1:
            return own
    elif len(projects) == 1:
        return found
    raise InputError(f"the jobs that match are in {quoted(projects)}. Choose one with --project.")


def _open_jobs(client: Client, filters: list[tuple[str, str]]) -> Iterator[JobHeader]:
    # Queued ones first, so that a job that starts meanwhile is still found.
    for state in [[]] if "state" in dict(filters) else [[("state", "queued")], [("state", "running")]]:
        cursor: list[tuple[str, str]] = []
        while True:
            page = client.ask(JobPage, "GET", "/jobs", params=[*filters, *state, *cursor, ("limit", "500")])
            yield from page.jobs
            if page.next_cursor is None:
                break
            cursor = [("cursor", page.next_cursor)]


def _cancel(client: Client, job: JobHeader, *, dry_run: bool) -> bool:
    """Cancel one job and say so. Gives False if the token may not."""
    about = " ".join(filter(None, (job.id, job.name, job.branch)))
    if dry_run or job.ended:
        say(f"{'already ended' if job.ended else 'would cancel'}: {about}")
        return True
    try:
        state = client.cancel(job.id).state
    except AccessError:
        note(f"not cancelled: {about}" + (f", sent by {job.token_name}" if job.token_name else ""))
        return False
    say(f"{'cancelled' if state == 'cancelled' else 'already ended'}: {about}")
    return True
