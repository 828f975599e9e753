"""The REST client of the command line and of the workers."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, RetryError, Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder, WrongContentError
from normcheck.errors import InputError, ServiceError
from normcheck.schema.fleet import (
    CanaryResult,
    Claim,
    Finish,
    Heartbeat,
    HeartbeatReply,
    LeaseReply,
    LookReply,
    LookRequest,
    MadeExpectation,
    Registration,
    Standing,
    WorkerList,
    WorkerOffer,
)
from normcheck.schema.results import Job
from normcheck.schema.service import Checkout
from normcheck.schema.spec import JobSpec

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT = httpx.Timeout(120, connect=5)
# The service answers an upload only once the file is in its store, which may be a distant bucket.
_SLOWEST_STORE_BYTES_A_SECOND = 5e6
_BACK_OFF = wait_exponential(multiplier=0.1, max=2)
_Model = TypeVar("_Model", bound=BaseModel)
_Result = TypeVar("_Result")


class OutageError(ServiceError):
    """The service could not be reached, or could not answer just now. Trying again may help."""

    retry_after: float = 0


class AccessError(ServiceError, InputError):
    """The token was refused. For a command that is bad usage; a worker meets it as it does any other refusal."""


class NotFoundError(ServiceError):
    pass


class Client:
    """A connection to the service.

    Every call is safe to repeat, and is repeated for `patience` seconds of an outage.
    """

    def __init__(self, url: str, token: str | None = None, patience: float = 0) -> None:
        token = token and token.strip()
        # Before httpx sees it, whose error would quote it.
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("NORMCHECK_TOKEN must be one line of plain ASCII.")
        try:
            parsed = httpx.URL(url)
            if parsed.scheme not in ("http", "https") or not parsed.host:
                raise httpx.InvalidURL("no scheme or host")
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            # A company proxy cannot reach this machine's own loopback.
            direct = dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]"))
            self._http = httpx.Client(base_url=url, headers=headers, timeout=_TIMEOUT, mounts=direct)
        except (httpx.InvalidURL, UnicodeError):
            raise InputError(f"NORMCHECK_URL must be like {DEFAULT_URL}.") from None
        self.url = str(parsed.copy_with(userinfo=b"")).rstrip("/")
        self.patience = patience
        # Told once of each reason for which a call waits.
        self.on_wait: Callable[[str], None] = lambda reason: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def has_blob(self, sha256: str) -> bool:
        try:
            self._send("HEAD", f"/blobs/{sha256}")
        except NotFoundError:
            return False
        return True

    def upload(self, sha256: str, path: Path) -> None:
        timeout = httpx.Timeout(120, connect=5, read=120 + path.stat().st_size / _SLOWEST_STORE_BYTES_A_SECOND)

        def attempt() -> None:
            with path.open("rb") as file, self._response("PUT", f"/blobs/{sha256}", content=file, timeout=timeout):
                pass

        self._retry(attempt)

    def download(self, sha256: str, into: BlobFolder) -> None:
        def attempt() -> None:
            with self._response("GET", f"/blobs/{sha256}") as response:
                into.add(response.iter_bytes(CHUNK_BYTES), sha256)

        try:
            Retrying(retry=retry_if_exception_type(WrongContentError), stop=stop_after_attempt(3))(self._retry, attempt)
        except RetryError:
            raise ServiceError(
                f"blob {sha256} came damaged three times from {self.url}. Check any proxy on the way."
            ) from None

    def save_reproducer(self, run_id: str, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")

        def attempt() -> None:
            with self._response("GET", f"/runs/{run_id}/reproducer.zip") as response, partial.open("wb") as file:
                file.writelines(response.iter_bytes(CHUNK_BYTES))

        try:
            self._retry(attempt)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def submit(self, spec: JobSpec, idempotency_key: str | None = None, checkout: Checkout | None = None) -> Job:
        # With a key, a request whose answer was lost can be sent again without making a second job.
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        body = spec.model_dump(mode="json", exclude_defaults=True)
        query = checkout.model_dump(exclude_defaults=True) if checkout else None
        return self._read(Job, self._send("POST", "/jobs", json=body, headers=headers, params=query))

    def job(self, job_id: str, wait: float = 0) -> Job:
        return self._read(Job, self._send("GET", f"/jobs/{job_id}", params={"wait": wait}))

    def cancel(self, job_id: str) -> Job:
        return self._read(Job, self._send("POST", f"/jobs/{job_id}/cancel"))

    def workers(self) -> WorkerList:
        return self._read(WorkerList, self._send("GET", "/workers"))

    def register(self, worker_id: str, offer: WorkerOffer) -> Registration:
        return self._read(Registration, self._send("PUT", f"/workers/{worker_id}", json=offer.model_dump(mode="json")))

    def leave(self, worker_id: str) -> None:
        self._send("DELETE", f"/workers/{worker_id}", timeout=10)

    def heartbeat(self, worker_id: str, beat: Heartbeat) -> HeartbeatReply:
        response = self._send("POST", f"/workers/{worker_id}/heartbeat", json=beat.model_dump(), timeout=10)
        return self._read(HeartbeatReply, response)

    def finish_expectation(self, worker_id: str, made: MadeExpectation) -> bool:
        answer = self._send("POST", f"/workers/{worker_id}/expectation", json=made.model_dump(mode="json"))
        return self._read(LeaseReply, answer).held

    def ask_closer_look(self, worker_id: str, request: LookRequest) -> LookReply:
        answer = self._send("POST", f"/workers/{worker_id}/closer-look", json=request.model_dump(mode="json"))
        return self._read(LookReply, answer)

    def report_canary(self, worker_id: str, result: CanaryResult) -> Standing:
        return self._read(Standing, self._send("POST", f"/workers/{worker_id}/canary", json=result.model_dump()))

    def claim(self, worker_id: str) -> Claim | None:
        response = self._send("POST", f"/workers/{worker_id}/claim", timeout=10)
        return None if response.status_code == 204 else self._read(Claim, response)

    def finish(self, worker_id: str, finish: Finish) -> bool:
        """Report a run's result.

        Gives False if the lease was no longer the worker's, so that the result was dropped.
        """
        response = self._send("POST", f"/workers/{worker_id}/finish", json=finish.model_dump(mode="json"))
        return self._read(LeaseReply, response).held

    def ask(self, kind: type[_Model], method: str, path: str, **arguments: Any) -> _Model:
        """Call any other route that answers with a document. `arguments` are httpx's."""
        return self._read(kind, self._send(method, path, **arguments))

    def _send(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        def attempt() -> httpx.Response:
            with self._response(method, path, **arguments) as response:
                response.read()
                return response

        return self._retry(attempt)

    @contextmanager
    def _response(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise OutageError(
                f"cannot reach the service at {self.url} ({str(error) or type(error).__name__}). "
                "Check NORMCHECK_URL, or start one with `normcheck serve`."
            ) from None

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = response.reason_phrase
            if response.status_code == 413:
                detail = f"a proxy in front of {self.url} refuses a request of this size (413). Raise its limit."
        status = response.status_code
        if status in (400, 409, 413, 415, 422):
            return InputError(detail)
        message = f"the service at {self.url} answered {status}: {detail}"
        if status in (401, 403):
            hint = "" if "NORMCHECK_TOKEN" in detail else " Check NORMCHECK_TOKEN."
            return AccessError(f"{message.rstrip('.')}.{hint}")
        if status in (408, 429, 502, 503, 504):
            outage = OutageError(message)
            outage.retry_after = _seconds_until(response.headers.get("Retry-After", "0"))
            return outage
        return NotFoundError(message) if status in (404, 410) else ServiceError(message)

    def _retry(self, attempt: Callable[[], _Result]) -> _Result:
        """Call `attempt`, and again through an outage. Patience counts from the first failure, not from the call."""
        give_up_at = cache(lambda: time.monotonic() + self.patience)
        told: set[str] = set()

        def tell(state: RetryCallState) -> None:
            if state.upcoming_sleep >= 1 and (reason := str(_outage(state))) not in told:
                told.add(reason)
                self.on_wait(f"{reason} Trying again for up to {give_up_at() - time.monotonic():.0f} s.")

        return Retrying(
            retry=retry_if_exception_type(OutageError),
            wait=lambda state: max(_BACK_OFF(state), _outage(state).retry_after),
            stop=lambda state: time.monotonic() + state.upcoming_sleep > give_up_at(),
            before_sleep=tell,
            reraise=True,
        )(attempt)

    def _read(self, kind: type[_Model], response: httpx.Response) -> _Model:
        try:
            return kind.model_validate_json(response.content, extra="ignore")
        except ValidationError:
            raise ServiceError(f"{self.url} does not answer like this version of normcheck.") from None


def _outage(state: RetryCallState) -> OutageError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, OutageError)
    return error


def _seconds_until(retry_after: str) -> float:
    """Read a Retry-After header, which holds seconds or a date."""
    try:
        if retry_after.isdigit():
            return float(retry_after)
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0
