"""What a model's folder may name: no file outside it, and in Samsung ONE's nnpackage, the model in `metadata/MANIFEST`.

A model from a stranger's archive or branch may come with links. `submit` would upload what they lead to.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from normcheck.errors import InputError

# Linux follows no more.
_MOST_LINKS = 40
_EXAMPLE = '{"models": ["model.tflite"], "model-types": ["tflite"]}'


def stays_with(naming: Path, folder: Path, named: Path) -> bool:
    """Whether a file that another names lies in their folder, or in the store that both are links into."""
    # Unlike Path.resolve, this does not raise for a loop of links.
    real, store = Path(os.path.realpath(named)), os.path.dirname(os.path.realpath(naming))  # noqa: PTH120
    # git-annex and DVC give each file a folder of its own.
    store = re.sub(r"(/\.git/annex/objects|/\.dvc/cache)/.*", r"\1", store)
    if real.is_relative_to(os.path.realpath(folder)) or real.is_relative_to(store):
        return True
    return any(_is_blob_of(repository, real) for link in _links(naming) for repository in link.parents)


def _links(path: Path) -> Iterator[Path]:
    """A path and each that it leads to in turn."""
    for _ in range(_MOST_LINKS):
        yield (path := Path(os.path.realpath(path.parent), path.name))
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _is_blob_of(repository: Path, file: Path) -> bool:
    """Whether the first is a repository's folder in a Hugging Face cache, and the second lies where its files do.

    That is its own `blobs` or, for a file that came by Xet, `blobs/XX/HASH` of the whole cache.
    """
    if not re.match(r"(models|datasets|spaces)--", repository.name):
        return False
    shared = file.parent.parent == repository.parent / "blobs" and re.fullmatch("[0-9a-f]{2}", file.parent.name)
    return bool(shared) or file.parent == repository / "blobs"


def model_in_package(folder: Path) -> Path | None:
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
