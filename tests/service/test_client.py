"""The client against a server on loopback that fails as it is told to."""

import hashlib
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from normcheck.cache.blobs import BlobFolder
from normcheck.client import Client, OutageError
from normcheck.errors import InputError, ServiceError
from normcheck.schema.spec import JobSpec
from support import models
from support.running import cli

CONTENT = b"weights" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
SPEC = JobSpec(model={"filename": "m.onnx", "sha256": SHA256}, targets=["onnx:cpu"])
HANG_UP = None
CUT_SHORT = (200, CONTENT[:100], {"Content-Length": len(CONTENT)})


def refusal(status, detail="no", **headers):
    return status, json.dumps({"detail": detail}).encode(), headers


def job(state):
    verdict = "pass" if state == "finished" else None
    run = {"id": "r", "target": "onnx:cpu", "state": state, "outcome": verdict}
    document = {"id": "j", "state": state, "name": "m", "created_at": "2025-01-01T00:00:00Z", "runs": [run]}
    return 202, json.dumps(document | {"verdict": verdict, "spec": SPEC.model_dump(mode="json")}).encode(), {}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append((self.command, self.headers["Idempotency-Key"], body, time.monotonic()))
        if answer := self.server.answers.pop(0):
            status, content, headers = answer
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    with Client(server.url, patience=60) as client:
        yield client


def test_a_submission_is_repeated_with_one_key_and_an_upload_from_its_start(server, client, tmp_path):
    server.answers = [HANG_UP, refusal(503), job("queued"), HANG_UP, (204, b"", {})]
    assert client.submit(SPEC).id == "j"
    (tmp_path / "file").write_bytes(CONTENT)
    client.upload(SHA256, tmp_path / "file")
    [key] = {key for _, key, _, _ in server.asked[:3]}
    assert key
    assert [body for _, _, body, _ in server.asked[3:]] == [CONTENT, CONTENT]


def test_retry_after_is_waited_for_unless_it_is_beyond_patience(server, client):
    said = []
    client.on_wait = said.append
    next_hour = formatdate(time.time() + 3600, usegmt=True)
    server.answers = [refusal(429, "too many jobs", **{"Retry-After": 1}), job("queued")]
    server.answers += [refusal(429, "too many jobs", **{"Retry-After": next_hour})]
    client.submit(SPEC)
    assert server.asked[1][3] - server.asked[0][3] >= 1
    assert "too many jobs" in said[0]
    with pytest.raises(OutageError, match="429"):
        client.submit(SPEC)


def test_a_short_or_garbled_download_is_fetched_again_and_never_kept(server, client, tmp_path):
    folder, garbled = BlobFolder(tmp_path), (200, CONTENT[::-1], {})
    server.answers = [garbled] * 3
    with pytest.raises(ServiceError, match="damaged"):
        client.download(SHA256, folder)
    server.answers, client.patience = [CUT_SHORT], 0
    with pytest.raises(OutageError):
        client.save_reproducer("run", tmp_path / "reproducer.zip")
    assert not list(tmp_path.iterdir())
    server.answers, client.patience = [CUT_SHORT, garbled, (200, CONTENT, {})], 60
    client.download(SHA256, folder)
    assert folder.path(SHA256).read_bytes() == CONTENT


def test_a_token_that_cannot_be_sent_is_not_quoted(server):
    with pytest.raises(InputError, match="NORMCHECK_TOKEN") as caught:
        Client(server.url, "first\nsecond")
    assert "second" not in str(caught.value)


THERE, MISSING, STORED = (200, b"", {}), refusal(404), (204, b"", {})


@pytest.mark.parametrize(
    ("answers", "code", "words"),
    [
        ([refusal(401)], 2, "NORMCHECK_TOKEN"),
        ([MISSING, refusal(403, "a reader may not upload.")], 2, "reader"),
        ([MISSING, (413, b"<html>", {})], 2, "proxy"),
        ([MISSING, refusal(507, "the disk is full.")], 3, "disk"),
        ([THERE, job("queued"), refusal(401, "revoked.")], 3, "revoked"),
        ([THERE, refusal(422, "just removed"), MISSING, STORED, job("finished")], 0, "jobs/j"),
    ],
)
def test_exit_codes_and_messages_of_submit(server, tmp_path, answers, code, words):
    server.answers = answers
    done = cli("submit", models.two_outputs(tmp_path / "m.onnx"), "--target", "onnx:cpu", NORMCHECK_URL=server.url)
    assert (done.returncode, server.answers) == (code, []), done.stderr
    assert words in done.stderr
