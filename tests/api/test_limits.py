"""Each stated limit, on a service where all are low. It has no worker, so what it accepts stays queued."""

import hashlib
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from support import models
from support.servers import Lab, bearer

LIMITS = {
    "max_upload_mb": 1,
    "max_request_mb": 0.1,
    "max_targets": 2,
    "max_tensor_elements": 5000,
    "max_queued_jobs": 20,
    "max_run_seconds": 30,
    "max_memory_mb": 1000,
    "max_priority": 5,
}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def strict(tmp_path_factory, postgres):
    settings = {"database_url": postgres(), "admin_token": "admin-secret-of-this-test", "fetch_hosts": "127.0.0.1"}
    with Lab(tmp_path_factory.mktemp("limits"), **settings, **LIMITS) as lab:
        lab.start_redis()
        lab.start_api()
        yield lab


@pytest.fixture
def model(tmp_path):
    return models.save(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }")


def refused(response, status, *words):
    assert response.status_code == status, response.text
    assert all(word in response.json()["detail"] for word in words), response.text


def test_uploads_and_downloads(strict, web, tmp_path):
    content = bytes(2**20 + 1)
    (tmp_path / "big.onnx").write_bytes(content)
    web.pages["/big.onnx"] = content
    address = f"/blobs/{hashlib.sha256(content).hexdigest()}"
    for response in (
        strict.http.put(address, content=content),
        strict.http.put(address, content=iter([content[:9], content[9:]])),
        strict.post(tmp_path / "big.onnx", "onnx:cpu"),
        strict.post(f"{web.url}/big.onnx", "onnx:cpu"),
    ):
        refused(response, 413, "1 MiB", "NORMCHECK_MAX_UPLOAD_MB")
    assert not [path for path in (strict.folder / "data/blobs").rglob("*") if path.stat().st_size > 2**19]
    assert strict.http.put(f"/blobs/{hashlib.sha256(content[1:]).hexdigest()}", content=content[1:]).is_success


def test_a_body_that_announces_too_much_is_not_waited_for(strict):
    token = strict.http.headers["authorization"]
    head = f"PUT /blobs/{'0' * 64} HTTP/1.1\r\nHost: lab\r\nAuthorization: {token}\r\nContent-Length: {2**40}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", strict.port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 413")


def test_size_and_nesting_of_a_request(strict, model):
    for address in ("/jobs", "/tokens"):
        refused(strict.http.post(address, json={"name": "x" * 200_000}), 413, "NORMCHECK_MAX_REQUEST_MB")
        for depth in (33, 40_000):
            refused(strict.http.post(address, content="[" * depth + "]" * depth, headers=JSON), 422, "32 levels")
        refused(strict.http.post(address, content='{"name": "\\ud800"}', headers=JSON), 422, "invalid JSON")
    refused(strict.post(model, "onnx:cpu", name="x" * 70_000), 413, "64 KiB")
    refused(strict.post(model, "onnx:cpu", output=["x" * 60_000] * 2), 413, "NORMCHECK_MAX_REQUEST_MB")
    refused(strict.post(model, "onnx:cpu", label=["a=b"] * 1001), 413, "1000")
    refused(strict.http.post("/jobs", json={"targets": ["no"] * 10_000}), 422, "NORMCHECK_MAX_TARGETS")


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"target": ["onnx:cpu", "openvino:cpu", "mnn:cpu"]}, "TARGETS"),
        ({"shape": "x=1251x4"}, "TENSOR_ELEMENTS"),
        ({"shape": "n=1251"}, "TENSOR_ELEMENTS"),
        ({"sweep": "n=1,1251"}, "TENSOR_ELEMENTS"),
        ({"timeout": 31}, "RUN_SECONDS"),
        ({"time": 31}, "RUN_SECONDS"),
        ({"time": 11, "sweep": "n=1,2"}, "RUN_SECONDS"),
        ({"compare_time": 31}, "RUN_SECONDS"),
        ({"diagnose_time": 31}, "RUN_SECONDS"),
        ({"memory": 1001}, "MEMORY_MB"),
        ({"priority": 6}, "PRIORITY"),
    ],
)
def test_options(fields, limit, strict, model):
    headers = bearer(strict.token("submit"))
    refused(strict.post(model, "onnx:cpu", headers=headers, **fields), 422, f"NORMCHECK_MAX_{limit}")


