"""Tokens, roles, and what belongs to whom."""

import hashlib
import re
import sqlite3
import uuid
from contextlib import closing

import httpx
import psutil
import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck_api.access.guard import COOKIE
from normcheck_api.app import create_app
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from support import models
from support.running import cli, eventually, pids_in
from support.servers import Lab, bearer

ADMIN, WORKER = "admin-secret-of-this-test", "worker-secret-of-this-test"
PUBLIC = {"/healthz", "/readyz", "/openapi.json", "/sign-in", "/sign-out"}


def opened(folder, **settings):
    return closing(Service.open(Settings(data_dir=folder, **settings)))


@pytest.fixture(params=["sqlite", "postgres"])
def service(request, tmp_path):
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    with opened(tmp_path, database_url=url, admin_token=ADMIN) as service:
        yield service


def client(service, secret=None, app=None):
    headers = bearer(secret) if secret else {}
    return TestClient(app or create_app(service), "http://lab.example", headers=headers, follow_redirects=False)


def holder(service, role):
    return client(service, service.authenticator.issue(role, role).secret)


def post_job(http, path):
    return http.post("/jobs", files={"model": path.read_bytes()}, data={"target": "onnx:cpu", "checks": "none"})


def register(http, worker_id):
    devices = [Device(target="onnx:cpu", kind="cpu", available=True)]
    offer = WorkerOffer(name="w", host=this_host(), devices=devices, references=devices)
    return http.put(f"/workers/{worker_id}", json=offer.model_dump(mode="json"))


def roles_for(method, path):
    """Stated apart from the product's table, so that a mistake there shows."""
    if path.startswith("/tokens"):
        return {"admin"}
    if method in ("GET", "HEAD"):
        return {"read", "submit", "admin"}
    if re.fullmatch(r"/workers/\{\w+\}(/(heartbeat|claim|finish|expectation|closer-look|canary))?", path):
        return {"worker", "admin"}
    return {"submit", "admin"} if path.startswith(("/jobs", "/blobs", "/ui/jobs")) else {"admin"}


def test_every_route_by_every_role(tmp_path):
    with opened(tmp_path, admin_token=ADMIN) as service:
        app = create_app(service)
        app.add_api_route("/added-later", lambda: None, methods=["GET", "POST"], include_in_schema=False)
        secrets = {
            role: service.authenticator.issue(role, role).secret for role in ("read", "submit", "worker", "admin")
        }
        routes = {(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods or ()}
        assert {("POST", "/jobs"), ("DELETE", "/tokens/{token_id}"), ("GET", "/")} <= routes
        http = client(service, app=app)
        for method, path in sorted(routes):
            address = re.sub(r"\{[^}]+\}", "0" * 32, path)
            answers = {
                who: http.request(method, address, headers=bearer(secret) if secret else {}).status_code
                for who, secret in {**secrets, "nobody": None, "stranger": "nck_unknown"}.items()
            }
            if path in PUBLIC or path.startswith("/static/"):
                assert answers["nobody"] != 401, path
                continue
            assert answers.pop("nobody") == answers.pop("stranger") == 401, (method, path)
            assert {role for role, status in answers.items() if status != 403} == roles_for(method, path), path


def test_a_worker_touches_only_its_own_runs_and_their_blobs(service, tmp_path):
    sender, mine, other = holder(service, "submit"), holder(service, "worker"), holder(service, "worker")
    first = post_job(sender, models.two_outputs(tmp_path / "a.onnx")).json()
    second = post_job(sender, models.save(tmp_path / "b.onnx", "(float[1] x) => (float[1] y) { y = Neg(x) }")).json()
    own, foreign = (f"/blobs/{job['spec']['model']['sha256']}" for job in (first, second))
    upload = f"/blobs/{hashlib.sha256(b'zip').hexdigest()}"
    me, them = uuid.uuid4().hex, uuid.uuid4().hex
    assert register(mine, me).is_success
    assert register(other, them).is_success
    assert (mine.get(own).status_code, mine.put(upload, content=b"zip").status_code) == (403, 403)

    claim = mine.post(f"/workers/{me}/claim").json()
    assert claim["job_id"] == first["id"]
    assert (mine.get(own).status_code, mine.put(upload, content=b"zip").status_code) == (200, 204)
    assert [one.status_code for one in (mine.get(foreign), mine.head(foreign), other.get(own))] == [403] * 3
    finish = {"lease": {"run_id": claim["run_id"], "attempt": 1}, "result": {"outcome": "measured"}}
    for refused in (
        register(other, me),
        other.delete(f"/workers/{me}"),
        other.post(f"/workers/{me}/claim"),
        other.post(f"/workers/{me}/heartbeat", json={"lease": finish["lease"]}),
        other.post(f"/workers/{me}/finish", json=finish),
    ):
        assert refused.status_code == 403
    assert not other.post(f"/workers/{them}/finish", json=finish).json()["held"]
    assert mine.post(f"/workers/{me}/finish", json=finish).json()["held"]
    assert mine.get(own).status_code == 403


def test_a_worker_under_an_admins_token_cannot_be_taken_over(service):
    worker_id = uuid.uuid4().hex
    assert register(client(service, ADMIN), worker_id).is_success
    assert register(holder(service, "worker"), worker_id).status_code == 403


def test_revoking_holds_at_once_in_another_process(service):
    token = service.authenticator.issue("ci", "read")
    with closing(Service.open(service.settings)) as second:
        http = client(second, token.secret)
        assert http.get("/jobs").status_code == 200
        assert client(service, ADMIN).delete(f"/tokens/{token.id}").json()["revoked_at"]
        refused = http.get("/jobs")
    assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert token.secret not in refused.text


def test_tokens_from_settings_are_replaced_and_stay_revoked(tmp_path):
    with opened(tmp_path, admin_token=ADMIN + "\n", worker_token=WORKER) as service:
        assert (service.authenticator.caller(ADMIN).role, service.authenticator.caller(WORKER).role) == (
            "admin",
            "worker",
        )
        service.authenticator.revoke(service.authenticator.caller(WORKER).token_id)
    with opened(tmp_path, admin_token=ADMIN + "2", worker_token=WORKER) as service:
        assert service.authenticator.caller(ADMIN) is service.authenticator.caller(WORKER) is None
        assert service.authenticator.caller(ADMIN + "2").role == "admin"


def test_a_cookie_serves_only_the_services_own_pages(tmp_path):
    with opened(tmp_path, admin_token=ADMIN) as service:
        http = client(service)
        page = http.get("/jobs?name=a%26b", headers={"Accept": "text/html"})
        assert httpx.URL(page.headers["location"]).params["next"] == "/jobs?name=a%26b"
        http.cookies[COOKIE] = ADMIN
        assert http.get("/jobs").status_code == 200
        for headers, status in (
            ({"Origin": "http://lab.example"}, 404),
            ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 404),
            ({"Origin": "http://lab.example:81"}, 403),
            ({"Origin": "http://wiki.lab.example", "Sec-Fetch-Site": "same-site"}, 403),
            ({"Origin": "null"}, 403),
            ({}, 403),
        ):
            assert http.post("/jobs/none/cancel", headers=headers).status_code == status, headers


