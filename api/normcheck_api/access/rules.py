"""The role that each route needs. One that is not listed needs `read` to get, and `admin` for anything else."""

from typing import Literal, TypeAlias

from starlette.routing import compile_path

from normcheck.schema.service import Role

Need: TypeAlias = Role | Literal["nothing"]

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
        "POST /workers/{worker_id}/canary",
    ],
    "admin": ["GET /tokens"],
}
_PATTERNS = [
    (method, compile_path(path)[0], need) for need, routes in _LISTED.items() for method, path in map(str.split, routes)
]


def need_of(method: str, path: str) -> Need:
    method = "GET" if method == "HEAD" else method
    for listed, pattern, need in _PATTERNS:
        if listed == method and pattern.match(path):
            return need
    return "read" if method == "GET" else "admin"
