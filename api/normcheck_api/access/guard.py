"""The one check that every request passes, before any route sees it or any of its body is read.

It asks where a request comes from as well as whose it is: a browser sends whatever any page tells it to, with its
cookies, to any address.
"""

import ipaddress
from collections.abc import Callable
from typing import Literal, TypeAlias
from urllib.parse import urlencode, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from normcheck.schema.service import Role
from normcheck_api.access.authenticator import ANYONE, Authenticator, Caller
from normcheck_api.store import tokens
from normcheck_api.store.database import Database, DatabaseDownError

COOKIE = "normcheck_token"
_READING = ("GET", "HEAD")
_MOST_REMEMBERED = 10_000
# Most clients read no answer until they have sent their whole body, or cannot.
_WORTH_CUTTING_OFF = 2**24

Need: TypeAlias = Role | Literal["nothing"]
# Words a refusal.
_Answer: TypeAlias = Callable[[Request, HTTPException], Response]

# The role that each route needs. One that is not listed needs `read` to get, and `admin` for anything else.
_LISTED: dict[Need, list[str]] = {
    "nothing": [
        "GET /healthz",
        "GET /readyz",
        "GET /openapi.json",
        "GET /sign-in",
        "POST /sign-in",
        "POST /sign-out",
        "GET /static/{path:path}",
    ],
    "submit": [
        "POST /jobs",
        "POST /jobs/{job_id}/cancel",
        "POST /ui/jobs/{job_id}/rerun",
        # A worker may get and put blobs too, but only for the runs that it holds.
        "PUT /blobs/{sha256}",
    ],
    # Only under an id that the same token registered.
    "worker": [
        "PUT /workers/{worker_id}",
        "DELETE /workers/{worker_id}",
        "POST /workers/{worker_id}/heartbeat",
        "POST /workers/{worker_id}/claim",
        "POST /workers/{worker_id}/finish",
        "POST /workers/{worker_id}/expectation",
        "POST /workers/{worker_id}/closer-look",
        "POST /workers/{worker_id}/canary",
    ],
    "admin": ["GET /tokens"],
}
_PATTERNS = [
    (method, compile_path(path)[0], need) for need, routes in _LISTED.items() for method, path in map(str.split, routes)
]
# The routes that keep projects apart. A token that is bound to projects is refused on every other.
_PER_PROJECT = [
    (method, compile_path(path)[0])
    for method, paths in {
        "GET": """
            /projects /jobs /jobs/{id} /jobs/{id}/junit.xml /jobs/{id}/summary.md /jobs/{id}/runs.csv /runs.csv
            /runs/{id}/reproducer.zip /series /series/{id} /series/{id}/points.csv /blobs/{sha256} /workers
            / /ui/jobs /ui/jobs/{id} /ui/runs/{id} /ui/runs/{id}/variants /ui/history /ui/compare /ui/fleet /ui/submit
        """,
        "POST": "/jobs /jobs/{id}/cancel /ui/jobs/{id}/rerun",
        "PUT": "/blobs/{sha256}",
    }.items()
    for path in paths.split()
]


def _keeps_projects_apart(method: str, path: str) -> bool:
    method = "GET" if method == "HEAD" else method
    return any(listed == method and pattern.match(path) for listed, pattern in _PER_PROJECT)


def need_of(method: str, path: str) -> Need:
    method = "GET" if method == "HEAD" else method
    for listed, pattern, need in _PATTERNS:
        if listed == method and pattern.match(path):
            return need
    return "read" if method == "GET" else "admin"


