"""A chain and PyTorch's files on the service, with the test in the workers' place."""

import threading
import uuid
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update

from normcheck import Options
from normcheck.plan.request import make_request
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import FEATURES, Device, WorkerOffer
from normcheck_api.app import create_app
from normcheck_api.pruning import prune
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import schema
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode
from support import models

ORT = "onnxruntime:cpu"


def offer(*, code=False, torch=True, features=FEATURES):
    targets = (ORT, "openvino:cpu", *["torch:cpu"] * torch)
    devices = [Device(target=target, kind="cpu", id="cpu", available=True) for target in targets]
    same = {"devices": devices, "references": devices, "host": this_host()}
    return WorkerOffer(name=uuid.uuid4().hex, allows_uploaded_code=code, features=features, **same)


@pytest.fixture
def service(tmp_path):
    with closing(Service.open(Settings(data_dir=tmp_path / "data"))) as opened:
        yield opened


@pytest.fixture
def http(service):
    return TestClient(create_app(service), base_url="http://127.0.0.1")


def post(http, *parts, target=ORT, **fields):
    """Each part is a field with its file, which may come under another name."""
    files = [(key, (name[0] if name else path.name, path.read_bytes())) for key, path, *name in parts]
    return http.post("/jobs", data={"target": target, **fields}, files=files)


