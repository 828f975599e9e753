"""Today's service on a copy of a data folder that the release wrote. `record.py` made it."""

import hashlib
import io
import json
import shutil
import zipfile

import pytest

from support import models
from support.release import RECORDED, assert_holds, without_origins
from support.running import cli
from support.servers import Lab, bearer

STORED = json.loads((RECORDED / "answers.json").read_text())
TOKENS = STORED["tokens"]
JOBS = {kind: STORED["answers"][f"/jobs/{job}"] for kind, job in STORED["jobs"].items()}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("upgraded")) as lab:
        shutil.copytree(RECORDED / "data", lab.folder / "data")
        lab.http.headers.update(bearer(TOKENS["admin"]))
        lab.start_api()
        yield lab


def without_later_entries(today, recorded):
    """A list of jobs or series has gained those that ran since the folder was opened."""
    for key in recorded.keys() & {"jobs", "series"}:
        if isinstance(recorded[key], list):
            known = {entry["id"] for entry in recorded[key]}
            today[key] = [entry for entry in today[key] if entry["id"] in known]
    if "points" in recorded:
        today["points"] = today["points"][: len(recorded["points"])]
    return today


def test_every_stored_document_comes_back_whole(lab):
    for path, recorded in STORED["answers"].items():
        today = json.loads(without_origins(lab.http.get(path).raise_for_status().text))
        assert_holds(without_later_entries(today, recorded), recorded, {"last_used_at"}, path)


def test_every_blob_downloads(lab):
    names = [path.name for path in RECORDED.glob("data/blobs/*/*")]
    assert JOBS["baseline"]["spec"]["model"]["sha256"] in names
    for name in names:
        assert hashlib.sha256(lab.http.get(f"/blobs/{name}").content).hexdigest() == name


def test_the_reproducer_downloads_and_is_a_model_for_today(lab, tmp_path):
    answer = lab.http.get(JOBS["mismatch"]["runs"][0]["diagnosis"]["reproducer"]).raise_for_status()
    zipfile.ZipFile(io.BytesIO(answer.content)).extractall(tmp_path)
    done = cli("run", tmp_path, "--target", "onnxruntime:cpu", "--time", 0)
    assert done.returncode == 0, done.stdout + done.stderr


def test_pages_and_reports_show_the_old_jobs(lab):
    for job in JOBS.values():
        reports = [f"/jobs/{job['id']}/{name}" for name in ("junit.xml", "summary.md", "runs.csv")]
        pages = [f"/ui/jobs/{job['id']}", f"/ui/runs/{job['runs'][-1]['id']}", f"/ui/history?name={job['name']}"]
        for path in ["/", "/runs.csv", *reports, *pages]:
            text = lab.http.get(path).raise_for_status().text
            assert job["name"] in text, path
            assert job["runs"][-1]["target"] in text, path
    assert JOBS["comparison"]["runs"][0]["id"] in lab.http.get("/ui/compare").text


def test_tokens_keep_their_roles(lab):
    def status(path, token):
        return lab.http.get(path, headers=bearer(TOKENS[token])).status_code

    assert [status("/jobs", "submit"), status("/tokens", "submit"), status("/jobs", "revoked")] == [200, 403, 401]


def test_a_new_job_finds_the_old_baseline_and_joins_the_old_series(lab, tmp_path):
    model = models.two_outputs(tmp_path / "net.onnx")
    flags = ["--baseline", "main", "--margin", "10000%", "--time", 0.001, "--branch", "feature", "--json", "-"]
    service = {"NORMCHECK_URL": lab.url, "NORMCHECK_TOKEN": TOKENS["submit"]}
    done = cli("submit", model, "--target", "onnxruntime:cpu", *flags, **service)
    assert done.returncode == 0, done.stdout + done.stderr
    job = json.loads(done.stdout)
    assert job["spec"]["base"]["job"] == JOBS["baseline"]["id"]
    assert job["runs"][0]["comparison"]["ratio"] > 0

    [old], [new] = (lab.http.get(f"/series?job={one['id']}").json()["series"] for one in (JOBS["comparison"], job))
    assert (new["name"], new["target"], new["inputs"]) == (old["name"], old["target"], old["inputs"])
    # Other hardware than the recording's rightly starts another series.
    assert (new["id"] == old["id"]) == (new["hardware"] == old["hardware"])


def test_the_open_jobs_are_run(lab):
    assert [lab.finished(job)["verdict"] for job in STORED["open"]] == ["pass", "pass"]
