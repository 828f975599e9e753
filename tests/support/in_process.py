"""A service in the tests' own process, with tokens and no workers. The tests end its runs themselves."""

from fastapi.testclient import TestClient
from sqlalchemy import update

from normcheck_api.app import create_app
from normcheck_api.store import jobs, queue, schema
from support import models
from support.servers import bearer
from support.stored import offer, result

ADMIN, CPU = "admin-secret-of-this-test", "onnxruntime:cpu"
OFFER = offer(CPU, "openvino:cpu")


def model_bytes(folder, factor):
    graph = f"(float[2] x) => (float[2] y) {{ y = LeakyRelu<alpha={factor}.0>(x) }}"
    return models.save(folder / "m.onnx", graph).read_bytes()


class Lab:
    """A service in this process. Tests share it, so each uses projects and names of its own."""

    def __init__(self, service, folder):
        self.service, self.database, self._folder = service, service.database, folder
        self.app = create_app(service)
        self.app.add_api_route("/added-later", lambda: None, include_in_schema=False)
        self.admin = self._client(ADMIN)

    def _client(self, secret):
        return TestClient(self.app, "http://lab.example", headers=bearer(secret))

    def token(self, *projects, name="ci"):
        wanted = {"name": name, "role": "submit", "projects": projects or None}
        return self._client(self.admin.post("/tokens", json=wanted).raise_for_status().json()["secret"])

    def model(self, factor=1):
        return model_bytes(self._folder, factor)

    def post(self, http, factor=1, query=None, headers=None, **fields):
        form = {"data": {"target": CPU} | fields, "files": {"model": ("model.onnx", self.model(factor))}}
        return http.post("/jobs", **form, params=query, headers=headers)

    def send(self, *arguments, **fields):
        answer = self.post(*arguments, **fields)
        assert answer.status_code == 202, answer.text
        return answer.json()

    def claim(self, job, worker="w"):
        with self.database.write() as connection:
            connection.execute(update(schema.runs).where(schema.runs.c.job_id == job["id"]).values(priority=100))
        claim = queue.claim(self.database, worker, OFFER, 600)
        assert claim.job_id == job["id"]
        return claim

    def finish(self, job, found=None, reproducer=None):
        assert queue.finish(self.database, "w", self.claim(job), found or result(p50=1), reproducer)
        return job["id"]

    def passed(self, *arguments, **fields):
        return self.finish(self.send(*arguments, **fields))

    def base(self, http, baseline="main", query=None, **fields):
        job = self.send(http, query=query, baseline=baseline, **fields)
        return job["spec"]["base"] and job["spec"]["base"]["job"]

    def state(self, job):
        return jobs.get(self.database, job["id"]).state
