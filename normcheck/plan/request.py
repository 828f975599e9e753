"""Turn paths and URLs into a job: files by their content, with the other files that they need."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from pydantic import ValidationError

from normcheck import formats
from normcheck.cache.digests import remembered_sha256
from normcheck.errors import InputError, explain
from normcheck.formats.folders import model_in_package, stays_with
from normcheck.plan.fetch import NotThereError, Url, fetch
from normcheck.schema.spec import FILE_FLAGS, CustomOp, File, JobSpec, ModelFiles, Options, TensorFile
from normcheck.schema.targets import Target

Source: TypeAlias = str | os.PathLike[str]
_DATA_SET = re.compile(r"test_data_set_\d+", re.IGNORECASE)


@dataclass(frozen=True)
class JobRequest:
    """A job, with the path on this machine of each of its files, by SHA-256."""

    spec: JobSpec
    paths: dict[str, Path]

    def locate(self, file: File) -> Path:
        return self.paths[file.sha256]


def make_request(
    model: Source,
    targets: Sequence[str],
    options: Options,
    *,
    config: Source | None = None,
    inputs: Sequence[Source] = (),
    expected: Sequence[Source] = (),
    custom_ops: Mapping[str, Source | None] | None = None,
    reference_model: Source | Sequence[Source] | None = None,
    base_model: Source | None = None,
    base_config: Source | None = None,
    base_target: str | None = None,
    sha256: str | None = None,
    folder: Path = Path(),
    fetched: dict[str, Path] | None = None,
    **more_files: Source | Sequence[Source] | None,
) -> JobRequest:
    """Make a job of paths and URLs. Relative paths start at `folder`, and `sha256` is the one that the model must have.

    Several of `reference_model` are a chain, nearest first. `more_files` takes any other option that names files, by
    its key. Requests that share one `fetched` download each URL only once.
    """
    files = _Files(folder, {} if fetched is None else fetched)
    try:
        every_target = [Target.parse(text) for text in (*targets, *filter(None, [options.reference, base_target]))]
        place = files.place(model)
        name = options.name or place.name or Path(model).resolve().name
        if isinstance(place, Path) and place.is_dir():
            tests, place = place.absolute(), _model_in(place)
            # A folder's outputs are the answers to its own inputs only.
            if not inputs:
                inputs = [tests] if _numbered(tests, "input") else []
                expected = expected or ([tests] if _numbered(tests, "output") else [])
        sources = [reference_model] if isinstance(reference_model, str | os.PathLike) else reference_model or []
        earlier = [files.place(source) for source in sources if source]
        own_folder, *folders = _telling_folders([place, *earlier], folder)
        named = files.add_named({"config": config, "base_config": base_config, **more_files})
        second = named.get("config") or files.add_config_beside(place, own_folder)
        main, external_data = files.add_model(place, second, targets, sha256, own_folder)
        originals = [files.add_original(*one) for one in zip(earlier, folders, strict=True)]
        attached = dict.fromkeys(file for target in every_target for file in target.files.values())
        found = {
            "name": name,
            "model": main,
            "target": list(targets),
            "config": second,
            "external_data": external_data,
            "attachment": [files.add(files.place(file), file) for file in attached],
            "custom_op": [
                CustomOp(name=op, file=files.add(files.place(library)) if library else None)
                for op, library in (custom_ops or {}).items()
            ],
            "base_target": base_target,
            **files.add_base(base_model, named.get("base_config"), [base_target] if base_target else targets),
            "inputs": [file for source in inputs for file in files.add_tensors(source, "input")],
            "expected": [file for source in expected for file in files.add_tensors(source, "output")],
        }
        spec = JobSpec.of(options, named | found, originals)
    except ValidationError as error:
        raise InputError(explain(error.errors())) from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    return JobRequest(spec, files.paths)


@dataclass
class _Files:
    """The files that a job has been given so far."""

    folder: Path
    # Where each URL's content lies.
    fetched: dict[str, Path]
    paths: dict[str, Path] = field(default_factory=dict)

    def place(self, source: Source) -> Path | Url:
        return Url(str(source)) if Url.matches(source) else self.folder / os.path.expanduser(source)  # noqa: PTH111

    def add(
        self,
        place: Path | Url,
        filename: str | None = None,
        *,
        why: str = "",
        sha256: str | None = None,
        check: Callable[[Path], object] = lambda path: None,
    ) -> File:
        if isinstance(place, Url) and place.text not in self.fetched:
            self.fetched[place.text] = fetch(place, sha256, check)
        path = self.fetched[place.text] if isinstance(place, Url) else place
        if not path.is_file():
            raise InputError(f"{path}{why} {'is not a regular file' if path.exists() else 'does not exist'}.")
        found = remembered_sha256(path)
        if sha256 and found != sha256:
            raise InputError(f"{place} has SHA-256 {found}, not {sha256}. Check the file and --sha256.")
        self.paths.setdefault(found, path.absolute())
        return File(filename=filename or place.name, sha256=found)

    def add_model(
        self,
        place: Path | Url,
        config: File | None = None,
        targets: Sequence[str] = (),
        sha256: str | None = None,
        prefix: str = "",
    ) -> tuple[File, list[File]]:
        """Add a model, whose name gets `prefix`, and its external data."""

        def read(path: Path) -> list[str]:
            second = self.paths[config.sha256] if config else None
            return list(formats.read_model(place.name, path, second, targets)[1].external_data)

        model = self.add(place, prefix + place.name, sha256=sha256, check=read)
        why = f", which {model.filename} needs beside it,"
        return model, [self.add(_beside(place, name), name, why=why) for name in read(self.paths[model.sha256])]

    def add_named(self, sources: Mapping[str, Any]) -> dict[str, Any]:
        """Add the files of options that take them just as they are named. Both sides go by the options' keys."""
        return {
            key: [self.add(self.place(one)) for one in source] if FILE_FLAGS[key].many else self.add(self.place(source))
            for key, source in sources.items()
            if source
        }

    def add_original(self, place: Path | Url, prefix: str) -> ModelFiles:
        """Add an original with its other files."""
        second = self.add_config_beside(place, prefix)
        main, external_data = self.add_model(place, second, prefix=prefix)
        return ModelFiles(model=main, config=second, external_data=external_data)

    def add_base(self, model: Source | None, config: File | None, targets: Sequence[str]) -> dict[str, Any]:
        """Add the base model with its other files, and give them by their options' keys."""
        if model is None:
            if config:
                raise InputError("--base-config is the second file of a base model, and none is given.")
            return {}
        place = self.place(model)
        place = _model_in(place) if isinstance(place, Path) and place.is_dir() else place
        second = config or self.add_config_beside(place)
        main, external_data = self.add_model(place, second, targets)
        return {"base_model": main, "base_config": second, "base_data": external_data}

    def add_config_beside(self, model: Path | Url, prefix: str = "") -> File | None:
        """Add the second file of a two-file model, if it lies beside the first."""
        named = formats.format_by_suffix(model.name)
        if named and named.config_suffix:
            place = _beside(model, PurePosixPath(model.name).with_suffix(named.config_suffix).name)
            with suppress(NotThereError):
                return self.add(place, prefix + place.name) if isinstance(place, Url) or place.is_file() else None
        return None

    def add_tensors(self, source: Source, side: str) -> list[TensorFile]:
        """Add `FILE`, `NAME=FILE`, or a folder in ONNX's test layout."""
        place, name = self.place(source), None
        if isinstance(source, str) and "=" in source and isinstance(place, Path) and not place.exists():
            # Both a name and a path may hold "=".
            splits = [(source[:at], self.place(source[at + 1 :])) for at, sign in enumerate(source) if sign == "="]
            name, place = next(((n, p) for n, p in splits if isinstance(p, Url) or p.exists()), splits[0])
        if isinstance(place, Url) or not place.is_dir():
            return [TensorFile(**self.add(place).model_dump(), name=name)]
        found = _numbered(place, side)
        if not found:
            raise InputError(f"{place} has no {side}_0.pb, itself or in a test_data_set_0 folder. Name the files.")
        files = (self.add(path, f"{path.parent.name or '.'}/{path.name}") for path in found)
        return [TensorFile(**file.model_dump()) for file in files]


