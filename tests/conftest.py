import gc
import os
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

import pytest

from support.settings import forget_settings

# Before any test imports a runtime or starts a process.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
# Or every process that imports numpy has threads that spin for a while.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Or each of the many processes that the tests start compiles normcheck anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell makes its background jobs ignore Ctrl-C, and their children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "plugins")
# Read once, since some tests set it.
_IN_CI = bool(os.environ.get("CI"))
forget_settings()

_SLOW_FOLDERS = ("api", "cli", "compatibility", "conformance", "dashboard", "deploy", "docs", "service", "workers")
pytest_plugins = ["support.servers", "support.postgres", "support.s3", "support.web", "support.boards"]


def pytest_configure(config):
    gc.disable()  # until the tests are collected, and have imported their libraries
    scratch = Path(tempfile.mkdtemp(prefix="normcheck-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    (scratch / "pids").mkdir()
    # Parallel test processes inherit the first one's.
    os.environ.setdefault("NORMCHECK_TEST_COMMON_DIR", str(scratch))
    os.environ.update(NORMCHECK_CACHE_DIR=str(scratch / "cache"), FAULTY_PID_DIR=str(scratch / "pids"))
    # ONNX's cases take long to write, so all processes use the same ones.
    (cases := Path(os.environ["NORMCHECK_TEST_COMMON_DIR"], "conformance")).mkdir(exist_ok=True)
    (scratch / "cache").mkdir()
    (scratch / "cache/conformance").symlink_to(cases)


def pytest_collection_modifyitems(items):
    """The folders with the longest files go first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in _SLOW_FOLDERS)
    gc.freeze()  # or each full collection walks every library that was imported
    gc.set_threshold(20_000)
    gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI, a skipped test is a check that did not happen."""
    report = yield
    if report.skipped and _IN_CI and not item.get_closest_marker("may_skip_in_ci"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """So is a whole file that is skipped, as for want of torch."""
    report = yield
    if report.skipped and _IN_CI:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def forks():
    """All jobs share their fork servers, as a worker's do. Timed children are forks too, since no test is timed."""
    from normcheck.sandbox import launch
    from normcheck.sandbox.local import LocalTransport
    from support.devices import FORK_SERVERS, start_as_fork

    inherited = launch.without_secrets
    with FORK_SERVERS, pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalTransport, "start", start_as_fork(FORK_SERVERS))
        patch.setattr(launch, "without_secrets", lambda found: inherited(found) | {"PYTEST_CURRENT_TEST": ""})
        yield FORK_SERVERS


@pytest.fixture(autouse=True)
def _own_processes(request, monkeypatch):
    from normcheck.sandbox.local import LocalTransport
    from support.devices import START_AS_USUAL

    if request.node.get_closest_marker("own_processes"):
        monkeypatch.setattr(LocalTransport, "start", START_AS_USUAL)


@pytest.fixture(scope="module")
def _kept():
    from normcheck.sandbox.supervision import ReusedChildren

    with ReusedChildren() as children:
        yield children


@pytest.fixture
def kept_children(_kept, monkeypatch):
    """The tests of a file that ask for this share their children, as the cases of `conformance` do.

    That is for runtimes that cannot be forked and take seconds to start, such as a browser.
    """
    from normcheck.engine import local

    monkeypatch.setattr(local, "Supervision", partial(local.Supervision, reuse=_kept))


@pytest.fixture(scope="session")
def script_path():
    """The PATH for a shell script that calls `normcheck` and `python`."""
    from support.forked import forking_path

    with forking_path() as path:
        yield path


@pytest.fixture
def supervision(forks):
    from normcheck.sandbox.local import LocalTransport
    from normcheck.sandbox.supervision import Supervision

    return Supervision(LocalTransport(forks))


@pytest.fixture
def pid_dir():
    """Where a faulty runtime that hangs or waits writes its process id."""
    folder = Path(os.environ["FAULTY_PID_DIR"])
    for path in folder.iterdir():
        path.unlink()
    return folder


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("NORMCHECK_TEST_DATA")
    if not folder:
        pytest.skip("NORMCHECK_TEST_DATA does not point at the public test files")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
