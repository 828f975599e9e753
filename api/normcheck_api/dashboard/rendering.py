"""From a template to a response: the security policy, conditional requests, and errors as pages."""

import gzip
import hashlib
import logging
import shlex
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

import normcheck
from normcheck.errors import InputError, explain
from normcheck.reports import metrics
from normcheck_api.dashboard import accuracy_charts, assets, charts, generation_charts, wording
from normcheck_api.service import Service
from normcheck_api.store import overview
from normcheck_api.store.commits import NO_BRANCH
from normcheck_api.store.database import DatabaseDownError

logger = logging.getLogger(__name__)
# The hash is that of nothing: Plotly adds an empty style element, and fills it through the CSS object model. The
# pictures of flipped samples are data: URLs.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Vary": "Accept-Encoding",
}


def link(path: str, **query: object) -> str:
    given = urlencode({key: value for key, value in query.items() if value}, doseq=True)
    return f"{path}?{given}" if given else path


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    asset=assets.url,
    assets_version=assets.version,
    plotly_style_ids=assets.plotly_style_ids,
    charts=charts,
    generation_charts=generation_charts,
    accuracy_charts=accuracy_charts,
    said=metrics,
    link=link,
    NO_BRANCH=NO_BRANCH,
    version=normcheck.__version__,
    MEANINGS=wording.MEANINGS,
)
_templates.filters.update(wording.FILTERS, shell_word=shlex.quote)


def render(request: Request, template: str, *, status: int = 200, tag: str | None = None, **values: object) -> Response:
    """Make a page's response from its template.

    Without a `tag` from `unless_unchanged`, the page's own text tells whether it has changed.
    """
    caller, switch = getattr(request.state, "caller", None), getattr(request.state, "switch", None)
    # A page's link to another page keeps the project.
    shared = {"switch": switch, "page_link": partial(link, project=switch and switch.in_links)}
    shared["filters"] = getattr(request.state, "filters", None)
    text = _templates.get_template(template).render(values | shared, request=request, viewer=caller)
    body = text.encode(errors="replace")
    headers = _HEADERS | {"ETag": tag or _tag(body)}
    if status == 200 and request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    if assets.takes_gzip(request):
        body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
    return Response(body, status, headers, "text/html")


def unless_unchanged(request: Request, service: Service) -> str:
    """Answer 304 before any work is done if no run has changed, or else give the page's tag.

    It is for pages that show only runs.
    """
    caller = getattr(request.state, "caller", None)
    tag = _tag(f"{normcheck.__version__} {caller} {overview.activity(service.database)}".encode())
    if request.headers.get("if-none-match") == tag:
        raise HTTPException(304, headers=_HEADERS | {"ETag": tag})
    return tag


def _tag(content: bytes) -> str:
    return f'W/"{hashlib.sha256(content).hexdigest()[:24]}"'


def wants_page(request: Request) -> bool:
    """Tell whether a request that no page takes was meant for one."""
    is_browsing = "text/html" in request.headers.get("accept", "") or request.url.path.startswith("/ui")
    return request.method == "GET" and is_browsing


def problem_page(request: Request, status: int, detail: str) -> Response:
    return render(request, "problem.html", status=status, code=status, detail=detail)


class PageRoute(APIRoute):
    """A route of the dashboard, whose errors are pages too."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except HTTPException as error:
                if error.status_code == 304:
                    raise
                status, detail = error.status_code, error.detail
            except RequestValidationError as error:
                status, detail = 422, explain(error.errors())
            except InputError as error:
                status, detail = 422, str(error)
            except DatabaseDownError as error:
                logger.error("%s %s: %s", request.method, request.url.path, error)
                status, detail = 503, "the service's database does not answer."
            return problem_page(request, status, detail)

        return handle_or_explain
