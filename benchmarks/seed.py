"""Fill an empty Postgres database with the finished runs of an imagined lab, for benchmarks.

Each job has one of 200 models and runs on 10 targets. A few models get most jobs. Latency has the noise of a shared
machine, and shifts when a runtime is upgraded. Only the newest runs have a full result; the rest have a summary.

    python benchmarks/seed.py postgresql://user@127.0.0.1/empty --runs 100000
"""

import argparse
import hashlib
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psycopg

from normcheck.sandbox.host import this_host
from normcheck.schema.results import Check, Environment, Latency, OutputResult, RunResult
from normcheck.schema.spec import File, JobSpec
from normcheck.schema.targets import Target
from normcheck_api.history import Series
from normcheck_api.store.database import Database

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.postgres import Postgres
from support.servers import Lab
from support.settings import forget_settings

MODELS = [f"model-{number:03}.onnx" for number in range(200)]
TARGETS = [
    *("onnxruntime:cpu", "onnxruntime:cuda", "onnxruntime:cuda,precision=f16", "onnxruntime:tensorrt"),
    *("openvino:cpu", "openvino:gpu", "openvino:npu", "opencv:cpu", "mnn:cpu", "mnn:vulkan"),
]
_FULL_RESULTS = 20_000
_RUNS = """
INSERT INTO runs (number, id, job_id, target, needs, state, outcome, message, attempt, started_at, finished_at,
    l1, linf, l2_rel, cosine, floors, load_ms, prepare_ms, first_ms, p50_ms, p90_ms, peak_memory_mb, result)
SELECT number, md5('run' || number), job_id, target, 'target ' || target, 'finished', outcome,
       CASE outcome WHEN 'pass' THEN 'Every output is within its limits.' ELSE 'Output ''y'' is wrong.' END,
       1, created_at, finished_at, error / 3, error * 4, error, 1 - error ^ 2, error / 1e-7,
       12, 40, p50 * 3, p50, p50 * 1.2, 180,
       CASE WHEN number > %(full_from)s THEN %(full)s::json ELSE %(summary)s::json END
FROM (
    SELECT (jobs.number - 1) * 10 + place AS number, jobs.id AS job_id, target, created_at, finished_at,
           CASE WHEN wrong THEN 'mismatch' ELSE 'pass' END AS outcome,
           CASE WHEN wrong THEN 0.2 ELSE 2e-7 * place * (1 + random() / 10) END AS error,
           (1 + substr(name, 7, 3)::int %% 40) * (0.5 + place / 5.0)
               * exp((random() + random() + random() - 1.5) * 0.32)
               * CASE WHEN jobs.number > %(upgrade)s AND place %% 3 = 0 THEN 1.5 ELSE 1 END AS p50
    FROM jobs, unnest(%(targets)s::text[]) WITH ORDINALITY AS listed (target, place),
         LATERAL (SELECT verdict = 'fail' AND place = 1 + jobs.number %% 10 AS wrong) AS fate
    ORDER BY 1
) AS made
"""
_POINTS = """
INSERT INTO points (run_number, series_id, branch, commit, commit_order, model, runtime, host, os, reference)
SELECT runs.number, series.id, branch, commit, commit_order, model_sha256,
       CASE WHEN jobs.number > %(upgrade)s THEN '2.0' ELSE '1.0' END,
       'lab-' || jobs.number %% 3, 'Linux', reference
FROM runs JOIN jobs ON jobs.id = runs.job_id JOIN series ON (series.name, series.target) = (jobs.name, runs.target)
ORDER BY 1
"""


def seed(url: str, runs: int) -> None:
    database = Database(url)
    database.migrate()
    database.close()
    count = runs // len(TARGETS)
    with psycopg.connect(url) as connection:
        if connection.execute("SELECT 1 FROM jobs LIMIT 1").fetchone():
            raise SystemExit("This database has jobs. Name an empty one.")
        with _unindexed(connection):
            _add_jobs(connection, count)
            _add_series(connection)
            connection.execute("SELECT setseed(0)")
            upgrade = {"upgrade": count - min(count // 4, 5000)}
            results = {"full": _result(samples=200), "summary": _result(samples=0), "full_from": runs - _FULL_RESULTS}
            connection.execute(_RUNS, {"targets": TARGETS} | results | upgrade)
            connection.execute("ANALYZE")
            connection.execute(_POINTS, upgrade)
            connection.execute("INSERT INTO job_labels SELECT id, 'team', 'team-' || substr(name, 9, 1) FROM jobs")
        for table in ("jobs", "runs"):
            connection.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'number'), max(number)) FROM {table}")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


