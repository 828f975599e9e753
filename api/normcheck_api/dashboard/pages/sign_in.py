"""A token becomes a cookie that scripts cannot read. The guard takes it on every route."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from normcheck_api.access.guard import COOKIE
from normcheck_api.dashboard.rendering import PageRoute, render
from normcheck_api.routes import TheService

router = APIRouter(route_class=PageRoute)
_COOKIE_SECONDS = 365 * 86400  # a screen on a wall has no keyboard; revoking the token ends it sooner


@router.get("/sign-in")
def sign_in_page(request: Request, service: TheService, then: Annotated[str, Query(alias="next")] = "/") -> Response:
    if not service.authenticator.needs_token():
        return RedirectResponse(_own_page(then), 303)
    return render(request, "sign_in.html", then=_own_page(then), refusal=None)


@router.post("/sign-in")
def sign_in(
    request: Request,
    service: TheService,
    token: Annotated[str, Form()] = "",
    then: Annotated[str, Form(alias="next")] = "/",
) -> Response:
    caller = service.authenticator.caller(token.strip())
    if caller is None or not caller.may("read"):
        refusal = "A worker's token cannot read results." if caller else "This token is unknown or revoked."
        return render(request, "sign_in.html", then=_own_page(then), refusal=refusal)
    response = RedirectResponse(_own_page(then), 303)
    if caller.token_id:
        # Behind a proxy that ends TLS, only the browser's Origin tells of it.
        secure = request.headers.get("origin", str(request.url)).startswith("https:")
        # Lax, so that a link in a CI log opens its job.
        response.set_cookie(COOKIE, token.strip(), _COOKIE_SECONDS, httponly=True, secure=secure, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE, httponly=True)
    return response


def _own_page(address: str) -> str:
    """Make sure that the address to go on to is one of this service's pages.

    Browsers read //host and /\\host as another site, and skip tabs and line breaks first.
    """
    return address if re.fullmatch(r"/(?![/\\])[!-~]*", address) else "/"
