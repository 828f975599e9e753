"""Styles and scripts. Plotly's comes from its Python package, so no page needs another host."""

import gzip
import hashlib
import mimetypes
import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter()
_OWN = {file.name: file for file in files(__package__).joinpath("static").iterdir()}
_PLOTLY = "plotly.min.js"


@dataclass(frozen=True)
class _Asset:
    content: bytes

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:12]

    @cached_property
    def compressed(self) -> bytes:
        return gzip.compress(self.content, 5)


@cache
def _asset(name: str) -> _Asset:
    return _Asset((files("plotly") / "package_data" / name if name == _PLOTLY else _OWN[name]).read_bytes())


def url(name: str) -> str:
    return f"/static/{name}?v={_asset(name).version}"


@cache
def version() -> str:
    return _Asset("".join(map(url, [*sorted(_OWN), _PLOTLY])).encode()).version


@cache
def plotly_style_ids() -> list[str]:
    """List the ids of the style sheets that Plotly would add.

    Plotly adds an inline style sheet for maps, which the policy forbids, unless an element has that sheet's id.
    """
    return [found.decode() for found in re.findall(rb'getElementById\("([0-9a-f]{64})"\)', _asset(_PLOTLY).content)]


def takes_gzip(request: Request) -> bool:
    return "gzip" in request.headers.get("accept-encoding", "")


@router.get("/static/{name}")
def static_file(name: str, request: Request, v: str = "") -> Response:
    if name not in (*_OWN, _PLOTLY):
        raise HTTPException(404, f"there is no file {name!r}.")
    asset = _asset(name)
    headers = {
        "Cache-Control": "max-age=31536000, immutable" if v == asset.version else "no-cache",
        "Vary": "Accept-Encoding",
        "X-Content-Type-Options": "nosniff",
    }
    kind = mimetypes.guess_type(name)[0]
    if takes_gzip(request):
        return Response(asset.compressed, media_type=kind, headers=headers | {"Content-Encoding": "gzip"})
    return Response(asset.content, media_type=kind, headers=headers)
