"""Long polling: waiting for jobs to end. One query serves every client that waits, however many they are."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool

from normcheck_api.store import queue
from normcheck_api.store.database import Database, DatabaseDownError

_LEAST_PAUSE, _LONGEST_PAUSE = 0.03, 0.25
# The pause is this many times as long as the query, so that watching never takes much of the process.
_RESTRAINT = 20


class LongPolls:
    """The clients that wait for jobs to end.

    The database is asked, because another API process may be the one that ends a job.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[asyncio.Event, str] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def wait(self, job_id: str, seconds: float, has_left: Callable[[], Awaitable[bool]]) -> None:
        """Wait until the job has ended or is unknown, the time is up, the client has left, or the database is down."""
        ended, deadline = asyncio.Event(), time.monotonic() + seconds
        # One that has ended already must not wait for the watcher's next look.
        if not await run_in_threadpool(queue.open_jobs, self._database, [job_id]):
            return
        self._waiting[ended] = job_id
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            while (left := deadline - time.monotonic()) > 0:
                try:
                    await asyncio.wait_for(ended.wait(), min(left, 5))
                    return
                except TimeoutError:
                    if await has_left():
                        return
        finally:
            del self._waiting[ended]

    async def _watch(self) -> None:
        while asked := dict(self._waiting):
            began = time.monotonic()
            try:
                still_open = await run_in_threadpool(queue.open_jobs, self._database, list(set(asked.values())))
            except DatabaseDownError:
                still_open = set()
            for ended, job_id in asked.items():
                if job_id not in still_open:
                    ended.set()
            await asyncio.sleep(min(max(_LEAST_PAUSE, _RESTRAINT * (time.monotonic() - began)), _LONGEST_PAUSE))
