"""Turn paths and URLs into a job: files by their content, with the other files that they need."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import ValidationError

from normcheck import formats
from normcheck.cache.digests import remembered_sha256
from normcheck.datasets import PLAIN_TEXT
from normcheck.errors import InputError, explain
from normcheck.formats.folders import model_in_package, stays_with
from normcheck.plan.fetch import Download, NotThereError, Url, fetch
from normcheck.schema.options import USUAL_WINDOW, Options
from normcheck.schema.service import Checkout
from normcheck.schema.spec import FILE_FLAGS, CustomOp, File, JobSpec, ModelFiles, TensorFile
from normcheck.schema.targets import Target
from normcheck.tensors import image
from normcheck.tensors.preprocessing import CONFIG_NAME

if TYPE_CHECKING:
    from normcheck.datasets.packing import Bundle

Source: TypeAlias = str | os.PathLike[str]
_DATA_SET = re.compile(r"test_data_set_\d+", re.IGNORECASE)
# The file that each of these options means when it names a folder, and that is looked for beside the model.
_USUAL_NAMES = {"classes": "config.json", "preprocessor": CONFIG_NAME, "tokenizer": "tokenizer.json"}
_USUAL_MODELS = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
_EXPORTS = ("onnx", "openvino")


@dataclass(frozen=True)
class JobRequest:
    """A job, with the path on this machine of each of its files, by SHA-256."""

    spec: JobSpec
    paths: dict[str, Path]
    # A data set of several files has the hash of their zip, which only an upload writes. Its path is the user's.
    bundles: "dict[str, Bundle]" = field(default_factory=dict)
    # The cache keeps these for as long as the request lives.
    downloads: tuple[Download, ...] = ()
    checkout: Checkout | None = None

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
    dataset: Source | None = None,
    classes: Source | None = None,
    preprocessor: Source | None = None,
    tokenizer: Source | None = None,
    sha256: str | None = None,
    folder: Path = Path(),
    fetched: dict[str, Download] | None = None,
    **more_files: Source | Sequence[Source] | None,
) -> JobRequest:
    """Make a job of paths and URLs. Relative paths start at `folder`, and `sha256` is the one that the model must have.

    Several of `reference_model` are a chain, nearest first. `more_files` takes any other option that names files, by
    its key. Requests that share one `fetched` download each URL only once.
    """
    files = _Files(folder, {} if fetched is None else fetched, options.decodes)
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
        for_data = {"classes": classes, "preprocessor": preprocessor, "tokenizer": tokenizer}
        found |= {key: files.add_usual(key, source) for key, source in for_data.items() if source}
        if options.decodes:
            found |= files.add_for_language(dataset, [place, *earlier], with_tokenizer=not tokenizer)
            found["context"] = options.context or files.short_context([place, *earlier])
        if dataset and "dataset" not in found:
            found |= files.add_dataset(
                dataset, [place, *earlier], options, [key for key in for_data if key not in found]
            )
        spec = JobSpec.of(options, named | found, originals)
        if preprocessor and not (dataset or any(file.suffix in image.SUFFIXES for file in spec.inputs)):
            raise InputError("--preprocessor is for pictures, and neither --inputs nor --dataset names any.")
    except ValidationError as error:
        raise InputError(explain(error.errors())) from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    return JobRequest(spec, files.paths, files.bundles, tuple(files.fetched.values()))


@dataclass
class _Files:
    """The files that a job has been given so far."""

    folder: Path
    # Where each URL's content lies.
    fetched: dict[str, Download]
    # Whether the models are language models, which may have a second ONNX file.
    decodes: bool
    paths: dict[str, Path] = field(default_factory=dict)
    bundles: "dict[str, Bundle]" = field(default_factory=dict)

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
        path = self.fetched[place.text].path if isinstance(place, Url) else place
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
        needed = read(self.paths[model.sha256])
        if self.decodes and config and config.suffix == ".onnx":
            needed += formats.read_model(config.filename, self.paths[config.sha256], None, targets)[1].external_data
        return model, [self.add(_beside(place, name), name, why=why) for name in dict.fromkeys(needed)]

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
        name = _partner(model.name) if self.decodes else None
        if named and named.config_suffix:
            name = PurePosixPath(model.name).with_suffix(named.config_suffix).name
        if name:
            place = _beside(model, name)
            with suppress(NotThereError):
                return self.add(place, prefix + place.name) if isinstance(place, Url) or place.is_file() else None
        return None

    def add_usual(self, key: str, source: Source) -> File:
        """Add an option's file, for which its folder or its repository on the Hub may stand."""
        place = self.place(source)
        if isinstance(place, Url) and place.is_hub_repository:
            return self.add(Url(f"{place.text.rstrip('/')}/{_USUAL_NAMES[key]}"))
        return self.add(place / _USUAL_NAMES[key] if isinstance(place, Path) and place.is_dir() else place)

    def add_for_language(
        self, dataset: Source | None, models: Sequence[Path | Url], *, with_tokenizer: bool
    ) -> dict[str, File]:
        """Add a data set that is plain text, and the tokenizer that lies with the models."""
        found = {}
        if dataset and PurePosixPath((place := self.place(dataset)).name).suffix.lower() in PLAIN_TEXT:
            found["dataset"] = self.add(place)
        beside = self._existing(_with_models(models, _USUAL_NAMES["tokenizer"]) if with_tokenizer else ())
        return found | ({"tokenizer": file} if (file := next(beside, None)) else {})

    def short_context(self, models: Sequence[Path | Url]) -> int | None:
        """The positions that a config.json with the models states, if a text could well have more tokens."""
        for config in self._existing(_with_models(models, _USUAL_NAMES["classes"])):
            with suppress(ValueError, AttributeError, TypeError, RecursionError):
                stated = json.loads(self.paths[config.sha256].read_bytes())
                return min(size for key in _POSITIONS if 1 < (size := int(stated.get(key) or 0)) < USUAL_WINDOW)
        return None

    def add_dataset(
        self, typed: Source, models: Sequence[Path | Url], options: Options, lacking: Sequence[str]
    ) -> dict[str, File]:
        """Add a data set and, for the `lacking` options, what it can use of the files that lie with the models."""
        from normcheck.datasets.classes import names_all, read_classes
        from normcheck.datasets.labels import find_labels
        from normcheck.datasets.packing import Bundle
        from normcheck.datasets.sources import open_source

        place = self.place(typed)
        if isinstance(place, Path) and place.is_dir():
            path, name = place.absolute(), (place.resolve() if place.name in ("", "..") else place).name or "data"
            own = [path, path.resolve().parent]
        else:
            file = self.add(place)
            path, name = place.absolute() if isinstance(place, Path) else self.paths[file.sha256], file.filename
            own = [place.parent] if isinstance(place, Path) else []
        source = open_source(path, name, own_files=isinstance(place, Path))
        if bundle := Bundle.of(source, path):
            file = File(filename=name, sha256=bundle.sha256())
            self.paths[file.sha256], self.bundles[file.sha256] = path, bundle
        found = {"dataset": file}
        columns = [column for key, column in source.columns.items() if key.lower() not in ("label", "labels")]
        useful = {
            "preprocessor": any(column.holds_pixels for column in columns),
            "tokenizer": any(column.kind == "text" for column in columns),
        }
        for key in filter(useful.get, lacking):
            with_data = [folder / CONFIG_NAME for folder in own if key == "preprocessor"]
            if config := next(self._existing([*_with_models(models, _USUAL_NAMES[key]), *with_data]), None):
                found[key] = config
        for config in self._existing(_with_models(models, _USUAL_NAMES["classes"])) if "classes" in lacking else ():
            # Many a config.json says nothing of classes, or only LABEL_0 and LABEL_1.
            with suppress(InputError):
                listed = read_classes(config.filename, self.paths[config.sha256])
                if (labels := find_labels(source, options.metrics).classes) and names_all(labels, listed):
                    return found | {"classes": config}
        return found

    def _existing(self, places: Sequence[Path | Url]) -> Iterator[File]:
        for place in places:
            if isinstance(place, Url) or place.is_file():
                try:
                    file = self.add(place)
                except InputError:
                    if isinstance(place, Path):
                        raise
                    continue  # a server may answer for what it lacks with any error, or with a web page
                yield file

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


