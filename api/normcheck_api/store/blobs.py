"""The list of stored blobs. A blob's row is also the lock that orders its use and its removal."""

from collections.abc import Callable
from datetime import datetime, timedelta

from sqlalchemy import delete
from sqlalchemy.dialects import postgresql, sqlite

from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import blobs


def hold(database: Database, sha256: str, size: int, seconds: float, *, size_is_sure: bool) -> int:
    """Keep a blob from removal for `seconds`, and give the size with which it was stored.

    It waits for a removal that is under way, so a blob that is found after this call stays.
    """
    with database.write() as connection:
        until = now(connection) + timedelta(seconds=seconds)
        insert = sqlite.insert(blobs) if connection.dialect.name == "sqlite" else postgresql.insert(blobs)
        changes = {"held_until": until, "size": size if size_is_sure else blobs.c.size}
        row = insert.values(sha256=sha256, size=size, held_until=until)
        upsert = row.on_conflict_do_update(index_elements=["sha256"], set_=changes)
        stored: int = connection.execute(upsert.returning(blobs.c.size)).scalar_one()
    return stored


def remove(database: Database, sha256: str, unheld_at: datetime, remove_content: Callable[[str], None]) -> bool:
    """Remove a blob. Gives False if someone has held it since, or another process has removed it."""
    with database.write() as connection:
        unheld = delete(blobs).where(blobs.c.sha256 == sha256, blobs.c.held_until < unheld_at)
        if not connection.execute(unheld).rowcount:
            return False
        # Before the commit, while the row is locked. If this fails, the row stays for the next try.
        remove_content(sha256)
        return True
