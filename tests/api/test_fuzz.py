"""No request, however wrong, gets a 5xx."""

import json
import re
import subprocess
import sys
import uuid
from contextlib import closing
from urllib.parse import quote

import pytest
from anyio.from_thread import start_blocking_portal
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

import normcheck
from normcheck.schema.spec import FLAGS
from normcheck_api.app import create_app
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from support import models
from support.servers import Lab

TEXTS = ["", "a\0b", "\N{PILE OF POO}%_\\'\"<", "9" * 5000, "-1", "nan", "0001-01-01T00:00:00+23:00"]
NUMBERS = [0, -1, 2**63, 10**400, 1.7e308, 5e-324]
WORKER = "/workers/" + "0" * 32


def test_schemathesis(postgres, tmp_path):
    with Lab(tmp_path, database_url=postgres(), admin_token=uuid.uuid4().hex) as lab:
        lab.start_redis()
        lab.start_api()
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{lab.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "1", "--max-examples", "10"]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--request-timeout", "60"]
        command += ["--header", f"Authorization: {lab.http.headers['authorization']}"]
        # It would find its own token in the list, and revoke it.
        command += ["--exclude-operation-id", "list_tokens"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr + lab.api.log.read_text()
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 100
        assert lab.http.get("/tokens").is_success


# Random requests seldom get past the first check. These are good ones, with one odd value each.


class Api:
    document = None

    def __init__(self, service, model, portal):
        self.app, self.model = create_app(service), model
        self.http = TestClient(self.app, "http://localhost")
        self.http.portal = portal  # or each request starts an event loop and threads of its own
        Api.document = Api.document or self.app.openapi()
        self.file = {"filename": "m.onnx", "sha256": service.blobs.add([model])}
        self.job = {"model": self.file, "targets": ["openvino:cpu"], "checks": [], "branch": "main"}
        device = self.full("Device") | {"target": "openvino:cpu"}
        self.offer = self.full("WorkerOffer") | {"devices": [device]}
        self.offer["host"]["normcheck"] = normcheck.__version__
        self.http.put(WORKER, json=self.offer).raise_for_status()
        self.result = self.full("RunResult")
        self.failures = []

    def full(self, schema):
        """A value with every part that the OpenAPI document allows."""
        if isinstance(schema, str):
            schemas = self.document["components"]["schemas"]
            return self.full(schemas.get(f"{schema}-Input") or schemas[schema])
        if "$ref" in schema or "anyOf" in schema:
            return self.full(schema["anyOf"][0] if "anyOf" in schema else schema["$ref"].rpartition("/")[2])
        if schema.get("type") == "array":
            return [self.full(item) for item in schema.get("prefixItems") or [schema["items"]]]
        if schema.get("type") == "object":
            parts = schema.get("properties") or {"x": schema.get("additionalProperties", {})}
            return {name: self.full(part) for name, part in parts.items()}
        plain = {"integer": 1, "number": 1, "boolean": True}.get(schema.get("type"), "x")
        return schema.get("enum", [plain])[0]

    def ask(self, method, address, document=None, **arguments):
        if document is not None:
            arguments |= {"content": json.dumps(document), "headers": {"Content-Type": "application/json"}}
        try:
            response = self.http.request(method, address, **arguments)
            assert response.status_code < 500, response.text
        except Exception as error:
            self.failures.append(f"{method} {address[:99]} {arguments!r:.400}: {error!r:.200}")

    def finish(self, result):
        self.http.post("/jobs", json=self.job | {"priority": 100}).raise_for_status()
        claim = self.http.post(f"{WORKER}/claim").raise_for_status().json()
        self.ask("POST", f"{WORKER}/finish", {"lease": claim, "result": result})
        return {"job_id": claim["job_id"], "run_id": claim["run_id"]}

    def addresses(self, **known):
        """Of everything that can be read, pages included."""
        series = self.http.get("/series", params={"limit": 1}).json()["series"]
        known |= {"series_id": series[0]["id"], "sha256": self.file["sha256"], "worker_id": "0" * 32}
        for route in iter_route_contexts(self.app.routes):
            if "GET" in (route.methods or ()) and route.path != "/openapi.json":
                yield route, re.sub(r"\{(\w+)[^}]*\}", lambda found: known.get(found[1], "x"), route.path)


def changed(value):
    """The value with one part replaced by an odd one, in every way."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in changed(value[key]):
                yield value | {key: part} if isinstance(value, dict) else [*value[:key], part, *value[key + 1 :]]
        if isinstance(value, dict) and "x" in value:
            yield {"a\0b": value["x"]}
    elif not isinstance(value, bool):
        yield from [*TEXTS[:4], "\ud800"] if isinstance(value, str) else NUMBERS


def all_at_once(value, text, number):
    if isinstance(value, dict):
        return {key: all_at_once(part, text, number) for key, part in value.items()}
    if isinstance(value, list):
        return [all_at_once(part, text, number) for part in value]
    return text if value == "x" else number if value == 1 and value is not True else value


@pytest.fixture(params=["sqlite", "postgres"])
def api(request, tmp_path):
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    model = models.save(tmp_path / "m.onnx", "(float[n] x) => (float[n] y) { y = Relu(x) }").read_bytes()
    settings = Settings(data_dir=tmp_path, database_url=url, lease_seconds=3600)
    with closing(Service.open(settings)) as service, start_blocking_portal() as portal:
        yield Api(service, model, portal)


def test_odd_jobs(api):
    for name, value in api.full("JobSpec").items():
        if name not in ("model", "targets"):
            for part in changed(value):
                api.ask("POST", "/jobs", api.job | {name: part})
    for job in changed(api.job):
        api.ask("POST", "/jobs", job)
    for name in FLAGS:
        for text in ("a\0b", "nan", "9" * 5000, "x=" + "9" * 5000, "x=1e308", f"x=[{'9' * 5000}]", "x=-1e308:1e308"):
            fields = {"target": "openvino:cpu", name: text}
            api.ask("POST", "/jobs", data=fields, files={"model": ("m.onnx", api.model)})
    for odd in ("http://", "http://[", "http://a:99999/", "hf://a/../b", "hf://a b/c/d", "http://\0", "http://.a"):
        api.ask("POST", "/jobs", files={"model": (None, odd), "target": (None, "openvino:cpu")})
    assert not api.failures, "\n".join(api.failures)
    assert len(api.http.get("/jobs").json()["jobs"]) > 20


def test_odd_reports_of_workers_and_odd_queries(api):
    for odd in [("x", 1), *((text, 1) for text in TEXTS[:4]), *(("x", number) for number in NUMBERS), ("x", 1)]:
        ids = api.finish(all_at_once(api.result, *odd))
        for _, address in api.addresses(**ids):
            api.ask("GET", address)
    assert api.http.get(f"/jobs/{ids['job_id']}").json()["verdict"] == "pass"
    for route, address in api.addresses(**ids):
        dependant = getattr(route, "dependant", None)
        for field in dependant.query_params if dependant else ():
            for name in getattr(field.field_info.annotation, "model_fields", [field.alias]):
                for odd in ({name: odd} for odd in (*TEXTS, 2**63)):
                    api.ask("GET", address, params=odd)
        for odd in TEXTS[1:4] if "{" in route.path else ():
            api.ask("GET", re.sub(r"\{[^}]+\}", quote(odd, safe=""), route.path))
    for offer in changed(api.offer):
        api.ask("PUT", WORKER, offer)
    for odd in TEXTS[:4]:
        api.ask("POST", f"{WORKER}/canary", {"passed": False, "message": odd})
        api.ask("GET", "/workers")
    assert not api.failures, "\n".join(api.failures)
