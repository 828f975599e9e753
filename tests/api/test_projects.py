"""Projects and the tokens that are bound to them, on SQLite and on Postgres."""

import hashlib
import re
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta
from importlib.resources import files
from types import SimpleNamespace

import pytest
from alembic import command
from alembic.config import Config
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from sqlalchemy import insert, update

from normcheck.plan import make_plan
from normcheck.schema.fleet import CanaryResult
from normcheck.schema.results import Comparison, DataSetUse, MetricResult
from normcheck.schema.spec import FILE_FLAGS, JobSpec
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import jobs, schema, workers
from normcheck_api.store.database import Database
from support.in_process import ADMIN, CPU, OFFER, Lab, model_bytes
from support.servers import bearer
from support.stored import result


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("projects")
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    periods = {"project_retention_days": "brief=1, long=365", "fetch_hosts": "127.0.0.1"}
    with closing(Service.open(Settings(data_dir=folder, database_url=url, admin_token=ADMIN, **periods))) as service:
        yield Lab(service, folder)


@pytest.fixture(scope="module")
def teams(lab):
    """Two teams with a job of every kind. All that belongs to `theirs` has the word "secret" or one of `marks`."""
    ours, theirs = lab.token("ours"), lab.token("secret-project", name="secret-token")
    sides = {"base_p50_ms": 1, "candidate_p50_ms": 1, "base_model": "b", "base_target": CPU}
    rich = result(
        p50=1,
        comparison=Comparison(ratio=1, low=1, high=1, confidence=0.95, margin=0.05, ratios=[1], seconds=1, **sides),
        metrics=[MetricResult(name="top1", value=1, samples=9)],
        dataset=DataSetUse(name="val", key="shared", samples=9, total=9, batch_size=1),
        diagnosis={"cause": "node", "message": "A node.", "command": "normcheck run ."},
    )

    def fill(http, factor, word):
        job = lab.send(http, factor, branch=f"{word}-branch", commit=f"{word}-commit", label=f"team={word}")
        lab.finish(job, rich, lab.service.blobs.add([word.encode()]))
        [series] = http.get("/series").json()["series"]
        ids = {"job_id": job["id"], "run_id": job["runs"][0]["id"], "series_id": series["id"]}
        return ids | {"sha256": job["spec"]["model"]["sha256"]}

    own, foreign = fill(ours, 2, "plain"), fill(theirs, 3, "secret")
    lab.passed(theirs, 3, name="secret-name")
    running, worker = lab.send(theirs, 3, name="secret-running"), uuid.uuid4().hex
    workers.register(lab.database, worker, OFFER, 600)
    claim = lab.claim(running, worker)
    workers.record_canary(lab.database, worker, CanaryResult(passed=None, message=f"See run {claim.run_id}."))
    lab.send(theirs, 3, target="openvino:npu,pool=secret-pool")
    marks = ["secret", *foreign.values(), claim.job_id, claim.run_id]
    return SimpleNamespace(ours=ours, theirs=theirs, own=own, foreign=foreign, marks=marks)


# Every route, by what it does for a token that is bound to projects. A new route fails the test until it is here.
OPEN = {"GET /healthz", "GET /readyz", "GET /openapi.json", "GET /static/{name}"}
OPEN |= {"GET /sign-in", "POST /sign-in", "POST /sign-out"}
OF_ONE = {
    *(f"GET /jobs/{{job_id}}{rest}" for rest in ("", "/junit.xml", "/summary.md", "/runs.csv")),
    *("GET /series/{series_id}", "GET /series/{series_id}/points.csv"),
    *("GET /blobs/{sha256}", "GET /runs/{run_id}/reproducer.zip"),
    *("GET /ui/jobs/{job_id}", "GET /ui/runs/{run_id}", "GET /ui/runs/{run_id}/variants"),
    *("POST /jobs/{job_id}/cancel", "POST /ui/jobs/{job_id}/rerun"),
}
LISTS = {
    *(f"GET /{name}" for name in ("projects", "jobs", "runs.csv", "series", "workers", "")),
    *(f"GET /ui/{name}" for name in ("jobs", "history", "compare", "fleet")),
}
TAKE_FILES = {"POST /jobs", "PUT /blobs/{sha256}", "GET /ui/submit"}
REFUSED = {
    *("GET /metrics", "GET /added-later", "POST /prune", "GET /tokens", "POST /tokens", "DELETE /tokens/{token_id}"),
    *("PUT /workers/{worker_id}", "DELETE /workers/{worker_id}"),
    *(
        f"POST /workers/{{worker_id}}/{action}"
        for action in ("drain", "resume", "heartbeat", "claim", "finish", "expectation", "closer-look", "canary")
    ),
}


