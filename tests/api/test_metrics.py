"""Runs on data sets in the store, on SQLite and Postgres: as rows, in history, as variants, and after pruning."""

import csv
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

from normcheck_api.app import create_app
from normcheck_api.pruning import prune
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import baselines, jobs, metrics, series
from support.measured import DATASET, file, layers, measured, metric, picture, use
from support.stored import result, store_job

CUDA, NPU = "onnxruntime:cuda", "openvino:npu"


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def service(request, tmp_path_factory):
    """Tests share it, so each has its own names and its own data set's key."""
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    with closing(Service.open(Settings(data_dir=tmp_path_factory.mktemp("metrics"), database_url=url))) as opened:
        yield opened


@pytest.fixture
def http(service):
    return TestClient(create_app(service), base_url="http://127.0.0.1")


def add(service, name, found, target=CUDA, **fields):
    return store_job(service.database, name, {target: found}, **{"dataset": DATASET} | fields)


def test_metrics_are_rows_that_outlive_pruning(service, http):
    flipped = [{"name": "1.png", "answer": "7", "reference_answer": "1", "picture": picture()}]
    both = metric(flipped=flipped, against="nul\0"), metric(31.5, None, "psnr", bounded=False)
    job = add(service, "rows", measured(*both, diagnosis=layers("a", "b")))
    store_job(service.database, "rows", {CUDA: result()})
    query = 'SELECT name, value, "drop", drop_high FROM metrics WHERE run_id = :run ORDER BY position'

    def stored():
        with service.database.read() as connection:
            rows = connection.execute(text(query), {"run": job.runs[0].id}).all()
        listed = [each["runs"][0]["metrics"] for each in http.get("/jobs?name=rows").json()["jobs"]]
        return rows, listed, http.get("/runs.csv?name=rows").text

    rows, (without, listed), exported = before = stored()
    assert rows == [pytest.approx(("top1", 0.915, 0.06, 0.065)), ("psnr", 31.5, None, None)]
    assert (without, [one["interval"] for one in listed]) == ([], [pytest.approx([0.055, 0.065]), None])
    assert exported.startswith(http.get(f"/jobs/{job.id}/runs.csv").text)
    assert [row["dataset"] for row in csv.DictReader(exported.splitlines())] == ["val", ""]
    assert prune(service, 0, dry_run=False).jobs
    assert stored() == before
    [run] = jobs.get(service.database, job.id).runs
    assert (run.metrics[0].flipped, run.metrics[0].drop, run.dataset) == ([], both[0].drop, use())
    assert run.diagnosis.remedy == job.runs[0].diagnosis.remedy
    assert http.get(f"/ui/runs/{run.id}").is_success


def test_a_series_has_one_data_set_and_one_batch_and_shows_a_step(service, http):
    values = [0.975] * 4 + [0.96] * 4
    ids = [add(service, "stepped", measured(metric(x), p50=1), model=file("ab"[x < 0.97])).id for x in values]
    add(service, "stepped", measured(metric(0.5), dataset=use(key="other samples")))
    add(service, "stepped", measured(metric(0.96), p50=9, dataset=use(timed_batch_size=32)))
    add(service, "stepped", result("crash"))
    store_job(service.database, "stepped", {CUDA: result()})
    first, *others = (http.get(f"/series/{one.id}").json() for one in series.page(service.database, "stepped").series)
    assert [len(other["points"]) for other in others] == [1] * 4
    assert [point["metrics"][0]["value"] for point in first["points"]] == values
    [shift] = first["shifts"]
    assert (shift["metric"], shift["job_id"], shift["changes"][0]["what"]) == ("top1", ids[4], "model")
    assert (shift["before"], shift["after"], shift["drop"]) == pytest.approx((0.975, 0.96, 0.015))
    rows = csv.DictReader(http.get(f"/series/{first['id']}/points.csv").text.splitlines())
    assert [float(row["metric_value"]) for row in rows] == values


def test_which_runs_are_variants_of_a_model(service):
    def run(name, model, target=CUDA, key="variants", p50=1, of=None, **fields):
        found = measured(*of or [metric()], p50=p50, dataset=use(key=key))
        return add(service, name, found, target, model=file(model), **fields)

    def found(job, labelled=True):
        listed = metrics.variants(service.database, job, "variants", "top1", labelled=labelled, most=50)
        return [variant.run_id for variant in reversed(listed)]

    original = {"reference_model": file("0", "float.onnx")}
    run("int8", "1", **original)
    family = [
        own := run("int8", "1", of=(metric(against="base"), metric()), **original),
        run("int8", "1", NPU, **original),
        run("int8", "2", outputs=["nul\0"]),
        run("float", "0"),
        run("half", "3", **original),
        run("retrained", "4", base={"model": file("1")}),
        # The same graph with other weights beside it.
        run("int8", "1", external_data=[file("9", "weights")], p50=None),
    ]
    run("int8", "1", p50=None, **original)
    run("stranger", "5")
    run("int8", "6", key="other samples", **original)
    run("int8", "7", of=[metric(name="top5")], **original)
    unlabelled = [run("int8", "8", of=[metric(labelled=False)], reference_model=file(each)) for each in "0f"]
    assert found(own) == [job.runs[0].id for job in family]
    assert found(family[3]) == [family[n].runs[0].id for n in (0, 1, 3, 4)]
    assert found(unlabelled[0], labelled=False) == [unlabelled[0].runs[0].id]


def test_a_data_set_stays_while_a_job_or_a_baseline_needs_it(service):
    def blob(content):
        return {"filename": content, "sha256": service.blobs.add([content.encode()])}

    files = {name: blob(name) for name in ("superseded", "current", "classes", "failed", "kept")}
    add(service, "kept", measured(metric(0.975)), dataset=files["superseded"], branch="main")
    head = {"model": blob("model"), "dataset": files["current"], "classes": files["classes"], "image": {"resize": 9}}
    head = add(service, "kept", measured(metric(0.975)), **head, branch="main")
    add(service, "kept", measured(metric()), dataset=files["failed"], branch="main")
    add(service, "kept", measured(metric()), dataset=files["kept"], labels={"keep": "true"})
    with service.database.write() as connection:
        connection.execute(text("UPDATE blobs SET held_until = '2000-01-01 00:00:00'"))
    prune(service, 0, dry_run=False)
    assert [name for name, one in files.items() if service.blobs.has(one["sha256"])] == ["current", "classes", "kept"]
    later = head.spec.model_copy(update={"baseline": "main", "classes": None})
    feeding = baselines.resolve(service.database, later, service.blobs.has).base.feeding
    assert (feeding.classes, feeding.image["resize"]) == (head.spec.classes, 9)
    assert baselines.resolve(service.database, later, lambda sha256: sha256 != feeding.classes.sha256).base is None
