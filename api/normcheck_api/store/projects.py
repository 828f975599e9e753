"""The projects that have jobs, and the models whose history began before any repository was named.

Those models are in the default project. `unfiled` notes who sent each, and which repository has taken it over.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select, true, update

from normcheck_api.store.database import Database, upsert
from normcheck_api.store.schema import jobs, projects, tokens, unfiled

# Stands for the sender of a job that came with no token.
NO_TOKEN = ""


class Unfiled(NamedTuple):
    """What is known of a model that was sent from a branch or a commit, but with no repository."""

    senders: set[str]
    heir: str | None


def among(column: ColumnElement[str], names: Collection[str] | None) -> ColumnElement[bool]:
    """Give the condition that a row is of one of these projects. None stands for all."""
    return true() if names is None else column.in_(sorted(names))


def record(connection: Connection, name: str, default_branch: str | None) -> None:
    """Note a job's project. Its row is written only when it changes, since all of the project's jobs share it."""
    row = connection.execute(select(projects).where(projects.c.name == name)).first()
    if row is None:
        add = upsert(connection, projects).values(name=name, default_branch=default_branch)
        connection.execute(add.on_conflict_do_nothing())
    elif default_branch not in (None, row.default_branch):
        connection.execute(update(projects).where(projects.c.name == name).values(default_branch=default_branch))


def default_branches(database: Database, names: Collection[str] | None) -> dict[str, str | None]:
    """Give those of these projects that have jobs, each with its default branch if a client has named one."""
    with database.read() as connection:
        rows = connection.execute(select(projects).where(among(projects.c.name, names)))
        return {row.name: row.default_branch for row in rows}


def spelling(database: Database, repository: str) -> str:
    """Give a repository's name as an existing project has it. A clone's address may be typed in any case."""
    with database.read() as connection:
        alike = select(projects.c.name).where(func.lower(projects.c.name) == func.lower(repository))
        first: str | None = connection.scalar(alike.order_by(projects.c.name).limit(1))
    return first or repository


def jobs_among(database: Database, job_ids: Collection[str], names: Collection[str]) -> set[str]:
    """Give those of these jobs that are in one of these projects."""
    with database.read() as connection:
        return set(connection.scalars(select(jobs.c.id).where(jobs.c.id.in_(job_ids), among(jobs.c.project, names))))


def note_unfiled(connection: Connection, name: str, token_id: str | None) -> None:
    sender = {"name": name, "token_id": token_id or NO_TOKEN}
    connection.execute(upsert(connection, unfiled).on_conflict_do_nothing(), sender)


def find_unfiled(database: Database, name: str) -> Unfiled:
    with database.read() as connection:
        rows = connection.execute(select(unfiled).where(unfiled.c.name == name)).all()
    return Unfiled({row.token_id for row in rows}, min((row.heir for row in rows if row.heir), default=None))


def inherit(database: Database, name: str, repository: str) -> Unfiled:
    """Let a repository take a model over, unless another was quicker."""
    with database.write() as connection:
        free = update(unfiled).where(unfiled.c.name == name, unfiled.c.heir.is_(None))
        connection.execute(free.values(heir=repository))
    return find_unfiled(database, name)


def predates_projects(database: Database, token_id: str | None) -> bool:
    with database.read() as connection:
        return bool(connection.scalar(select(tokens.c.predates_projects).where(tokens.c.id == token_id)))
