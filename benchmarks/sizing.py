"""What one API process and Postgres spend on a fleet, and what that means for 1,000 devices.

Real API, Postgres (with fsync) and Redis, with tokens on. The workers are simulated: they make a real worker's
requests, but sleep in place of running a model. Each client does what `normcheck submit` does: it posts a job, and
asks for it with wait=2 until it has ended. The stages add one load at a time, so that each has its own cost.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import redis

from normcheck.client import Client
from normcheck.errors import ServiceError
from normcheck.plan.request import make_request
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, Finish, Heartbeat, Lease, WorkerOffer
from normcheck.schema.options import Options
from normcheck.schema.results import Check, Environment, Latency, OutputResult, RunResult
from normcheck.schema.spec import JobSpec

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import models
from support.postgres import Postgres
from support.servers import Lab
from support.settings import forget_settings

DEVICES = 1000
GOAL_P95_MS = 250
TARGETS = ("onnxruntime:cpu", "openvino:cpu", "onnx:cpu", "mnn:cpu", "opencv:cpu")
OUTPUT = OutputResult(name="y", input_set="generated", passed=True, l1=1e-7, linf=1e-6, l2_rel=3e-7, cosine=1)
RESULT = RunResult(
    outcome="pass",
    checks=[Check(name=name, passed=True, outputs=[OUTPUT]) for name in ("first_run", "changed_input", "repeat")],
    latency=Latency(p50_ms=5, p90_ms=6, samples_ms=[5 + number / 1000 for number in range(500)]),
    environment=Environment(host=this_host(), runtime="onnxruntime", device_name="simulated"),
)


class Load:
    def __init__(self, lab: Lab, run_seconds: float) -> None:
        self.lab, self.run_seconds = lab, run_seconds
        self.tokens = {role: lab.token(role, role) for role in ("worker", "submit")}
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.working, self.over = threading.Event(), threading.Event()

    def timed(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        try:
            return call(*arguments)
        except ServiceError:
            name = "failed"
            return None
        finally:
            self.seconds[name].append(time.perf_counter() - began)

    def add_worker(self, number: int) -> None:
        client, worker_id = Client(self.lab.url, self.tokens["worker"]), uuid.uuid4().hex
        devices = [Device(target=target, kind="cpu", available=True, id="cpu") for target in TARGETS]
        offer = WorkerOffer(name=f"host-{number}/cpu", host=this_host(), devices=devices, references=devices)
        registration, lease = client.register(worker_id, offer), None

        def beat() -> None:
            time.sleep(random.uniform(0, registration.heartbeat_seconds))
            while not self.over.wait(registration.heartbeat_seconds):
                self.timed("heartbeat", client.heartbeat, worker_id, Heartbeat(lease=lease))

        def work() -> None:
            nonlocal lease
            self.working.wait()
            with suppress(redis.ConnectionError), redis.Redis("127.0.0.1", self.lab.redis_port) as broker:
                while not self.over.is_set():
                    woken = broker.brpop([registration.queue], 1)
                    while woken and (claim := self.timed("claim", client.claim, worker_id)):
                        lease = Lease(run_id=claim.run_id, attempt=claim.attempt)
                        if self.over.wait(random.uniform(0, 2 * self.run_seconds)):
                            return
                        self.timed("finish", client.finish, worker_id, Finish(lease=lease, result=RESULT))
                        lease = None

        for loop in (beat, work):
            threading.Thread(target=loop, daemon=True).start()

    def add_client(self, spec: JobSpec) -> None:
        client = Client(self.lab.url, self.tokens["submit"])

        def submit_and_wait() -> None:
            time.sleep(random.uniform(0, 2))
            while not self.over.is_set():
                job = self.timed("submit", client.submit, spec)
                while job and not (job.ended or self.over.is_set()):
                    job = self.timed("poll", client.job, job.id, 2)

        threading.Thread(target=submit_and_wait, daemon=True).start()


def cpu_seconds(pid: int) -> float:
    """With its children, living or ended."""
    total, process = 0.0, psutil.Process(pid)
    for member in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


def stage(title: str, load: Load, pids: dict[str, int], seconds: float) -> dict[str, float]:
    """The cores that each server used."""
    time.sleep(6)
    before, began, load.seconds = [cpu_seconds(pid) for pid in pids.values()], time.monotonic(), defaultdict(list)
    time.sleep(seconds)
    spent = time.monotonic() - began
    cores = {name: (cpu_seconds(pid) - was) / spent for (name, pid), was in zip(pids.items(), before, strict=True)}
    print(f"{title}: " + ", ".join(f"{name} {used:.3f} cores" for name, used in cores.items()))
    for name, times in sorted(load.seconds.items()):
        figures = f"p50 {statistics.median(times) * 1000:7.1f} ms  p95 {p95_ms(times):7.1f} ms"
        print(f"  {name:10} {len(times) / spent:6.1f}/s  {'(each waits for up to 2 s)' if name == 'poll' else figures}")
    return cores


def p95_ms(times: list[float]) -> float:
    return sorted(times)[int(len(times) * 0.95)] * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--run-seconds", type=float, default=10, help="the mean length of a run")
    parser.add_argument("--seconds", type=float, default=20, help="of each stage")
    arguments = parser.parse_args()
    forget_settings()
    with tempfile.TemporaryDirectory(prefix="normcheck-sizing-") as scratch, Postgres() as postgres:
        postgres.start(fsync=True)
        with Lab(Path(scratch), database_url=postgres.new_database(), admin_token=uuid.uuid4().hex) as lab:
            lab.start_redis()
            lab.start_api()
            pids = {"API": lab.api.popen.pid, "Postgres": postgres.process.popen.pid, "Redis": lab.redis.popen.pid}
            load = Load(lab, arguments.run_seconds)
            job = make_request(models.two_outputs(Path(scratch, "m.onnx")), TARGETS[:1], Options())
            Client(lab.url, load.tokens["submit"]).upload(job.spec.model.sha256, job.locate(job.spec.model))

            empty = stage("no load", load, pids, arguments.seconds / 4)
            for number in range(arguments.workers):
                load.add_worker(number)
            idle = stage(f"{arguments.workers} idle workers", load, pids, arguments.seconds)
            for _ in range(arguments.clients):
                load.add_client(job.spec)
            polled = stage(f"and {arguments.clients} waiting clients", load, pids, arguments.seconds)
            load.working.set()
            busy = stage(f"and runs of {arguments.run_seconds:g} s", load, pids, arguments.seconds)
            times = {name: list(seconds) for name, seconds in load.seconds.items()}
            for path in ("/workers", "/metrics"):
                print(f"GET {path}: {min(lab.http.get(path).elapsed for _ in range(5)).total_seconds() * 1000:.0f} ms")
            print(f"API memory: {psutil.Process(pids['API']).memory_info().rss / 2**20:.0f} MiB")
            load.over.set()

    scale, runs_per_second = DEVICES / arguments.workers, len(times["finish"]) / arguments.seconds
    for name in ("API", "Postgres"):
        print(
            f"{name}: {(idle[name] - empty[name]) / arguments.workers * 1000:.2f} cores for 1,000 idle workers, "
            f"{(polled[name] - idle[name]) / arguments.clients * 1000:.2f} for 1,000 waiting clients, "
            f"{(busy[name] - polled[name]) / runs_per_second * 1000:.0f} ms for each job of one run; "
            f"{scale:g} times this whole load: {(busy[name] - empty[name]) * scale:.1f} cores"
        )
    worst = max(p95_ms(seconds) for name, seconds in times.items() if name != "poll")
    failed = len(times.get("failed", ()))
    print(
        f"worst p95: {worst:.0f} ms, {worst / GOAL_P95_MS:.2f}x the goal of {GOAL_P95_MS} ms; {failed} requests failed"
    )
    return int(worst > GOAL_P95_MS or failed > 0)


if __name__ == "__main__":
    sys.exit(main())
