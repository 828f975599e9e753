"""Probes and Prometheus metrics, for whoever runs the service."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from normcheck.schema.fleet import Backlog, Worker, WorkerState
from normcheck_api.routes import TheService
from normcheck_api.store import totals, workers
from normcheck_api.store.database import Database

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/healthz")
async def alive() -> Health:
    return Health(status="ok")


@router.get("/readyz")
def ready(service: TheService) -> Health:
    """Tell whether both the database and the broker answer. Jobs are accepted even while the broker does not."""
    service.database.ping()
    if not service.dispatcher.is_reachable():
        raise HTTPException(503, "the broker does not answer.")
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService) -> Response:
    """Give the metrics for Prometheus. They are read from the database, so every API process gives the same figures."""
    return Response(generate_latest(_Metrics(service.database)), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _Metrics(Collector):
    database: Database

    def collect(self) -> Iterator[Metric]:
        fleet = workers.list_all(self.database)
        offered = sorted({device.target for worker in fleet for device in worker.devices})
        yield from _queue(totals.backlog(self.database), offered)
        yield from _runs(totals.counted(self.database), offered)
        yield from _fleet(fleet)


def _queue(backlog: Sequence[Backlog], offered: Sequence[str]) -> Iterator[Metric]:
    depth = GaugeMetricFamily("normcheck_queue_depth", "Queued runs.", labels=["target"])
    age = GaugeMetricFamily("normcheck_queue_age_seconds", "How long the oldest has waited.", labels=["target"])
    figures = dict.fromkeys(offered, (0, 0.0)) | {one.target: (one.depth, one.age_seconds) for one in backlog}
    for target, (count, seconds) in figures.items():
        depth.add_metric([target], count)
        age.add_metric([target], seconds)
    yield from (depth, age)


def _runs(counted: Sequence[totals.RunTotal], offered: Sequence[str]) -> Iterator[Metric]:
    by_outcome: Counter[tuple[str, str]] = Counter({(one.partition(",")[0], totals.RETRIED): 0 for one in offered})
    timed: dict[str, list[totals.RunTotal]] = defaultdict(list)
    for total in counted:
        by_outcome[total.target, total.outcome] += total.runs
        if total.bucket:
            timed[total.target].append(total)
    ended = CounterMetricFamily("normcheck_runs", "Runs that have ended.", labels=["target", "outcome"])
    retries = CounterMetricFamily("normcheck_run_retries", "Runs queued again after a lost lease.", labels=["target"])
    for (target, outcome), count in sorted(by_outcome.items()):
        if outcome == totals.RETRIED:
            retries.add_metric([target], count)
        else:
            ended.add_metric([target, outcome], count)
    seconds = HistogramMetricFamily("normcheck_run_seconds", "From a run's claim to its result.", labels=["target"])
    for target, its in sorted(timed.items()):
        within = accumulate(sum(one.runs for one in its if one.bucket == bound) for bound in totals.RUN_SECONDS)
        seconds.add_metric([target], list(zip(totals.RUN_SECONDS, within, strict=True)), sum(t.seconds for t in its))
    yield from (ended, retries, seconds)


def _fleet(fleet: Sequence[Worker]) -> Iterator[Metric]:
    states = GaugeMetricFamily("normcheck_workers", "Workers in each state.", labels=["state"])
    for state in get_args(WorkerState):
        states.add_metric([state], sum(worker.state == state for worker in fleet))
    age = GaugeMetricFamily(
        "normcheck_worker_heartbeat_age_seconds", "Since a device's worker was last heard from.", labels=["worker"]
    )
    # Two workers can have one name, and a series must not appear twice.
    oldest_first = sorted(fleet, key=lambda worker: worker.last_heartbeat)
    for name, seconds in {worker.name: worker.heartbeat_age_seconds for worker in oldest_first}.items():
        age.add_metric([name], seconds)
    yield from (states, age)
