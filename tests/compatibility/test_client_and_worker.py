"""The release's client and worker with today's service, and today's client with the release's service."""

import base64
import json
import re

import pytest
import redis

from support import models
from support.release import RECORDED, Release, assert_holds, without_origins
from support.running import cli
from support.servers import Lab

# What differs from one sitting to the next. The queue's name is the service's to choose.
VARYING = {"created_at", "started_at", "finished_at", "ended_at", "queue"}
IDENTIFIER = re.compile(r"\b[0-9a-f]{32}\b")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("today")) as lab:
        lab.start_redis()
        lab.start_api()
        yield lab


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


def test_recorded_requests_get_the_recorded_answers(lab):
    """It needs no git history. The release ignores keys that it does not know, so today's answers may have more."""
    new_ids, broker = {}, redis.Redis("127.0.0.1", lab.redis_port)

    def with_new_ids(exchange):
        return json.loads(IDENTIFIER.sub(lambda old: new_ids.get(old[0], old[0]), json.dumps(exchange)))

    for exchange in map(with_new_ids, json.loads((RECORDED / "requests.json").read_text())):
        method, path, sent = exchange["method"], exchange["path"], exchange["request"]
        body = json.dumps(sent["json"]) if "json" in sent else base64.b64decode(sent["base64"])
        answer = lab.http.request(method, path, content=body, headers=exchange["headers"])
        assert answer.status_code == exchange["status"], f"{method} {path}: {answer.text}"
        recorded = exchange["answer"].get("json")
        if recorded is None:
            assert answer.content == base64.b64decode(exchange["answer"]["base64"]), path
            continue
        today = json.loads(without_origins(answer.text))
        if "queue" in recorded:
            queue = today["queue"]
        if path == "/jobs":
            pairs = zip([recorded, *recorded["runs"]], [today, *today["runs"]], strict=True)
            new_ids |= {old["id"]: new["id"] for old, new in pairs}
            # The release's worker wakes only for a task of this name, with no arguments.
            task = json.loads(broker.brpop(queue, timeout=60)[1])
            assert task["headers"]["task"] == "normcheck.claim"
            assert json.loads(base64.b64decode(task["body"]))[:2] == [[], {}]
        assert_holds(today, with_new_ids(recorded), VARYING, f"{method} {path}")
    assert new_ids


def submit(lab, folder, error, **environment):
    """The exit code and the run of a job whose stored outputs are off by `error`."""
    model, inputs = models.two_outputs(folder / "net.onnx"), models.npz(folder / "x.npz", x=models.X)
    expected = models.npz(folder / "y.npz", **models.ANSWER | {"z": models.ANSWER["z"] + error})
    flags = ["--target", "onnxruntime:cpu", "--inputs", inputs, "--expected", expected, "--time", 0.01, "--json", "-"]
    done = cli("submit", model, *flags, NORMCHECK_URL=lab.url, **environment)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)["runs"][0]


@pytest.mark.may_skip_in_ci
def test_the_releases_worker(release, lab, tmp_path):
    worker = lab.start_worker("--device", "cpu", "--host-name", "old", **release.environment)
    code, run = submit(lab, tmp_path, error=0)
    assert (code, run["outcome"], [attempt["worker"] for attempt in run["attempts"]]) == (0, "pass", ["old/cpu"])
    assert worker.stop() == 0
    release.assert_it_ran("workers/normcheck_workers/agent.py", "normcheck/sandbox/child.py")


@pytest.mark.may_skip_in_ci
def test_the_releases_client_reads_the_results_of_todays_worker(release, lab, tmp_path):
    worker = lab.start_worker("--device", "cpu", "--host-name", "new")
    code, run = submit(lab, tmp_path, error=0, **release.environment)
    assert (code, run["outcome"], run["latency"]["p50_ms"] > 0) == (0, "pass", True)
    code, run = submit(lab, tmp_path, error=1, **release.environment)
    assert (code, run["outcome"], run["diagnosis"]["cause"]) == (1, "mismatch", "reference")
    assert "new/cpu" in cli("workers", NORMCHECK_URL=lab.url, **release.environment).stdout
    worker.stop()
    release.assert_it_ran("normcheck/client.py")


@pytest.mark.may_skip_in_ci
def test_todays_client_with_the_releases_service(release, tmp_path):
    with Lab(tmp_path) as old:
        old.settings |= release.environment
        old.start_api()
        code, run = submit(old, tmp_path, error=0)
    assert (code, run["outcome"]) == (0, "pass")
    release.assert_it_ran("api/normcheck_api/app.py", "normcheck/sandbox/child.py")
