"""A model's files on this machine, in any role: the candidate, its original, or the base of a comparison."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from normcheck import formats
from normcheck.errors import InputError, suggest
from normcheck.formats import onnx
from normcheck.formats.base import Format, ModelInfo
from normcheck.runtimes.base import Setup
from normcheck.runtimes.decoder import call_inputs, empty_cache
from normcheck.runtimes.wiring import Wiring
from normcheck.schema.spec import File, JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck.signature import COMPARABLE, CONTAINERS, TensorInfo, Tensors


@dataclass(frozen=True)
class Model:
    """One model: where its files lie, what they say, and which of its tensors are read."""

    filename: str
    # The SHA-256 of every file that decides what it computes, and a word for any change to that.
    hashes: tuple[str, ...]
    format: Format
    info: ModelInfo
    path: Path
    # The second file of a two-file format.
    config: Path | None
    # By the relative path under which the model looks for each.
    external_data: dict[str, Path]
    # The files that targets name, by that name.
    attachments: dict[str, Path]
    custom_ops: dict[str, Path]
    # The tensors that a call returns.
    outputs: dict[str, TensorInfo] = field(default_factory=dict)
    # Whether its random operators are made to give the same noise on every runtime, when it is staged.
    fixed_noise: bool = False
    # Whether the files are known to lie as a runtime needs them.
    staged: bool = False
    # Whether it is run for the right answer, and not to test the runtime.
    as_truth: bool = False
    # For a language model: how it takes its tokens and its cache, and its other file if it has two.
    wiring: Wiring | None = None
    partner: "Model | None" = None

    @property
    def parts(self) -> list["Model"]:
        """A language model's files, first the one that takes the prompt."""
        files = [replace(self, partner=None), *filter(None, [self.partner])]
        return sorted(files, key=lambda one: not (one.wiring and one.wiring.starts_only))

    def first_inputs(self, prompt: Sequence[int]) -> Tensors:
        """Those of the first call on one file of a language model, for which a runtime may compile it."""
        assert self.wiring
        inputs = call_inputs(self.wiring, prompt[: self.wiring.tokens_per_call], 0) | empty_cache(self.wiring)
        return self.in_file_order(inputs)

    def returning(self, names: Sequence[str]) -> "Model":
        """The model with these tensors as its outputs or, with no name, with those of its file."""
        final = {info.name: info for info in self.info.signature.outputs}
        known = final | {name: info for name, info in self.info.inner.items() if name not in final}
        for name in names:
            if name not in known:
                raise InputError(f"--output: the model has no tensor {name!r}: {suggest(name, known)}")
        outputs = {name: known[name] for name in names} or final
        for info in (*self.info.signature.inputs, *outputs.values()):
            is_input = info.name in self.info.input_names
            if info.as_held().dtype not in (None, *COMPARABLE) or (is_input and info.dtype in CONTAINERS):
                raise InputError(
                    f"{info.name!r} is of type {info.dtype}, which normcheck cannot "
                    + ("feed. Export it as a plain tensor." if is_input else "compare. Choose others with --output.")
                )
        return replace(self, outputs=outputs)

    def in_file_order(self, inputs: Tensors) -> Tensors:
        return {name: inputs[name] for name in self.info.input_names}

    def setup(self, target: Target, inputs: Tensors) -> Setup:
        """What an adapter is told of this model. `inputs` are those of the first call."""
        return Setup(
            device=target.device,
            format=self.format.name,
            model=str(self.path),
            config=str(self.config) if self.config else None,
            shapes={name: list(array.shape) for name, array in inputs.items()},
            outputs=list(self.outputs),
            external_data=list(self.external_data),
            index=target.index,
            precision=target.precision,
            threads=int(target.keys.get("threads", 0)) or None,
            optimize="optimize" not in target.keys,
            options=target.own_options | {key: str(self.attachments[name]) for key, name in target.files.items()},
            custom_ops={name: str(path) for name, path in self.custom_ops.items()},
            unused_inputs=sorted(self.info.unused_inputs),
            model_precision=self.info.precision,
            as_truth=self.as_truth,
        )


