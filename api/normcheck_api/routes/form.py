"""A job as one multipart request, whose fields are the flags of `normcheck run`, and whose model may be a URL."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from normcheck import formats
from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder
from normcheck.client import OutageError
from normcheck.errors import InputError, ServiceError, suggest
from normcheck.plan.fetch import Url, download
from normcheck.plan.flags import JobFlags
from normcheck.schema.spec import FILE_FLAGS, FLAGS, CustomOp, File, JobSpec, ModelFiles, TensorFile
from normcheck.tensors.extent import least_elements
from normcheck.tensors.read import read_tensors
from normcheck_api.access import sight
from normcheck_api.access.authenticator import ANYONE, Caller
from normcheck_api.access.body import MIB
from normcheck_api.access.limits import check_targets
from normcheck_api.service import Service

_MOST_PARTS, _MOST_FIELD_KIB = 1000, 64
_OF_ORIGINALS = ("reference_model", "reference_config", "reference_data")


def form_schema() -> dict[str, Any]:
    """Describe the form for the OpenAPI document."""
    schema = JobFlags.model_json_schema()
    file = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
    for key, flag in FILE_FLAGS.items():
        description = {"description": f"A file, or {flag.or_text}." if flag.or_text else flag.help}
        schema["properties"][key] = ({"type": "array", "items": file} if flag.many else file) | description
    return schema | {"title": "JobForm", "required": ["model", "target"]}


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


def spec_from_form(form: FormData, service: Service, caller: Caller = ANYONE) -> JobSpec:
    texts, uploads = _sort(form)
    check_targets(texts.get("target", []), service.settings)
    if sum(len(text) for values in texts.values() for text in values) > (most := service.settings.max_request_mb) * MIB:
        raise HTTPException(413, f"the text is over this service's limit of {most:g} MiB (NORMCHECK_MAX_REQUEST_MB).")
    url, installed = texts.pop("model", [""])[0], texts.pop("custom_op", [])
    if "model" not in dict(uploads) and not Url.matches(url):
        raise InputError("the field 'model' must be a file or a URL: with curl, -F model=@FILE.")
    flags = JobFlags.model_validate({key: values if FLAGS[key].many else values[0] for key, values in texts.items()})
    options, targets, sha256 = flags.options(), flags.targets(), flags.value("sha256")
    stored = [(key, _store(key, upload, service.blobs)) for key, upload in uploads]
    files = {key: [file for its, file in stored if its == key] for key in FILE_FLAGS if key not in _OF_ORIGINALS}
    given: dict[str, Any] = {key: own if FLAGS[key].many else next(iter(own), None) for key, own in files.items()}
    if url:
        given["model"], fetched = fetch_model(service, Url(url), sha256, given["config"], targets, caller)
        given["external_data"] += fetched
    if sha256 and sha256 != (model := given["model"]).sha256:
        raise InputError(f"{model.filename} has SHA-256 {model.sha256}, not {sha256}.")
    given["custom_op"] = [CustomOp(name=_operator(file), file=file) for file in files["custom_op"]]
    given["custom_op"] += [CustomOp(name=name) for name in installed]
    given |= {"target": targets, "base_target": flags.value("base_target"), "inputs": None, "expected": None}
    spec = JobSpec.of(options, given, _originals([one for one in stored if one[0] in _OF_ORIGINALS], service))
    tensors = {side: [_tensor_file(file, spec, service) for file in files[side]] for side in ("inputs", "expected")}
    spec = spec.model_copy(update=tensors)
    sight.note_upload(service.database, caller, {file.sha256 for file in spec.files()})
    return spec


def _sort(form: FormData) -> tuple[dict[str, list[str]], list[tuple[str, UploadFile]]]:
    """Give the texts by their fields, and the uploads with theirs in the order in which they came."""
    texts: dict[str, list[str]] = defaultdict(list)
    uploads: list[tuple[str, UploadFile]] = []
    for key, value in form.multi_items():
        if isinstance(value, UploadFile) and not (value.filename or value.size):
            continue  # a browser sends this where no file was chosen
        name = key.removeprefix("--").replace("-", "_")
        if (flag := FLAGS.get(name)) is None:
            raise InputError(f"unknown field {key!r}: {suggest(name, FLAGS)}")
        file_flag = FILE_FLAGS.get(name)
        if isinstance(value, str) == bool(file_flag) and not (file_flag and file_flag.or_text):
            fix = f"a file: with curl, -F {key}=@FILE" if file_flag else "text, not a file"
            raise InputError(f"the field {key!r} must be {fix}.")
        if (name in texts or name in dict(uploads)) and not (flag.many or name in _OF_ORIGINALS):
            raise InputError(f"the field {key!r} is given twice. Keep one.")
        if isinstance(value, str):
            texts[name].append(value or ("true" if flag.typed is bool else ""))
        else:
            uploads.append((name, value))
    return texts, uploads


def _originals(parts: list[tuple[str, File]], service: Service) -> list[ModelFiles]:
    """Give each `reference_model` its second file and its external data.

    Such a file belongs to the only original that takes one like it. Where several do, it belongs to the one that it
    follows in the form.
    """
    models = [file for key, file in parts if key == "reference_model"]
    if parts and not models:
        raise InputError(f"the field {parts[0][0]!r} belongs to a 'reference_model', and none is given.")
    others: list[dict[str, list[File]]] = [defaultdict(list) for _ in models]
    seen = 0
    for key, file in parts:
        if key == "reference_model":
            seen += 1
            continue
        takers = [at for at, model in enumerate(models) if len(models) == 1 or _takes(model, key, file, service)]
        others[takers[0] if len(takers) == 1 else max(seen - 1, 0)][key].append(file)
    originals = []
    for model, own in zip(models, others, strict=True):
        configs, data = own["reference_config"], own["reference_data"]
        if len(configs) > 1 or len({file.filename for file in data}) < len(data):
            field = "reference_config" if len(configs) > 1 else "reference_data"
            raise InputError(f"{field!r} is given twice for {model.filename}. Send each right after its own model.")
        originals.append(ModelFiles(model=model, config=next(iter(configs), None), external_data=data))
    return originals


def _takes(model: File, key: str, file: File, service: Service) -> bool:
    named = formats.format_by_suffix(model.filename)
    has_two_files = bool(named and named.config_suffix)
    if key == "reference_config" or has_two_files:
        return key == "reference_config" and has_two_files
    with service.blobs.lend_files([model]) as locate:
        locations = formats.read_model(model.filename, locate(model))[1].external_data
    return PurePosixPath(file.filename).name in {PurePosixPath(location).name for location in locations}


def _operator(library: File) -> str:
    name, equals, _ = library.filename.partition("=")
    return name if equals else PurePosixPath(name).stem


def _store(field: str, upload: UploadFile, blobs: BlobFolder) -> File:
    sha256 = blobs.add(iter(partial(upload.file.read, CHUNK_BYTES), b""))
    return File(filename=upload.filename or field, sha256=sha256)


def _tensor_file(file: File, spec: JobSpec, service: Service) -> TensorFile:
    """Find the tensor's name, if any, in an upload's file name: -F 'inputs=@a.txt;filename=ids=a.txt'.

    A form has one value a field, so NAME=FILE travels there. In `lr=0.1.npy`, `lr` is a name only if the model has
    such a tensor.
    """
    text, whole = file.filename, TensorFile(**dict(file))
    readings = [
        TensorFile(name=text[:at], filename=text[at + 1 :], sha256=file.sha256)
        for at in range(len(text) - 2, 0, -1)
        if text[at] == "="
    ]
    if not readings:
        return whole
    with service.blobs.lend_files([file, spec.model, *filter(None, [spec.config])]) as locate:
        config = locate(spec.config) if spec.config else None
        _, model = formats.read_model(spec.model.filename, locate(spec.model), config, spec.targets)
        names = {*model.input_names, *(info.name for info in model.signature.outputs), *model.inner}
        for reading in readings:
            # In Polygraphy's files the name is a runner's.
            possible = model.opaque or reading.name in names or reading.suffix == ".json"
            if possible and _takes_name(reading, locate(file), service.settings.max_tensor_elements):
                return reading
    return whole


def _takes_name(file: TensorFile, path: Path, most_elements: int) -> bool:
    """Tell whether a file can be given a tensor's name. One that holds several tensors cannot."""
    if file.suffix not in (".npz", ".safetensors", ".json"):
        return True
    try:
        return least_elements(file, path) <= most_elements and bool(read_tensors(file, path))
    except InputError:
        return False


