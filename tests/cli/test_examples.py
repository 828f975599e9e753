"""Each example's script, here and, if it can be submitted, through the service. tests/docs runs those of the guide."""

import os
import subprocess
from pathlib import Path

import pytest

from support.servers import Lab

SCRIPTS = sorted((Path(__file__).parents[2] / "examples").glob("*/run.sh"))
CASES = [(one, "run") for one in SCRIPTS] + [
    (one, "submit") for one in SCRIPTS if "NORMCHECK_COMMAND" in one.read_text()
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("examples"), every_device=True) as lab:
        lab.start_api("--allow-uploaded-code")
        yield lab


@pytest.mark.parametrize(("script", "command"), CASES, ids=[f"{one.parent.name}-{command}" for one, command in CASES])
def test_example(script, command, request, script_path, tmp_path):
    environment = {"NORMCHECK_COMMAND": command, "PATH": script_path}
    if command == "submit":
        environment["NORMCHECK_URL"] = request.getfixturevalue("service").url
    done = subprocess.run([script], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode and "unavailable" in done.stdout:
        pytest.skip(f"a device that it needs is missing:\n{done.stdout}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "verdict: pass" in done.stdout
