"""The files that go with a model: its second file, its external data, and those that its targets name."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from normcheck.errors import InputError
from normcheck.formats import refuse_placeholder
from normcheck.formats.base import Format, ModelInfo
from normcheck.schema.spec import File, JobSpec, Locate
from normcheck.schema.targets import Target


def config_path(spec: JobSpec, model_format: Format, model: ModelInfo, locate: Locate) -> Path | None:
    if spec.config is None:
        if model.config_bytes:
            raise InputError(
                f"{spec.model.filename} needs its {model_format.config_suffix} file. Give it with --config."
            )
        return None
    if model_format.config_suffix is None:
        raise InputError(f"{model_format.title} models have no second file. Leave --config out.")
    return _whole(spec.config, model.config_bytes, locate)


def external_data(spec: JobSpec, model: ModelInfo, locate: Locate) -> dict[str, Path]:
    found = {}
    for location, size in model.external_data.items():
        file = _sent_as(location, spec.external_data, model.external_data)
        if file is None:
            raise InputError(f"{spec.model.filename} keeps weights in {location!r}. Send that file as external_data.")
        found[location] = _whole(file, size, locate)
    return found


def attachments(spec: JobSpec, model_format: Format, model: ModelInfo, locate: Locate) -> dict[str, Path]:
    others = (spec.reference, spec.base.target if spec.base else None)
    targets = [Target.parse(text) for text in (*spec.targets, *filter(None, others))]
    all_names = {name for target in targets for name in target.files.values()}
    layers = {*model.inner, *(info.name for info in model.signature.outputs)}
    found = {}
    for target in targets:
        for key, name in target.files.items():
            file = _sent_as(name, spec.attachments, all_names)
            if file is None:
                raise InputError(f"{target} names the file {name!r}. Send it as an attachment.")
            found[name], check = locate(file), target.adapter.options[key].check_file
            assert check
            try:
                check(found[name], model_format.name, layers)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
    return found


def _sent_as(name: str, files: list[File], all_names: Collection[str]) -> File | None:
    """The file with this name or, since curl sends only that, with its last part if no other name ends so."""
    last = PurePosixPath(name).name
    unique = all(other == name or PurePosixPath(other).name != last for other in all_names)
    by_name = {file.filename: file for file in files}
    return by_name.get(name) or (by_name.get(last) if unique else None)


def _whole(file: File, size: int, locate: Locate) -> Path:
    path = locate(file)
    if path.stat().st_size < size:
        refuse_placeholder(file.filename, path)
        raise InputError(
            f"{file.filename} is truncated: it has {path.stat().st_size:,} bytes and the model needs {size:,}. "
            "Download or export it again."
        )
    return path