def fetch_model(
    service: Service, url: Url, sha256: str | None, config: File | None, targets: list[str], caller: Caller = ANYONE
) -> tuple[File, list[File]]:
    """Download a model and its external data into the service's store, only from hosts that its operator listed."""

    def read(path: Path) -> list[str]:
        with service.blobs.lend_files([config] if config else []) as locate:
            second = locate(config) if config else None
            return list(formats.read_model(url.name, path, second, targets)[1].external_data)

    fetched = 0

    def count(size: int) -> None:
        nonlocal fetched
        fetched += size
        if fetched > (most := service.settings.max_upload_mb) * MIB:
            raise HTTPException(413, f"{url} is over this service's limit of {most:g} MiB (NORMCHECK_MAX_UPLOAD_MB).")

    def token_for(repository: str) -> bool:
        listed = service.settings.hf_token_repos.lower().replace(",", " ").split()
        return any(fnmatchcase(repository.lower(), pattern) for pattern in listed)

    def get(source: Url, filename: str, *, main: bool = False) -> File:
        allow = partial(_allow, service.settings.fetch_hosts)
        fetch = partial(download, source, service.blobs, allow=allow, on_chunk=count, token_for=token_for)
        try:
            found = fetch(sha256, check=read) if main else fetch()
        except OutageError:  # of the service's own storage
            raise
        except ServiceError as error:
            raise InputError(str(error)) from None
        assert found
        return File(filename=filename, sha256=found[0])

    known = sha256 and not sight.hidden_blobs(service.database, caller, [sha256]) and service.blobs.has(sha256)
    model = File(filename=url.name, sha256=sha256) if sha256 and known else get(url, url.name, main=True)
    with service.blobs.lend_files([model]) as locate:
        locations = read(locate(model))
    return model, [get(url.beside(location), location) for location in locations]


def _allow(patterns: str, host: str, port: int) -> None:
    # Without a port, a pattern allows every one. Brackets belong to an IPv6 address.
    listed = patterns.lower().replace(",", " ").replace("[", "[[]").split()
    host = f"[{host}]" if ":" in host else host.lower()
    if not any(fnmatchcase(name, pattern) for name in (host, f"{host}:{port}") for pattern in listed):
        raise InputError(
            f"the service may not fetch from {host}:{port}. Its operator can add it to NORMCHECK_FETCH_HOSTS; "
            "`normcheck submit` fetches on your side instead."
        )
