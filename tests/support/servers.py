"""Real Postgres, Redis, API and worker processes on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psycopg
import pytest
import redis

from support.forked import PLUGINS, Command, can_fork
from support.running import NORMCHECK, eventually

# A service that has every runtime, a browser and software GPUs to probe and check takes far more work to start.
CPU_ONLY = {"NORMCHECK_ORT_WEB": "", "VK_ICD_FILENAMES": os.devnull, "OCL_ICD_VENDORS": os.devnull}
CPU_ONLY["PYTHONPATH"] = os.pathsep.join(str(PLUGINS / name) for name in ("", "few_runtimes"))
_WITHOUT_TORCH = {"PYTHONPATH": os.pathsep.join(str(PLUGINS / name) for name in ("", "no_torch"))}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def program(name):
    # Debian keeps Postgres's server programs off the PATH.
    folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"{name} is not installed")


class Process:
    """A program with a log. In a test, a command of normcheck is a fork, unless it is to start `afresh`."""

    def __init__(self, command, log, stop_with=signal.SIGTERM, *, afresh=False, env=None, cwd=None, **options):
        self.log, self._stop_with = log, stop_with
        head, arguments = command[: len(NORMCHECK)], command[len(NORMCHECK) :]
        # Benchmarks use this class too, and measure what a user would start.
        afresh = afresh or options or head != NORMCHECK or "PYTEST_VERSION" not in os.environ
        with log.open("ab") as output:
            if afresh or not can_fork(env or os.environ):
                streams = {"stdout": output, "stderr": output}
                self.popen = subprocess.Popen(list(map(str, command)), env=env, cwd=cwd, **streams, **options)
            else:
                self.popen = Command(arguments, (log, log), cwd or Path.cwd(), env or os.environ)

    def until(self, ready):
        def attempt():
            assert self.popen.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError, psycopg.OperationalError, redis.ConnectionError):
                return ready()

        eventually(attempt, 180)
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def stop(self):
        self.signal(signal.SIGCONT)
        self.signal(self._stop_with)
        try:
            return self.popen.wait(20)
        finally:
            self.popen.kill()


class Lab(ExitStack):
    """One service with whatever it is given to run on. Everything that it starts ends with it."""

    def __init__(self, folder, *, every_device=False, afresh=False, **settings):
        super().__init__()
        self.folder, self.port, self._afresh = folder, free_port(), afresh
        self._devices = _WITHOUT_TORCH if every_device else CPU_ONLY
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {f"NORMCHECK_{key.upper()}": str(value) for key, value in settings.items()}
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
        if "admin_token" in settings:
            self.http.headers.update(bearer(settings["admin_token"]))

    def token(self, role, name="test"):
        """The secret of a new token."""
        return self.http.post("/tokens", json={"name": name, "role": role}).raise_for_status().json()["secret"]

    def start_redis(self):
        self.redis_port = port = getattr(self, "redis_port", None) or free_port()
        self.settings["NORMCHECK_BROKER_URL"] = f"redis://127.0.0.1:{port}/0"
        command = [program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""]
        self.redis = self._start("redis", command).until(lambda: redis.Redis("127.0.0.1", port).ping())

    def start_api(self, *flags):
        command = [*NORMCHECK, "serve", "--port", self.port, "--data-dir", self.folder / "data", *flags]
        self.api = self._start(f"api-{uuid.uuid4().hex[:6]}", command, self.settings)
        self.api.until(lambda: "is serving" in self.api.log.read_text() and self.http.get("/healthz").is_success)

    def start_worker(self, *flags, **environment):
        """It gets no database address, and a cache of its own, as on another machine."""
        name = f"worker-{uuid.uuid4().hex[:6]}"
        environment = {
            "NORMCHECK_URL": self.url,
            "NORMCHECK_BROKER_URL": self.settings["NORMCHECK_BROKER_URL"],
            "NORMCHECK_CACHE_DIR": str(self.folder / name),
        } | environment
        worker = self._start(name, [*NORMCHECK, "worker", *(flags or ("--device", "cpu"))], environment)
        worker.cache = Path(environment["NORMCHECK_CACHE_DIR"])
        return worker.until(lambda: "from queue" in worker.log.read_text())

    def post(self, model, *targets, headers=None, **fields):
        """A multipart request as curl would make it. Paths are sent as files."""
        parts = []
        for name, values in {"model": model, "target": list(targets), "time": 0, **fields}.items():
            for value in values if isinstance(values, list) else [values]:
                parts.append(
                    (name, (value.name, value.read_bytes()) if isinstance(value, Path) else (None, str(value)))
                )
        return self.http.post("/jobs", files=parts, headers=headers)

    def submit(self, *arguments, **fields):
        response = self.post(*arguments, **fields)
        assert response.status_code == 202, response.text
        return response.json()

    def get(self, job, wait=0):
        return self.http.get(f"/jobs/{job['id']}", params={"wait": wait}).json()

    def finished(self, job):
        job = self.get(job, wait=100)
        assert job["state"] == "finished", job
        return job

    def _start(self, name, command, environment=None):
        environment = os.environ | self._devices | (environment or {})
        process = Process(command, self.folder / f"{name}.log", env=environment, cwd=self.folder, afresh=self._afresh)
        self.callback(process.stop)
        return process


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """`normcheck serve` with no database or broker. Tests share it, so none may count on its being empty."""
    with Lab(tmp_path_factory.mktemp("embedded"), fetch_hosts="127.0.0.1") as lab:
        lab.start_api()
        yield lab


@pytest.fixture
def lab(tmp_path, postgres):
    """The API on Postgres and Redis, with no worker yet."""
    with Lab(tmp_path, database_url=postgres(), lease_seconds=4) as lab:
        lab.start_redis()
        lab.start_api()
        yield lab