def test_from_open_to_closed_with_the_command_line(tmp_path, pid_dir, monkeypatch):
    model = models.two_outputs(tmp_path / "m.onnx")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for-the-service-alone")
    with Lab(tmp_path, afresh=True, fetch_hosts="for-the-service-alone") as lab:
        lab.start_api()

        def token(*arguments, secret=""):
            return cli("token", *arguments, NORMCHECK_URL=lab.url, NORMCHECK_TOKEN=secret)

        assert lab.http.post("/tokens", json={"name": "ci", "role": "submit"}).status_code == 409
        admin = token("create", "boss", "--role", "admin").stdout.strip()
        assert lab.http.get("/jobs").status_code == 401
        lab.http.headers.update(bearer(admin))
        assert lab.finished(lab.submit(model, "onnx:cpu", checks="none"))["verdict"] == "measured"
        lab.submit(model, "faulty:cpu,fault=hangs", checks="none", time=1)
        [child] = eventually(lambda: pids_in(pid_dir), 180)
        assert "for-the-service-alone" in str(psutil.Process(lab.api.popen.pid).environ())
        assert "for-the-service-alone" not in str(psutil.Process(child).environ())
        listed = token("list", secret=admin).stdout
        assert "boss" in listed
        with closing(sqlite3.connect(tmp_path / "data/normcheck.db")) as database:
            assert admin not in "".join([*database.iterdump(), listed, lab.api.log.read_text()])
        assert token("revoke", "boss", secret=admin).returncode == 0
        assert lab.http.get("/jobs").status_code == 401
    with opened(tmp_path / "data") as restarted:
        assert restarted.authenticator.caller(None) is None


@pytest.mark.parametrize(("secret", "words"), [("", "NORMCHECK_ADMIN_TOKEN"), ("hunter2", "16")])
def test_no_bind_beyond_loopback_without_a_good_token(secret, words, tmp_path):
    done = cli("serve", "--host", "0.0.0.0", "--port", 0, "--data-dir", tmp_path, NORMCHECK_ADMIN_TOKEN=secret)
    assert done.returncode == 2
    assert words in done.stderr
    assert "hunter2" not in done.stderr
