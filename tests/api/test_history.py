"""Series, baselines and exports: in the store on SQLite and Postgres, and through the service."""

import csv
import json
from xml.etree import ElementTree

import pytest

from normcheck.errors import InputError
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck.schema.results import Environment, Latency, RunResult
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.history import Facts, Series
from normcheck_api.store import baselines, jobs, queue, series, states, workers
from normcheck_api.store.commits import NO_BRANCH
from normcheck_api.store.database import Database
from support import digits, models
from support.running import cli

CPU = Device(target="onnx:cpu", kind="cpu", available=True)
OFFER = WorkerOffer(name="w", host=this_host(), devices=[CPU], references=[CPU])
COMMIT = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    database = Database(tmp_path / "test.db" if request.param == "sqlite" else request.getfixturevalue("postgres")())
    database.migrate()
    workers.register(database, "w", OFFER, 600)
    yield database
    database.close()


def file(digit, filename="net.onnx", **more):
    return {"filename": filename, "sha256": str(digit) * 64, **more}


def spec(**fields):
    return JobSpec(**{"model": file(0), "name": "net", "targets": ["onnx:cpu"]} | fields)


def seen(device_name="Chip", **fields):
    return Environment(**{"host": this_host(), "runtime": "onnx", "device_name": device_name} | fields)


def finished(database, outcome="pass", p50_ms=1, environment=None, **fields):
    job_id = jobs.create(database, spec(**fields), None, [OFFER], 600, None).id
    result = RunResult(outcome=outcome, latency=Latency(p50_ms=p50_ms), environment=environment or seen())
    assert queue.finish(database, "w", queue.claim(database, "w", OFFER, 60), result)
    return job_id


def fingerprint(target="opencv:cpu", environment=None, **fields):
    return Series.of(spec(**fields), Target.parse(target), environment or seen()).id


def test_what_splits_a_history():
    elsewhere = this_host().model_copy(update={"name": "other", "os": "newer"})
    a, b = file(1, "a.npy", name="a"), file(2, "b.npy", name="b")
    groups = [
        [
            fingerprint(),
            fingerprint("OpenCV:CPU,pool=lab,env=new,index=1,precision=f32"),
            fingerprint(model=file(1, "other.onnx"), branch="b", time=5, rule={"linf": 1}, labels={"a": "b"}),
            fingerprint(environment=seen(host=elsewhere, runtime_version="9", driver_version="9", device_index=1)),
        ],
        [fingerprint(f"opencv:cpu,backend=halide,schedule={name}") for name in ("a.yml", "b/c.yml")],
        [fingerprint(inputs=[a, b]), fingerprint(inputs=[b, a | {"filename": "c.npy"}], seed=1)],
        [fingerprint(inputs=[a, b | {"sha256": "3" * 64}])],
        *([fingerprint(**fields)] for fields in ({"name": "b"}, {"seed": 1}, {"shapes": {"x": [2]}})),
        *([fingerprint(f"opencv:cpu,{key}")] for key in ("threads=1", "precision=f16", "backend=halide")),
        [fingerprint(environment=seen("Other chip"))],
        [fingerprint(environment=seen(host=this_host().model_copy(update={"cores": 9999})))],
    ]
    assert [len(set(group)) for group in groups] == [1] * len(groups)
    assert len({group[0] for group in groups}) == len(groups)


def test_new_weights_in_external_data_are_a_new_model():
    specs = [spec(external_data=[file(digit, "weights.bin")]) for digit in (1, 2)]
    assert len({Facts.of(one, Target.parse("onnx:cpu"), seen(), None).model for one in specs}) == 2


