"""The fleet. Workers do everything through these routes, so lab machines hold no database password."""

from contextlib import closing, suppress
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response

import normcheck
from normcheck.cache.blobs import WrongContentError
from normcheck.errors import InputError
from normcheck.schema.fleet import (
    EXPECTATION_MANIFEST,
    CanaryResult,
    Claim,
    Finish,
    Heartbeat,
    HeartbeatReply,
    LeaseReply,
    LookReply,
    LookRequest,
    MadeExpectation,
    Registration,
    Standing,
    Worker,
    WorkerList,
    WorkerOffer,
    are_compatible,
)
from normcheck_api.access import sight
from normcheck_api.routes import TheCaller, TheService, problems
from normcheck_api.service import Service
from normcheck_api.store import closer_looks, expectations, faults, queue, totals, workers

router = APIRouter(tags=["workers"])
WorkerId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]
# The name of a zip file's first member follows these.
_ZIP_HEADER_BYTES = 30
_UNKNOWN = problems({404: "The worker is not registered."})
_INCOMPATIBLE = problems({409: "The worker's version does not suit the service's."})


@router.get("/workers")
def list_workers(service: TheService, caller: TheCaller) -> WorkerList:
    """Each worker's device, versions and state, and the queued runs of each target."""
    fleet = sight.workers_for(service.database, caller, workers.list_all(service.database))
    return WorkerList(workers=fleet, backlog=sight.backlog_for(caller, totals.backlog(service.database)))


@router.post("/workers/{worker_id}/drain", responses=_UNKNOWN)
def drain_worker(worker_id: WorkerId, service: TheService) -> Worker:
    """Drain a worker. It finishes its run and takes no other until it is resumed, even if it restarts."""
    workers.drain(service.database, worker_id)
    return _worker(service, worker_id)


@router.post("/workers/{worker_id}/resume", responses=_UNKNOWN)
def resume_worker(worker_id: WorkerId, service: TheService) -> Worker:
    """End a drain. A quarantined worker runs its canary now, and returns if that passes."""
    workers.resume(service.database, worker_id)
    return _worker(service, worker_id)


async def _version_first(request: Request) -> None:
    """Refuse a worker of another version.

    This comes before the offer is validated, since that may have another shape.
    """
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        _require_compatible(str((await request.json())["host"]["normcheck"]))


@router.put("/workers/{worker_id}", dependencies=[Depends(_version_first)], responses=_INCOMPATIBLE)
def register_worker(worker_id: WorkerId, offer: WorkerOffer, service: TheService) -> Registration:
    settings = service.settings
    return Registration(
        **dict(workers.register(service.database, worker_id, offer, settings.lease_seconds)),
        id=worker_id,
        queue=offer.queue_name(),
        heartbeat_seconds=settings.heartbeat_seconds,
        canary_seconds=settings.canary_seconds,
    )


@router.delete("/workers/{worker_id}", status_code=204)
def remove_worker(worker_id: WorkerId, service: TheService) -> None:
    """Sign off. A run that it still holds is queued again."""
    workers.remove(service.database, worker_id)


@router.post("/workers/{worker_id}/heartbeat", responses=_UNKNOWN | _INCOMPATIBLE)
def heartbeat(worker_id: WorkerId, beat: Heartbeat, service: TheService) -> HeartbeatReply:
    """Stay online, and renew the lease if there is one."""
    presence = _heard_from(service, worker_id, beat)
    # A run that began before the service's upgrade may still end.
    if beat.lease is None:
        _require_compatible(presence.version)
    return HeartbeatReply(**dict(presence.standing), held=presence.held, canary_seconds=service.settings.canary_seconds)


@router.post(
    "/workers/{worker_id}/claim",
    response_model=Claim,
    responses={204: {"description": "No queued run suits this worker, or it is paused."}, **_UNKNOWN, **_INCOMPATIBLE},
)
def claim_run(worker_id: WorkerId, service: TheService) -> Claim | Response:
    """Give a worker its next run, or a job's expectation to make or to extend.

    A worker that holds a run gets that one again, since the last answer may never have reached it.
    """
    presence = _heard_from(service, worker_id, Heartbeat())
    _require_compatible(presence.version)
    database, seconds = service.database, service.settings.lease_seconds
    claim = queue.held_by(database, worker_id) or expectations.held_by(database, worker_id)
    offer = presence.offer() if claim is None and presence.standing.takes_runs else None
    if offer and offer.is_hosts_cpu:
        claim = closer_looks.claim(database, worker_id, seconds)
    if offer and claim is None:
        avoided = faults.left_to_others(database, worker_id)
        if offer.expects_for and expectations.backlog(database):
            active = [one.offer for one in workers.queues(database) for _ in range(one.active)]
            claim = expectations.claim(database, worker_id, offer, active, seconds, avoided)
        claim = claim or queue.claim(database, worker_id, offer, seconds, avoided)
    return claim or Response(status_code=204)


