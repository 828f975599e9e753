"""What a token that is bound to projects gets to see of the parts that all projects share: blobs and the fleet."""

import re
from collections.abc import Collection, Sequence

from normcheck.schema.fleet import Backlog, Worker
from normcheck_api.access.authenticator import Caller
from normcheck_api.store import grants, projects
from normcheck_api.store.database import Database


def hidden_blobs(database: Database, caller: Caller, hashes: Collection[str]) -> set[str]:
    """Give those of these blobs that the caller must be told are missing, whether or not the service has them."""
    if caller.projects is None or caller.token_id is None:
        return set()
    return set(hashes) - grants.granted(database, caller.token_id, caller.projects, hashes)


def note_upload(database: Database, caller: Caller, hashes: Collection[str]) -> None:
    """Let the caller use blobs whose content it has supplied."""
    if caller.projects is not None and caller.token_id:
        grants.to_token(database, caller.token_id, hashes)


def workers_for(database: Database, caller: Caller, fleet: list[Worker]) -> list[Worker]:
    """A worker that is at another project's job is busy, and no more is told."""
    if caller.projects is None:
        return fleet
    own = projects.jobs_among(database, [worker.job_id for worker in fleet if worker.job_id], caller.projects)
    shown = [worker.model_copy(deep=True) for worker in fleet]
    for worker in shown:
        if worker.job_id not in own:
            worker.job_id = worker.run_id = None
        if worker.canary:  # it may name the run that showed the worker's fault
            worker.canary.message = re.sub(r"\b[0-9a-f]{32}\b", "(hidden)", worker.canary.message)
    return shown


def backlog_for(caller: Caller, backlog: Sequence[Backlog]) -> list[Backlog]:
    """Count queued runs by runtime and device alone, since a target's keys can name another project's files."""
    if caller.projects is None:
        return list(backlog)
    merged: dict[str, Backlog] = {}
    for one in sorted(backlog, key=lambda one: one.oldest_at):
        device = one.target.partition(",")[0]
        merged.setdefault(device, one.model_copy(update={"target": device, "depth": 0})).depth += one.depth
    return [merged[device] for device in sorted(merged)]
