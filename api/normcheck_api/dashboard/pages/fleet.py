"""The lab: its workers, and what waits for them."""

from collections import Counter, defaultdict

from fastapi import APIRouter, Request, Response

from normcheck_api.access import sight
from normcheck_api.dashboard.rendering import PageRoute, render
from normcheck_api.routes import TheCaller, TheService
from normcheck_api.store import overview, totals, workers

router = APIRouter(route_class=PageRoute)


@router.get("/ui/fleet")
def fleet_page(request: Request, service: TheService, caller: TheCaller) -> Response:
    fleet = sight.workers_for(service.database, caller, workers.list_all(service.database))
    waiting = {each.target: each for each in sight.backlog_for(caller, totals.backlog(service.database))}
    ready = [worker.capabilities() for worker in fleet if worker.state in ("idle", "busy")]
    needs: dict[str, list[frozenset[str]]] = defaultdict(list)
    for target, wanted in overview.queued_needs(service.database):
        needs[target if caller.projects is None else target.partition(",")[0]].append(wanted)
    known = {device.target for worker in fleet for device in worker.devices}
    targets = sorted(known | waiting.keys(), key=lambda target: (target not in waiting, target))
    return render(
        request,
        "fleet.html",
        workers=sorted(fleet, key=lambda worker: (worker.state != "quarantined", worker.state == "offline")),
        states=Counter(worker.state for worker in fleet),
        runs=overview.run_names(service.database, [worker.run_id for worker in fleet if worker.run_id]),
        targets=targets,
        waiting=waiting,
        # A target's queued runs may need more than its device, as a pool. The one that is worst off counts.
        serving={
            target: min(
                sum(wanted <= can for can in ready) for wanted in needs[target] or [frozenset({f"target {target}"})]
            )
            for target in targets
        },
        departed=workers.departed(service.database),
    )
