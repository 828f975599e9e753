"""The rate of POST /jobs, beside bare FastAPI with one insert and one Celery publish. Exits with 1 below the goal.

Both are one uvicorn process on the same Postgres and Redis, and take turns under the same clients. The service has
tokens on and a worker registered. Each request is a new job with an Idempotency-Key, as `normcheck submit` sends it.
Postgres does not sync to disk: the wait for it would be the same on both sides, and would flatter the ratio.
"""

import argparse
import hashlib
import http.client
import json
import socket
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
GOAL = 0.5


def serve_bare(port: int, database_url: str, broker_url: str) -> None:
    import sqlalchemy
    import uvicorn
    from celery import Celery
    from fastapi import FastAPI

    engine = sqlalchemy.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"), pool_size=10)
    columns = (sqlalchemy.Column("id", sqlalchemy.Text, primary_key=True), sqlalchemy.Column("spec", sqlalchemy.JSON))
    table = sqlalchemy.Table("bare_jobs", sqlalchemy.MetaData(), *columns)
    table.create(engine)
    celery, app = Celery(broker=broker_url), FastAPI()

    @app.post("/jobs", status_code=202)
    def submit(spec: dict[str, Any]) -> dict[str, str]:
        job_id = uuid.uuid4().hex
        with engine.begin() as connection:
            connection.execute(table.insert(), {"id": job_id, "spec": spec})
        celery.send_task("bare", queue="bare")
        return {"id": job_id}

    uvicorn.run(app, port=port, log_level="warning")


def hammer(port: int, body: bytes, token: str, clients: int, seconds: float) -> tuple[int, float]:
    """How many jobs were accepted, and in how many seconds. httpx would take much of the machine for itself."""

    def client(_: int) -> int:
        connection, count = http.client.HTTPConnection("127.0.0.1", port), 0
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        while time.monotonic() < start + seconds:
            connection.request("POST", "/jobs", body, headers | {"Idempotency-Key": uuid.uuid4().hex})
            response = connection.getresponse()
            text = response.read()
            if response.status != 202:
                raise SystemExit(f"POST /jobs answered {response.status}: {text!r}")
            count += 1
        connection.close()
        return count

    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients))), time.monotonic() - start


def compare(sides: dict[str, tuple[int, int]], load: Callable[[int], tuple[int, float]], rounds: int) -> float:
    """`sides` has each server's port and process id."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    costs: dict[str, list[float]] = {name: [] for name in sides}
    for port, _ in sides.values():
        load(port)
    for number in range(rounds):
        for name in sorted(sides, reverse=bool(number % 2)):
            port, process = sides[name][0], psutil.Process(sides[name][1])
            before = sum(process.cpu_times()[:2])
            count, seconds = load(port)
            rates[name].append(count / seconds)
            costs[name].append((sum(process.cpu_times()[:2]) - before) / count * 1000)
    for name in sides:
        rate, cost = statistics.median(rates[name]), statistics.median(costs[name])
        print(f"{name:10} {rate:6.0f} jobs/s, {cost:.2f} ms of the server's CPU each")
    ratios = [ours / bare for ours, bare in zip(rates["normcheck"], rates["bare"], strict=True)]
    ratio = statistics.median(ratios)
    print(f"ratio {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f} over {rounds} rounds); goal: at least {GOAL}")
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=3, help="of each side in each round")
    parser.add_argument("--bare", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bare:
        serve_bare(int(arguments.bare[0]), *arguments.bare[1:])
        return 0

    from seed import seeded_postgres

    from normcheck.sandbox.host import this_host
    from normcheck.schema.fleet import Device, WorkerOffer
    from support import models
    from support.servers import Lab, Process, free_port
    from support.settings import forget_settings

    forget_settings()
    with (
        tempfile.TemporaryDirectory(prefix="normcheck-rate-") as scratch,
        seeded_postgres(0) as database_url,
        # No run is ever taken, so the queue grows, and the worker stays online without a heartbeat.
        Lab(
            Path(scratch),
            database_url=database_url,
            admin_token=uuid.uuid4().hex,
            lease_seconds=86400,
            max_queued_jobs=10**6,
        ) as lab,
    ):
        lab.start_redis()
        lab.start_api()
        port = free_port()
        command = [sys.executable, __file__, "--bare", port, database_url, lab.settings["NORMCHECK_BROKER_URL"]]
        bare = Process(command, Path(scratch, "bare.log"))
        lab.callback(bare.stop)
        bare.until(lambda: listens(port))

        devices = [Device(target=name, kind="cpu", available=True) for name in ("openvino:cpu", "onnxruntime:cpu")]
        offer = WorkerOffer(name="idle", host=this_host(), devices=devices, references=devices)
        lab.http.put(f"/workers/{uuid.uuid4().hex}", json=offer.model_dump(mode="json")).raise_for_status()
        model = models.two_outputs(Path(scratch, "m.onnx")).read_bytes()
        sha256 = hashlib.sha256(model).hexdigest()
        lab.http.put(f"/blobs/{sha256}", content=model).raise_for_status()
        body = json.dumps({"model": {"filename": "m.onnx", "sha256": sha256}, "targets": ["openvino:cpu"]}).encode()
        token = lab.token("submit")
        sides = {"bare": (port, bare.popen.pid), "normcheck": (lab.port, lab.api.popen.pid)}
        ratio = compare(
            sides, lambda at: hammer(at, body, token, arguments.clients, arguments.seconds), arguments.rounds
        )
    return 0 if ratio >= GOAL else 1


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    sys.exit(main())
