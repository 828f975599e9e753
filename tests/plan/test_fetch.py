import gc
import hashlib
from contextlib import closing

import pytest
from huggingface_hub import constants

from normcheck import InputError, Options, verify
from normcheck.errors import ServiceError
from normcheck.plan.fetch import Url, fetch
from normcheck.plan.request import make_request
from normcheck_api.routes.form import fetch_model
from normcheck_api.service import Service
from normcheck_api.settings import Settings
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


def test_downloads_are_evicted_but_not_under_a_job(web, content, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_CACHE_MB", "1")
    web.pages.update({f"/{number}": bytes([number]) * 400_000 for number in range(1, 6)} | {"/huge": bytes(2**21)})
    web.pages["/m.onnx"] = content
    job = make_request(f"{web.url}/m.onnx", ["onnx:cpu"], Options(), inputs=[f"{web.url}/huge"])
    for number in range(1, 5):
        fetch(Url(f"{web.url}/{number}"))
    assert [job.locate(file).exists() for file in job.spec.files()] == [True, True]
    del job
    gc.collect()
    assert fetch(Url(f"{web.url}/5")).path.exists()
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/downloads/*/*")) <= 2**20


@pytest.mark.parametrize("note", [b"7", b'["../../m.onnx", 1]', b'[["a"], null]'])
def test_a_damaged_note_of_a_url_is_a_miss(web, content, tmp_path, note):
    web.pages["/m.onnx"] = content
    fetched(f"{web.url}/m.onnx")
    next(tmp_path.glob("cache/urls/*")).write_bytes(note)
    assert fetched(f"{web.url}/m.onnx") == content


@pytest.fixture
def hub(web, content, tmp_path, monkeypatch):
    """The service's way to a model's URL, with the test's server as the Hub."""
    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", web.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("HF_TOKEN", "operator")

    def get(url, **settings):
        with closing(
            Service.open(Settings(data_dir=tmp_path / "data", fetch_hosts="127.0.0.1,localhost", **settings))
        ) as service:
            return fetch_model(service, Url(url), None, None, ["onnx:cpu"])[0].sha256

    return get


def test_hub_addresses_are_read_as_the_hub_reads_them(hub, web, content):
    for url, path in {
        "hf://us/net@refs/pr/1/onnx/m.onnx": "/us/net/resolve/refs%2Fpr%2F1/onnx/m.onnx",
        "hf://models/us/net@a%2Fb/m.onnx": "/us/net/resolve/a%2Fb/m.onnx",
        "HF://datasets/us/net/m.onnx": "/datasets/us/net/resolve/main/m.onnx",
        "hf://spaces/us/net/m.onnx": "/spaces/us/net/resolve/main/m.onnx",
    }.items():
        web.pages = {path: content}
        assert hub(url) == hashlib.sha256(content).hexdigest()
    assert web.logins == [None] * 4
    odd = Url("hf://us/net/try#2/100%25.onnx")
    assert (odd.name, odd.beside("w.bin").hub_file().path_in_repo) == ("100%25.onnx", "try#2/w.bin")
    assert [Url(f"hf://{rest}").is_hub_repository for rest in ("models/us/net/", "us/net@refs/pr/1", "us/net/a")] == [
        True,
        True,
        False,
    ]
    for wrong in (
        "",
        "us",
        "me:secret@us/net/m.onnx",
        "buckets/us/net/m.onnx",
        "us/net/../../x/m.onnx",
        "us/net@../m.onnx",
    ):
        with pytest.raises(InputError) as caught:
            hub(f"hf://{wrong}")
        assert "secret" not in str(caught.value)
    assert len(web.logins) == 4


def test_the_operators_token_goes_only_to_the_hub_and_for_listed_repositories(hub, web, content):
    web.pages = {f"/{name}/resolve/main/m.onnx": content for name in ("other/net", "datasets/us/net")} | {
        "/cdn": content
    }
    web.pages["/us/net/resolve/main/m.onnx"] = web.url.replace("127.0.0.1", "localhost") + "/cdn"
    for url in ("hf://us/net/m.onnx", "hf://other/net/m.onnx", "hf://datasets/us/net/m.onnx", f"{web.url}/cdn"):
        hub(url, hf_token_repos="them/one, us/*")
    assert web.logins == ["Bearer operator", None, None, None, None]
