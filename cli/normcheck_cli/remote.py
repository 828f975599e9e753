"""A job's way to the service and back."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from normcheck.cache import Cache
from normcheck.cache.blobs import BlobWriter
from normcheck.client import DEFAULT_URL, AccessError, Client
from normcheck.errors import InputError, ServiceError
from normcheck.plan.request import JobRequest
from normcheck.schema.results import Job, Run
from normcheck.schema.spec import File
from normcheck_cli.terminal import note

# A wrong address should fail quickly. Once the service has answered, its restart is worth waiting for.
_FIRST_PATIENCE_SECONDS, _PATIENCE_SECONDS = 2, 120


def connect(patience: float = _FIRST_PATIENCE_SECONDS, *, admin: bool = False) -> Client:
    # Beside the service, its own setting is at hand.
    token = os.environ.get("NORMCHECK_TOKEN") or (os.environ.get("NORMCHECK_ADMIN_TOKEN") if admin else None)
    return Client(os.environ.get("NORMCHECK_URL") or DEFAULT_URL, token, patience)


def send_and_wait(
    client: Client, jobs: Sequence[JobRequest], report: Callable[[str], None], idempotency_key: str | None = None
) -> list[Job]:
    """Submit jobs and wait for them to end.

    An interruption or a refusal cancels those that were sent, so that an aborted CI step frees the lab.
    """
    if idempotency_key and not (idempotency_key.isascii() and idempotency_key.isprintable()):
        raise InputError("--idempotency-key must be printable ASCII.")
    sent: list[Job] = []
    try:
        for number, job in enumerate(jobs):
            key = idempotency_key and idempotency_key.strip() + (f"/{number}" if number else "")
            sent.append(_submit(client, job, key, report))
            note(f"job {client.url}/ui/jobs/{sent[-1].id}")
        if any(job.dirty for job in sent):
            note("This is no baseline: the checkout has changes, or git neither tracks nor ignores the model.")
        return [_wait(client, job, report) for job in sent]
    except (KeyboardInterrupt, InputError):
        client.patience = 0
        with suppress(ServiceError):
            # With a key, a retry will ask for these same jobs.
            for posted in () if idempotency_key else sent:
                client.cancel(posted.id)
        raise


def save_reproducers(client: Client, jobs: Sequence[Job], folder: Path) -> None:
    for run in (run for job in jobs for run in job.runs if run.diagnosis and run.diagnosis.reproducer):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (re.sub("[^A-Za-z0-9]+", "-", f"{run.target} {run.id[:10]}") + ".zip")
        try:
            client.save_reproducer(run.id, path)
            note(f"saved {path}")
        except (ServiceError, OSError) as error:  # the verdict stands without it
            note(f"cannot save {path}: {error}")


def _submit(client: Client, job: JobRequest, key: str | None, report: Callable[[str], None]) -> Job:
    _upload(client, job, report)
    try:
        return client.submit(job.spec, key, job.checkout)
    except InputError:
        # The service may have found a file damaged, or removed it during a very long upload of the others.
        if not _upload(client, job, report):
            raise
        return client.submit(job.spec, key, job.checkout)


def _upload(client: Client, job: JobRequest, report: Callable[[str], None]) -> bool:
    """Upload the job's files that the service lacks, and tell whether there were any."""
    lacked = False
    for file in {file.sha256: file for file in job.spec.files()}.values():
        known = client.has_blob(file.sha256)
        client.patience, client.on_wait = _PATIENCE_SECONDS, note
        if not known:
            report(f"uploading {file.filename}")
            lacked = True
            try:
                with _content(job, file) as path:
                    client.upload(file.sha256, path)
            except InputError as error:
                raise InputError(f"cannot upload {file.filename}: {error}") from None
    return lacked


@contextmanager
def _content(job: JobRequest, file: File) -> Iterator[Path]:
    """Give the path of what is to be uploaded. For a data set of several files that is a zip, made for the moment."""
    if file.sha256 not in job.bundles:
        yield job.locate(file)
        return
    with BlobWriter(Cache()) as writer:
        try:
            job.bundles[file.sha256].write(writer.write)
            path = writer.so_far()
        except OSError as error:
            raise InputError(f"its zip cannot be written: {error.strerror}. Check NORMCHECK_CACHE_DIR.") from None
        if writer.sha256() != file.sha256:
            raise InputError("its files have changed since they were read. Submit the job again.")
        yield path


def _standing(run: Run) -> str:
    return f"at place {run.queue_place:,} in the queue" if run.queue_place else run.outcome or run.state


def _wait(client: Client, job: Job, report: Callable[[str], None]) -> Job:
    said = set()
    while not job.ended:
        for run in job.runs:
            if run.state == "queued" and run.message and (run.id, run.message) not in said:
                said.add((run.id, run.message))
                note(f"{run.target}: {run.message}")
            # The first place is noted for a CI log. Later ones show in the line of progress.
            if run.queue_place and (run.id, "") not in said:
                said.add((run.id, ""))
                note(f"{run.target}: {_standing(run)}")
        report(", ".join(f"{run.target} {_standing(run)}" for run in job.runs))
        try:
            job = client.job(job.id, wait=2)
        except AccessError as error:  # there is a job, so this is no longer bad usage
            raise ServiceError(str(error)) from None
    return job
