"""normcheck's commands as forks of one process that has done their imports, which are most of a short life.

A fork is a real process that runs the real code. Starting afresh is left to the tests of the installed package, of the
deployments, and of a command's streams, locale and signals.
"""

import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingUnixStreamServer
from types import SimpleNamespace

from normcheck.sandbox import fork_server
from normcheck.sandbox.forks import Forked
from normcheck.sandbox.local import LocalTransport
from support.devices import FORK_SERVERS, BorrowedForkServers, remembered_probe, start_as_fork

PLUGINS = Path(__file__).parents[1] / "plugins"
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(f"normcheck_cli.{name}" for name in ("main", "jobs", "remote", "serve", "server", "worker")),
        *("normcheck.diagnosis", "normcheck_workers.device_engine", "normcheck_workers.engine_server"),
        *("celery.worker", "kombu.transport.redis", "psycopg", "pytest", "uvicorn.protocols.http.h11_impl"),
    ]
)
# Starting a process polls all the others, and two threads that poll one at once may lose its exit code.
_POLLING = threading.Lock()
_WITH_WORKERS = ("demo", "serve", "worker")

# The `normcheck` of a shell script. It hands its streams to a fork, passes signals on, and ends as that does.
_STAND_IN = """#!{python} -IS
import json, os, signal, socket, sys
with socket.socket(socket.AF_UNIX) as channel, channel.makefile("rw", 1) as lines:
    channel.connect({address!r})
    print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]), file=lines, flush=True)
    pid = int(lines.readline())
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(pid, number))
    socket.send_fds(channel, [b"."], [0, 1, 2])
    sys.exit(int(lines.readline()))
"""


def can_fork(variables):
    """Whether a fork can take on these variables. Python reads some only as it starts."""
    changed = {name for name, _ in variables.items() ^ os.environ.items()}
    if all(Path(folder).is_relative_to(PLUGINS) for folder in _python_path(variables)):
        changed.discard("PYTHONPATH")
    elif _python_path(variables):
        return False
    return not any(name.startswith(("PYTHON", "LC_", "LANG")) for name in changed)


class Command:
    """A forked command, with as much of `subprocess.Popen` as the tests need.

    `streams` are the two files that its output is appended to, or a socket that brings its three descriptors.
    """

    def __init__(self, arguments, streams, cwd, variables):
        self.args = list(map(str, arguments))
        torch = ["torch:cpu"] if any(word.endswith(".pt2") for word in self.args) else []
        lent = FORK_SERVERS.lend(variables, *torch) if self.args[0] in ("run", "compare") else {}
        self._process = _FORKS.Process(target=_run, args=(self.args, streams, cwd, dict(variables), lent))
        with _POLLING:
            self._process.start()
        self.pid, self.sentinel = self._process.pid, self._process.sentinel

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    def wait(self, timeout=None):
        wait([self.sentinel], timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def forking_path():
    """A value for PATH, on which `python` is this one and `normcheck` is a fork."""
    with tempfile.TemporaryDirectory() as folder:
        address, program = str(Path(folder, "socket")), Path(folder, "normcheck")
        program.write_text(_STAND_IN.format(python=sys.executable, address=address))
        program.chmod(0o755)
        with ThreadingUnixStreamServer(address, _ForScript) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            try:
                yield os.pathsep.join([folder, str(Path(sys.executable).parent), os.environ["PATH"]])
            finally:
                server.shutdown()


class _ForScript(BaseRequestHandler):
    def handle(self):
        channel = self.request
        with channel.makefile() as lines:
            arguments, cwd, variables = json.loads(lines.readline())
        assert can_fork(variables)
        command = Command(arguments, channel, cwd, variables)
        try:
            channel.sendall(b"%d\n" % command.pid)
            while not wait([command.sentinel], 1):
                channel.send(b"")  # it raises once the stand-in has been killed
            channel.sendall(b"%d\n" % command.wait())
        finally:
            command.kill()


def _python_path(variables):
    return list(filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)))


def _run(arguments, streams, cwd, variables, lent):
    from normcheck.engine import local
    from normcheck.execute import devices
    from normcheck_cli import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    if isinstance(streams, socket.socket):
        with streams:
            descriptors = socket.recv_fds(streams, 1, 3)[1]
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        descriptors = [os.open(os.devnull, os.O_RDONLY), *(os.open(path, flags) for path in streams)]
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    folders = _python_path(variables)
    sys.path[:] = [*folders, *(folder for folder in sys.path if not Path(folder).is_relative_to(PLUGINS))]
    for folder in folders:
        if (start_up := Path(folder, "sitecustomize.py")).exists():
            runpy.run_path(start_up)
    devices._probe = remembered_probe
    LocalTransport.start = start_as_fork()
    local.ForkServers = lambda: BorrowedForkServers(lent)
    if arguments[0] in _WITH_WORKERS:
        _fork_engines()
    sys.argv = ["normcheck", *arguments]
    main.main()


def _fork_engines():
    """Make this worker's engines forks too. They come from a copy that is made now, before it has any thread."""
    from normcheck_workers import engine_process, engine_server

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        try:
            ours.close()
            os.dup2(theirs.detach(), 0)
            # Nothing ties an engine to this copy, since it must end with its worker by itself.
            fork_server.serve(lambda parent: None, engine_server.main)
        finally:
            os._exit(1)
    theirs.close()

    def start(command, **options):
        assert command[-1] == engine_server.__name__
        (status, its_status), (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe(), os.pipe()
        socket.send_fds(ours, [bytes(Path.cwd())], [its_status, its_input, its_output, sys.stderr.fileno()])
        for descriptor in (its_status, its_input, its_output):
            os.close(descriptor)
        news = os.fdopen(status, "rb", buffering=0)
        return _Engine(int(news.readline()), os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb"), news)

    engine_process.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})


class _Engine(Forked):
    def wait(self, timeout=600):
        return super().wait(timeout)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
