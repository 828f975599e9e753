"""A real worker with a board behind a real sshd, on Postgres and Redis with tokens."""

import json
import uuid
from pathlib import Path

from support import models
from support.running import eventually
from support.servers import Lab

PI = "onnxruntime:cpu,board=pi"
ONE_NODE = "(float[2,4] x) => (float[2,4] y) {{ y = {}(x) }}"


def test_a_board_that_comes_late_takes_runs_and_returns_after_a_power_cut(sshd, postgres, tmp_path):
    model = models.two_outputs(tmp_path / "m.onnx")
    with Lab(tmp_path, database_url=postgres(), canary_seconds=2, admin_token="an-admin-token-for-tests") as lab:

        def row():
            return next((one for one in lab.http.get("/workers").json()["workers"] if "pi" in one["name"]), {})

        lab.start_redis()
        lab.start_api()
        sshd.switch_off()
        # Without the tests' own adapters, each of which would get a canary.
        settings = sshd.settings(pi="") | {"PYTHONPATH": str(Path(__file__).parents[1] / "plugins/few_runtimes")}
        flags = ("--device", "cpu", "--device", "pi", "--host-name", "bench")
        worker = lab.start_worker(*flags, NORMCHECK_TOKEN=lab.token("worker"), **settings)
        assert row() == {}
        sshd.switch_on()
        eventually(lambda: row().get("last_good_canary"), 120)
        assert (row()["name"], "board pi" in lab.http.get("/ui/fleet").text) == ("bench/pi.cpu", True)

        [run] = lab.finished(lab.submit(model, PI))["runs"]
        assert (run["outcome"], run["attempts"][0]["worker"]) == ("pass", "bench/pi.cpu"), run["message"]
        assert (run["environment"]["board"], run["environment"]["expectation_from"]) == ("pi", "bench/cpu")

        wrong, right = (models.save(tmp_path / f"{op}.onnx", ONE_NODE.format(op)) for op in ("Sin", "Tanh"))
        [run] = lab.finished(lab.submit(wrong, PI, reference_model=right, no_diagnose=True))["runs"]
        looks = [json.loads(line)["worker"] for line in worker.log.read_text().splitlines() if "closer look" in line]
        assert (run["outcome"], looks) == ("mismatch", ["bench/cpu"]), run["message"]

        job = lab.submit(model, PI, time=600)
        # The folder of the model's files is there only once the child has started.
        eventually(lambda: lab.get(job)["state"] == "running" and list(sshd.cache.glob("runs/*/*/*.onnx")))
        # The test stands in for another machine that has such a board.
        spare = f"/workers/{uuid.uuid4().hex}"
        lab.http.put(spare, json=row() | {"name": "spare/board"}).raise_for_status()
        sshd.switch_off()
        eventually(lambda: lab.http.post(f"{spare}/claim").status_code == 200, 120)
        lost, _ = lab.get(job)["runs"][0]["attempts"]
        assert ("lost its board" in lost["fault"], row()["state"]) == (True, "quarantined")
        lab.http.post(f"/jobs/{job['id']}/cancel")
        lab.http.delete(spare)
        waiting = lab.submit(model, PI)
        sshd.switch_on()
        assert lab.finished(waiting)["verdict"] == "pass"
