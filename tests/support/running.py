"""Running the product as a user does."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from normcheck import Options, verify
from normcheck.engine.local import plan_here
from normcheck.plan.request import make_request
from support.forked import Command, can_fork

NORMCHECK = [sys.executable, "-m", "normcheck_cli"]


def run_one(model, target, inputs=(), expected=(), config=None, custom_ops=None, **options):
    options.setdefault("time", 0)
    options.setdefault("diagnose", False)
    options.setdefault("allow_software", True)
    files = {"inputs": inputs, "expected": expected, "config": config, "custom_ops": custom_ops}
    return verify(model, target, **files, options=Options(**options)).runs[0]


def plan_of(model, target, files=None, **options):
    return plan_here(make_request(model, [str(target)], Options(**{"time": 0} | options), **files or {}))


def failed_checks(run):
    return [check.name for check in run.checks if check.passed is False]


def check_named(run, name):
    return next(check for check in run.checks if check.name == name)


def cli(*arguments, cwd=None, **environment):
    """The command in a process of its own: a fork that has done its imports, unless Python itself is set up anew."""
    # A job must not take its project and branch from this repository, nor be dirty while someone works on it.
    outside_git = {} if cwd or not Path.cwd().is_relative_to(Path(__file__).parents[2]) else {"GIT_DIR": os.devnull}
    command, variables = [*NORMCHECK, *map(str, arguments)], os.environ | outside_git | environment
    if not can_fork(variables):
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables, timeout=200)
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdout", "stderr")]
        process = Command(arguments, streams, cwd or Path.cwd(), variables)
        try:
            return subprocess.CompletedProcess(command, process.wait(200), *(path.read_text() for path in streams))
        finally:
            process.kill()


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"bare {word} in JSON")

    return json.loads(text, parse_constant=refuse)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def pids_in(folder):
    return [int(path.name) for path in folder.iterdir() if path.name.isdigit()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
