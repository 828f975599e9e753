"""The `worker` command, which runs the workers of one machine."""

import logging
import os
import threading
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from normcheck.client import OutageError
from normcheck.errors import InputError, ServiceError
from normcheck.execute.devices import probe_devices
from normcheck.schema.broker import IN_MEMORY, celery_settings
from normcheck.startup import importing
from normcheck_cli.logs import log_to_stderr
from normcheck_cli.policy import AllowUploadedCode, InstalledOps, native_code
from normcheck_cli.remote import connect
from normcheck_cli.terminal import check_writable
from normcheck_workers.offers import make_offers

if TYPE_CHECKING:
    from normcheck_workers.worker_group import WorkerGroup

logger = logging.getLogger("normcheck_workers")


def worker(
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Such as cpu, gpu, npu, cuda.1 or a board. Default: all devices."),
    ] = None,
    pool: Annotated[
        str | None,
        typer.Option(metavar="NAME", envvar="NORMCHECK_POOL", help="Also take runs with pool=NAME."),
    ] = None,
    host_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", envvar="NORMCHECK_WORKER_HOST", help="HOST in each worker's name, HOST/DEVICE."),
    ] = None,
    canary: Annotated[
        list[Path] | None,
        typer.Option(metavar="MODEL", help="With test_data_set_0/ beside it: the canary of the runtimes that read it."),
    ] = None,
    health_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="NORMCHECK_HEALTH_FILE", help="Touched every second, for a probe."),
    ] = None,
    custom_op: InstalledOps = None,
    allow_uploaded_code: AllowUploadedCode = False,
) -> None:
    """Take runs from the service at NORMCHECK_URL, woken through NORMCHECK_BROKER_URL."""
    with importing():
        from normcheck_workers.worker import BlobCache
        from normcheck_workers.worker_group import WorkerGroup

    broker_url = os.environ.get("NORMCHECK_BROKER_URL", IN_MEMORY)
    if broker_url == IN_MEMORY or not os.environ.get("NORMCHECK_URL"):
        raise InputError(
            "a worker needs NORMCHECK_URL and NORMCHECK_BROKER_URL, the service's Redis. "
            "A service with no broker brings its own workers."
        )
    celery_settings(broker_url)
    code = native_code(custom_op, allow_uploaded_code)
    check_writable(health_file)
    log_to_stderr()
    with connect(patience=0) as client:
        # The CPU is always probed, for references.
        found = probe_devices({"cpu", *(name.lower().partition(".")[0] for name in device)} if device else ())
        offers_for = partial(make_offers, code=code, only=device or (), pool=pool, host_name=host_name)
        workers = WorkerGroup(offers_for(found), client, BlobCache(client).lend, code, broker_url, canary or ())
        if health_file:
            # The process ends when any part of it does, so its being awake is its health.
            threading.Thread(target=_keep_touching, args=(health_file,), daemon=True).start()
        try:
            _start(workers)
            workers.await_boards(found, offers_for)
            while workers.is_whole():
                time.sleep(0.5)
            raise ServiceError("a worker stopped; its log is above.")
        except KeyboardInterrupt:
            logger.info("finishing the current runs; a second signal drops them")
            workers.stop(finish_runs=True)
        except InputError:
            workers.stop(finish_runs=True)
            raise
        finally:
            workers.stop(finish_runs=False)


def _start(workers: "WorkerGroup") -> None:
    # The service may simply start later than its workers.
    for attempt in Retrying(retry=retry_if_exception_type(OutageError), wait=wait_fixed(2), before_sleep=_log_outage):
        with attempt:
            if workers.is_whole():
                workers.start()


def _log_outage(state: RetryCallState) -> None:
    logger.warning("%s Trying again.", state.outcome and state.outcome.exception())


def _keep_touching(path: Path) -> None:
    while True:
        try:
            path.touch()
        except OSError as error:
            logger.error("cannot touch the health file: %s", error)
        time.sleep(1)
