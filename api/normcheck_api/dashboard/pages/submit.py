"""The form for a new job. The browser posts it to `POST /jobs`, as curl would."""

from collections import defaultdict

from fastapi import APIRouter, Request, Response

from normcheck.schema.fleet import Device
from normcheck.schema.spec import FILE_FLAGS, FLAGS
from normcheck_api.dashboard.rendering import PageRoute, render
from normcheck_api.routes import TheService
from normcheck_api.store import workers

router = APIRouter(route_class=PageRoute)


@router.get("/ui/submit")
def submit_page(request: Request, service: TheService) -> Response:
    offered: dict[str, list[Device]] = defaultdict(list)
    for worker in workers.list_all(service.database):
        if worker.state in ("idle", "busy"):
            for device in worker.devices:
                offered[device.target].append(device)
    files = [flag for flag in FILE_FLAGS.values() if flag.page]
    others = [flag for flag in FLAGS.values() if flag.page and flag not in files]
    return render(request, "submit.html", offered=dict(sorted(offered.items())), files=files, others=others)