def test_what_is_at_a_limit_passes_and_defaults_are_lowered(strict, model):
    spec = strict.submit(model, "onnx:cpu", "openvino:cpu", shape="n=1250", time=30, priority=100)["spec"]
    assert (spec["timeout"], spec["diagnose_time"], spec["memory_mb"]) == (30, 30, 1000)


def test_small_files_that_unpack_to_large_tensors(strict, model, tmp_path):
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros((10**6, 4), np.float32))
    (tmp_path / "zeros.npy").write_bytes((tmp_path / "zeros.npz").read_bytes())
    np.save(tmp_path / "nothing.npy", np.empty(10**12, "V0"))
    (tmp_path / "x.txt").write_text("0.5 " * 5004)
    for name in ("zeros.npz", "zeros.npy", "nothing.npy", "x.txt"):
        refused(strict.post(model, "onnx:cpu", inputs=tmp_path / name), 422, "NORMCHECK_MAX_TENSOR_ELEMENTS")
    with zipfile.ZipFile(tmp_path / "bzip.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"0")
    refused(strict.post(model, "onnx:cpu", expected=tmp_path / "bzip.npz"), 422, "numpy.savez")
    Image.new("RGB", (8, 8)).save(tmp_path / "x.png")
    for shape, fields in (("1,3,90000,90000", {}), ("1000,3,h,w", {}), ("1,3,h,w", {"image_size": "16000"})):
        net = models.save(tmp_path / "p.onnx", f"(float[{shape}] x) => (float[a,b,c,d] y) {{ y = Relu(x) }}")
        response = strict.post(net, "onnx:cpu", inputs=tmp_path / "x.png", **fields)
        refused(response, 422, "NORMCHECK_MAX_TENSOR_ELEMENTS")


def test_queued_jobs_count_for_each_token_alone(strict, model):
    mine, other = (bearer(strict.token("submit")) for _ in range(2))
    keyed = {"Idempotency-Key": "7"}
    first = strict.submit(model, "onnx:cpu", headers=mine | keyed)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: strict.post(model, "onnx:cpu", headers=mine), range(30)))
    assert sorted(answer.status_code for answer in answers) == [202] * 19 + [429] * 11
    assert int(next(answer for answer in answers if answer.is_error).headers["retry-after"]) > 0
    assert strict.submit(model, "onnx:cpu", headers=mine | keyed)["id"] == first["id"]
    assert strict.submit(model, "onnx:cpu", headers=other | keyed)["id"] != first["id"]
    refused(strict.http.post(f"/jobs/{first['id']}/cancel", headers=other), 403, "another token")
    assert strict.http.post(f"/jobs/{first['id']}/cancel", headers=mine).json()["state"] == "cancelled"
    strict.submit(model, "onnx:cpu", headers=mine)


def test_an_equals_sign_in_a_tensor_files_name(strict, tmp_path):
    model = models.two_outputs(tmp_path / "m.onnx")
    np.save(tmp_path / "lr=0.1.npy", models.X)
    np.save(tmp_path / "x=seed=3.npy", models.X)
    answers = models.npz(tmp_path / "y=2x.npz", **models.ANSWER)
    spec = strict.submit(model, "onnx:cpu", inputs=tmp_path / "lr=0.1.npy", expected=answers)["spec"]
    assert [(file["name"], file["filename"]) for file in spec["inputs"] + spec["expected"]] == [
        (None, "lr=0.1.npy"),
        (None, "y=2x.npz"),
    ]
    [file] = strict.submit(model, "onnx:cpu", inputs=tmp_path / "x=seed=3.npy")["spec"]["inputs"]
    assert (file["name"], file["filename"]) == ("x", "seed=3.npy")