def test_the_table_has_every_route_and_the_others_are_refused(lab, teams):
    found = {f"{method} {one.path}" for one in iter_route_contexts(lab.app.routes) for method in one.methods or ()}
    assert {route.replace("HEAD", "GET") for route in found} == OPEN | OF_ONE | LISTS | TAKE_FILES | REFUSED
    for method, path in map(str.split, REFUSED):
        assert teams.ours.request(method, re.sub(r"\{\w+\}", "0" * 32, path)).status_code == 403, path


def test_what_is_anothers_is_answered_as_if_it_did_not_exist(teams):
    absent = {key: "0" * len(value) for key, value in teams.foreign.items()}
    others = ["HEAD /blobs/{sha256}", "GET /jobs/{job_id}?wait=600", "GET /ui/compare?base={job_id}"]
    for method, path in map(str.split, [*sorted(OF_ONE), *others]):
        own, foreign, none = (
            teams.ours.request(method, path.format(**ids)) for ids in (teams.own, teams.foreign, absent)
        )
        assert (own.is_success, foreign.status_code) == (True, 404), path
        assert [mark for mark in teams.marks if mark in own.text] == [], path
        assert re.sub("|".join(teams.foreign.values()), lambda id: "0" * len(id[0]), foreign.text) == none.text, path


def test_no_list_shows_what_is_anothers(lab, teams):
    def marks(http, address):
        answer = http.get(address).raise_for_status().text
        return [mark for mark in teams.marks if mark in answer and mark not in address]

    filtered = [f"/series?{key}={teams.foreign[f'{key}_id']}" for key in ("job", "run")]
    filtered += ["/ui/history?name=model.onnx", "/jobs?outcome=pass"]
    for address in [*(route.removeprefix("GET ") for route in LISTS), *filtered]:
        assert marks(teams.ours, address) == [], address
        assert marks(teams.theirs, address), address
        asking = [f"{address}{'&' if '?' in address else '?'}project={name}-project" for name in ("secret", "absent")]
        named, unknown = (teams.ours.get(one) for one in asking)
        if address != "/workers":  # its ages differ from one moment to the next
            assert named.text.replace("secret-project", "absent-project") == unknown.text, address
    assert marks(lab.admin, "/jobs")


def test_a_hash_is_no_key_to_a_blob(lab, teams, web):
    own = {"filename": "model.onnx", "sha256": teams.own["sha256"]}

    def answers(sha256):
        file = {"filename": "other.onnx", "sha256": sha256}
        fields = [
            {"reference_between": [{"model": file}], "reference_model": own},
            {"base": {"model": own, "feeding": {"image": {}, "classes": file}}},
            {"base": {"model": own, "attachments": [file]}},
            {"base": {"model": file, "job": teams.foreign["job_id"]}},
        ]
        needs = {"prompts": {"generate": 1}, "tokenizer": {"generate": 1}, "classes": {"dataset": own}}
        for key, flag in FILE_FLAGS.items():
            value = {"name": "Op", "file": file} if key == "custom_op" else file
            value = [value] if flag.many and key != "reference_model" else value
            for name in reversed(flag.place):
                value = {name: value}
            fields.append(value | needs.get(key, {}))
        sent = [teams.ours.post("/jobs", json={"model": own, "targets": [CPU]} | more) for more in fields]
        assert all("has not been uploaded" in answer.text for answer in sent)
        by_url = {"model": (None, f"{web.url}/gone.onnx"), "sha256": (None, sha256), "target": (None, CPU)}
        sent.append(teams.ours.post("/jobs", files=by_url))
        return [(answer.status_code, answer.text.replace(sha256, "")) for answer in sent]

    assert answers(teams.foreign["sha256"]) == answers("0" * 64)
    assert {lab.base(teams.ours, text) for text in (teams.foreign["job_id"], "secret-branch", "secret-commit")} == {
        None
    }
    smuggled = {"model": {"filename": "m.onnx", "sha256": teams.foreign["sha256"]}, "job": "any"}
    job = teams.ours.post("/jobs", json={"model": own, "targets": [CPU], "baseline": "none", "base": smuggled}).json()
    assert job["spec"]["base"] is None
    blob = f"/blobs/{teams.foreign['sha256']}"
    assert (teams.ours.put(blob, content=b"a guess").status_code, teams.ours.head(blob).status_code) == (422, 404)

    colleague, content = lab.token("ours"), lab.model(4)
    new = {"filename": "m.onnx", "sha256": hashlib.sha256(content).hexdigest()}
    assert teams.ours.put(f"/blobs/{new['sha256']}", content=content).is_success
    assert teams.ours.post("/jobs", json={"model": new, "targets": [CPU]}).is_success
    assert colleague.get(f"/blobs/{new['sha256']}").content == content


