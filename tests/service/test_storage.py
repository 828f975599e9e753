"""Blobs on their way through real API and worker processes, in a folder and in S3, when things go wrong too."""

import hashlib
import resource
import shutil
import socket
import sys
import uuid
from contextlib import closing, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
from fastapi.testclient import TestClient

from normcheck.client import OutageError
from normcheck.errors import InputError
from normcheck_api.app import create_app
from normcheck_api.blobs import bucket
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from support import large, models
from support.running import cli, eventually, strict_json
from support.s3 import SECRET
from support.servers import Lab

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it limits another process's files")


@pytest.fixture(scope="module", params=["folder", "s3"])
def lab(request, tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp(request.param)
    with Lab(folder, database_url=postgres(), blob_url=folder / "store") as lab:
        lab.spool, lab.overwrite = folder / "store", lambda key, content: (folder / "store" / key).write_bytes(content)
        if request.param == "s3":
            s3 = request.getfixturevalue("s3")
            url, objects = s3.new_place()
            lab.settings |= s3.environment | {"NORMCHECK_BLOB_URL": url}
            lab.spool, lab.overwrite = folder / "data/cache/blobs", objects.put
        lab.start_redis()
        lab.start_api()
        lab.worker = lab.start_worker(NORMCHECK_CACHE_MB="8")
        yield lab


def fresh(size=3_000_000):
    content = uuid.uuid4().bytes * (size // 16)
    return content, hashlib.sha256(content).hexdigest()


def key(sha256):
    return f"{sha256[:2]}/{sha256}"


@pytest.fixture
def limit_files():
    """A limit on the size of a process's files stands in for a full disk, which only root could make."""
    limited, (usual, hard) = [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(process, size):
        limited.append(process)
        parent = psutil.Process(process.popen.pid)
        for one in (parent, *parent.children(recursive=True)):  # a worker's fork servers too
            with suppress(psutil.NoSuchProcess):
                one.rlimit(resource.RLIMIT_FSIZE, (size, hard))

    yield limit
    for process in limited.copy():
        limit(process, usual)


@pytest.mark.parametrize("size", [0, 10_000_000])
def test_a_blob_comes_back_as_it_went(lab, size):
    content, sha256 = fresh(size)
    assert lab.http.put(f"/blobs/{sha256}", content=content).status_code == 204
    assert lab.http.head(f"/blobs/{sha256}").headers["Content-Length"] == str(size)
    assert lab.http.get(f"/blobs/{sha256}").content == content


def test_an_interrupted_upload_leaves_nothing(lab):
    content, sha256 = fresh()
    with socket.create_connection(("127.0.0.1", lab.port)) as connection:
        head = f"PUT /blobs/{sha256} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content[:-1])
        eventually(lambda: list(lab.spool.glob("*.partial")))
    eventually(lambda: not list(lab.spool.glob("*.partial")))
    assert lab.http.head(f"/blobs/{sha256}").status_code == 404


@pytest.mark.parametrize("damage", [lambda content: content[::-1], lambda content: content[:9], lambda content: b""])
def test_a_damaged_blob_is_never_delivered_and_then_counts_as_missing(lab, damage):
    content, sha256 = fresh()
    lab.http.put(f"/blobs/{sha256}", content=content)
    lab.overwrite(key(sha256), damage(content))
    with pytest.raises((httpx.RemoteProtocolError, httpx.HTTPStatusError)):
        lab.http.get(f"/blobs/{sha256}").raise_for_status()
    assert lab.http.head(f"/blobs/{sha256}").status_code == 404
    assert "Traceback" not in lab.api.log.read_text()


def test_weights_damaged_while_queued_give_an_error_and_the_next_submission_mends_them(lab, tmp_path):
    large.write_model(tmp_path, 2, seed=2)
    weights = (tmp_path / "table.bin").read_bytes()
    [worker] = lab.http.get("/workers").json()["workers"]
    lab.http.post(f"/workers/{worker['id']}/drain").raise_for_status()
    files = {"external_data": tmp_path / "table.bin", "inputs": tmp_path / "x.npz"}
    job = lab.submit(tmp_path / "large.onnx", "onnxruntime:cpu", **files)
    lab.overwrite(key(hashlib.sha256(weights).hexdigest()), bytes(len(weights)))
    lab.http.post(f"/workers/{worker['id']}/resume").raise_for_status()
    [run] = lab.finished(job)["runs"]
    assert (run["outcome"], "table.bin" in run["message"]) == ("error", True)
    assert large.by_json(lab, tmp_path)["verdict"] == "pass"


@pytest.mark.parametrize("way", [large.by_json, large.by_multipart])
def test_the_api_does_not_grow_with_a_model_and_the_workers_cache_stays_bounded(lab, tmp_path, way):
    lab.finished(lab.submit(models.two_outputs(tmp_path / "first.onnx"), "onnxruntime:cpu", checks="none"))
    large.write_model(tmp_path, 160, seed=len(way.__name__))
    with large.watch_memory(lab.api.popen.pid) as memory:
        assert way(lab, tmp_path)["verdict"] == "pass"
    (tmp_path / "table.bin").unlink()
    assert memory.peak - memory.before < 110
    assert sum(path.stat().st_size for path in lab.worker.cache.glob("blobs/*/*")) <= 8 * 2**20


@linux_only
def test_a_full_disk_of_the_service_is_said_and_nothing_is_kept(lab, tmp_path, limit_files):
    limit_files(lab.api, 2_000_000)
    content, sha256 = fresh()
    (tmp_path / "m.onnx").write_bytes(content)
    for answer in (lab.http.put(f"/blobs/{sha256}", content=content), lab.post(tmp_path / "m.onnx", "onnx:cpu")):
        assert (answer.status_code, "disk" in answer.text) == (507, True)
    assert lab.http.head(f"/blobs/{sha256}").status_code == 404
    assert not list(lab.spool.glob("*.partial"))


@linux_only
def test_a_full_disk_of_a_worker_is_the_labs_error_and_not_the_models(lab, tmp_path, limit_files):
    limit_files(lab.worker, 2_000_000)
    large.write_model(tmp_path, 3, seed=3)
    download = lab.submit(tmp_path / "large.onnx", "onnxruntime:cpu", external_data=tmp_path / "table.bin")
    text = "(float[1] x) => (float[1000000] y) { y = Expand(x, shape) }"
    wide = models.save(tmp_path / "wide.onnx", text, {"shape": [1_000_000]})
    for job in (download, lab.submit(wide, "onnxruntime:cpu", checks="none")):
        [run] = lab.finished(job)["runs"]
        assert (run["outcome"], "is full" in run["message"]) == ("error", True), run["message"]


def test_a_bucket_that_goes_away_is_an_outage(s3, tmp_path, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    with (
        closing(Service.open(Settings(data_dir=tmp_path, blob_url=s3.new_place()[0]))) as service,
        socket.socket() as deaf,
    ):
        sha256 = service.blobs.add([b"stored"])
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        service.blobs._s3 = bucket._connect(service.settings.blob_url)
        http = TestClient(create_app(service), base_url="http://127.0.0.1")
        assert http.head(f"/blobs/{sha256}").status_code == 503
        assert http.put(f"/blobs/{sha256}", content=b"stored").status_code == 503


def test_blobs_leave_room_for_the_database(tmp_path, monkeypatch):
    with closing(Service.open(Settings(data_dir=tmp_path))) as service:
        known = service.blobs.add([b"known"])
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**40, free=2**20))
        assert service.blobs.add([b"known"]) == known
        with pytest.raises(OSError, match="reserve"):
            service.blobs.add([b"new"])
    assert [path.name for path in (tmp_path / "blobs").rglob("*") if path.is_file()] == [known]


def test_prune_on_the_command_line(lab, tmp_path):
    job = lab.submit(models.two_outputs(tmp_path / "m.onnx"), "openvino:npu")
    lab.http.post(f"/jobs/{job['id']}/cancel")
    dry = cli("prune", "--days", 0, "--dry-run", NORMCHECK_URL=lab.url)
    assert (dry.returncode, "Would cut" in dry.stdout, lab.get(job)["pruned_at"]) == (0, True, None), dry.stderr
    assert strict_json(cli("prune", "--days", 0, "--json", "-", NORMCHECK_URL=lab.url).stdout)["jobs"] >= 1
    assert lab.get(job)["pruned_at"]


@pytest.mark.parametrize(
    ("url", "changes", "kind", "words"),
    [
        ("s3://blobs", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, InputError, "no credentials"),
        ("s3://blobs", {"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, InputError, "AWS_ENDPOINT_URL"),
        (f"s3://key:{SECRET}@blobs", {}, InputError, "no password"),
        ("gs://blobs", {}, InputError, "s3://bucket/prefix"),
        ("s3://blobs", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}, OutageError, "SignatureDoesNotMatch"),
        ("s3://absent", {}, OutageError, "NoSuchBucket"),
    ],
)
def test_wrong_settings_stop_the_service_at_its_start(s3, tmp_path, monkeypatch, url, changes, kind, words):
    for name, value in (s3.environment | changes).items():
        monkeypatch.setenv(name, value)
    if kind is InputError:
        monkeypatch.setattr(bucket, "S3Store", lambda *arguments, **options: pytest.fail("it must not connect"))
    with pytest.raises(kind, match=words) as caught:
        Service.open(Settings(data_dir=tmp_path, blob_url=url))
    assert SECRET not in str(caught.value)
