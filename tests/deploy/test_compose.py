"""The Compose file and the Dockerfile, used as the operator's page says."""

import hashlib
import re
import subprocess

import pytest
import redis

import normcheck
from support import models
from support.compose import Stack, config, operators_commands, services
from support.images import Builder, describe
from support.running import cli, eventually
from support.servers import bearer

SECRETS = ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "NORMCHECK_ADMIN_TOKEN", "NORMCHECK_WORKER_TOKEN"]
GIVEN = {name: f"secret-{name}" for name in SECRETS}
WRITE_SECRETS, _, START = operators_commands(">> .env").partition(">> .env)\n")


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def stack(tmp_path_factory, builder):
    project = tmp_path_factory.mktemp("project")
    subprocess.run(["sh", "-ec", WRITE_SECRETS + ">> .env)"], cwd=project, check=True)
    with Stack(project, builder) as stack:
        stack.type(START)
        eventually(lambda: stack.http.get("/workers").json()["workers"])
        yield stack


def submit(stack, model, target):
    fields = {"target": target, "time": "0"}
    return stack.http.post("/jobs", files={"model": (model.name, model.read_bytes())}, data=fields).json()["id"]


def job(stack, name, wait=100):
    return stack.http.get(f"/jobs/{name}", params={"wait": wait}).json()


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(name, tmp_path):
    others = {key: value for key, value in GIVEN.items() if key != name}
    for done in (config(tmp_path, **others), config(tmp_path, **others, **{name: ""})):
        assert done.returncode != 0
        assert (name in done.stderr, ".env" in done.stderr) == (True, True)


def test_profiles_pass_devices_through(tmp_path):
    plain = services(tmp_path, **GIVEN)
    assert set(plain) == {"postgres", "redis", "migrate", "api", "worker-cpu"}
    gpu = services(tmp_path, "--profile", "gpu", **GIVEN)
    npu = services(tmp_path, COMPOSE_PROFILES="npu", NPU_GROUP_ID="992", **GIVEN)
    assert (gpu.keys() - plain.keys(), npu.keys() - plain.keys()) == ({"worker-gpu"}, {"worker-npu"})
    [reserved] = gpu["worker-gpu"]["deploy"]["resources"]["reservations"]["devices"]
    assert reserved == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert [device["source"] for device in npu["worker-npu"]["devices"]] == ["/dev/accel"]
    assert npu["worker-npu"]["group_add"] == ["992"]
    for name, service in (gpu | npu).items():
        assert name == "migrate" or "healthcheck" in service
        if "build" in service:
            image = describe(service["build"]["target"])
            assert image.user == "10001:10001"
            assert name == "migrate" or image.command == service["command"]


def test_settings_and_secrets_reach_only_their_users(tmp_path):
    lines = (f"{name}={value}\n" for name, value in (GIVEN | {"NORMCHECK_RETENTION_DAYS": "9"}).items())
    (tmp_path / ".env").write_text("".join(lines))
    (tmp_path / "worker.env").write_text("NORMCHECK_POOL=bench\n")
    found = services(tmp_path, "--profile", "*")
    assert found["api"]["environment"]["NORMCHECK_RETENTION_DAYS"] == "9"
    for worker in (found[name] for name in ("worker-cpu", "worker-gpu", "worker-npu")):
        assert worker["environment"]["NORMCHECK_POOL"] == "bench"
        assert [name for name in SECRETS if GIVEN[name] in str(worker)] == ["REDIS_PASSWORD", "NORMCHECK_WORKER_TOKEN"]
        assert not worker["networks"].keys() & found["postgres"]["networks"].keys()
    published = {name: port["host_ip"] for name, service in found.items() for port in service.get("ports", ())}
    assert published == {"api": "127.0.0.1", "redis": "127.0.0.1"}


