"""Bounds on a request's body, for every route. A body that announces too much is refused unread."""

from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from normcheck_api.settings import Settings

MIB = 2**20
_DEEPEST = 32
# A result holds samples and a figure for each node, and refusing it would lose a run.
_RESULT_MB = 64


class BoundedBody:
    """Middleware that refuses a body that is too large, and JSON that could not be stored."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), scope["path"]
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        upload = path.startswith("/blobs/") or (path, kind) == ("/jobs", "multipart/form-data")
        variable = "NORMCHECK_MAX_UPLOAD_MB" if upload else "NORMCHECK_MAX_REQUEST_MB"
        most = self._settings.max_upload_mb if upload else self._settings.max_request_mb
        if path.startswith("/workers/") and path.endswith(("/finish", "/canary")):
            most = max(most, _RESULT_MB)
        received, document = 0, bytearray() if kind.endswith("json") and not upload else None

        def hold_to_limit(size: int) -> None:
            if size > most * MIB:
                detail = f"the request is over this service's limit of {most:g} MiB ({variable})."
                # Most clients read no answer until they have sent it all, or cannot.
                raise HTTPException(413, detail, {"Connection": "close"})

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(chunk := message.get("body", b""))
            hold_to_limit(received)
            if document is not None:
                document.extend(chunk)
                if document and message["type"] == "http.request" and not message.get("more_body"):
                    _check_json(document)
            return message

        try:
            hold_to_limit(int(headers.get("content-length", 0)))
        except HTTPException as refusal:
            return await JSONResponse({"detail": refusal.detail}, 413, refusal.headers)(scope, receive, send)
        return await self._app(scope, counted, send)


def _check_json(document: bytearray) -> None:
    """Refuse JSON with NaN or half a surrogate pair. Python's parser lets those in, and no database takes them."""
    too_deep = HTTPException(422, f"the JSON is nested deeper than this service's limit of {_DEEPEST} levels.")
    try:
        level = [from_json(document, allow_inf_nan=False)]
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else HTTPException(422, f"invalid JSON: {error}.") from None
    for _ in range(_DEEPEST):
        inside = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
        if not level:
            return
    raise too_deep
