"""Nothing accepted is lost, whatever is killed. The long form:

NORMCHECK_FAULT_JOBS=200 NORMCHECK_FAULT_SEED=7 pytest -n0 -s tests/service/test_faults.py -k killed
"""

import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import psycopg
import pytest
import redis

from normcheck import Options, Rule
from normcheck.client import Client
from normcheck.plan.request import make_request
from normcheck.schema.fleet import Finish, Lease
from support import models
from support.postgres import Postgres
from support.running import NORMCHECK, eventually, pids_in
from support.servers import Lab, Process
from support.stored import offer, result

JOBS, SEED = int(os.environ.get("NORMCHECK_FAULT_JOBS", 16)), int(os.environ.get("NORMCHECK_FAULT_SEED", 0))
LEASE_SECONDS = 4
GATED = "faulty:cpu,fault=gated"


class Faults:
    """Each does its damage while work is under way, and then puts the part back."""

    NAMES = ("kill_worker", "freeze_worker", "kill_api", "kill_postgres", "kill_redis", "flush_redis", "freeze_redis")

    def __init__(self, lab, postgres, jobs, pid_dir):
        self.lab, self.postgres, self.jobs, self.pid_dir = lab, postgres, jobs, pid_dir
        self.workers = [lab.start_worker() for _ in range(2)]

    def kill_worker(self):
        job, victim = self._worker_in_a_run()
        victim.signal(signal.SIGKILL)
        (self.pid_dir / "go").touch()
        self.workers[self.workers.index(victim)] = self.lab.start_worker()
        self.jobs.wait(job["id"])  # or its second attempt could be taken for the next fault's run

    def freeze_worker(self):
        job, victim = self._worker_in_a_run()
        victim.signal(signal.SIGSTOP)
        (self.pid_dir / "go").touch()
        eventually(lambda: self.lab.get(job)["runs"][0]["attempts"][0]["ending"] == "expired", 120)
        victim.signal(signal.SIGCONT)
        eventually(lambda: "dropped" in victim.log.read_text(), 120)

    def kill_api(self):
        self.lab.api.signal(signal.SIGKILL)
        self.lab.api.popen.wait()
        self.lab.start_api()

    def kill_postgres(self):
        self.postgres.kill()
        assert self.lab.http.get("/readyz").status_code == 503
        time.sleep(1)
        self.postgres.start()

    def kill_redis(self):
        self.lab.redis.signal(signal.SIGKILL)
        self.lab.redis.popen.wait()
        time.sleep(0.5)
        self.lab.start_redis()

    def flush_redis(self):
        with redis.Redis("127.0.0.1", self.lab.redis_port) as broker:
            for _ in range(10):
                broker.flushall()
                time.sleep(0.05)

    def freeze_redis(self):
        self.lab.redis.signal(signal.SIGSTOP)
        assert self.lab.http.get("/readyz").status_code == 503
        time.sleep(1)
        self.lab.redis.signal(signal.SIGCONT)

    def _worker_in_a_run(self):
        for path in self.pid_dir.iterdir():
            path.unlink()
        job = self.jobs.send(GATED, priority=100)
        [child] = eventually(lambda: pids_in(self.pid_dir), 120)
        ancestors = {parent.pid for parent in psutil.Process(child).parents()}
        return job, next(worker for worker in self.workers if worker.popen.pid in ancestors)


class Jobs:
    """Each job expects outputs that are off by a number of its own, so a result shows whose it is."""

    def __init__(self, client, folder):
        self.client, self.folder, self.numbers, self.sent = client, folder, iter(range(1, 10**6)), {}
        self.model, self.inputs = models.two_outputs(folder / "m.onnx"), models.npz(folder / "x.npz", x=models.X)

    def send(self, *targets, priority=0):
        number = next(self.numbers) / 4096
        expected = models.npz(self.folder / f"{number}.npz", **{k: v + number for k, v in models.ANSWER.items()})
        options = Options(time=0, rule=Rule(linf=1), priority=priority)
        job = make_request(self.model, targets, options, inputs=[self.inputs], expected=[expected])
        for file in job.spec.files():
            self.client.upload(file.sha256, job.locate(file))
        job_id = self.client.submit(job.spec).id
        self.sent[job_id] = number
        return {"id": job_id}

    def wait(self, job_id):
        deadline = time.monotonic() + 240
        while not (job := self.client.job(job_id, wait=5)).ended:
            assert time.monotonic() < deadline, job
        return job


