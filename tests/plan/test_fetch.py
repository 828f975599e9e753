import hashlib

import pytest

from normcheck import InputError, Options, verify
from normcheck.errors import ServiceError
from normcheck.plan.request import make_request
from support import models
from support.running import run_one


@pytest.fixture
def content(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    return models.two_outputs(tmp_path / "m.onnx").read_bytes()


def fetched(url, sha256=None):
    job = make_request(url, ["onnx:cpu"], Options(), sha256=sha256)
    return job.locate(job.spec.model).read_bytes()


def test_equal_names_never_collide_and_a_changed_file_is_noticed(web, content, tmp_path):
    other = models.save(tmp_path / "o.onnx", "(float[2] x) => (float[2] y) { y = Neg(x) }").read_bytes()
    web.pages.update({"/a/m.onnx": content, "/b/m.onnx": other, "/latest": "/a/m.onnx"})
    assert [fetched(web.url + path) for path in ("/a/m.onnx", "/b/m.onnx", "/a/m.onnx")] == [content, other, content]
    assert web.answers == [200, 200, 304]
    web.pages["/a/m.onnx"] = other
    assert fetched(f"{web.url}/a/m.onnx") == fetched(f"{web.url}/latest") == other


def test_a_pinned_hash_is_checked_and_spares_the_network(web, content, tmp_path):
    web.pages["/m.onnx"], sha256 = content, hashlib.sha256(content).hexdigest()
    with pytest.raises(InputError, match=f"has SHA-256 {sha256}"):
        fetched(f"{web.url}/m.onnx", "0" * 64)
    assert fetched(f"{web.url}/m.onnx", sha256) == fetched(f"{web.url}/m.onnx", sha256) == content
    assert web.answers == [200, 200]
    next(tmp_path.glob("cache/downloads/*/*")).write_bytes(b"rot")
    assert fetched(f"{web.url}/m.onnx", sha256) == content


@pytest.mark.parametrize(
    ("page", "kind", "words"),
    [
        ((404, b"gone", 4), InputError, "404"),
        ((503, b"busy", 4), ServiceError, "503"),
        (b"<html>Sign in</html>", InputError, "a web page"),
        (b'{"error": "expired"}', InputError, "ONNX"),
        ((200, b"\x08\x0a", 9999), ServiceError, "cannot download"),
        ("/m.onnx", ServiceError, "redirects"),
    ],
)
def test_nothing_bad_is_kept_and_no_secret_is_shown(page, kind, words, web, content, tmp_path):
    web.pages["/m.onnx"] = page
    with pytest.raises(kind, match=words) as caught:
        fetched(f"{web.url}/m.onnx?token=secret")
    assert "secret" not in str(caught.value)
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []


def test_external_data_comes_from_beside_the_model(web, tmp_path):
    weights = models.with_external_data(tmp_path / "m.onnx", "data/my weights.bin")
    web.pages["/v1/m.onnx"] = (tmp_path / "m.onnx").read_bytes()
    web.pages["/v1/data/my%20weights.bin"] = (tmp_path / "data/my weights.bin").read_bytes()
    assert (
        run_one(f"{web.url}/v1/m.onnx", "onnxruntime:cpu", {"x": models.X}, {"y": models.X @ weights}).outcome == "pass"
    )


def test_the_hub(minilm):
    assert fetched("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") == minilm.read_bytes()
    with pytest.raises(InputError, match="OWNER/REPOSITORY/PATH"):
        fetched("hf://Xenova/all-MiniLM-L6-v2")


def test_verify_downloads_a_model_once_also_without_an_etag(web, content):
    web.pages["/m.onnx"] = (200, content, len(content))
    assert verify(f"{web.url}/m.onnx", "onnx:cpu", options=Options(time=0.01, checks=[])).runs[0].outcome == "measured"
    assert web.answers == [200]