def test_a_series_over_time(database):
    ids = [
        finished(database, p50_ms=1 + n // 5, environment=seen(runtime_version=str(n // 5)), branch="main")
        for n in range(10)
    ]
    for _ in range(3):
        finished(database, branch="topic", p50_ms=50, model=file(5))
    finished(database, "unavailable", environment=seen(None))
    other = finished(database, name="other")
    first = series.page(database, limit=1)
    assert [one.name for one in series.page(database, after=int(first.next_cursor)).series] == ["other"]
    assert [one.name for one in series.page(database, job=other).series] == ["other"]
    [own] = series.page(database, name="net", target="onnx:cpu,pool=lab").series
    mixed, history = (series.history(database, own.id, branch) for branch in (None, "main"))
    assert (len(mixed.points), mixed.shifts) == (13, history.shifts)
    assert [point.job_id for point in history.points] == ids
    assert [(shift.job_id, shift.ratio, shift.changes[0].what) for shift in history.shifts] == [(ids[5], 2, "runtime")]
    newest = series.history(database, own.id, branch="main", limit=6)
    older = series.history(database, own.id, branch="main", limit=6, before=int(newest.next_cursor))
    assert (older.points + newest.points, older.next_cursor) == (history.points, None)


def test_a_software_device_has_outcomes_but_no_times(database):
    for name, software in (("real", False), ("emulated", True)):
        job = finished(database, p50_ms=7, environment=seen(software_device=software), name=name)
        [own] = series.page(database, name=name).series
        [point] = series.history(database, own.id).points
        cell = states.read(database, "default", NO_BRANCH)[name, "onnx:cpu"].judged
        assert {(one.outcome, one.p50_ms) for one in (point, cell)} == {("pass", None if software else 7)}
        assert jobs.get(database, job).runs[0].latency.p50_ms == 7


def test_what_a_baseline_leads_to(database):
    def found(baseline, stored=True, **fields):
        base = baselines.resolve(database, spec(baseline=baseline, **fields), lambda sha256: stored).base
        return base and base.job

    old = finished(database, branch="main", commit=COMMIT)
    new = finished(database, branch="main", commit="fedcba98", model=file(1))
    failed = [finished(database, outcome, branch="main") for outcome in ("mismatch", "slower", "error")]
    measured = finished(database, "measured", branch="main")
    other = finished(database, branch="main", name="other")
    jobs.create(database, spec(branch="main"), None, [OFFER], 600, None)
    assert {found(text) for text in ("main", "origin/main", "refs/heads/main", "fedcba98" + "0" * 32, new)} == {new}
    assert {found(text) for text in (COMMIT, COMMIT[:7], COMMIT[:12].upper(), old)} == {old}
    assert {found(text) for text in ("mai", "%", "012", *failed, measured)} == {None}
    assert (found("main", checks=[]), found(other), found("main", name="new")) == (measured, other, None)
    assert found("main", stored=False, base={"target": "onnx:cpu"}) is None
    base = baselines.resolve(database, spec(baseline="main", base={"target": "openvino:cpu"}), bool).base
    assert (base.model.sha256, base.target) == ("1" * 64, "openvino:cpu")
    assert found(old, base=base) == old
    with pytest.raises(InputError, match="--base-model"):
        found("main", base={"model": file(2)})
    with database.read() as connection:
        assert set(connection.scalars(baselines.current())) == {new, measured, other}


def test_a_retry_gets_its_job_though_the_baseline_has_moved(database):
    finished(database, branch="main")
    asked = spec(baseline="main", branch="main")
    job_id = jobs.create(database, baselines.resolve(database, asked, bool), None, [OFFER], 600, "key").id
    assert jobs.find_by_key(database, "key", asked).id == job_id
    with pytest.raises(jobs.KeyReusedError):
        jobs.find_by_key(database, "key", spec(baseline="other", branch="main"))


def test_the_export_spans_batches(database, monkeypatch):
    monkeypatch.setattr(jobs, "_BATCH", 2)
    ids = [finished(database, outcome, labels={"a": "b"}) for outcome in ["pass", "crash"] * 4]
    wanted = jobs.JobFilter(outcome="pass", labels=[("a", "b")])
    assert [row["job_id"] for row in jobs.export(database, wanted)] == ids[::2]


def test_history_and_reports_of_real_runs(embedded, tmp_path):
    model, wrong = models.two_outputs(tmp_path / "net.onnx"), "faulty:cpu,fault=wrong_last"
    fields = {"name": "=reported", "time": 0.05, "no_diagnose": "", "commit": "abc"}
    job = embedded.finished(embedded.submit(model, "onnxruntime:cpu", wrong, **fields))
    get = embedded.http.get
    [own] = get("/series", params={"run": job["runs"][0]["id"]}).json()["series"]
    [point] = get(f"/series/{own['id']}").json()["points"]
    assert (point["p50_ms"], point["model"]) == (job["runs"][0]["latency"]["p50_ms"], job["spec"]["model"]["sha256"])
    [row] = csv.DictReader(get(f"/series/{own['id']}/points.csv").text.splitlines())
    assert (float(row["p50_ms"]), row["commit"]) == (point["p50_ms"], "abc")
    assert get("/runs.csv", params={"name": "=reported"}).text == get(f"/jobs/{job['id']}/runs.csv").text
    assert ElementTree.fromstring(get(f"/jobs/{job['id']}/junit.xml").content).get("failures") == "1"
    assert f"normcheck run net.onnx --target {wrong}" in get(f"/jobs/{job['id']}/summary.md").text
    assert {get(path).status_code for path in ("/series/x", "/series/%00/points.csv", "/jobs/x/junit.xml")} == {404}
    bad = ("/series?nmae=a", "/series?target=x", "/series/x?limit=0", "/series?cursor=x", "/runs.csv?label=x")
    assert {get(path).status_code for path in bad} == {422}


def test_a_branch_is_compared_with_the_model_on_main(embedded, tmp_path):
    light = models.save(tmp_path / "light.onnx", "(float[256,256] x) => (float[256,256] y) { y = Relu(x) }")
    heavy = models.save(tmp_path / "heavy.onnx", "(float[256,256] x) => (float[256,256] y) { y = MatMul(x, x) }")
    base = embedded.finished(embedded.submit(light, "onnxruntime:cpu,threads=1", name="gated", branch="main"))
    flags = ["--name", "gated", "--target", "onnxruntime:cpu,threads=1", "--time", "0.05", "--baseline", "main"]
    done = cli("submit", heavy, *flags, "--json", "-", NORMCHECK_URL=embedded.url)
    job = json.loads(done.stdout)
    assert (done.returncode, job["runs"][0]["outcome"], job["spec"]["base"]["job"]) == (1, "slower", base["id"])
    assert job["runs"][0]["comparison"]["base_model"] == "light.onnx"


def test_a_retrained_model_is_held_to_the_accuracy_of_the_one_on_main(embedded, tmp_path):
    """The real digits, through the command line, the service and its worker."""
    folder, service = digits.class_folders(tmp_path / "val"), {"NORMCHECK_URL": embedded.url}
    flags = ["--name", "digits", "--target", "onnxruntime:cpu", "--time", 0, "--branch", "main", "--max-drop", 0.03]
    pictures, labels = digits.held_out()

    def submit(weights, *more):
        model = digits.model(tmp_path / "digits.onnx", batch=None, tensors=weights)
        done = cli("submit", model, "--dataset", folder, *flags, *more, "--json", "-", **service)
        job, right = json.loads(done.stdout), digits.logits(pictures, weights).argmax(axis=1) == labels
        [metric] = job["runs"][0]["metrics"]
        assert metric["value"] == pytest.approx(right.mean())
        return done.returncode, job, metric

    code, first, old = submit(digits.weights())
    assert code == 0
    code, retrained, new = submit(digits.weights(seed=1), "--baseline", "main")
    assert (code, retrained["spec"]["base"]["job"], new["reference"]) == (0, first["id"], old["value"])
    code, worse, lost = submit(digits.weights(steps=8), "--baseline", "main")
    assert (code, worse["spec"]["base"]["job"], lost["reference"]) == (1, retrained["id"], new["value"])
    assert worse["runs"][0]["device_check"]["outcome"] == "pass"

    assert len({job["spec"]["dataset"]["sha256"] for job in (first, retrained, worse)}) == 1
    [own] = embedded.http.get("/series", params={"name": "digits"}).json()["series"]
    points = embedded.http.get(f"/series/{own['id']}").json()["points"]
    assert [point["metrics"][0]["value"] for point in points] == [one["value"] for one in (old, new, lost)]
    page = embedded.http.get(f"/ui/jobs/{worse['id']}").text
    assert page.count('<img src="data:image/') == len(lost["flipped"]) > 0
