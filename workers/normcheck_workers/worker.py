"""One device's dealings with the service: register, claim, keep the lease, fetch the files, run, report."""

import logging
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, retry_if_not_exception_type, wait_fixed

from normcheck.cache import Cache, trim_cache
from normcheck.cache.blobs import BlobFolder, Lend, sha256_of
from normcheck.client import Client, NotFoundError, OutageError
from normcheck.errors import InputError, ServiceError
from normcheck.schema.fleet import CanaryResult, Claim, Finish, Heartbeat, LabFault, Lease, MadeExpectation, Standing
from normcheck.schema.results import RunResult
from normcheck.schema.spec import File, JobSpec, Locate
from normcheck_workers.canary import Canary
from normcheck_workers.closer_looks import ask_maker
from normcheck_workers.engine_process import EngineProcess

if TYPE_CHECKING:  # the engine runs in its own process
    from normcheck_workers.device_engine import DeviceEngine

logger = logging.getLogger(__name__)
_Log: TypeAlias = "logging.LoggerAdapter[logging.Logger]"
_Result = TypeVar("_Result")
_RETRY_SECONDS, _LOOK_SECONDS = 1, 0.25
# The service counts on an online worker, so one that the broker cannot wake must still ask now and then.
_UNWOKEN_SECONDS = 30
# A machine that cannot write its files can give a run any of these.
_BROKEN_OFF = ("error", "crash", "timeout", "unsupported", "unavailable")


@dataclass(frozen=True)
class _Work:
    """The run that a worker holds now."""

    lease: Lease
    cancel: threading.Event = field(default_factory=threading.Event)


class BlobCache:
    """A machine's copies of the service's blobs."""

    def __init__(self, client: Client) -> None:
        self._client, self._cache = client, Cache()
        trim_cache()  # the bound may have been lowered

    def lend(self, spec: JobSpec) -> AbstractContextManager[Locate]:
        return self._cache.lend(spec.files(), self._fetch)

    def _fetch(self, file: File) -> None:
        try:
            self._client.download(file.sha256, self._cache)
        except NotFoundError:
            raise ServiceError(
                f"the service's copy of {file.filename} was lost or damaged. Submit the job again, to upload it anew."
            ) from None