def test_a_job_runs_through_the_services(stack, tmp_path):
    made = stack.execute("api", ["normcheck", "token", "create", "ci", "--role", "submit"], text=True)
    model = models.two_outputs(tmp_path / "m.onnx")
    flags = ["--target", "openvino:cpu", "--time", "0"]
    done = cli("submit", model, *flags, NORMCHECK_URL=stack.url, NORMCHECK_TOKEN=made.stdout.strip())
    assert done.returncode == 0, made.stderr + done.stdout + done.stderr
    [worker] = stack.http.get("/workers").json()["workers"]
    runtimes = {device["target"].partition(":")[0] for device in worker["devices"]}
    assert runtimes == {"litert", "mnn", "one", "onnx", "onnxruntime", "opencv", "openvino"}


def test_nothing_is_open_without_its_secret(stack):
    assert stack.http.get("/jobs", headers=bearer("wrong")).status_code == 401
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", stack.ports["6379"]).ping()
    wrong = stack.execute("migrate", ["env", "PGPASSWORD=wrong", "normcheck", "migrate"], text=True)
    assert "authentication" in wrong.stderr
    assert stack.execute(
        "redis", ["env", "-u", "REDISCLI_AUTH", *stack.services["redis"]["healthcheck"]["test"][1:]]
    ).returncode


def test_the_api_image_holds_the_dashboard(stack):
    page = stack.http.get("/", headers={"Accept": "text/html"}).raise_for_status()
    assets = re.findall(r'(?:src|href)="([^"]*/static/[^"]+)"', page.text)
    assert assets
    assert {stack.http.get(asset).status_code for asset in assets} == {200}
    assert stack.http.get("/openapi.json").json()["info"]["version"] == normcheck.__version__


def test_the_npu_image_starts_and_looks_for_its_device(builder, tmp_path):
    image = builder.image("worker-npu")
    command = [image.programs / image.entrypoint[0], "devices"]
    done = subprocess.run(command, env={"HOME": str(tmp_path)}, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "openvino:npu" in done.stdout
    assert list(image.programs.parent.glob("lib/*/site-packages/onnxruntime"))


def test_the_cuda_image_resolves_to_one_onnx_runtime(builder):
    """Installing it would download gigabytes."""
    packages = set(re.findall(r"\+ ([\w-]+)", builder.install("worker-cuda", "--dry-run")))
    assert {"onnxruntime-gpu", "nvidia-cuda-runtime", "nvidia-cudnn-cu13"} <= packages
    assert "onnxruntime" not in packages


def test_a_backup_restores_jobs_tokens_and_blobs(stack, builder, tmp_path):
    """It leaves the first stack without its worker, so it comes last."""
    model = models.two_outputs(tmp_path / "m.onnx")
    finished = job(stack, submit(stack, model, "onnxruntime:cpu"))
    assert finished["verdict"] == "pass"
    kept, revoked = (stack.http.post("/tokens", json={"name": name, "role": "read"}).json() for name in "ab")
    stack.http.delete(f"/tokens/{revoked['id']}").raise_for_status()
    assert stack.processes.pop("worker-cpu").stop() == 0
    other = models.save(tmp_path / "other.onnx", "(float[3] x) => (float[3] y) { y = Tanh(x) }")
    queued = submit(stack, other, "openvino:cpu")
    assert job(stack, queued, wait=0)["state"] == "queued"

    stack.type(operators_commands("pg_dump"))

    with Stack(stack.project, builder) as restored:
        restored.type(operators_commands("pg_restore"))
        assert job(restored, finished["id"]) == finished
        assert restored.http.get("/jobs", headers=bearer(kept["secret"])).status_code == 200
        assert restored.http.get("/jobs", headers=bearer(revoked["secret"])).status_code == 401
        assert (
            restored.http.get(f"/blobs/{hashlib.sha256(model.read_bytes()).hexdigest()}").content == model.read_bytes()
        )
        assert job(restored, queued)["verdict"] == "pass"
        assert job(restored, submit(restored, model, "onnxruntime:cpu"))["verdict"] == "pass"
