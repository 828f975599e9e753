"""What belongs to a token: the workers that it registered, the blobs of their runs, and the jobs that it sent."""

from contextlib import suppress
from datetime import timedelta

from sqlalchemy import delete, insert, select
from sqlalchemy.exc import IntegrityError

from normcheck.schema.spec import JobSpec
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import jobs, runs, worker_owners, workers

# Longer than any lease, so that no run is still held under a forgotten id.
_FORGET_AFTER = timedelta(days=2)


def owner_of(database: Database, worker_id: str) -> str | None:
    with database.read() as connection:
        query = select(worker_owners.c.token_id).where(worker_owners.c.worker_id == worker_id)
        token_id: str | None = connection.scalar(query)
    return token_id


def take(database: Database, worker_id: str, token_id: str) -> str | None:
    """Give the worker's id to this token, unless another was quicker. Returns its owner."""
    with suppress(IntegrityError), database.write() as connection:
        moment = now(connection)
        gone = worker_owners.c.worker_id.not_in(select(workers.c.id))
        connection.execute(delete(worker_owners).where(gone, worker_owners.c.since < moment - _FORGET_AFTER))
        connection.execute(insert(worker_owners).values(worker_id=worker_id, token_id=token_id, since=moment))
    return owner_of(database, worker_id)


def held_blobs(database: Database, token_id: str) -> set[str]:
    query = (
        select(jobs.c.spec)
        .join(runs)
        .join(worker_owners, worker_owners.c.worker_id == runs.c.worker_id)
        .where(runs.c.state == "running", worker_owners.c.token_id == token_id)
    )
    with database.read() as connection:
        specs = connection.scalars(query).all()
    return {file.sha256 for spec in specs for file in JobSpec.model_validate(spec).files()}


def sender_of(database: Database, job_id: str) -> str | None:
    with database.read() as connection:
        token_id: str | None = connection.scalar(select(jobs.c.token_id).where(jobs.c.id == job_id))
    return token_id
