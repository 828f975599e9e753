"""Write `release/` anew with the release's own programs: `PYTHONPATH=tests python tests/compatibility/record.py`.

It holds a data folder with the answers that the release gave about it, and the requests that the release's client
and worker made. Record again only for a new release: a test that fails on the old files has found a broken promise.
"""

import base64
import json
import shutil
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np

from support import models
from support.release import RECORDED, Release, without_origins
from support.running import cli, eventually
from support.servers import Lab, bearer
from support.settings import forget_settings

# Results name the machine that made them.
NEUTRAL_HOST = """
import platform, socket
socket.gethostname = platform.node = lambda: "lab-01"
platform.release = lambda: "6.1.0"
"""
# OpenVINO 2026.5 gets this Resize wrong at the borders.
UPSCALER = """(float[1,1,4,4] x) => (float[1,1,8,8] y) {
    active = Sigmoid(x)
    large = Resize<mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1>(active, , scales)
    y = Tanh(large)
}"""


def write_models(folder):
    models.two_outputs(folder / "net.onnx")
    models.npz(folder / "x.npz", x=models.X)
    models.npz(folder / "y.npz", **models.ANSWER)
    models.save(folder / "upscaler.onnx", UPSCALER, {"scales": np.float32([1, 1, 2, 2])}, opset=19)
    models.save(folder / "open.onnx", "(float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }")
    models.save(folder / "original.onnx", "(float[batch,4] x) => (float[batch,4] y) { r = Relu(x) \n y = Abs(r) }")
    models.with_external_data(folder / "external.onnx")


def record_data_folder(release, folder):
    net, cpu = folder / "net.onnx", "onnxruntime:cpu"
    with Lab(folder) as lab:
        lab.settings |= release.environment
        lab.start_api()
        tokens = {"admin": lab.token("admin", "operator")}
        lab.http.headers.update(bearer(tokens["admin"]))
        tokens |= {"submit": lab.token("submit", "ci"), "revoked": lab.token("read", "wall")}
        [wall] = (token for token in lab.http.get("/tokens").json()["tokens"] if token["name"] == "wall")
        lab.http.delete(f"/tokens/{wall['id']}").raise_for_status()

        def finished(verdict, *arguments, **fields):
            job = lab.finished(lab.submit(*arguments, headers=bearer(tokens["submit"]), **fields))
            assert job["verdict"] == verdict, job
            return job["id"]

        stored = {"inputs": folder / "x.npz", "expected": folder / "y.npz", "linf": 1e-4, "label": "team=vision"}
        jobs = {
            "baseline": finished(
                "pass", net, cpu, "openvino:cpu", branch="main", commit="a" * 40, time=0.001, **stored
            ),
            "mismatch": finished("fail", folder / "upscaler.onnx", "openvino:cpu", branch="main"),
            "comparison": finished("pass", net, cpu, branch="feature", baseline="main", margin="500%", time=0.001),
            "sweep": finished("pass", folder / "open.onnx", cpu, sweep="batch=1,3", time=0.001, profile="true"),
            "reference_model": finished("pass", folder / "open.onnx", cpu, reference_model=folder / "original.onnx"),
            "external_data": finished("pass", folder / "external.onnx", cpu, external_data=folder / "weights.bin"),
        }
        paths = [f"/jobs/{job}" for job in jobs.values()] + ["/jobs?verdict=pass", "/series", "/tokens"]
        paths += [f"/series/{series['id']}" for series in lab.http.get("/series").json()["series"]]
        answers = {path: lab.http.get(path).raise_for_status().json() for path in paths}
        # The service stops while one job runs and another waits behind it.
        interrupted = lab.submit(net, cpu, name="interrupted", time=1)
        queued = lab.submit(net, cpu, name="queued", **stored)
        eventually(lambda: lab.get(interrupted)["state"] == "running")
        assert lab.get(queued)["state"] == "queued"
    release.assert_it_ran("api/normcheck_api/app.py", "normcheck/sandbox/child.py")
    shutil.copytree(folder / "data", RECORDED / "data")
    write("answers.json", {"tokens": tokens, "jobs": jobs, "answers": answers, "open": [interrupted, queued]})


