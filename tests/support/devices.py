"""Sparing the tests the start of runtimes: devices are probed once, and children are forks wherever they can be."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from normcheck.execute.devices import probe_devices
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.launch import Launch, without_secrets
from normcheck.sandbox.local import LocalTransport
from normcheck.schema.fleet import Device
from normcheck.schema.targets import Target

_DEVICES = TypeAdapter(list[Device])
# These differ from test to test, or from shell to shell, and no runtime's import or probe reads them.
_IDLE = re.compile(r"(PYTEST_|GIT|CI_|RUNNER_).*|PATH|TMPDIR|(OLD)?PWD|SHLVL|_|no_proxy")
_OF_RUNTIMES = ("NORMCHECK_ORT_WEB", "NORMCHECK_CHROMIUM", "NORMCHECK_ENV_")
_OF_OTHER_DEVICES = ("PYTHONPATH", "VK_", "OCL_")
_LENT = ("onnxruntime:cpu", "openvino:cpu", "onnx:cpu", "faulty:cpu")
START_AS_USUAL = LocalTransport.start


def probe_once(only=()):
    """What `probe_devices` gave when a process of this test run first asked it this, under these variables."""
    if any(name.startswith("NORMCHECK_BOARD_") for name in os.environ):  # boards come and go
        return probe_devices(only)
    settings = [pair for pair in os.environ.items() if pair[0].startswith(_OF_RUNTIMES)]
    key = repr((sorted(only), sorted(settings), _seen_by_runtimes(os.environ, but="FAULTY_")))
    file = Path(os.environ["NORMCHECK_TEST_COMMON_DIR"], f"devices-{hashlib.sha256(key.encode()).hexdigest()}.json")
    with FileLock(f"{file}.lock"):
        if not file.exists():
            file.write_bytes(_DEVICES.dump_json(probe_devices(only)))
    return _DEVICES.validate_json(file.read_bytes())


def start_as_fork(forks=None):
    """A `LocalTransport.start` that forks timed children too, from these servers or else the transport's own."""

    def start(transport, how):
        return START_AS_USUAL(LocalTransport(forks) if forks else transport, replace(how, timed=False))

    return start


class _SharedForkServers(ForkServers):
    """The fork servers of one test process. It lends the common ones to the commands that it runs."""

    _variables = None

    def __enter__(self):
        self._variables = _seen_by_runtimes(os.environ, but=_OF_OTHER_DEVICES)
        return super().__enter__()

    def lend(self, variables):
        """The socket of each runtime's server, unless a test has changed the variables that a runtime gets."""
        if all(_seen_by_runtimes(one, but=_OF_OTHER_DEVICES) == self._variables for one in (variables, os.environ)):
            return {target.runtime: self._server(Launch(target)) for target in map(Target.parse, _LENT)}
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
