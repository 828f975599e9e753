"""Time every page of the dashboard, on Postgres with 200 models, 10 targets and a million runs.

A real `normcheck serve` answers one client over loopback. Each page is asked for in full, and then as a poll that finds
nothing new. It needs Postgres and Redis installed; seeding takes most of the time.
"""

import argparse
import statistics
import sys
import time
import uuid
from contextlib import closing

import httpx
from seed import MODELS, TARGETS, seeded_postgres, serving
from sqlalchemy import text

from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck.schema.results import Comparison, RunResult
from normcheck.schema.spec import File, JobSpec
from normcheck_api.store import jobs, queue, states, workers
from normcheck_api.store.database import Database

GOAL_MS = 200
_WORKERS, _OPEN_JOBS, _COMPARISONS = 50, 100, 10


def fill_states(database: Database) -> None:
    """The seed writes runs past the code that notes them. This is what the first start after an upgrade does."""
    started = time.perf_counter()
    database.migrate(then=states.fill)
    print(f"Filling in the states took {time.perf_counter() - started:.0f} s.")
    with database.write() as connection:
        connection.execute(text("ANALYZE states"))


def make_busy(database: Database) -> None:
    """Some paired comparisons, then workers that each hold a run, with more queued."""
    devices = [Device(target=target.partition(",")[0], kind="gpu", available=True) for target in TARGETS]
    offer = WorkerOffer(name="lab", host=this_host(), devices=devices, references=devices)
    sides = {"base_p50_ms": 5, "candidate_p50_ms": 5, "base_model": "base.onnx", "base_target": TARGETS[0]}
    paired = Comparison(ratio=1, low=0.98, high=1.02, confidence=0.95, margin=0.05, ratios=[1] * 9, seconds=9, **sides)

    def add(name: str, targets: list[str]) -> None:
        spec = JobSpec(model=File(filename=name, sha256="0" * 64), targets=targets, branch="main")
        jobs.create(database, spec, None, [offer], 3600, None)

    for name in MODELS[:_COMPARISONS]:
        add(name, TARGETS[:1])
        claim = queue.claim(database, "gone", offer, 3600)
        queue.finish(database, "gone", claim, RunResult(outcome="pass", comparison=paired))
    for name in MODELS[:_OPEN_JOBS]:
        add(name, TARGETS)
    for number in range(_WORKERS):
        worker_id = uuid.uuid4().hex
        workers.register(database, worker_id, offer.model_copy(update={"name": f"lab-{number}"}), 3600)
        queue.claim(database, worker_id, offer, 3600)


def pages(http: httpx.Client) -> dict[str, str]:
    base, candidate = http.get("/jobs", params={"verdict": "fail", "limit": 2}).json()["jobs"]
    return {
        "matrix": "/",
        "matrix, a branch": "/?branch=main",
        "matrix, a label": "/?label=team%3Dteam-0",
        "matrix, both": "/?branch=main&label=team%3Dteam-0",
        "matrix, no match": "/?label=team%3Dnobody",
        "matrix, a commit": f"/?commit={base['commit'][:8]}",
        "jobs": "/ui/jobs",
        "jobs, part of a name": "/ui/jobs?name=L-19",
        "job": f"/ui/jobs/{base['id']}",
        "run": f"/ui/runs/{base['runs'][-1]['id']}",
        "history, the models": "/ui/history",
        "history, the busiest": f"/ui/history?name={MODELS[0]}",
        "history, a branch": f"/ui/history?name={MODELS[-1]}&branch=main",
        "compare": "/ui/compare",
        "compare, two jobs": f"/ui/compare?base={base['id']}&candidate={candidate['id']}",
        "fleet": "/ui/fleet",
        "submit": "/ui/submit",
    }


def milliseconds(http: httpx.Client, path: str, headers: dict[str, str], count: int) -> list[float]:
    found = []
    for _ in range(count):
        started = time.perf_counter()
        status = http.get(path, headers=headers).status_code
        found.append((time.perf_counter() - started) * 1000)
        assert status in (200, 304), f"{path} answered {status}"
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=20, help="for each page")
    arguments = parser.parse_args()
    with seeded_postgres(arguments.runs) as url:
        with closing(Database(url)) as database:
            fill_states(database)
            make_busy(database)
        with serving(url) as http:
            print(f"{arguments.runs:,} runs; {_WORKERS} busy workers and {_OPEN_JOBS} open jobs; times in ms")
            print(f"{'page':22}{'p50':>7}{'p95':>7}{'poll':>7}{'kB sent':>9}")
            slowest = 0.0
            for name, path in pages(http).items():
                first = http.get(path).raise_for_status()
                full = milliseconds(http, path, {}, arguments.requests)
                polls = milliseconds(http, path, {"If-None-Match": http.get(path).headers["ETag"]}, 5)
                p50, p95 = statistics.median(full), statistics.quantiles(full, n=20, method="inclusive")[-1]
                slowest, size = max(slowest, p95), first.num_bytes_downloaded / 1000
                print(f"{name:22}{p50:7.0f}{p95:7.0f}{statistics.median(polls):7.0f}{size:9.0f}")
    print(f"The slowest p95 is {slowest / GOAL_MS:.2f} of {GOAL_MS} ms; the goal is at most 1.")
    return int(slowest > GOAL_MS)


if __name__ == "__main__":
    sys.exit(main())