class Guard:
    """Middleware that finds out who is asking, and refuses what that caller may not do."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, database: Database, answer: _Answer) -> None:
        self._app, self._authenticator, self._database, self._answer = app, authenticator, database, answer
        # Confirmed owners by worker. That never changes, and every heartbeat asks.
        self._owners: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                request.state.caller = await self._admit(request)
            except HTTPException as refusal:
                answer = _refuse(request, refusal, self._answer)
            except DatabaseDownError:
                answer = self._answer(request, HTTPException(503, "the service's database does not answer."))
        await answer(scope, receive, send)

    async def _admit(self, request: Request) -> Caller | None:
        headers, method, path = request.headers, request.method, request.scope["path"]
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        secret = bearer or request.cookies.get(COOKIE)
        if not _is_local(headers) and not await run_in_threadpool(self._authenticator.needs_token):
            raise HTTPException(
                403,
                "until it has tokens, this service answers only to 127.0.0.1 or localhost, and no other site's pages.",
            )
        # No page can add a bearer token to a request for another site, but its post would carry the cookie.
        unproven = method not in _READING and not bearer and not _is_own_page(headers)
        if unproven and _names_a_page(headers):
            raise HTTPException(403, "this request comes from another site's page.")
        need = need_of(method, path)
        if need == "nothing":
            return None
        caller = self._authenticator.recent_caller(secret) or await run_in_threadpool(
            self._authenticator.caller, secret
        )
        if caller is None:
            cause = "this token is unknown or revoked" if secret else "this service needs a token"
            fix = "Set a valid one as NORMCHECK_TOKEN, or send it as 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, f"{cause}. {fix}", {"WWW-Authenticate": "Bearer"})
        if unproven and caller is not ANYONE:
            raise HTTPException(403, "a cookie is good only for the service's own pages. Send a bearer token.")
        if caller.role == "worker" and path.startswith("/blobs/") and method in (*_READING, "PUT"):
            await run_in_threadpool(self._check_blob, caller, method, path.removeprefix("/blobs/"))
        elif not caller.may(need):
            raise HTTPException(403, f"this needs the role {need}, and the token {caller.name!r} has {caller.role}.")
        elif caller.projects is not None and not _keeps_projects_apart(method, path):
            raise HTTPException(403, f"the token {caller.name!r} is bound to projects, and cannot use this address.")
        elif need == "worker" and caller.token_id:
            worker_id = path.split("/")[2]
            if self._owners.get(worker_id) != caller.token_id:
                await run_in_threadpool(self._check_worker, caller, method, worker_id)
        return caller

    def _check_worker(self, caller: Caller, method: str, worker_id: str) -> None:
        assert caller.token_id
        owner = tokens.owner_of(self._database, worker_id)
        if owner is None and method == "PUT":
            owner = tokens.take_worker(self._database, worker_id, caller.token_id)
        if len(self._owners) > _MOST_REMEMBERED:
            self._owners.clear()
        if owner:
            self._owners[worker_id] = owner
        if caller.may("admin"):
            return
        if owner is None:
            raise HTTPException(404, "this worker is not registered.")
        if owner != caller.token_id:
            raise HTTPException(403, "this worker was registered with another token.")

    def _check_blob(self, caller: Caller, method: str, sha256: str) -> None:
        assert caller.token_id
        held = tokens.held_blobs(self._database, caller.token_id)
        if not held or (method != "PUT" and sha256 not in held):
            raise HTTPException(403, "a worker may use only the blobs of a run that it holds.")


def _refuse(request: Request, refusal: HTTPException, answer_to: _Answer) -> Response:
    if refusal.status_code == 401 and request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        address = b"?".join(filter(None, (request.scope["raw_path"], request.scope["query_string"])))
        return RedirectResponse(f"/sign-in?{urlencode({'next': address})}", 303)
    answer = answer_to(request, refusal)
    if int(request.headers.get("content-length", 0)) > _WORTH_CUTTING_OFF:
        answer.headers["Connection"] = "close"
    return answer


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_local(headers: Headers) -> bool:
    """Tell whether a request is addressed to this machine's loopback, and comes from no other site.

    A foreign Host is a name that was pointed at this machine; a foreign Origin is another site's page.
    """
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname
    except ValueError:
        return False
    return is_loopback(host or "") and ("origin" not in headers or _is_own_page(headers))


def _names_a_page(headers: Headers) -> bool:
    """Tell whether a request names the page that sent it. Browsers do with every post, and other clients do not."""
    return "origin" in headers or "sec-fetch-site" in headers


def _is_own_page(headers: Headers) -> bool:
    # Browsers send this header only to HTTPS and loopback. It holds even where a proxy rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return headers.get("origin", "").lower() in (
        f"{scheme}://{headers.get('host', '').lower()}" for scheme in ("http", "https")
    )
