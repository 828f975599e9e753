"""What a canary's result does to its worker and to that worker's runs."""

import logging
from typing import Any

from sqlalchemy import Connection, Row, select, update

from normcheck.schema.fleet import Canary, CanaryResult, Standing
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import runs, workers
from normcheck_api.store.workers import lineage, standing_of

logger = logging.getLogger(__name__)
# One good canary says little about a device that fails now and then.
GOOD_IN_A_ROW = 3


def record(database: Database, worker_id: str, result: CanaryResult) -> Standing | None:
    """Store a canary's result, and give the worker's standing, or None if it is not registered."""
    this_one = (workers.c.id == worker_id, ~workers.c.signed_off)
    with database.write() as connection:
        before = connection.execute(select(workers).where(*this_one).with_for_update()).first()
        if before is None:
            return None
        moment, flagged = now(connection), 0
        canary = Canary(**dict(result), finished_at=moment)
        values: dict[str, Any] = {"canary": canary.model_dump(mode="json"), "canary_wanted": False}
        if result.passed:
            values |= {"last_good_canary": moment, "canaries_owed": max(0, before.canaries_owed - 1)}
        elif result.passed is False:
            values["canaries_owed"] = GOOD_IN_A_ROW
            flagged = _flag_runs(connection, before)
        after = connection.execute(update(workers).where(*this_one).values(values).returning(workers)).one()
    about = {"worker": before.name}
    if after.canaries_owed and not before.canaries_owed:
        logger.error("quarantined, and %d runs flagged as suspect: %s", flagged, result.message, extra=about)
    elif before.canaries_owed and not after.canaries_owed:
        logger.info("out of quarantine", extra=about)
    return standing_of(after)


def _flag_runs(connection: Connection, worker: Row[Any]) -> int:
    """Mark as suspect the runs that the device began after its last good canary, in this process or an earlier one."""
    family = connection.execute(select(workers.c.id, workers.c.last_good_canary).where(lineage(worker))).all()
    query = update(runs).where(runs.c.worker_id.in_([one.id for one in family]), ~runs.c.suspect)
    if good := [one.last_good_canary for one in family if one.last_good_canary]:
        query = query.where(runs.c.started_at >= max(good))
    return connection.execute(query.where(runs.c.state != "cancelled").values(suspect=True)).rowcount