class Recorder(BaseHTTPRequestHandler):
    """Passes each request on to the service, and keeps it with its answer."""

    def forward(self):
        began = time.monotonic()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: self.headers[name] for name in ("Content-Type", "Idempotency-Key") if name in self.headers}
        url = self.server.service + self.path
        answer = httpx.request(self.command, url, content=body, headers=headers, timeout=120, trust_env=False)
        exchange = {"method": self.command, "path": self.path, "headers": headers, "status": answer.status_code}
        exchange |= {"request": content(body, self.headers), "answer": content(answer.content, answer.headers)}
        # A request that waits for a job tells of the moment at which it is answered.
        self.server.exchanges.append((time.monotonic() if "wait=" in self.path else began, exchange))
        self.send_response(answer.status_code)
        self.send_header("Content-Length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward

    def log_message(self, *arguments):
        pass


def content(body, headers):
    if body and headers.get("Content-Type") == "application/json":
        return {"json": json.loads(body)}
    return {"base64": base64.b64encode(body).decode()}


def record_requests(release, folder):
    with Lab(folder) as lab, ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as recorder:
        lab.settings |= release.environment
        lab.start_redis()
        lab.start_api()
        recorder.service, recorder.exchanges = lab.url, []
        threading.Thread(target=recorder.serve_forever, daemon=True).start()
        environment = release.environment | {"NORMCHECK_URL": f"http://127.0.0.1:{recorder.server_port}"}
        worker = lab.start_worker(**environment)
        for code, flags in [
            (0, "net.onnx --target onnxruntime:cpu --inputs x.npz --expected y.npz --linf 1e-4 --branch main"),
            (1, "upscaler.onnx --target openvino:cpu --reproducers reproducers"),
            (0, "open.onnx --target onnxruntime:cpu --reference-model original.onnx --sweep batch=1 --profile"),
            (0, "net.onnx --target onnxruntime:cpu --baseline main --margin 500%"),
        ]:
            done = cli("submit", *flags.split(), "--time", 0.001, cwd=folder, **environment)
            assert done.returncode == code, done.stdout + done.stderr
        assert worker.stop() == 0
        recorder.shutdown()
    release.assert_it_ran("normcheck/client.py", "workers/normcheck_workers/agent.py", "normcheck/sandbox/child.py")
    exchanges = [exchange for _, exchange in sorted(recorder.exchanges, key=lambda pair: pair[0])]
    write("requests.json", list(filter(is_repeatable, exchanges)))


def is_repeatable(exchange):
    """False for the answers that depend on how the client, the worker and its heartbeats happened to overlap."""
    answer = exchange["answer"].get("json", {})
    if exchange["path"].endswith("/claim"):
        return exchange["status"] == 200
    if exchange["path"].endswith("/heartbeat"):
        return answer["held"] or not exchange["request"]["json"]["lease"]
    return "wait=" not in exchange["path"] or answer["state"] == "finished"


def write(name, document):
    """Each top-level entry gets one line, which keeps the file small and its changes readable."""
    if isinstance(document, list):
        text = "[\n" + ",\n".join(map(json.dumps, document)) + "\n]\n"
    else:
        text = "{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in document.items()) + "\n}\n"
    (RECORDED / name).write_text(without_origins(text))


def main():
    forget_settings()
    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        release = Release(Path(scratch, "release"), NEUTRAL_HOST)
        release.environment["NORMCHECK_CACHE_DIR"] = str(Path(scratch, "cache"))
        for record in (record_data_folder, record_requests):
            folder = Path(scratch, record.__name__)
            write_models(folder)
            record(release, folder)


if __name__ == "__main__":
    main()