@contextmanager
def seeded_postgres(runs: int) -> Iterator[str]:
    """The URL of a server of its own, with Postgres's default memory."""
    with Postgres() as server:
        server.start()
        seed(url := server.new_database(), runs)
        yield url


@contextmanager
def serving(database_url: str) -> Iterator[httpx.Client]:
    """A client of a real `normcheck serve`. With a broker, it starts no workers that would take the queued runs."""
    forget_settings()
    with (
        tempfile.TemporaryDirectory(prefix="normcheck-") as folder,
        Lab(Path(folder), database_url=database_url) as lab,
    ):
        lab.start_redis()
        lab.start_api()
        yield lab.http


@contextmanager
def _unindexed(connection: psycopg.Connection) -> Iterator[None]:
    """Keys and indexes are far quicker to make once than to keep up row by row."""
    keys = connection.execute(
        "SELECT conrelid::regclass, conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'f'"
    ).fetchall()
    indexes = connection.execute(
        "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = current_schema AND indexname LIKE '%_idx'"
    ).fetchall()
    for table, name, _ in keys:
        connection.execute(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    for name, _ in indexes:
        connection.execute(f"DROP INDEX {name}")
    yield
    for _, definition in indexes:
        connection.execute(definition)
    for table, name, definition in keys:
        connection.execute(f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition}")


def _spec(name: str) -> JobSpec:
    return JobSpec(model=File(filename=name, sha256="0" * 64), targets=TARGETS, name=name)


def _add_jobs(connection: psycopg.Connection, count: int) -> None:
    chance, blank, now = random.Random(0), _spec("blank").model_dump(mode="json"), datetime.now(UTC)
    names = MODELS + chance.choices(MODELS, [1 / rank for rank in range(1, len(MODELS) + 1)], k=count)
    columns = "number, id, state, verdict, name, branch, commit, model_sha256, reference, spec, queue_timeout"
    with connection.cursor().copy(f"COPY jobs ({columns}, created_at, finished_at, commit_order) FROM STDIN") as copy:
        for number, name in enumerate(names[:count], 1):
            job, commit = (f"{chance.getrandbits(4 * digits):0{digits}x}" for digits in (32, 40))
            branch = "main" if chance.random() < 0.7 else f"feature-{number // 200}"
            verdict = "pass" if chance.random() < 0.9 else "fail"
            sha256 = hashlib.sha256(f"{name} {number // 2000}".encode()).hexdigest()
            spec = blank | {"name": name, "branch": branch, "commit": commit, "labels": {"team": f"team-{name[8]}"}}
            spec["model"] = {"filename": name, "sha256": sha256}
            created_at = now - timedelta(minutes=5 * (count - number + 1))
            header = (number, job, "finished", verdict, name, branch, commit, sha256, "onnxruntime:cpu,optimize=false")
            copy.write_row((*header, json.dumps(spec), 600, created_at, created_at + timedelta(seconds=20), number))
    connection.execute("INSERT INTO projects (name) SELECT project FROM jobs LIMIT 1")


def _add_series(connection: psycopg.Connection) -> None:
    targets = [Target.parse(text) for text in TARGETS]
    with connection.cursor().copy(f"COPY series ({', '.join(Series.model_fields)}) FROM STDIN") as copy:
        for spec in map(_spec, MODELS):
            for target in targets:
                device = Environment(host=this_host(), runtime=target.runtime, device_name=f"Lab {target.device}")
                copy.write_row(list(Series.of(spec, target, device).model_dump().values()))


def _result(samples: int) -> str:
    """The same for every run: the columns beside it hold the figures that differ."""
    if not samples:
        return RunResult(latency=Latency(load_ms=12, prepare_ms=40)).model_dump_json(exclude_defaults=True)
    chance = random.Random(0)
    output = OutputResult(name="y", input_set="generated", passed=True, l1=1e-7, linf=1e-6, l2_rel=3e-7, cosine=1)
    return RunResult(
        checks=[Check(name=name, passed=True, outputs=[output]) for name in ("first_run", "changed_input", "repeat")],
        latency=Latency(p50_ms=5, p90_ms=6, samples_ms=[round(chance.gauss(5, 0.5), 3) for _ in range(samples)]),
        environment=Environment(host=this_host(), runtime="onnxruntime", device_name="Lab cpu"),
    ).model_dump_json()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="of an empty Postgres database")
    parser.add_argument("--runs", type=int, default=100_000)
    arguments = parser.parse_args()
    seed(arguments.url, arguments.runs)
