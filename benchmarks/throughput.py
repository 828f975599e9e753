"""Tiny accuracy-only runs through the API, Postgres, Redis and one worker, beside a fresh interpreter for each.

Every job has a model of its own, so that each is downloaded, and no cached reference output is used. The other side
does far less: it starts Python, opens the model in ONNX Runtime, infers once and compares.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

from normcheck.client import Client
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.options import Options

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import models
from support.postgres import Postgres
from support.servers import Lab
from support.settings import forget_settings

GOAL = 4
FRESH = """
import sys, numpy, onnxruntime
model, inputs, expected = sys.argv[1:]
[y] = onnxruntime.InferenceSession(model).run(None, dict(numpy.load(inputs)))
assert numpy.allclose(y, numpy.load(expected)["y"], atol=1e-4)
"""


def make_files(folder: Path, number: int) -> list[Path]:
    weights = np.random.default_rng(number).standard_normal((4, 4), np.float32)
    graph = "(float[2,4] x) => (float[2,4] y) { product = MatMul(x, w) \n y = Relu(product) }"
    return [
        models.save(folder / f"{number}.onnx", graph, {"w": weights}),
        models.npz(folder / "x.npz", x=models.X),
        models.npz(folder / f"{number}.npz", y=np.maximum(models.X @ weights, 0)),
    ]


def make_job(files: list[Path], target: str, *, stored: bool) -> JobRequest:
    tensors = {"inputs": files[1:2], "expected": files[2:]} if stored else {}
    return make_request(files[0], [target], Options(time=0), **tensors)


def through_service(client: Client, jobs: list[JobRequest]) -> float:
    """Runs a second, from the first upload to the last result."""
    began, ids = time.perf_counter(), []
    for job in jobs:
        for file in job.spec.files():
            client.upload(file.sha256, job.locate(file))
        ids.append(client.submit(job.spec).id)
    client.job(ids[-1], wait=100)
    done = [client.job(job_id, wait=100) for job_id in ids]
    rate = len(jobs) / (time.perf_counter() - began)
    for job in done:
        if job.verdict != "pass":
            raise SystemExit(f"a job did not pass: {job.runs[0].outcome or job.state}: {job.runs[0].message}")
    inside = sum((job.runs[0].finished_at - job.runs[0].started_at).total_seconds() for job in done) / len(done)
    print(f"  {rate:5.1f} runs/s, {inside * 1000:.0f} ms from claim to result")
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=60, help="of each kind")
    parser.add_argument("--target", default="onnxruntime:cpu")
    arguments = parser.parse_args()
    forget_settings()
    with tempfile.TemporaryDirectory(prefix="normcheck-throughput-") as scratch, Postgres() as postgres:
        postgres.start(fsync=True)
        files = [make_files(Path(scratch), number) for number in range(2 * arguments.jobs + 2)]
        few = files[: max(3, arguments.jobs // 6)]
        began = time.perf_counter()
        for its in few:
            subprocess.run([sys.executable, "-c", FRESH, *its], check=True)
        fresh = len(few) / (time.perf_counter() - began)
        print(f"a fresh interpreter for each:\n  {fresh:5.1f} runs/s")

        with Lab(Path(scratch), database_url=postgres.new_database(), admin_token=uuid.uuid4().hex) as lab:
            lab.start_redis()
            lab.start_api()
            lab.start_worker(NORMCHECK_TOKEN=lab.token("worker", "worker"))
            rates = {}
            with Client(lab.url, lab.token("submit", "submit")) as client:
                for title, stored in (("stored outputs", True), ("a reference and its rounding floor", False)):
                    first, *rest = [make_job(its, arguments.target, stored=stored) for its in files[stored::2]]
                    print(f"the service, with {title}; the first job, and then {len(rest)} more:")
                    through_service(client, [first])
                    rates[title] = through_service(client, rest)
                print("the service, with the same job again and again, so that its floor is cached:")
                rates["one model"] = through_service(client, [first] * arguments.jobs)
    for title, rate in rates.items():
        print(f"with {title}: {rate:.1f} runs/s, {rate / fresh:.1f}x a fresh interpreter; goal: {GOAL} runs/s")
    return int(min(rates.values()) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