def test_which_project_a_job_goes_to(lab):
    one, two, free = lab.token("p1"), lab.token("p1", "Acme/P2"), lab.token(name="free")

    def filed(http, repository=None, **fields):
        answer = lab.post(http, query={"repository": repository} if repository else None, name="filed", **fields)
        return answer.json()["project"] if answer.is_success else answer.status_code

    assert [filed(one), filed(one, "acme/other"), filed(one, project="Acme/P2")] == ["p1", "p1", 403]
    assert [filed(two), filed(two, "acme/p2"), filed(two, "acme/p2", project="p1")] == [422, "Acme/P2", "p1"]
    assert [filed(free), filed(free, "ACME/p2"), filed(free, project=" p3 ")] == ["default", "Acme/P2", "p3"]
    assert lab.admin.post("/tokens", json={"name": "n", "role": "admin", "projects": ["p1"]}).status_code == 422
    keyed = [lab.send(free, headers={"Idempotency-Key": "1"}, project=project) for project in ("p1", "p3", "p1")]
    assert keyed[0]["id"] == keyed[2]["id"] != keyed[1]["id"]
    assert keyed[0]["token_name"] == one.get(f"/jobs/{keyed[0]['id']}").json()["token_name"] == "free"
    assert "sent by free" in one.get(f"/ui/jobs/{keyed[0]['id']}").text


def test_two_teams_with_one_name_have_their_own_baselines_and_series(lab):
    http, teams = lab.token(), [{"repository": name} for name in ("t/a", "t/b")]
    heads = [lab.passed(http, query=team, name="twin", branch="main") for team in teams]
    assert [lab.base(http, query=team, name="twin") for team in teams] == heads
    found = http.get("/series?name=twin").json()["series"]
    assert [[point["job_id"] for point in http.get(f"/series/{one['id']}").json()["points"]] for one in found] == [
        [head] for head in heads
    ]


def test_a_client_that_starts_to_name_its_repository_keeps_its_history(lab):
    first, second, stranger = lab.token(), lab.token(), lab.token()
    theirs, ours = (lab.passed(http, name="old", branch="main") for http in (second, first))
    assert lab.base(stranger, query={"repository": "h/new"}, name="old") is None
    assert lab.base(first, query={"repository": "h/first"}, name="old") == ours
    gated = lab.send(second, query={"repository": "h/second"}, name="old", baseline="main")
    rerun = second.post(f"/ui/jobs/{gated['id']}/rerun").json()
    again = second.get(f"/jobs/{rerun['id']}").json()
    assert [(job["project"], job["spec"]["base"]["job"]) for job in (gated, again)] == [("h/second", theirs)] * 2
    # As the printed command that repeats a run asks for it.
    repeats = [lab.send(http, project="h/second", baseline=theirs) for http in (stranger, lab.token("h/second"))]
    assert [(job["spec"]["base"] or {}).get("job") for job in repeats] == [theirs, None]
    newer = lab.passed(first, query={"repository": "h/first"}, name="old", branch="main")
    moved = lab.passed(second, query={"repository": "h/second"}, name="old", branch="main")
    assert lab.base(first, name="old") == lab.base(stranger, query={"repository": "h/first"}, name="old") == newer
    assert lab.base(second, query={"repository": "h/second"}, name="old") == moved
    assert first.get(f"/series?job={ours}").json() == first.get(f"/series?job={newer}").json()


