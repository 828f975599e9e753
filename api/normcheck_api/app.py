"""The FastAPI application."""

import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import normcheck
from normcheck.cache.blobs import is_disk_full
from normcheck.client import OutageError
from normcheck.errors import InputError, explain
from normcheck.schema.spec import JobSpec
from normcheck_api.access.body import BoundedBody
from normcheck_api.access.guard import Guard, need_of
from normcheck_api.dashboard import pages
from normcheck_api.dashboard.rendering import problem_page, wants_page
from normcheck_api.pruning import prune_until
from normcheck_api.reconciler import reconcile_until
from normcheck_api.routes import admin, blobs, history, jobs, monitoring, problems, projects, reports, workers
from normcheck_api.routes.long_poll import LongPolls
from normcheck_api.service import Service
from normcheck_api.store.database import DatabaseFullError

logger = logging.getLogger(__name__)
_BACKGROUND = (reconcile_until, prune_until)
_STOP_SECONDS = 10


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Make the OpenAPI document.

        `POST /jobs` reads its own body, so FastAPI does not know that it uses JobSpec's schema.
        """
        document = super().openapi()
        schema = JobSpec.model_json_schema(ref_template="#/components/schemas/{model}")
        for name, part in {**schema.pop("$defs"), "JobSpec": schema}.items():
            document["components"]["schemas"].setdefault(name, part)
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                need = need_of(method.upper(), path)
                operation["security"] = [] if need == "nothing" else [{"token": [need]}]
        return document


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threads = [threading.Thread(target=loop, args=(service, stop), daemon=True) for loop in _BACKGROUND]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join(_STOP_SECONDS)

    app = _Api(
        title="normcheck",
        version=normcheck.__version__,
        summary="Does this model give the right answer on that device, and how fast?",
        lifespan=lifespan,
        # Both would load from another host, which a lab may not reach.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        responses=problems(
            {
                401: "The token is missing, unknown or revoked.",
                403: "The token may not do this, or the request comes from another site's page.",
                413: "The body is over the service's limit.",
                422: "Bad input. Nothing was stored.",
                503: "The database, the broker or the blob store is not usable just now.",
                507: "The service's disk is full.",
            }
        ),
    )
    app.state.service = service
    app.state.long_polls = LongPolls(service.database)
    app.add_middleware(BoundedBody, settings=service.settings)
    app.add_middleware(Guard, authenticator=service.authenticator, database=service.database, answer=_refusal)
    for status in (404, 405):
        app.add_exception_handler(status, _not_found)
    for kind in (InputError, RequestValidationError, OutageError, ClientDisconnect, OSError):
        app.add_exception_handler(kind, _problem)
    for routes in (jobs, reports, history, projects, blobs, workers, admin, monitoring):
        app.include_router(routes.router)
    pages.install(app)
    return app


def _refusal(request: Request, refusal: HTTPException) -> Response:
    """Answer a person with a page, and a program with JSON. A page's script needs the bare 401, to go and sign in."""
    if wants_page(request) and refusal.status_code != 401:
        return problem_page(request, refusal.status_code, refusal.detail)
    return JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)


async def _not_found(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if wants_page(request) and request.url.path.rstrip("/") == "/ui":
        return RedirectResponse("/", 303)
    if wants_page(request) and (error.status_code == 405 or "route" not in request.scope):
        error = HTTPException(404, "there is no page at this address.")
    return _refusal(request, error)


async def _problem(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        status, detail = 422, explain(error.errors())
    elif isinstance(error, InputError | ClientDisconnect):
        status, detail = 422, str(error)
    else:
        logger.error("%s %s: %s", request.method, request.url.path, error)
        if is_disk_full(error):
            status, detail = 507, "the service's disk is full. Its operator can make room with `normcheck prune`."
        else:
            full = isinstance(error, DatabaseFullError)
            status, detail = 503, str(error) if full else "the service's storage does not answer."
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
