"""Running the product as a user does."""

import json
import os
import subprocess
import sys
import time

import psutil

from normcheck import Options, verify
from normcheck.engine.local import plan_here
from normcheck.plan.request import make_request

NORMCHECK = [sys.executable, "-m", "normcheck_cli"]


def run_one(model, target, inputs=(), expected=(), config=None, custom_ops=None, **options):
    options.setdefault("time", 0)
    options.setdefault("diagnose", False)
    files = {"inputs": inputs, "expected": expected, "config": config, "custom_ops": custom_ops}
    return verify(model, target, **files, options=Options(**options)).runs[0]


def plan_of(model, target, files=None, **options):
    return plan_here(make_request(model, [str(target)], Options(**{"time": 0} | options), **files or {}))


def failed_checks(run):
    return [check.name for check in run.checks if check.passed is False]


def check_named(run, name):
    return next(check for check in run.checks if check.name == name)


def cli(*arguments, cwd=None, **environment):
    command = [*NORMCHECK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=200)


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