def claim(http, worker):
    http.put(f"/workers/{worker.name}", json=worker.model_dump()).raise_for_status()
    answer = http.post(f"/workers/{worker.name}/claim").raise_for_status()
    return answer.json() if answer.content else None


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Three models that are all called model.onnx, each with its model.onnx.data."""
    folder = tmp_path_factory.mktemp("chain")
    paths = [models.scaled(folder / str(factor) / "model.onnx", factor) for factor in (1, 2, 3)]
    return [(path, path.with_name("model.onnx.data")) for path in paths]


def parts_of(chain):
    keys = [("model", "external_data"), *[("reference_model", "reference_data")] * (len(chain) - 1)]
    return [part for its_keys, paths in zip(keys, chain, strict=True) for part in zip(its_keys, paths, strict=True)]


def test_each_original_of_a_form_keeps_its_own_weights(http, service, chain):
    job = post(http, *parts_of(chain)).raise_for_status().json()
    spec = job["spec"]
    data = [*spec["external_data"], *spec["reference_between"][0]["external_data"], *spec["reference_data"]]
    assert [np.fromfile(service.blobs.path(file["sha256"]), np.float32)[0] for file in data] == [1, 2, 3]
    page = http.get(f"/ui/jobs/{job['id']}").text
    assert 0 < page.index("model.onnx (step 1)") < page.index("model.onnx (step 2)")
    assert http.post("/jobs", json=spec).raise_for_status().json()["spec"] == spec
    again = http.post(f"/ui/jobs/{job['id']}/rerun").raise_for_status().json()
    assert http.get(f"/jobs/{again['id']}").json()["spec"] == spec


def test_a_forms_files_need_an_order_only_where_their_names_leave_a_doubt(http, chain, tmp_path):
    import openvino

    own, (middle, middle_data), (truth, truth_data) = parts_of(chain)[:2], *chain[1:]
    openvino.save_model(openvino.convert_model(middle), tmp_path / "ir.xml")
    originals = [("reference_model", tmp_path / "ir.xml"), ("reference_model", truth)]
    others = [("reference_data", truth_data), ("reference_config", tmp_path / "ir.bin")]
    for parts in (originals + others, others + originals):
        spec = post(http, *own, *parts).raise_for_status().json()["spec"]
        assert (spec["reference_between"][0]["config"]["filename"], len(spec["reference_data"])) == ("ir.bin", 1)
    alike = [("reference_model", middle), ("reference_model", truth), ("reference_data", middle_data)]
    for parts in (alike, [*alike, ("reference_data", truth_data)], alike[2:]):
        refused = post(http, *own, *parts)
        assert (refused.status_code, "reference_data" in refused.json()["detail"]) == (422, True)


def test_a_worker_that_knows_no_chain_takes_only_a_single_original(http, chain):
    long, short = (post(http, *parts_of(part)).raise_for_status().json()["id"] for part in (chain, chain[:2]))
    assert claim(http, offer(features=["placement", "base answers"]))["job_id"] == short
    assert claim(http, offer())["job_id"] == long


def test_a_chains_files_are_kept_while_its_job_is(http, service, chain):
    job = post(http, *parts_of(chain)).raise_for_status().json()
    [between] = job["spec"]["reference_between"]
    long_ago = datetime.now(UTC) - timedelta(days=1000)

    def kept():
        with service.database.write() as connection:
            connection.execute(update(schema.blobs).values(held_until=long_ago))
            connection.execute(update(schema.jobs).where(schema.jobs.c.state != "queued").values(finished_at=long_ago))
        prune(service, 30, dry_run=False)
        return [service.blobs.path(file["sha256"]).exists() for file in (between["model"], *between["external_data"])]

    assert kept() == [True, True]
    http.post(f"/jobs/{job['id']}/cancel").raise_for_status()
    assert kept() == [False, False]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    torch = pytest.importorskip("torch")
    path = tmp_path_factory.mktemp("program") / "net.pt2"
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.zeros(2, 32),)), path)
    torch.save(torch.ones(2, 32), path.with_name("x.pt"))
    return path


def roles(chain, program):
    own, truth = parts_of(chain)[:2], parts_of(chain)[2:4]
    return {
        "model": ([("model", program)], {"target": "torch:cpu", "checks": "none"}),
        "model for another runtime": ([("model", program)], {"checks": "none"}),
        "truth": ([*own, ("reference_model", program)], {}),
        "middle": ([*own, ("reference_model", program), *truth], {}),
        "middle under another name": ([*own, ("reference_model", program, "net.model"), *truth], {}),
        "base": ([*own, ("base_model", program)], {}),
        "runtime": (own, {"target": "torch:cpu"}),
        "tensors": ([*own, ("inputs", program.with_name("x.pt"))], {}),
    }


def test_pytorch_in_any_role_goes_only_to_a_worker_that_allows_code(http, chain, program):
    for role, (parts, fields) in roles(chain, program).items():
        [run] = post(http, *parts, **fields).raise_for_status().json()["runs"]
        assert claim(http, offer()) is None, role
        assert claim(http, offer(code=True, features=["placement", "base answers"])) is None, role
        if role in ("truth", "tensors"):
            assert claim(http, offer(code=True, torch=False)) is None, role
        assert claim(http, offer(code=True))["run_id"] == run["id"], role


def test_a_waiting_run_says_which_worker_it_needs(http, chain, program):
    claim(http, offer(torch=False))
    [run] = post(http, *roles(chain, program)["truth"][0]).raise_for_status().json()["runs"]
    assert ("--allow-uploaded-code" in run["message"], "torch:cpu" in run["message"]) == (True, True)


def test_a_baseline_that_brings_a_program_needs_that_worker_too(http, chain, program):
    labels, worker = {"name": "net", "checks": "none"}, offer(code=True)
    post(http, ("model", program), target="torch:cpu", branch="main", **labels).raise_for_status()
    finish = {"lease": claim(http, worker), "result": {"outcome": "measured"}}
    http.post(f"/workers/{worker.name}/finish", json=finish).raise_for_status()
    job = post(http, *parts_of(chain)[:2], baseline="main", **labels).raise_for_status().json()
    assert (job["spec"]["base"]["model"]["filename"], claim(http, offer())) == ("net.pt2", None)
    assert claim(http, offer(code=True))["job_id"] == job["id"]


class NoChildren:
    def start(self, how):
        raise AssertionError(f"{how.target} was started")


def test_a_worker_refuses_code_that_the_service_sends_all_the_same(chain, program, tmp_path):
    (model, _), (truth, _), _ = chain
    (disguised := tmp_path / "net.model").write_bytes(program.read_bytes())
    engine = DeviceEngine(offer(), NativeCode(), NoChildren())
    for job in (
        make_request(disguised, [ORT], Options(checks=[])),
        make_request(model, ["torch:cpu"], Options()),
        make_request(model, [ORT], Options(), reference_model=[disguised, truth]),
        make_request(model, [ORT], Options(), base_model=disguised),
        make_request(model, [ORT], Options(), inputs=[program.with_name("x.pt")]),
    ):
        lend = nullcontext(job.locate)
        result = engine.run(job.spec, lambda spec, lend=lend: lend, job.spec.targets[0], threading.Event())
        assert (result.outcome, "--allow-uploaded-code" in result.message) == ("error", True)
