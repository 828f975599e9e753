import os
import re
import signal

import httpx

from support.running import NORMCHECK, eventually
from support.servers import CPU_ONLY, Process


def test_the_demo_fills_the_dashboard_with_real_runs_and_stays_up(tmp_path):
    demo = Process([*NORMCHECK, "demo", "--port", 0], tmp_path / "log", signal.SIGTERM, env=os.environ | CPU_ONLY)
    try:
        eventually(lambda: "normcheck submit" in demo.log.read_text() or demo.popen.poll() is not None, 280)
        url = re.search(r"is up at (\S+);", demo.log.read_text())[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            compared, quantised, chain, fault, decoder, *history = http.get("/jobs").json()["jobs"]
            pages = [http.get(f"/ui/jobs/{job['id']}").text for job in (compared, fault, chain, quantised, decoder)]
            over_commits = http.get("/ui/history?name=classifier.onnx").text
    finally:
        code = demo.stop()
    assert {job["verdict"] for job in [decoder, *history]} == {"pass"}
    assert [run["outcome"] for run in fault["runs"]] == ["pass", "mismatch"]
    assert 'id="comparison"' in pages[0]
    assert "Slowest nodes" in pages[0]
    assert "culprit: upscale" in pages[1]
    assert re.search('class="at-fault">\\s*<b>exported.onnx', pages[2])
    assert re.search('id="remedy".*second_layer', pages[3], re.DOTALL)
    assert 'id="generation"' in pages[4]
    assert "v7" in over_commits
    assert code == 0
