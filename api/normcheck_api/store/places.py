"""Where a job's queued runs stand in the queue."""

from collections import Counter

from sqlalchemy import Connection, bindparam, func, select

from normcheck.schema.fleet import WorkerOffer
from normcheck_api.store import queue, workers
from normcheck_api.store.database import now
from normcheck_api.store.schema import runs
from normcheck_api.store.turns import PLACING, Order, Waiting

_IS_QUEUED = runs.c.state == "queued"
_OWN = select(runs.c.id, runs.c.needs, *PLACING).where(runs.c.job_id == bindparam("job")).order_by(runs.c.number)
_KINDS = (runs.c.needs, runs.c.project, runs.c.priority)
_WAITING = (
    select(*_KINDS, func.count(), func.min(runs.c.number), func.count().filter(runs.c.number < bindparam("before")))
    .where(_IS_QUEUED)
    .group_by(*_KINDS)
)


def of_job(connection: Connection, job_id: str) -> dict[str, int]:
    """Give each queued run's place by its id, where 1 is next.

    A run counts those that the same kind of worker would take before it. Of several kinds, the best counts.
    """
    own = connection.execute(_OWN.where(_IS_QUEUED), {"job": job_id}).all()
    if not own:
        return {}
    groups = connection.execute(_WAITING, {"before": own[0].number}).all()
    offers = workers.online_offers(connection, now(connection)).values()
    kinds: list[tuple[frozenset[str], WorkerOffer | None]] = [(one.capabilities(), one) for one in offers]
    needs_of = {group.needs: queue.decode(group.needs) for group in groups}
    orders: dict[frozenset[str], Order] = {}
    places, siblings = {}, Counter[str]()
    for run in own:
        wanted, counts = needs_of[run.needs], []
        # With no worker for it, a run stands among those that ask for no more than it does.
        able = [kind for kind in kinds if wanted <= kind[0]]
        for capabilities, offer in able or [(wanted, None)]:
            if capabilities not in orders:
                orders[capabilities] = Order.of(connection, offer)
            waiting = [
                Waiting(project, priority, count, first, older + siblings[needs] * (project == run.project))
                for needs, project, priority, count, first, older in groups
                if needs_of[needs] <= capabilities
            ]
            counts.append(orders[capabilities].count_ahead(run.project, run.priority, waiting))
        places[run.id] = min(counts) + 1
        siblings[run.needs] += 1
    return places
