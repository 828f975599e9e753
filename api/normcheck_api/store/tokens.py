"""Tokens, and what belongs to each: the workers that it registered, the blobs of their runs, and its jobs.

A token is stored by the hash of its secret. None is ever deleted, so a service that had one stays closed.
"""

import secrets
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import Connection, delete, insert, select, update
from sqlalchemy.exc import IntegrityError

from normcheck.schema.service import Role, Token
from normcheck.schema.spec import JobSpec
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import closer_looks, expectations, jobs, runs, tokens, worker_owners, workers

_SHOWN = [tokens.c[name] for name in Token.model_fields]
_VALID = tokens.c.revoked_at.is_(None)
# Longer than any lease, so that no run is still held under a forgotten id.
_FORGET_AFTER = timedelta(days=2)


def create(database: Database, name: str, role: Role, sha256: str, projects: list[str] | None = None) -> Token:
    with database.write() as connection:
        return _insert(connection, name, role, sha256, projects)


def adopt(database: Database, name: str, role: Role, sha256: str) -> bool:
    """Make this the secret of the token that a setting names. False if it is known, and not valid for this role."""
    # Another process that starts at this moment may store it first.
    with suppress(IntegrityError), database.write() as connection:
        if connection.scalar(select(tokens.c.id).where(tokens.c.sha256 == sha256)) is None:
            earlier = select(tokens.c.id).where(tokens.c.name == name, tokens.c.role == role, _VALID)
            if token_id := connection.scalar(earlier):
                connection.execute(update(tokens).where(tokens.c.id == token_id).values(sha256=sha256))
            else:
                _insert(connection, name, role, sha256)
    token = find(database, sha256)
    return token is not None and token.role == role


def revoke(database: Database, token_id: str) -> Token | None:
    with database.write() as connection:
        connection.execute(update(tokens).where(tokens.c.id == token_id, _VALID).values(revoked_at=now(connection)))
        row = connection.execute(select(*_SHOWN).where(tokens.c.id == token_id)).mappings().first()
    return Token.model_validate(dict(row)) if row else None


def find(database: Database, sha256: str) -> Token | None:
    with database.read() as connection:
        row = connection.execute(select(*_SHOWN).where(tokens.c.sha256 == sha256, _VALID)).mappings().first()
    return Token.model_validate(dict(row)) if row else None


def ever_made(database: Database) -> bool:
    with database.read() as connection:
        return connection.scalar(select(tokens.c.id).limit(1)) is not None


def list_all(database: Database) -> list[Token]:
    with database.read() as connection:
        rows = connection.execute(select(*_SHOWN).order_by(tokens.c.created_at, tokens.c.id)).mappings()
        return [Token.model_validate(dict(row)) for row in rows]


def owner_of(database: Database, worker_id: str) -> str | None:
    with database.read() as connection:
        query = select(worker_owners.c.token_id).where(worker_owners.c.worker_id == worker_id)
        token_id: str | None = connection.scalar(query)
    return token_id


def take_worker(database: Database, worker_id: str, token_id: str) -> str | None:
    """Give the worker's id to this token, unless another was quicker. Returns its owner."""
    with suppress(IntegrityError), database.write() as connection:
        moment = now(connection)
        gone = worker_owners.c.worker_id.not_in(select(workers.c.id))
        connection.execute(delete(worker_owners).where(gone, worker_owners.c.since < moment - _FORGET_AFTER))
        connection.execute(insert(worker_owners).values(worker_id=worker_id, token_id=token_id, since=moment))
    return owner_of(database, worker_id)


def held_blobs(database: Database, token_id: str) -> set[str]:
    """Give the files and the expectations of the jobs that this token's workers are at work on."""
    own = select(worker_owners.c.worker_id).where(worker_owners.c.token_id == token_id)
    on_runs, *on_others = (
        select(table.c.job_id).where(table.c.state == "running", table.c.worker_id.in_(own))
        for table in (runs, expectations, closer_looks)
    )
    query = select(jobs.c.spec, expectations.c.sha256).outerjoin_from(jobs, expectations)
    its_runs = runs.c.state == "running", runs.c.worker_id.in_(own)
    answers = select(closer_looks.c.sha256).join_from(closer_looks, runs).where(*its_runs)
    with database.read() as connection:
        held = list(connection.scalars(on_runs.union_all(*on_others)))
        looks = set(connection.scalars(answers))
        found = connection.execute(query.where(jobs.c.id.in_(held))).all()
    files = {file.sha256 for job in found for file in JobSpec.model_validate(job.spec).files()}
    return files | {job.sha256 for job in found if job.sha256} | set(filter(None, looks))


def sender_of(database: Database, job_id: str) -> str | None:
    with database.read() as connection:
        token_id: str | None = connection.scalar(select(jobs.c.token_id).where(jobs.c.id == job_id))
    return token_id


def _insert(connection: Connection, name: str, role: Role, sha256: str, projects: list[str] | None = None) -> Token:
    token = Token(id=secrets.token_hex(6), name=name, role=role, projects=projects, created_at=now(connection))
    connection.execute(insert(tokens).values(**token.model_dump(), sha256=sha256))
    return token
