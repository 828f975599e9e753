"""Sparing the tests the start of runtimes: devices are probed once, and children are forks wherever they can be."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from pydantic import TypeAdapter

from normcheck.execute import devices
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.host import is_installed
from normcheck.sandbox.launch import Launch, without_secrets
from normcheck.sandbox.local import LocalTransport
from normcheck.schema.fleet import Device
from normcheck.schema.targets import Target

_DEVICES = TypeAdapter(list[Device])
# These differ from test to test, or from shell to shell, and no runtime's import or probe reads them.
_IDLE = re.compile(r"(PYTEST_|GIT|CI_|RUNNER_).*|PATH|TMPDIR|(OLD)?PWD|SHLVL|_|no_proxy")
_OWN_FOLDERS = ("", "plugins", "few_runtimes", "no_torch")
_OF_OTHER_DEVICES = ("PYTHONPATH", "VK_", "OCL_")
_LENT = ("onnxruntime:cpu", "openvino:cpu", "onnx:cpu", "faulty:cpu")
START_AS_USUAL, _PROBE = LocalTransport.start, devices._probe


def probe_once(only=()):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_probe", remembered_probe)
        return devices.probe_devices(only)


def remembered_probe(targets, supervision):
    """What a child found when a process of this test run first probed these targets under these variables."""
    first = targets[0]
    if first.has_own_python or not is_installed(first):  # boards and environments come and go
        return _PROBE(targets, supervision)
    # The tests' own folders only add adapters, or hide whole runtimes.
    path = [one for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(one).name not in _OWN_FOLDERS]
    variables = _seen_by_runtimes(os.environ, but=("FAULTY_", "PYTHONPATH"))
    key = repr((list(map(str, targets)), path, variables, first.adapter.environment(first.device, first.precision)))
    file = Path(os.environ["NORMCHECK_TEST_COMMON_DIR"], f"devices-{hashlib.sha256(key.encode()).hexdigest()}.json")
    with FileLock(f"{file}.lock"):
        if not file.exists():
            file.write_bytes(_DEVICES.dump_json(_PROBE(targets, supervision)))
    return _DEVICES.validate_json(file.read_bytes())


def start_as_fork(forks=None, *, unless_timed=False):
    """A `LocalTransport.start` that forks timed children too, from these servers or else the transport's own."""

    def start(transport, how):
        how = how if unless_timed else replace(how, timed=False)
        return START_AS_USUAL(LocalTransport(forks) if forks else transport, how)

    return start


class _SharedForkServers(ForkServers):
    """The fork servers of one test process. It lends the common ones to the commands that it runs."""

    _variables = None

    def __enter__(self):
        self._variables = _seen_by_runtimes(os.environ, but=_OF_OTHER_DEVICES)
        return super().__enter__()

    def lend(self, variables, *more):
        """The socket of each runtime's server, unless a test has changed the variables that a runtime gets."""
        if all(_seen_by_runtimes(one, but=_OF_OTHER_DEVICES) == self._variables for one in (variables, os.environ)):
            return {target.runtime: self._server(Launch(target)) for target in map(Target.parse, (*_LENT, *more))}
        return {}


FORK_SERVERS = _SharedForkServers()


class BorrowedForkServers(ForkServers):
    def __init__(self, lent):
        super().__init__()
        self._lent = lent

    def _server(self, launch):
        target = launch.target
        lent = target.device == "cpu" and not target.has_own_python and self._lent.get(target.runtime)
        return lent or super()._server(launch)


def _seen_by_runtimes(variables, but):
    pairs = without_secrets(variables).items()
    return sorted((name, value) for name, value in pairs if not (_IDLE.fullmatch(name) or name.startswith(but)))
