"""A form has one value a field, so NAME=FILE travels as the file's name: -F 'inputs=@a.txt;filename=ids=a.txt'."""

from pathlib import Path

from normcheck import formats
from normcheck.errors import InputError
from normcheck.schema.spec import File, JobSpec, TensorFile
from normcheck.tensors.extent import least_elements
from normcheck.tensors.read import read_tensors
from normcheck_api.service import Service


def tensor_file(file: File, spec: JobSpec, service: Service) -> TensorFile:
    """In `lr=0.1.npy`, `lr` is a name only if the model has such a tensor."""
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
    """A file of several tensors takes none."""
    if file.suffix not in (".npz", ".safetensors", ".json"):
        return True
    try:
        return least_elements(file, path) <= most_elements and bool(read_tensors(file, path))
    except InputError:
        return False
