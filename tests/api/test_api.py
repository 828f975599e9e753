"""The REST interface, on the embedded service."""

import hashlib
import subprocess
import sys
import uuid

import httpx
import jsonschema
import pytest

from support import models
from support.running import eventually, is_gone, pids_in, strict_json
from support.servers import program


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


def upload(service, path):
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    assert service.http.put(f"/blobs/{sha256}", content=path.read_bytes()).status_code == 204
    return {"filename": path.name, "sha256": sha256}


def conforms(service, schema, value):
    components = service.http.get("/openapi.json").json()["components"]
    jsonschema.validate(value, {**schema, "components": components})


def test_curl_can_do_all_of_it(embedded, model, tmp_path):
    models.npz(tmp_path / "x.npz", x=models.X)
    models.npz(tmp_path / "y.npz", **models.ANSWER | {"z": models.ANSWER["z"] + 0.5})
    fields = ["model=@m.onnx", "target=OpenVINO:cpu", "inputs=@x.npz", "expected=@y.npz", "linf=1e-4", "linf=z=0.6"]
    fields += ["rel-max=1", "no-fallback=", "time=0.1", "label=team=vision", "branch=main", "commit=abc"]
    command = [program("curl"), "-sf", "--noproxy", "*", *(f"-F{field}" for field in fields), f"{embedded.url}/jobs"]
    job = embedded.finished(strict_json(subprocess.check_output(command, cwd=tmp_path)))
    [run] = job["runs"]
    assert (job["verdict"], run["target"], job["spec"]["allow_fallback"]) == ("pass", "openvino:cpu", False)
    assert (job["name"], job["branch"], job["commit"], job["labels"]) == ("m.onnx", "main", "abc", {"team": "vision"})
    assert [output["linf"] for output in run["checks"][1]["outputs"]] == [0, 0.5]
    assert run["latency"]["p50_ms"] > 0


def test_json_with_blobs_and_the_openapi_document_agree(embedded, model):
    paths = embedded.http.get("/openapi.json").json()["paths"]
    body = {"model": upload(embedded, model), "targets": ["faulty:cpu,fault=nan"], "rule": {"linf": 1e-4}, "time": 0}
    conforms(embedded, paths["/jobs"]["post"]["requestBody"]["content"]["application/json"]["schema"], body)
    posted = embedded.http.post("/jobs", json=body)
    done = embedded.http.get(posted.headers["location"], params={"wait": 60})
    assert strict_json(done.text)["runs"][0]["checks"][1]["outputs"][1]["worst"]["got"] == "nan"
    answers = [
        ("/jobs", "post", posted, 202),
        ("/jobs", "post", embedded.http.post("/jobs", json={}), 422),
        ("/jobs", "post", embedded.http.post("/jobs", content="x"), 415),
        ("/jobs/{job_id}", "get", done, 200),
        ("/jobs/{job_id}", "get", embedded.http.get("/jobs/no%00ne"), 404),
        ("/jobs/{job_id}/cancel", "post", embedded.http.post("/jobs/none/cancel"), 404),
        ("/jobs", "get", embedded.http.get("/jobs"), 200),
        ("/jobs", "get", embedded.http.get("/jobs?limit=0"), 422),
        ("/jobs", "get", embedded.http.get("/jobs?verdit=fail"), 422),
        ("/workers", "get", embedded.http.get("/workers"), 200),
        ("/readyz", "get", embedded.http.get("/readyz"), 200),
    ]
    for path, method, response, status in answers:
        assert response.status_code == status, response.text
        documented = paths[path][method]["responses"][str(status)]["content"]["application/json"]["schema"]
        conforms(embedded, documented, response.json())


def test_blobs(embedded):
    content = uuid.uuid4().bytes * 200_000
    path = f"/blobs/{hashlib.sha256(content).hexdigest()}"
    assert embedded.http.put(path, content=content[:-1]).status_code == 422
    assert embedded.http.head(path).status_code == 404
    assert embedded.http.put(path, content=content).status_code == 204
    assert embedded.http.head(path).headers["content-length"] == str(len(content))
    assert embedded.http.get(path).content == content
    assert embedded.http.get("/blobs/normcheck.db").status_code == 422
    assert not list(embedded.folder.glob("data/blobs/*.partial"))


