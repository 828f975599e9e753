"""Samsung ONE's nnpackage: a folder whose `metadata/MANIFEST` names a TFLite or Circle model."""

import json
from pathlib import Path

from normcheck.errors import InputError
from normcheck.formats.links import stays_with

_EXAMPLE = '{"models": ["model.tflite"], "model-types": ["tflite"]}'


def model_in(folder: Path) -> Path | None:
    """The package's model, which is all that travels with a job, or None if the folder is no package."""
    manifest = folder / "metadata" / "MANIFEST"
    if not manifest.is_file():
        return None
    try:
        content = json.loads(manifest.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{manifest} is not JSON ({error}). Write it like {_EXAMPLE}.") from None
    names = content.get("models") if isinstance(content, dict) else None
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{manifest} has no list of file names under 'models'. Write it like {_EXAMPLE}.")
    if len(names) > 1:
        raise InputError(f"{manifest} lists {len(names)} models, and normcheck runs one. Name its file.")
    model = Path(names[0])
    if model.is_absolute() or ".." in model.parts or not stays_with(manifest, folder, folder / model):
        raise InputError(f"{manifest} names a model outside the package. Name the model's file.")
    if not (folder / model).is_file():
        raise InputError(f"{manifest} names the model {names[0]!r}, which is not in {folder}. Add it, or fix the name.")
    return folder / model
