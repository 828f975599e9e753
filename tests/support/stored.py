"""Results that no machine here could give, stored the way that a worker's are."""

import uuid

from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import FEATURES, Device, WorkerOffer
from normcheck.schema.results import Check, Environment, Latency, OutputResult, RunResult
from normcheck.schema.spec import JobSpec
from normcheck_api.store import jobs, queue


def offer(*targets, name="gpu-box", device="Lab GPU"):
    devices = [Device(target=each.partition(",")[0], kind="gpu", available=True, name=device) for each in targets]
    return WorkerOffer(name=name, host=this_host(), devices=devices, references=devices, features=FEATURES)


def result(outcome="pass", p50=None, error=None, runtime_version="1.0", **more):
    output = OutputResult(name="y", input_set="0", passed=outcome == "pass", l2_rel=error, limits={"l2_rel": 1e-4})
    usual = {
        "message": f"It ended as {outcome}.",
        "checks": [] if error is None else [Check(name="first_run", passed=output.passed, outputs=[output])],
        "latency": p50 and Latency(p50_ms=p50, p90_ms=p50 * 1.2, samples_ms=[p50 * (0.9 + n / 50) for n in range(11)]),
        "environment": Environment(
            host=this_host(), runtime="r", runtime_version=runtime_version, device_name="Lab GPU"
        ),
    }
    return RunResult(outcome=outcome, **usual | more)


def queue_job(database, name, targets, **fields):
    fields.setdefault("model", {"filename": "m.onnx", "sha256": "0" * 64})
    spec = JobSpec(targets=list(targets), name=name, **fields)
    return jobs.create(database, spec, None, [], 600, None).id


def store_job(database, name, results, **fields):
    """`results` is by target. No other run may be queued for those."""
    job_id, worker = queue_job(database, name, results, **fields), uuid.uuid4().hex
    for _ in results:
        claim = queue.claim(database, worker, offer(*results), 600)
        assert queue.finish(database, worker, claim, results[claim.target])
    return jobs.get(database, job_id)
