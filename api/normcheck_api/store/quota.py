"""How many jobs one token may have waiting."""

import time
import zlib

from sqlalchemy import Connection, func, select

from normcheck_api.store.schema import jobs

# Counting is slow for a long queue. So a count that left this much room is trusted for this long.
_ROOM, _TRUSTED_SECONDS = 2000, 0.5


class QueueFullError(Exception):
    pass


class Quota:
    def __init__(self, most: int) -> None:
        self._most = most
        self._roomy_until: dict[str | None, float] = {}

    def admit(self, token_id: str | None, connection: Connection) -> None:
        """Refuse a job if its token has too many waiting. Call it in the transaction that stores the job."""
        moment = time.monotonic()
        if moment < self._roomy_until.get(token_id, 0):
            return
        if connection.dialect.name != "sqlite":
            # One at a time until the commit, or all would see the same last free place. SQLite has one writer anyway.
            connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"quota {token_id}".encode()))))
        waiting = select(func.count()).where(jobs.c.state == "queued", jobs.c.token_id == token_id)
        room = self._most - connection.execute(waiting).scalar_one()
        if room <= 0:
            raise QueueFullError(
                f"this token has {self._most:,} jobs queued, the service's limit (NORMCHECK_MAX_QUEUED_JOBS). "
                "Wait for some to start, or cancel them."
            )
        if room > _ROOM:
            self._roomy_until[token_id] = moment + _TRUSTED_SECONDS