def test_the_team_that_keeps_a_shared_history_is_not_held_to_the_others_model(lab):
    stays, leaves = lab.token(), lab.token()
    ours, theirs = (lab.passed(http, name="shared", branch="main") for http in (stays, leaves))
    lab.send(stays, query={"repository": "s/stays"}, name="shared")
    assert lab.base(leaves, query={"repository": "s/leaves"}, name="shared") == theirs
    assert lab.base(stays, query={"repository": "s/stays"}, name="shared") == ours


def test_a_baseline_keeps_its_own_schedule(lab):
    http, target = lab.token("schedules"), "opencv:cpu,backend=halide,schedule=s.yml"
    old, new = (f"# {word}\nscheduling:\n  y:\n    parallel: c\n".encode() for word in ("old", "new"))

    def send(schedule, **fields):
        parts = {"model": ("model.onnx", lab.model()), "attachment": ("s.yml", schedule)}
        return http.post("/jobs", data={"target": target} | fields, files=parts).raise_for_status().json()

    def sides(job):
        spec = JobSpec.model_validate(job["spec"])
        with lab.service.blobs.lend(spec) as locate:
            plan = make_plan(spec, locate)
            return plan.base.model.attachments["s.yml"].read_bytes(), plan.base.model.hashes == plan.model.hashes

    head = send(old, branch="main")
    with lab.database.write() as connection:
        connection.execute(update(schema.jobs).where(schema.jobs.c.id == head["id"]).values(verdict="pass"))
    assert [sides(send(schedule, baseline="main")) for schedule in (old, new)] == [(old, True), (old, False)]


def test_each_project_has_its_own_retention(lab):
    ids = {project: lab.passed(lab.admin, project=project) for project in ("brief", "long", "usual")}
    with lab.database.write() as connection:
        ended = update(schema.jobs).where(schema.jobs.c.id.in_(ids.values()))
        connection.execute(ended.values(finished_at=datetime.now(UTC) - timedelta(days=100)))

    def pruned(**asked):
        lab.admin.post("/prune", json=asked).raise_for_status()
        return {project for project, job in ids.items() if jobs.get(lab.database, job).pruned_at}

    assert pruned(project="long") == set()
    assert pruned() == {"brief"}
    assert pruned(days=90) == {"brief", "usual"}
    assert pruned(days=90, project="long") == set(ids)
    assert lab.admin.post("/prune", json={"days": 1, "project": "lnog"}).status_code == 422


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_stored_jobs_and_tokens_keep_their_baselines_and_blobs(kind, request, tmp_path):
    url = request.getfixturevalue("postgres")() if kind == "postgres" else None
    model, moment = model_bytes(tmp_path, 1), datetime.now(UTC)
    sha256, secret = hashlib.sha256(model).hexdigest(), "nck_from-before-projects"
    (blob := tmp_path / "blobs" / sha256[:2] / sha256).parent.mkdir(parents=True)
    blob.write_bytes(model)
    spec = JobSpec(model={"filename": "model.onnx", "sha256": sha256}, targets=[CPU])
    with closing(Database(url or tmp_path / "normcheck.db")) as database, database.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(files("normcheck_migrations")))
        command.upgrade(config, "0008")
        token = {"id": "dev", "name": "dev", "role": "submit", "sha256": hashlib.sha256(secret.encode()).hexdigest()}
        connection.execute(insert(schema.tokens).values(**token, created_at=moment))
        connection.execute(insert(schema.blobs).values(sha256=sha256, size=len(model), held_until=moment))
        job = {"state": "finished", "verdict": "pass", "name": "model.onnx", "branch": "main", "token_id": "ci"}
        job |= {"model_sha256": sha256, "spec": spec.model_dump(mode="json"), "queue_timeout": 1, "created_at": moment}
        for job_id, commit in (("first", "c1"), ("head", "c2"), ("rerun", "c1")):
            connection.execute(insert(schema.jobs).values(**job, id=job_id, commit=commit))
    with closing(Service.open(Settings(data_dir=tmp_path, database_url=url, admin_token=ADMIN))) as service:
        lab = Lab(service, tmp_path)
        assert [lab.token(name).get(f"/blobs/{sha256}").status_code for name in ("default", "new")] == [200, 404]
        old = TestClient(lab.app, "http://lab.example", headers=bearer(secret))
        assert lab.base(old) == lab.base(old, query={"repository": "acme/net"}) == "head"
        assert lab.base(lab.token(), query={"repository": "other/net"}) is None