def _partner(name: str) -> str | None:
    """The name of the other file, where Optimum writes a decoder as two."""
    first, rest = "decoder_model", "decoder_with_past_model"
    if "merged" in name or not name.lower().endswith(".onnx"):
        return None
    return name.replace(rest, first) if rest in name else name.replace(first, rest) if first in name else None


def _beside(model: Path | Url, relative: str) -> Path | Url:
    if isinstance(model, Url):
        return model.beside(relative)
    if not stays_with(model, model.parent, path := model.parent / relative):
        raise InputError(f"{path} is a link that leads outside the model's folder. Copy the file there.")
    return path


def _with_models(models: Sequence[Path | Url], name: str) -> list[Path | Url]:
    """The places of a file that belongs to these models: beside each, and above a folder such as the Hub's `onnx`."""
    places: list[Path | Url] = []
    for model in models:
        if isinstance(model, Url):
            folder = Url(model.beside("").text.rstrip("/"))
            places += [model.beside(name), *([folder.beside(name)] if folder.name.lower() in _EXPORTS else [])]
        else:
            folder_path = model.absolute().parent
            above = [folder_path.parent] if folder_path.name.lower() in _EXPORTS else []
            places += [one / name for one in (folder_path, *above) if stays_with(model, one, one / name)]
    return list(dict.fromkeys(places))


def _model_in(folder: Path) -> Path:
    if packaged := model_in_package(folder):
        return packaged
    found = [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".onnx"]
    found = [path for name in _USUAL_MODELS for path in found if path.name.lower() == name][:1] or found
    found = found or [path for path in [folder / "openvino_model.xml"] if path.is_file()]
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
