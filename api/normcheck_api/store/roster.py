"""What the online workers offer, without a query for every job."""

import time
from collections.abc import Iterable

from normcheck.schema.fleet import WorkerOffer, can_serve
from normcheck_api.store import workers
from normcheck_api.store.database import Database

_FRESH_SECONDS = 0.5


class Roster:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._offers: dict[str, WorkerOffer] = {}
        self._fresh_until = 0.0

    def offers(self, wanted: Iterable[frozenset[str]]) -> dict[str, WorkerOffer]:
        """Give the online workers' offers by queue.

        It may list a worker that has just left, but never lacks one that `wanted` would miss.
        """
        offers, moment = self._offers, time.monotonic()
        if moment >= self._fresh_until or not all(can_serve(offers.values(), needs) for needs in wanted):
            self._fresh_until = moment + _FRESH_SECONDS
            offers = self._offers = workers.offers(self._database)
        return offers
