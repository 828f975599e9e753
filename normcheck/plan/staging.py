"""Staging: laying a model's files out as runtimes expect them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from normcheck.formats import onnx
from normcheck.plan.model import Model


@contextmanager
def stage(model: Model) -> Iterator[Model]:
    """The model with files that a runtime can open, until the block ends. Staging it again costs nothing."""
    final = {info.name for info in model.info.signature.outputs}
    inner = [name for name in model.outputs if name not in final] if model.format is onnx.FORMAT else []
    if model.staged or (not inner and _usable_in_place(model)):
        yield replace(model, staged=True)
        return
    with stage_unwritten(model) as staged:
        if inner:
            onnx.expose(model.path, inner, staged.path)
        else:
            _place(model.path, staged.path, link=not model.external_data)
        yield staged


@contextmanager
def stage_unwritten(model: Model) -> Iterator[Model]:
    """The model in a temporary folder, with all but its main file. The caller writes a changed one at `path`."""
    with tempfile.TemporaryDirectory(prefix="normcheck-") as scratch:
        # Named after the folder, so that no external data file can have the same name.
        path = Path(scratch, Path(scratch).name + model.format.suffixes[0])
        config = path.with_suffix(model.format.config_suffix or "") if model.config else None
        if model.config and config:
            _place(model.config, config, link=True)
        for location, source in model.external_data.items():
            Path(scratch, location).parent.mkdir(parents=True, exist_ok=True)
            _place(source, Path(scratch, location), link=False)
        yield replace(model, path=path, config=config, staged=True)


def _usable_in_place(model: Model) -> bool:
    # Runtimes go by suffix, and refuse external data that is reached through a link of either kind.
    return (
        model.path.suffix == model.format.suffixes[0]
        and (model.config is None or model.config.suffix == model.format.config_suffix)
        and not (model.external_data and model.path.is_symlink())
        and all(
            path.resolve() == model.path.parent.resolve() / location and path.stat().st_nlink == 1
            for location, path in model.external_data.items()
        )
    )


def _place(source: Path, destination: Path, *, link: bool) -> None:
    if link:
        with suppress(OSError):  # another file system
            destination.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, destination)
