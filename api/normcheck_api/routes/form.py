"""A job as one multipart request, whose fields are the flags of `normcheck run`."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any, get_origin

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder
from normcheck.errors import InputError, suggest
from normcheck.plan.fetch import Url
from normcheck.plan.flags import Flags
from normcheck.schema.spec import Base, CustomOp, File, JobSpec
from normcheck_api.access.body import MIB
from normcheck_api.access.limits import check_targets
from normcheck_api.downloads import fetch_model
from normcheck_api.routes.tensor_names import tensor_file
from normcheck_api.service import Service

# Each file field, and whether it may be repeated.
_FILES = {
    "model": False,
    "config": False,
    "external_data": True,
    "reference_model": False,
    "reference_data": True,
    "base_model": False,
    "base_config": False,
    "base_data": True,
    "attachment": True,
    "custom_op": True,
    "inputs": True,
    "expected": True,
}
# The file fields that may be text instead, and what it then is.
_OR_TEXT = {"model": "a URL", "custom_op": "the name of a library that workers have"}
_MOST_PARTS, _MOST_FIELD_KIB = 1000, 64
Flags.model_rebuild()  # here, and not in two requests at once
_LISTS = {name for name, field in Flags.model_fields.items() if get_origin(field.annotation) is list}
_SWITCHES = {name for name, field in Flags.model_fields.items() if field.annotation is bool}


def form_schema() -> dict[str, Any]:
    file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
    files: dict[str, Any] = {name: {"type": "array", "items": file} if many else file for name, many in _FILES.items()}
    files |= {name: files[name] | {"description": f"A file, or {text}."} for name, text in _OR_TEXT.items()}
    schema = Flags.model_json_schema()
    return {**schema, "title": "JobForm", "properties": files | schema["properties"], "required": ["model", "target"]}


@asynccontextmanager
async def read_form(request: Request) -> AsyncIterator[FormData]:
    try:
        form = await request.form(max_files=_MOST_PARTS, max_fields=_MOST_PARTS, max_part_size=_MOST_FIELD_KIB * 1024)
    except HTTPException as error:
        # Starlette answers 400 both to these limits and to a malformed body.
        if error.status_code == 400 and "maximum" in error.detail.lower():
            limit = f"{_MOST_PARTS} files and {_MOST_PARTS} other fields, of {_MOST_FIELD_KIB} KiB each"
            raise HTTPException(413, f"the form is over this service's limit of {limit}.") from None
        raise
    try:
        yield form
    finally:
        await form.close()


def spec_from_form(form: FormData, service: Service) -> JobSpec:
    texts, uploads = _sort(form)
    check_targets(texts.get("target", []), service.settings)
    if sum(len(text) for values in texts.values() for text in values) > (most := service.settings.max_request_mb) * MIB:
        raise HTTPException(413, f"the text is over this service's limit of {most:g} MiB (NORMCHECK_MAX_REQUEST_MB).")
    url, installed = texts.pop("model", [""])[0], texts.pop("custom_op", [])
    if "model" not in uploads and not Url.matches(url):
        raise InputError("the field 'model' must be a file or a URL: with curl, -F model=@FILE.")
    flags = Flags.model_validate({name: values if name in _LISTS else values[0] for name, values in texts.items()})
    options, targets, sha256 = flags.options(), flags.targets(), flags.model_sha256()
    files = {name: [_store(name, upload, service.blobs) for upload in uploads[name]] for name in _FILES}
    config = next(iter(files["config"]), None)
    model, fetched = fetch_model(service, Url(url), sha256, config, targets) if url else (files["model"][0], [])
    if sha256 and sha256 != model.sha256:
        raise InputError(f"{model.filename} has SHA-256 {model.sha256}, not {sha256}.")
    libraries = (CustomOp(name=_operator(file), file=file) for file in files["custom_op"])
    base = Base(
        model=next(iter(files["base_model"]), None),
        config=next(iter(files["base_config"]), None),
        external_data=files["base_data"],
        target=flags.base_target or None,
    )
    spec = JobSpec(
        **options.model_dump(),
        targets=targets,
        model=model,
        config=config,
        external_data=files["external_data"] + fetched,
        reference_model=next(iter(files["reference_model"]), None),
        reference_data=files["reference_data"],
        base=base if base != Base() else None,
        attachments=files["attachment"],
        custom_ops=[*libraries, *(CustomOp(name=name) for name in installed)],
    )
    tensors = {side: [tensor_file(file, spec, service) for file in files[side]] for side in ("inputs", "expected")}
    return spec.model_copy(update=tensors)


def _sort(form: FormData) -> tuple[dict[str, list[str]], dict[str, list[UploadFile]]]:
    texts: dict[str, list[str]] = defaultdict(list)
    uploads: dict[str, list[UploadFile]] = defaultdict(list)
    for key, value in form.multi_items():
        if isinstance(value, UploadFile) and not (value.filename or value.size):
            continue  # a browser sends this where no file was chosen
        name = key.removeprefix("--").replace("-", "_")
        if name not in _FILES and name not in Flags.model_fields:
            raise InputError(f"unknown field {key!r}: {suggest(name, [*_FILES, *Flags.model_fields])}")
        if isinstance(value, str) == (name in _FILES) and name not in _OR_TEXT:
            fix = f"a file: with curl, -F {key}=@FILE" if name in _FILES else "text, not a file"
            raise InputError(f"the field {key!r} must be {fix}.")
        if (name in texts or name in uploads) and name not in _LISTS and not _FILES.get(name):
            raise InputError(f"the field {key!r} is given twice. Keep one.")
        if isinstance(value, str):
            texts[name].append(value or ("true" if name in _SWITCHES else ""))
        else:
            uploads[name].append(value)
    return texts, uploads


def _operator(library: File) -> str:
    name, equals, _ = library.filename.partition("=")
    return name if equals else PurePosixPath(name).stem


def _store(field: str, upload: UploadFile, blobs: BlobFolder) -> File:
    sha256 = blobs.add(iter(partial(upload.file.read, CHUNK_BYTES), b""))
    return File(filename=upload.filename or field, sha256=sha256)