@dataclass(frozen=True)
class ModelReader:
    """Reads the models of one job, and checks that each has the files that it and the job's targets need."""

    locate: Locate
    # The libraries of operators that this machine's operator has installed, by name.
    installed_ops: Mapping[str, Path]
    # An original's other files are given in other ways, which its errors must name.
    of_originals: bool = False

    def read(self, spec: JobSpec, file: File, config: File | None, data: Sequence[File]) -> Model:
        path, second = self.locate(file), self.locate(config) if config else None
        model_format, info = formats.read_model(file.filename, path, second, spec.targets)
        if config and model_format is onnx.FORMAT and spec.decodes:
            own, partner = (self.read(spec, one, None, data) for one in (file, config))
            return replace(own, hashes=(*own.hashes, config.sha256), partner=partner)
        libraries = {
            op.name: self.locate(op.file) if op.file else self.installed_ops.get(op.name) for op in spec.custom_ops
        }
        files = (file, config, *data, *(op.file for op in spec.custom_ops), *spec.attachments)
        # Stored outputs were made with the real noise.
        fixed_noise = bool(info.random_operators) and info.noise_can_be_fixed and not spec.expected
        return Model(
            filename=file.filename,
            hashes=(*(one.sha256 for one in files if one), *["fixed noise"] * fixed_noise),
            fixed_noise=fixed_noise,
            format=model_format,
            info=info.with_open_shapes(),
            path=path,
            config=self._config(file, config, model_format, info),
            external_data=self._external_data(file, data, info),
            attachments=self._attachments(spec, model_format, info),
            custom_ops={name: library for name, library in libraries.items() if library},
        )

    def _config(self, file: File, config: File | None, model_format: Format, info: ModelInfo) -> Path | None:
        if config is None:
            if info.config_bytes:
                fix = (
                    "Put it beside it, or send it as reference_config" if self.of_originals else "Give it with --config"
                )
                raise InputError(f"{file.filename} needs its {model_format.config_suffix} file. {fix}.")
            return None
        if model_format.config_suffix is None:
            option = "reference_config" if self.of_originals else "--config"
            raise InputError(f"{model_format.title} models have no second file. Leave {option} out.")
        return self._whole(config, info.config_bytes)

    def _external_data(self, file: File, data: Sequence[File], info: ModelInfo) -> dict[str, Path]:
        found = {}
        for location, size in info.external_data.items():
            sent = _sent_as(location, data, info.external_data)
            if sent is None:
                option = "reference_data" if self.of_originals else "external_data"
                raise InputError(f"{file.filename} keeps weights in {location!r}. Send that file as {option}.")
            found[location] = self._whole(sent, size)
        return found

    def _attachments(self, spec: JobSpec, model_format: Format, info: ModelInfo) -> dict[str, Path]:
        others = (spec.reference, spec.base.target if spec.base else None)
        targets = [Target.parse(text) for text in (*spec.targets, *filter(None, others))]
        all_names = {name for target in targets for name in target.files.values()}
        layers = {*info.inner, *(output.name for output in info.signature.outputs)}
        found = {}
        for target in targets:
            for key, name in target.files.items():
                file = _sent_as(name, spec.attachments, all_names)
                if file is None:
                    raise InputError(f"{target} names the file {name!r}. Send it as an attachment.")
                found[name], check = self.locate(file), target.adapter.options[key].check_file
                assert check
                try:
                    check(found[name], model_format.name, layers)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
        return found

    def _whole(self, file: File, size: int) -> Path:
        path = self.locate(file)
        if path.stat().st_size < size:
            formats.refuse_placeholder(file.filename, path)
            raise InputError(
                f"{file.filename} is truncated: it has {path.stat().st_size:,} bytes and the model needs {size:,}. "
                "Download or export it again."
            )
        return path


def _sent_as(name: str, files: Sequence[File], all_names: Collection[str]) -> File | None:
    """The file with this name or, since curl sends only that, with its last part if no other name ends so."""
    last = PurePosixPath(name).name
    unique = all(other == name or PurePosixPath(other).name != last for other in all_names)
    by_name = {file.filename: file for file in files}
    return by_name.get(name) or (by_name.get(last) if unique else None)


@contextmanager
def stage(model: Model) -> Iterator[Model]:
    """Lay the model's files out as runtimes expect them, until the block ends. Staging it again costs nothing."""
    if model.partner:
        with stage(replace(model, partner=None)) as own, stage(model.partner) as partner:
            yield replace(own, partner=partner)
        return
    final = {info.name for info in model.info.signature.outputs}
    inner = [name for name in model.outputs if name not in final] if model.format is onnx.FORMAT else []
    if model.staged or (not (inner or model.fixed_noise) and _usable_in_place(model)):
        yield replace(model, staged=True)
        return
    with stage_unwritten(model) as staged:
        if inner or model.fixed_noise:
            onnx.expose(model.path, inner, staged.path, fixed_noise=model.fixed_noise)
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
