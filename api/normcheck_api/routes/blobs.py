"""Files by the SHA-256 of their content, streamed in both directions."""

import logging
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.types import Send

from normcheck.cache.blobs import BlobWriter, WrongContentError
from normcheck.errors import ServiceError
from normcheck.schema.codecs import SHA256
from normcheck_api.access import sight
from normcheck_api.routes import TheCaller, TheService, problems
from normcheck_api.store import retention

logger = logging.getLogger(__name__)
router = APIRouter(tags=["blobs"])
Sha256 = Annotated[str, Path(pattern=SHA256)]
_BYTES = "application/octet-stream"
_CONTENT = {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}
_NO_SUCH_BLOB = problems({404: "The service does not have it."})


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """Send the file.

        Once the status is out, the only way to report a fault is to end short of the promised length.
        """
        try:
            await super().stream_response(send)
        except (WrongContentError, ServiceError, FileNotFoundError) as error:
            logger.error("a download was broken off: %s", error)


@router.put("/blobs/{sha256}", status_code=204, openapi_extra={"requestBody": _CONTENT})
async def put_blob(sha256: Sha256, request: Request, service: TheService, caller: TheCaller) -> None:
    """Store a file under its SHA-256. Content that does not have this hash is refused."""
    with BlobWriter(service.blobs) as writer:
        async for chunk in request.stream():
            await run_in_threadpool(writer.write, chunk)
        await run_in_threadpool(writer.commit, sha256)
    await run_in_threadpool(sight.note_upload, service.database, caller, [sha256])


@router.head("/blobs/{sha256}", response_class=Response, responses=_NO_SUCH_BLOB, operation_id="has_blob")
@router.get("/blobs/{sha256}", response_class=Response, responses={200: _CONTENT, **_NO_SUCH_BLOB})
def get_blob(sha256: Sha256, request: Request, service: TheService, caller: TheCaller) -> Response:
    size = None if sight.hidden_blobs(service.database, caller, [sha256]) else service.blobs.size(sha256)
    if size is None:
        raise HTTPException(404, f"there is no blob {sha256}.")
    return _Download(() if request.method == "HEAD" else service.blobs.read(sha256), 200, _headers(size), _BYTES)


@router.get(
    "/runs/{run_id}/reproducer.zip",
    response_class=Response,
    responses={
        200: {"content": {"application/zip": {}}},
        **problems({404: "The run has no reproducer.", 410: "It had one, which is gone."}),
    },
)
def get_reproducer(run_id: str, service: TheService, caller: TheCaller) -> Response:
    """The smallest model that shows the run's fault, in ONNX's test layout."""
    sha256, pruned_at = retention.reproducer(service.database, run_id, caller.projects)
    if sha256 is None:
        raise HTTPException(404, f"there is no reproducer for run {run_id!r}.")
    size = None if pruned_at else service.blobs.size(sha256)
    if size is None:
        fate = f"removed by retention on {pruned_at:%Y-%m-%d}" if pruned_at else "lost or damaged"
        raise HTTPException(410, f"this reproducer was {fate}. Submit the job again for a new one.")
    headers = _headers(size) | {"Content-Disposition": 'attachment; filename="reproducer.zip"'}
    return _Download(service.blobs.read(sha256), 200, headers, "application/zip")


def _headers(size: int) -> dict[str, str]:
    return {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
