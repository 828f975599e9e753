"""Which blobs a token that is bound to projects may use: those that it uploaded, and those of its projects' jobs.

A hash proves nothing, since reports and model cards print it. A grant goes when its blob does.
"""

from collections.abc import Collection

from sqlalchemy import Connection, literal, select

from normcheck_api.store.database import Database, upsert
from normcheck_api.store.schema import Text, blob_grants, blobs


def to_project(connection: Connection, project: str, hashes: Collection[str]) -> None:
    _grant(connection, f"project {project}", hashes)


def to_token(database: Database, token_id: str, hashes: Collection[str]) -> None:
    with database.write() as connection:
        _grant(connection, f"token {token_id}", hashes)


def granted(database: Database, token_id: str, projects: Collection[str], hashes: Collection[str]) -> set[str]:
    holders = [f"token {token_id}", *(f"project {project}" for project in projects)]
    query = select(blob_grants.c.sha256).where(blob_grants.c.sha256.in_(hashes), blob_grants.c.holder.in_(holders))
    with database.read() as connection:
        return set(connection.scalars(query))


def _grant(connection: Connection, holder: str, hashes: Collection[str]) -> None:
    # In one order, so that two jobs with the same new files cannot deadlock.
    stored = select(blobs.c.sha256, literal(holder, Text)).where(blobs.c.sha256.in_(hashes)).order_by(blobs.c.sha256)
    add = upsert(connection, blob_grants).from_select(["sha256", "holder"], stored)
    connection.execute(add.on_conflict_do_nothing())