@router.post("/workers/{worker_id}/expectation")
def finish_expectation(worker_id: WorkerId, made: MadeExpectation, service: TheService) -> LeaseReply:
    """Take a job's expectation, and let its runs start. A blob that is missing or no expectation counts as none."""
    sha256 = made.sha256 if made.sha256 and _is_expectation(service, made.sha256) else None
    wanted = expectations.finish(service.database, worker_id, made.lease, sha256)
    if wanted:
        service.wake(wanted, service.offers.by_queue(wanted))
    return LeaseReply(held=wanted is not None or closer_looks.finish(service.database, worker_id, made.lease, sha256))


@router.post("/workers/{worker_id}/closer-look")
def ask_closer_look(worker_id: WorkerId, request: LookRequest, service: TheService) -> LookReply:
    """Ask the CPU's worker that made a run's expectation for a closer look. Repeat the request until it is done."""
    database = service.database
    held = queue.held_by(database, worker_id)
    if held is None or (held.run_id, held.attempt) != (request.lease.run_id, request.lease.attempt):
        return LookReply(done=True)
    if reply := closer_looks.reply_to(database, request):
        return reply
    maker_id = closer_looks.maker_of(database, held.job_id)
    for maker in workers.list_all(database, maker_id) if maker_id and maker_id != worker_id else ():
        if maker.is_hosts_cpu and maker.state in ("idle", "busy"):
            closer_looks.add(database, request, held.job_id, maker.id)
            # Alike workers share a queue, and a task goes to any of them. A busy maker claims it unwoken.
            alike = sum(one.states["idle"] for one in workers.queues(database) if one.name == maker.queue)
            service.dispatcher.wake([maker.queue] * alike)
            return LookReply(done=False)
    return LookReply(done=True)


def _is_expectation(service: Service, sha256: str) -> bool:
    """The workers of the job's runs may read that blob, so it must not be another job's model."""
    if service.blobs.has(sha256):
        with suppress(WrongContentError, FileNotFoundError), closing(service.blobs.read(sha256)) as chunks:
            return next(chunks).startswith(EXPECTATION_MANIFEST.encode(), _ZIP_HEADER_BYTES)
    return False


@router.post("/workers/{worker_id}/finish")
def finish_run(worker_id: WorkerId, finish: Finish, service: TheService) -> LeaseReply:
    """Take a run's result. A result for a lease that is no longer held changes nothing.

    With a `lab_fault`, the run may go to another worker instead.
    """
    if finish.result.outcome is None:
        raise InputError("a result needs an outcome.")
    if wanted := faults.hand_on(service.database, worker_id, finish):
        service.wake([wanted], service.offers.by_queue([wanted]))
        return LeaseReply(held=True)
    held = queue.finish(service.database, worker_id, finish.lease, finish.result, finish.reproducer_sha256)
    if held:
        faults.blame_earlier(service.database, finish.lease)
    return LeaseReply(held=held)


@router.post("/workers/{worker_id}/canary", responses=_UNKNOWN)
def report_canary(worker_id: WorkerId, result: CanaryResult, service: TheService) -> Standing:
    """Take a canary's result. A failure quarantines the worker, and flags its runs since the last good canary."""
    standing = workers.record_canary(service.database, worker_id, result)
    if standing is None:
        raise _not_registered()
    return standing


def _worker(service: Service, worker_id: str) -> Worker:
    for worker in workers.list_all(service.database, worker_id):
        return worker
    raise _not_registered()


def _heard_from(service: Service, worker_id: str, beat: Heartbeat) -> workers.Presence:
    presence = workers.heard_from(service.database, worker_id, service.settings.lease_seconds, beat)
    if presence is None:
        raise _not_registered()
    return presence


def _not_registered() -> HTTPException:
    return HTTPException(404, "this worker is not registered.")


def _require_compatible(version: str) -> None:
    if not are_compatible(version, normcheck.__version__):
        raise HTTPException(
            409,
            f"this worker's version of normcheck, {version[:40]!r}, is incompatible with the service's, "
            f"{normcheck.__version__}. Install the service's version on the worker.",
        )