class DeviceWorker:
    """The worker of one device.

    One thread does the runs and the canaries, one after another. Another sends the heartbeats.
    """

    def __init__(self, engine: "DeviceEngine | EngineProcess", canary: Canary, client: Client, lend: Lend) -> None:
        self.offer = engine.offer
        # Why the service will not have this worker. Asking again would not help.
        self.refusal: InputError | None = None
        self._engine, self._canary, self._client, self._lend = engine, canary, client, lend
        self._id = uuid.uuid4().hex
        self._log = logging.LoggerAdapter(logger, {"worker": self.offer.name})
        self._work: _Work | None = None
        self._dropped: Lease | None = None
        self._threads: list[threading.Thread] = []
        # `_woken` is set while a run may be waiting for this worker, and `_free` once a claim has found none.
        self._woken, self._free, self._stopping, self._abandoning, self._gone = (threading.Event() for _ in range(5))

    def start(self) -> str:
        """Register, start working, and give the name of the queue to listen on."""
        registration = self._client.register(self._id, self.offer)
        self._standing: Standing = registration
        self._canary_seconds, self._heartbeat_seconds = registration.canary_seconds, registration.heartbeat_seconds
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._serve, self._send_heartbeats)]
        for thread in self._threads:
            thread.start()
        return registration.queue

    def wake(self) -> None:
        """Claim runs, as the Celery task.

        It lasts until no run suits this worker, so that further tasks go to other workers.
        """
        self._free.clear()
        self._woken.set()
        self._free.wait()

    def is_working(self) -> bool:
        return bool(self._threads) and all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        """Take no run after the current one."""
        self._stopping.set()

    def abandon(self) -> None:
        """Kill the current run and report nothing, so that it is queued again."""
        self._stopping.set()
        self._abandoning.set()
        if work := self._work:
            work.cancel.set()

    def leave(self) -> None:
        """Wait for the current run, then sign off."""
        self.stop()
        if self._threads and not self._gone.is_set():
            self._threads[0].join()
            self._gone.set()
            with suppress(ServiceError, InputError):
                self._client.leave(self._id)

    def _serve(self) -> None:
        asked_at = time.monotonic()
        while not self._stopping.is_set():
            if time.monotonic() - asked_at > _UNWOKEN_SECONDS:
                self._woken.set()
            targets = self._canary.due(self._standing, self._canary_seconds, work_waits=self._woken.is_set())
            if targets is not None:
                self._check_device(targets, self._stopping, self._log)
            if not self._standing.takes_runs:
                self._stopping.wait(_LOOK_SECONDS)
            elif not self._woken.is_set():
                self._woken.wait(_LOOK_SECONDS)
            elif not self._stopping.is_set():
                self._claim()
                asked_at = time.monotonic()

    def _claim(self) -> None:
        self._woken.clear()
        try:
            claim = self._client.claim(self._id)
        except (ServiceError, InputError):
            # The heartbeat meets the same trouble, and deals with it.
            claim = None
            self._woken.set()
            self._stopping.wait(_RETRY_SECONDS)
        if claim:
            self._woken.set()
            self._attempt(claim)
        elif not self._woken.is_set():
            self._free.set()

    def _attempt(self, claim: Claim) -> None:
        work = _Work(Lease(run_id=claim.run_id, attempt=claim.attempt))
        # The service offers a run that it could not take back until the lease ends.
        if work.lease == self._dropped:
            self._stopping.wait(_RETRY_SECONDS)
            return
        about = {"run_id": claim.run_id, "job_id": claim.job_id, "target": claim.target, "attempt": claim.attempt}
        about = ({"job_id": claim.job_id} if claim.makes_expectation else about) | {"worker": self.offer.name}
        log = logging.LoggerAdapter(logger, about)
        making = "taking a closer look at" if claim.closer_look else "making the expectation for"
        log.info("%s %s", making if claim.makes_expectation else "running", claim.spec.model_name)
        self._work = work
        try:
            if self._abandoning.is_set():
                return
            if claim.makes_expectation:
                self._make_expectation(claim, work, log)
            elif outcome := self._run_and_report(claim, work, log):
                logger.info("finished", extra=about | {"outcome": outcome})
            else:
                log.info("dropped, as it is no longer this worker's")
        except (ServiceError, InputError, OSError) as error:
            self._dropped = work.lease
            log.error("dropped, as it could not be reported: %s", error)
        finally:
            self._work = None

    def _make_expectation(self, claim: Claim, work: _Work, log: _Log) -> None:
        """Make a job's expectation and store it. Whatever goes wrong, the job's runs are let go ahead."""
        sha256 = None
        try:
            with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
                file = Path(scratch, "expectation.zip")
                make = partial(self._engine.make_expectation, claim.spec, self._lend, claim.reference, work.cancel)
                _despite_outages(partial(make, file, claim.closer_look), work.cancel, log)
                if file.exists():
                    _despite_outages(partial(self._client.upload, found := sha256_of(file), file), work.cancel, log)
                    sha256 = found
        except (ServiceError, InputError, OSError) as error:
            log.warning("the expectation could not be stored: %s", error)
        if sha256 is None:
            self._check_machine(log)
        made = MadeExpectation(lease=work.lease, sha256=sha256)
        _despite_outages(partial(self._client.finish_expectation, self._id, made), work.cancel, log)

    def _fetch_expectation(self, claim: Claim, folder: Path, work: _Work, log: _Log) -> Path | None:
        if not (sha256 := claim.expectation_sha256):
            return None
        try:
            _despite_outages(partial(self._client.download, sha256, blobs := BlobFolder(folder)), work.cancel, log)
        except (ServiceError, InputError, OSError) as error:
            log.warning("the job's expectation cannot be had, so its reference runs here: %s", error)
            return None
        return blobs.path(sha256)

    def _run_and_report(self, claim: Claim, work: _Work, log: _Log) -> str | None:
        """Do a run and report its result. Gives the outcome, if the service took it."""
        lab_failed = threading.Event()

        def conclude(result: RunResult) -> str | None:
            # Before the report, so that a result from a broken device is never seen without its flag.
            result, fault = self._find_fault(claim, result, log, lab_failed=lab_failed.is_set())
            if fault:
                log.warning("the lab may have failed this run: %s", result.message)
            return _despite_outages(lambda: self._report(work.lease, result, fault), work.cancel, log)

        try:
            with tempfile.TemporaryDirectory(prefix="normcheck-", ignore_cleanup_errors=True) as scratch:
                run = partial(self._engine.run, claim.spec, self._lend, claim.target, work.cancel, claim.reference)
                expectation = self._fetch_expectation(claim, Path(scratch, "blobs"), work, log)
                ask = partial(ask_maker, self._client, self._id, work.lease, work.cancel, Path(scratch, "blobs"))
                # A CPU's worker takes its closer looks as cheaply as another would.
                run = partial(run, Path(scratch), expectation, lab_failed.set, None if self.offer.is_hosts_cpu else ask)
                result = _despite_outages(run, work.cancel, log)
                return conclude(result) if result else None
        except (ServiceError, InputError, OSError) as error:
            if isinstance(error, OSError):
                lab_failed.set()
            return conclude(
                RunResult(outcome="error", message=f"{self.offer.name} could not deliver a result: {error}")
            )

    def _find_fault(
        self, claim: Claim, result: RunResult, log: _Log, *, lab_failed: bool
    ) -> tuple[RunResult, LabFault | None]:
        """Check the machine and the device as far as a result casts doubt on them, and say if the lab is to blame."""
        targets = self._canary.after_run(claim.target, result.outcome)
        if result.outcome in _BROKEN_OFF and (trouble := self._check_machine(log)):
            message = f"{trouble} The run on {self.offer.name} ended with: {result.message}"
            return RunResult(outcome="error", message=message, log=result.log), "proven"
        canary = None if targets is None else self._check_device(targets, self._abandoning, log)
        is_suspected = (lab_failed and result.outcome in ("error", "unavailable")) or (
            canary and canary.passed is False
        )
        return result, "suspected" if is_suspected else None

    def _check_machine(self, log: _Log) -> str | None:
        """Say what is wrong with the machine. If that was so the last time too, the worker leaves service."""
        trouble = self._canary.checkup.find_trouble()
        if self._canary.checkup.keeps_failing:
            self._check_device([], self._abandoning, log)
        return trouble

    def _report(self, lease: Lease, result: RunResult, fault: LabFault | None) -> str | None:
        sha256 = None
        if result.diagnosis and (folder := result.diagnosis.reproducer):
            try:
                archive = Path(shutil.make_archive(folder, "zip", folder))
                self._client.upload(sha256 := sha256_of(archive), archive)
            except (InputError, OSError) as error:  # too large, or no room: the verdict matters more
                sha256, lost = None, f"The reproducer could not be stored: {error}"
                result = result.model_copy(update={"warnings": [*result.warnings, lost]})
            assert result.diagnosis
            # A path on this machine means nothing to anyone else.
            changes = {"reproducer": None} if sha256 else {"reproducer": None, "command": None}
            result = result.model_copy(update={"diagnosis": result.diagnosis.model_copy(update=changes)})
        finish = Finish(lease=lease, result=result, reproducer_sha256=sha256, lab_fault=fault)
        return result.outcome if self._client.finish(self._id, finish) else None

    def _check_device(self, targets: list[str], cancel: threading.Event, log: _Log) -> CanaryResult:
        result = self._canary.check(targets, cancel)
        if cancel.is_set() and result.passed is None:
            return result
        log.log(logging.INFO if result.passed else logging.ERROR, "canary: %s", result.message)
        # No run is claimed until the service knows, or a broken device would carry on.
        try:
            with suppress(CancelledError):
                self._set_standing(_retrying(ServiceError, cancel)(self._client.report_canary, self._id, result))
        except InputError as error:
            self.refusal = error
            self.stop()
        return result

    def _send_heartbeats(self) -> None:
        trouble = False
        while not self._gone.wait(self._heartbeat_seconds):
            try:
                self._heartbeat()
            except InputError as error:
                self.refusal = error
            except ServiceError as error:
                if not trouble:
                    self._log.warning("%s", error)
                trouble = True
            else:
                if trouble:
                    self._log.info("the service answers again")
                trouble = False

    def _heartbeat(self) -> None:
        work = self._work
        beat = Heartbeat(lease=work.lease if work else None, stopping=self._stopping.is_set())
        try:
            reply = self._client.heartbeat(self._id, beat)
        except NotFoundError:  # forgotten while it was away
            if not self._gone.is_set():
                self._set_standing(self._client.register(self._id, self.offer))
            return
        self._canary_seconds = reply.canary_seconds
        self._set_standing(reply)
        if work and not reply.held:
            work.cancel.set()

    def _set_standing(self, standing: Standing) -> None:
        if standing.takes_runs != self._standing.takes_runs:
            pause = "quarantined" if standing.quarantined else "drained"
            self._log.info("taking runs again" if standing.takes_runs else f"{pause}, so it takes no more runs")
        self._standing = standing


def _despite_outages(attempt: Callable[[], _Result], cancel: threading.Event, log: _Log) -> _Result | None:
    """Repeat a call through an outage of any length, so that no finished work is lost. Gives None if cancelled."""

    def warn_once(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            log.warning("%s", state.outcome.exception())

    with suppress(CancelledError):
        if not cancel.is_set():
            return _retrying(OutageError, cancel).copy(before_sleep=warn_once)(attempt)
    return None


def _retrying(on: type[ServiceError], cancel: threading.Event) -> Retrying:
    """Make a caller that tries again after each such error, and raises `CancelledError` once `cancel` is set."""

    def sleep(seconds: float) -> None:
        if cancel.wait(seconds):
            raise CancelledError

    # A refused token is a `ServiceError` too, but asking again would not help.
    retry = retry_if_exception_type(on) & retry_if_not_exception_type(InputError)
    return Retrying(sleep, retry=retry, wait=wait_fixed(_RETRY_SECONDS))