def test_external_data_and_a_file_name_that_is_a_path(embedded, tmp_path):
    model = tmp_path / "m.onnx"
    models.with_external_data(model, "data/weights.bin")
    assert "external_data" in embedded.post(model, "openvino:cpu").json()["detail"]
    job = embedded.submit(model, "openvino:cpu", external_data=tmp_path / "data/weights.bin", name="../../x.onnx")
    assert embedded.finished(job)["verdict"] == "pass"


def test_bad_input_leaves_no_job(embedded, model, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:40])
    wrong = models.npz(tmp_path / "wrong.npz", x=models.X[0])
    absent = {"filename": "m.onnx", "sha256": "0" * 64}
    newest = embedded.http.get("/jobs?limit=1").json()["jobs"]
    for response, words in (
        (embedded.post(tmp_path / "cut.onnx", "openvino:cpu"), "cut.onnx"),
        (embedded.post(model, "opnvino:cpu"), "'openvino:cpu'"),
        (embedded.post(model), "no target"),
        (embedded.post(model, "onnx:cpu", inputs=wrong), "float32[2,4]"),
        (embedded.post(model, "onnx:cpu", lnf=1), "'linf'"),
        (embedded.post(model, "onnx:cpu", seed="x"), "seed"),
        (embedded.post(model, "onnx:cpu", name="a\0b"), "name"),
        (embedded.post(str(model), "onnx:cpu"), "-F model=@FILE"),
        (embedded.http.post("/jobs", json={"model": absent, "targets": ["onnx:cpu"]}), "uploaded"),
        (embedded.http.post("/jobs", json={"model": absent, "targets": ["onnx:cpu"], "rule": {"lnf": 1}}), "rule.lnf"),
        (embedded.http.post("/jobs", content=b"{\xff", headers={"content-type": "application/json"}), "JSON"),
    ):
        assert response.status_code == 422
        assert words in response.json()["detail"]
    assert [job["id"] for job in embedded.http.get("/jobs?limit=1").json()["jobs"]] == [job["id"] for job in newest]


def test_idempotency_key(embedded, model):
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    first, again = (embedded.submit(model, "onnxruntime:cpu", headers=headers) for _ in range(2))
    assert first["id"] == again["id"]
    assert embedded.post(model, "openvino:cpu", headers=headers).status_code == 409


def test_paging_keeps_its_place_while_jobs_arrive(embedded, model):
    label = f"batch={uuid.uuid4().hex}"
    ids = [embedded.submit(model, "onnx:cpu,pool=nowhere", label=label)["id"] for _ in range(5)]
    seen, query = [], {"label": label, "limit": 2, "target": "ONNX:cpu,pool=nowhere"}
    while query.get("cursor", "") is not None:
        page = embedded.http.get("/jobs", params=query).json()
        seen += [job["id"] for job in page["jobs"]]
        query["cursor"] = page["next_cursor"]
        embedded.submit(model, "onnx:cpu,pool=nowhere", label=label)
    assert seen == ids[::-1]


def test_cancel_stops_the_running_child(embedded, model, pid_dir):
    job = embedded.submit(model, "faulty:cpu,fault=hangs", "onnx:cpu")
    [child] = eventually(lambda: pids_in(pid_dir))
    assert embedded.get(job, wait=0.1)["state"] == "running"
    cancelled = embedded.http.post(f"/jobs/{job['id']}/cancel").json()
    assert (cancelled["state"], cancelled["verdict"]) == ("cancelled", "inconclusive")
    eventually(lambda: is_gone(child), 20)
    done = embedded.finished(embedded.submit(model, "onnxruntime:cpu"))
    assert embedded.http.post(f"/jobs/{done['id']}/cancel").json() == done
    assert [run["outcome"] for run in embedded.get(job)["runs"]] == ["cancelled", "cancelled"]
    assert 'outcome="cancelled"' in embedded.http.get("/metrics").text


@pytest.mark.parametrize("headers", [{"Host": "lab.example"}, {"Origin": "https://site.example"}, {"Origin": "null"}])
def test_a_web_page_cannot_use_it(headers, embedded):
    assert embedded.http.get("/jobs", headers=headers).status_code == 403
    assert httpx.get(f"{embedded.url}/jobs", headers={"Origin": embedded.url}, trust_env=False).status_code == 200


def test_the_api_imports_no_runtime(model):
    script = f"""
import sys, pathlib, normcheck_api.app, normcheck.formats, normcheck.schema.targets
normcheck.schema.targets.known_targets()
normcheck.formats.read_model("m.onnx", pathlib.Path({str(model)!r}))
print([name for name in ("onnxruntime", "openvino", "onnx.reference") if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
