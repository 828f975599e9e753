"""The form for a new job. The browser posts it to `POST /jobs`, as curl would."""

from collections import defaultdict
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from normcheck.schema.flags import Flag
from normcheck.schema.fleet import Worker
from normcheck.schema.options import DATA, LANGUAGE
from normcheck.schema.spec import FILE_FLAGS, FLAGS
from normcheck_api.dashboard.filters import NAMED_VALUE
from normcheck_api.dashboard.rendering import PageRoute, render
from normcheck_api.routes import TheService
from normcheck_api.store import workers

router = APIRouter(route_class=PageRoute)
_SECTIONS = _LANGUAGE, _DATA, _USUAL, _OTHERS = (
    "A language model",
    "A data set, and how pictures are prepared",
    "Inputs, limits and labels",
    "All other options",
)
_KINDS = ("file", "text", "checkbox")
_DATA_FILES = ("dataset", "classes", "preprocessor", "tokenizer")
# The template has fields of its own for these.
_APART = ("model", "reference_model", "reference_config", "reference_data")
# How to find each value in a field that takes several, where that is not as `NAMED_VALUE` does. A target has commas of
# its own, so the next begins at RUNTIME:. A prompt may hold anything, and is not split.
_ITEMS = {"target": r"[^\s,].*?(?=[\s,]+[\w-]+:|[\s,]*$)", "prompt": ""}
# For values with no space or comma, whose NAME= may be left out.
_WORD = r"[^\s,=]+(?:\s*=\s*[^\s,]+)?"


class Field(NamedTuple):
    key: str
    label: str
    hint: str
    help: str
    kind: str
    many: bool
    items: str


class Offer(NamedTuple):
    """A target, and why a job would have to wait for it."""

    devices: list[str]
    is_software: bool
    absence: str | None


@router.get("/ui/submit")
def submit_page(request: Request, service: TheService) -> Response:
    sections: dict[str, list[Field]] = defaultdict(list)
    for flag in FLAGS.values():
        if flag.key not in _APART:
            sections[_section(flag)].append(_field(flag))
    in_order = {name: sorted(sections[name], key=lambda field: _KINDS.index(field.kind)) for name in _SECTIONS}
    return render(request, "submit.html", offered=offered(workers.list_all(service.database)), sections=in_order)


def offered(fleet: list[Worker]) -> dict[str, Offer]:
    """Give the targets of the fleet. One whose workers are all away stays, since a job can wait for it."""
    found = {}
    for target in sorted({device.target for worker in fleet for device in worker.devices}):
        own = [(worker, device) for worker in fleet for device in worker.devices if device.target == target]
        ready = [(worker, device) for worker, device in own if worker.state in ("idle", "busy")]
        names = list(dict.fromkeys(device.name for _, device in ready or own if device.name))
        absence = None if ready else " or ".join(sorted({worker.state for worker, _ in own}))
        found[target] = Offer(names, all(device.software for _, device in ready or own), absence)
    return found


def _section(flag: Flag) -> str:
    if not flag.page:
        return _OTHERS
    if flag.group == LANGUAGE or flag.key == "prompts":
        return _LANGUAGE
    return _DATA if flag.group == DATA or flag.key in _DATA_FILES or flag.place[0] == "image" else _USUAL


def _field(flag: Flag) -> Field:
    label, hint = flag.page or (flag.key.replace("_", " ").capitalize(), flag.metavar or "")
    kind = "file" if flag.key in FILE_FLAGS else "text" if flag.metavar else "checkbox"
    usual = _WORD if (flag.metavar or "").startswith("[") or flag.metavar == "NAME" else NAMED_VALUE
    items = _ITEMS.get(flag.key, usual) if flag.many and kind == "text" else ""
    return Field(flag.key, label, hint, flag.full_help, kind, flag.many, items)