@pytest.mark.timeout(600 + 10 * JOBS)
def test_every_run_gets_one_result_while_each_part_is_killed(tmp_path, pid_dir):
    chance = random.Random(SEED)
    plan = [name for _ in range(1 + JOBS // 100) for name in chance.sample(Faults.NAMES, len(Faults.NAMES))]
    gated = sum(name.endswith("worker") for name in plan)
    targets = [["onnxruntime:cpu", "faulty:cpu,fault=slow"][: chance.choice((1, 1, 2))] for _ in range(JOBS - gated)]
    with Postgres() as postgres:
        postgres.start()
        url = postgres.new_database()
        with (
            Lab(tmp_path, database_url=url, lease_seconds=LEASE_SECONDS) as lab,
            Client(lab.url, patience=200) as client,
            ThreadPoolExecutor(2) as senders,
        ):
            lab.start_redis()
            lab.start_api()
            jobs = Jobs(client, tmp_path)
            faults = Faults(lab, postgres, jobs, pid_dir)
            for turn, name in enumerate(plan):
                first, *rest = targets[turn :: len(plan)]
                started = jobs.send(*first)
                sending = [senders.submit(jobs.send, *its) for its in rest]
                time.sleep(chance.uniform(0, 0.5))
                getattr(faults, name)()
                # A run has three attempts, so the same one must not be in the way of every fault.
                for job in (started, *(future.result() for future in sending[:1])):
                    jobs.wait(job["id"])
                for future in sending:
                    future.result()
                eventually(lambda: not any(retried_and_open(url)), 120)
            done = [jobs.wait(job_id) for job_id in jobs.sent]
            assert [worker.popen.poll() for worker in faults.workers] == [None, None]

        runs = [(run, jobs.sent[job.id]) for job in done for run in job.runs]
        for run, number in runs:
            assert (run.outcome, run.worst_norms().linf) == ("pass", number), run.message
            assert [attempt.ending for attempt in run.attempts] == ["expired"] * (len(run.attempts) - 1) + ["finished"]
        with psycopg.connect(url) as database:
            assert database.execute("SELECT count(*) FROM jobs").fetchone() == (JOBS,)
            compared = dict(database.execute("SELECT run_id, count(*) FROM comparisons GROUP BY run_id"))
            counts = "SELECT outcome, runs FROM run_totals UNION ALL SELECT outcome, 1 FROM run_counts"
            counted = dict(database.execute(f"SELECT outcome, sum(runs) FROM ({counts}) AS counts GROUP BY outcome"))
    assert compared == {run.id: sum(len(check.outputs) for check in run.checks) for run, _ in runs}
    retries = sum(len(run.attempts) - 1 for run, _ in runs)
    assert retries >= gated
    assert counted == {"pass": len(runs), "retried": retries}
    print(f"\n{len(done)} jobs, {len(runs)} runs, one result each, {retries} retries; faults: {dict(Counter(plan))}")


def retried_and_open(url):
    with psycopg.connect(url) as database:
        query = "SELECT count(*) FROM runs JOIN attempts ON run_id = id WHERE ending = 'expired' AND outcome IS NULL"
        return database.execute(query).fetchone()


def test_the_embedded_service_resumes_after_a_kill(tmp_path, pid_dir):
    model = models.two_outputs(tmp_path / "m.onnx")
    # The lease is far longer than the test may take.
    with Lab(tmp_path, lease_seconds=3600) as lab:
        lab.start_api()
        running = lab.submit(model, GATED)
        eventually(lambda: pids_in(pid_dir), 120)
        queued = lab.submit(model, "onnxruntime:cpu")
        lab.api.signal(signal.SIGKILL)
        lab.api.popen.wait()
        (pid_dir / "go").touch()
        lab.start_api()
        runs = [lab.finished(job)["runs"][0] for job in (running, queued)]
        endings = [(run["outcome"], [attempt["ending"] for attempt in run["attempts"]]) for run in runs]
        assert endings == [("pass", ["expired", "finished"]), ("pass", ["finished"])]
        names = [worker["name"] for worker in lab.http.get("/workers").json()["workers"]]
        assert len(names) == len(set(names))


@pytest.fixture(scope="module")
def lab(tmp_path_factory, postgres):
    """An API process and a worker that nothing harms."""
    with Lab(tmp_path_factory.mktemp("lab"), database_url=postgres()) as lab:
        lab.start_redis()
        lab.start_api()
        lab.start_worker("--device", "cpu", "--host-name", "well")
        yield lab


def test_an_api_process_that_is_paused_while_it_finishes_a_run_stops_no_other(lab, tmp_path):
    model, url, holder = models.two_outputs(tmp_path / "m.onnx"), lab.settings["NORMCHECK_DATABASE_URL"], "0" * 32
    shared = {"database_url": url, "broker_url": lab.settings["NORMCHECK_BROKER_URL"]}

    def well():
        return next(one for one in client.workers().workers if one.name == "well/cpu")

    def sessions(condition):
        return database.execute(f"SELECT pid FROM pg_stat_activity WHERE {condition}").fetchall()

    with (
        ThreadPoolExecutor(1) as pool,
        Lab(tmp_path, **shared, lease_seconds=600) as other,
        Client(lab.url, patience=120) as client,
        Client(other.url, patience=120) as through_other,
        psycopg.connect(url, autocommit=True) as database,
        psycopg.connect(url) as blocker,
    ):
        # The test is the worker of one run, and deals with the process that is to be paused.
        other.start_api()
        through_other.register(holder, offer("onnxruntime:cpu").model_copy(update={"pool": "held"}))
        held = lab.submit(model, "onnxruntime:cpu,pool=held", checks="none")
        claim = through_other.claim(holder)
        finish = Finish(lease=Lease(run_id=claim.run_id, attempt=claim.attempt), result=result("measured"))
        # The job's row is the last that the transaction locks. By then it has stored and counted the result.
        blocker.execute("SELECT 1 FROM jobs WHERE id = %s FOR NO KEY UPDATE", [held["id"]])
        first = pool.submit(through_other.finish, holder, finish)

        def pause_while_it_waits():
            other.api.signal(signal.SIGSTOP)
            eventually(lambda: psutil.Process(other.api.popen.pid).status() == psutil.STATUS_STOPPED)
            if not (waiting := sessions(f"{blocker.info.backend_pid} = ANY(pg_blocking_pids(pid))")):
                other.api.signal(signal.SIGCONT)
            return waiting

        [(paused,)] = eventually(pause_while_it_waits)
        blocker.rollback()
        eventually(lambda: sessions(f"pid = {paused} AND state = 'idle in transaction'"))
        heard = well().last_heartbeat
        jobs = [lab.submit(model, "onnxruntime:cpu", checks="none") for _ in range(2)]
        assert [lab.finished(job)["verdict"] for job in jobs] == ["measured"] * 2
        eventually(lambda: well().last_heartbeat > heard and well().state == "idle")
        # Postgres ends the paused transaction, and the run's result is taken once, by the process that lives.
        assert (lab.get(held)["state"], client.finish(holder, finish)) == ("running", True)
        other.api.signal(signal.SIGCONT)
        assert first.result() is False
        assert [attempt["ending"] for attempt in lab.finished(held)["runs"][0]["attempts"]] == ["finished"]
        client.leave(holder)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_a_sick_worker_hands_its_runs_on_says_why_and_comes_back(lab, tmp_path):
    model, scratch = models.two_outputs(tmp_path / "m.onnx"), tmp_path / "scratch"
    text = "(float[1] x) => (float[1000000] y) { y = Expand(x, shape) }"
    wide = models.save(tmp_path / "wide.onnx", text, {"shape": [1_000_000]})
    scratch.mkdir()
    sick = lab.start_worker("--device", "cpu", "--host-name", "sick", TMPDIR=str(scratch))

    def row(name):
        return next(one for one in lab.http.get("/workers").json()["workers"] if one["name"] == f"{name}/cpu")

    def limit_files(size):
        worker = psutil.Process(sick.popen.pid)
        for one in (worker, *worker.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                one.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    ailments = (
        (lambda: shutil.rmtree(scratch), scratch.mkdir, model, "unusable"),
        (lambda: limit_files(2_000_000), lambda: limit_files(psutil.RLIM_INFINITY), wide, "large file"),
    )
    eventually(lambda: row("sick")["last_good_canary"], 120)
    for fall_ill, recover, its_model, words in ailments:
        fall_ill()
        runs = []
        while row("sick")["state"] != "quarantined":
            assert len(runs) < 12
            jobs = [lab.submit(its_model, "onnxruntime:cpu", checks="none") for _ in range(3)]
            runs += [lab.finished(job)["runs"][0] for job in jobs]
        assert {(run["outcome"], run["attempts"][-1]["worker"]) for run in runs} == {("measured", "well/cpu")}
        assert sum(len(run["attempts"]) - 1 for run in runs) <= 2
        assert words in row("sick")["canary"]["message"]
        recover()
        if its_model is wide:
            lab.http.post(f"/workers/{row('sick')['id']}/resume")
        eventually(lambda: row("sick")["state"] == "idle", 120)
    sick.stop()


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_hang_up_leaves_nothing_behind(command, tmp_path, pid_dir):
    model, scratch = models.two_outputs(tmp_path / "m.onnx"), tmp_path / "scratch"
    scratch.mkdir()
    with Lab(tmp_path) as lab:
        environment = os.environ | {"TMPDIR": str(scratch), "NORMCHECK_URL": lab.url}
        if command == "submit":
            lab.start_redis()
            lab.start_api()
            lab.submit(model, "faulty:cpu")
        arguments = [*NORMCHECK, command, model, "--target", "faulty:cpu,fault=hangs", "--checks", "none"]
        process = Process(arguments, tmp_path / "log", signal.SIGHUP, env=environment, preexec_fn=without_nohup)
        process.until(lambda: pids_in(pid_dir) if command == "run" else " in the queue" in process.log.read_text())
        assert (process.stop(), list(scratch.glob("normcheck*"))) == (130, [])
        if command == "submit":
            assert [job["state"] for job in lab.http.get("/jobs").json()["jobs"]] == ["cancelled", "queued"]


def without_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
