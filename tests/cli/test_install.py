"""normcheck outside its checkout, with no extras."""

import os
import shutil
import subprocess
import sys

import pytest

from support import models
from support.images import ROOT, borrow_bytecode
from support.servers import program


def call(*command, cwd, check=True):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_and_demo(source, tmp_path):
    uv, git, copy = os.environ.get("UV") or program("uv"), program("git"), tmp_path / "source"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    if source == "wheel":
        call(uv, "build", "--out-dir", tmp_path / "dist", cwd=copy)
        [requirement] = tmp_path.glob("dist/*.whl")
    else:
        call(git, "init", cwd=copy)
        call(git, "add", ".", cwd=copy)
        call(git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    call(uv, "venv", "--python", sys.executable, ".venv", cwd=tmp_path)
    call(uv, "pip", "install", requirement, cwd=tmp_path)
    shutil.rmtree(copy)
    borrow_bytecode(tmp_path / ".venv")
    normcheck, model = tmp_path / ".venv/bin/normcheck", models.two_outputs(tmp_path / "m.onnx")

    ran = call(normcheck, "run", model, "--target", "openvino:cpu", "--time", "0", cwd=tmp_path)
    assert "against onnx:cpu" in ran.stdout
    lacking = call(normcheck, "run", model, "--target", "onnxruntime:cpu", cwd=tmp_path, check=False)
    assert lacking.returncode == 2
    assert "'cpu' extra" in lacking.stderr
    if source == "wheel":  # both are built alike, and the demo is slow
        demo = call(normcheck, "demo", "--exit", cwd=tmp_path)
        assert demo.stdout.count("against onnx:cpu") == 5
        assert "verdict: pass" in demo.stdout