def _telling_folders(models: Sequence[Path | Url], start: Path) -> list[str]:
    """Give each model the fewest of its folders, as in `int8/`, that tell it from others with its file name."""
    typed = (one.relative_to(start) if isinstance(one, Path) and one.is_relative_to(start) else one for one in models)
    paths = [PurePosixPath(str(one)).parts for one in typed]
    prefixes = []
    for parts in paths:
        others, kept = [other for other in paths if other != parts], 1
        while kept < len(parts) and any(other[-kept:] == parts[-kept:] for other in others):
            kept += 1
        prefixes.append("".join(f"{part.rstrip('/')}/" for part in parts[-kept:-1]))
    return prefixes


def _beside(model: Path | Url, relative: str) -> Path | Url:
    if isinstance(model, Url):
        return model.beside(relative)
    if not stays_with(model, model.parent, path := model.parent / relative):
        raise InputError(f"{path} is a link that leads outside the model's folder. Copy the file there.")
    return path


def _model_in(folder: Path) -> Path:
    if packaged := model_in_package(folder):
        return packaged
    found = [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".onnx"]
    found = [path for path in found if path.name.lower() == "model.onnx"] or found
    if len(found) != 1:
        raise InputError(f"the folder {folder} has no model.onnx and no metadata/MANIFEST. Name the model's file.")
    return found[0]


def _numbered(folder: Path, side: str) -> list[Path]:
    """List the `input_N.pb` or `output_N.pb` files of each data set, all in numeric order."""

    def matching(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
        found = (path for path in parent.iterdir() if pattern.fullmatch(path.name))
        return sorted(found, key=lambda path: int(re.sub(r"\D", "", path.name)))

    tensor = re.compile(rf"{side}_\d+\.pb", re.IGNORECASE)
    data_sets = matching(folder, _DATA_SET) or [folder]
    found = [matching(data_set, tensor) for data_set in data_sets]
    if any(found) and not all(found):
        raise InputError(f"{data_sets[found.index([])]} has no {side}_0.pb, though other data sets do.")
    return [path for paths in found for path in paths]
