"""The `prune` command, which asks the service to cut old jobs down."""

from typing import Annotated

import httpx
import typer
from pydantic import ValidationError
from rich.filesize import decimal

from normcheck.errors import InputError, explain
from normcheck.schema.service import Amount, PruneReport, PruneRequest
from normcheck_cli.flags import JsonFile
from normcheck_cli.remote import connect
from normcheck_cli.terminal import check_writable, say, write_json


def prune(
    days: Annotated[
        float | None,
        typer.Option(metavar="N", help="Keep the jobs of this many days. Default: the service's setting."),
    ] = None,
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this project's jobs. Then --days overrides its own period.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: JsonFile = None,
) -> None:
    """Cut the old jobs of the service at NORMCHECK_URL down to summaries, and free their files. For admins."""
    check_writable(json)
    try:
        asked = PruneRequest(days=days, project=project, dry_run=dry_run)
    except ValidationError as error:
        raise InputError(explain(error.errors())) from None
    with connect(admin=True) as client:
        # The first pass over years of jobs takes as long as it takes.
        timeout = httpx.Timeout(None, connect=5)
        report = client.ask(PruneReport, "POST", "/prune", json=asked.model_dump(exclude_none=True), timeout=timeout)
    if not write_json(json, report.model_dump_json(indent=1)):
        return
    cut, removed = ("Would cut", "Would remove") if dry_run else ("Cut", "Removed")
    since = [f"{report.before:%Y-%m-%d %H:%M} UTC"] if report.before else []
    since += [f"{moment:%Y-%m-%d %H:%M} UTC in {name}" for name, moment in report.before_by_project.items()]
    say(f"{cut} {_counted(report.jobs, 'job')} from before {', or '.join(since)} down to summaries.")
    say(f"{removed} {_in_words(report.removed)}.")
    if report.kept_for_baselines.blobs:
        say(f"Kept for baselines: {_in_words(report.kept_for_baselines)}.")
    if report.kept_for_grace.blobs:
        say(f"Kept for now, as used within NORMCHECK_BLOB_GRACE_SECONDS: {_in_words(report.kept_for_grace)}.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _in_words(amount: Amount) -> str:
    return f"{_counted(amount.blobs, 'blob')} ({decimal(amount.bytes)})"
