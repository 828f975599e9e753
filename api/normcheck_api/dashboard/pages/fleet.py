"""The lab: its workers, and what waits for them."""

from collections import Counter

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
    serving = Counter(
        target
        for worker in fleet
        if worker.state in ("idle", "busy")
        for target in {device.target for device in worker.devices}
    )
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
        serving={target: serving[_on_its_machine(target)] for target in targets},
    )


def _on_its_machine(target: str) -> str:
    """Give a target with only those keys that say where it runs. It is not parsed, as only a worker may know it."""
    head, *keys = target.split(",")
    return ",".join([head, *(key for key in keys if key.startswith("board="))])
