"""A whole job: its targets and its files by their content, beside its options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, JsonValue, field_validator, model_validator

from normcheck.schema import codecs
from normcheck.schema.codecs import Codec
from normcheck.schema.flags import (
    FileFlag,
    Flag,
    chain_option,
    file_option,
    flags_of,
    nested,
    option,
    value_at,
)
from normcheck.schema.options import (
    FILES,
    JOB,
    LATENCY,
    TARGET_METAVAR,
    ImageOptions,
    Options,
    Request,
    TargetText,
    Text,
)


class File(Request):
    """A file by its content. `filename` tells its format and is shown, but is never used as a path."""

    filename: Text
    sha256: str = Field(pattern=codecs.SHA256)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.filename).suffix.lower()


# Gives the path on this machine at which a file's content lies.
Locate: TypeAlias = Callable[[File], Path]


class TensorFile(File):
    name: str | None = Field(default=None, description="The tensor that the file holds, if it does not say.")


class CustomOp(Request):
    name: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,63}$")
    file: File | None = Field(default=None, description="Null for a library that the worker's operator installed.")


def _tensor_sources(files: Iterable[TensorFile]) -> list[str]:
    """Write tensor files as they are typed. Those of a test folder are one set only when their folder is named."""
    sources, last_folder = [], None
    for file in files:
        folder = str(PurePosixPath(file.filename).parent)
        if file.name or folder == "." or file.suffix != ".pb":
            sources.append(f"{file.name}={file.filename}" if file.name else file.filename)
        elif folder != last_folder:
            sources.append(folder)
        last_folder = folder
    return sources


_TENSOR_FILES = Codec(write=_tensor_sources)
_LIBRARIES = Codec(
    write=lambda ops: [f"{op.name}={op.file.filename}" if op.file else op.name for op in ops],
    item_name=codecs.before_first_equals,
)


class ModelFiles(Request):
    """One model with its other files."""

    model: File
    config: File | None = Field(default=None, description="The second file of a two-file model.")
    external_data: list[File] = Field(default=[], description="The files that it refers to.")

    def files(self) -> list[File]:
        return [*filter(None, (self.model, self.config)), *self.external_data]


class Feeding(Request):
    """How a job gave samples to its model. A retrained model may take them otherwise than its base does."""

    image: dict[str, JsonValue] = Field(description="The job's `image`.")
    classes: File | None = None
    preprocessor: File | None = None
    tokenizer: File | None = None

    @field_validator("image")
    @classmethod
    def _are_image_options(cls, image: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return ImageOptions.model_validate(image).model_dump(mode="json")

    def files(self) -> list[File]:
        return [*filter(None, (self.classes, self.preprocessor, self.tokenizer))]

    def applied_to(self, spec: "JobSpec") -> "JobSpec":
        return spec.model_copy(update=dict(self) | {"image": ImageOptions.model_validate(self.image)})


class Base(Request):
    """The other side of a paired comparison. What it leaves out is the job's own."""

    model: File | None = file_option(
        None,
        "MODEL",
        "Compare answers and latency with this model.",
        "base_model",
        page="A base model, to compare with",
    )
    config: File | None = file_option(None, "FILE", "The base's second file.", "base_config")
    external_data: list[File] = file_option([], None, "The files that the base refers to.", "base_data")
    target: TargetText | None = option(
        None,
        LATENCY,
        TARGET_METAVAR,
        "Compare latency with the base on this target.",
        codecs.UNLESS_EMPTY,
        "base_target",
    )
    job: Text | None = Field(default=None, description="The job that `baseline` led to.")
    feeding: Feeding | None = Field(default=None, description="That job's, if it had a data set.")
    attachments: list[File] = Field(default=[], description="That job's, where this one's of the same name differ.")

    def files(self) -> list[File]:
        return [*filter(None, (self.model, self.config)), *self.external_data, *self.attachments]


class JobSpec(Options):
    """A whole job: its options, its targets, and its files by their content."""

    model: Annotated[File, file_option(..., "MODEL", "The model.", or_text="a URL")]
    targets: Annotated[
        list[TargetText],
        option(
            ...,
            JOB,
            TARGET_METAVAR,
            "Where to run, such as openvino:cpu. Repeat for more.",
            key="target",
            page=("Another target", "openvino:cpu,precision=f16"),
        ),
    ] = Field(min_length=1)
    config: File | None = file_option(
        None, "FILE", "The second file of a two-file model.", page="Second file of a two-file model"
    )
    external_data: list[File] = file_option(
        [], None, "The files that an ONNX model refers to.", page="External data of an ONNX model"
    )
    reference_model: File | None = chain_option(
        "MODEL",
        "The original, which the reference runs instead. Repeat for a chain, nearest first: the last is the truth.",
    )
    reference_config: File | None = file_option(None, None, "The original's second file.")
    reference_data: list[File] = file_option([], None, "The files that the original refers to.")
    reference_between: list[ModelFiles] = Field(
        default=[], max_length=16, description="The models between `model` and `reference_model`, nearest first."
    )
    attachments: list[File] = file_option([], None, "The files that targets name, such as a schedule.", "attachment")
    custom_ops: list[CustomOp] = file_option(
        [],
        "NAME[=FILE]",
        "A library of operators, or one that workers have.",
        "custom_op",
        _LIBRARIES,
        or_text="the name of a library that workers have",
    )
    inputs: list[TensorFile] = file_option(
        [],
        "[NAME=]PATH",
        "Tensor files or a test folder. Default: generated.",
        codec=_TENSOR_FILES,
        page="Inputs (else generated)",
    )
    expected: list[TensorFile] = file_option(
        [],
        "[NAME=]PATH",
        "Their right outputs. Default: the reference's.",
        codec=_TENSOR_FILES,
        page="Expected outputs (else the reference's)",
    )
    dataset: File | None = file_option(
        None,
        "PATH",
        "Samples for a metric: class folders, .npz, .safetensors, Parquet, CSV, JSON Lines or COCO's annotations.",
        page="A data set, for a metric (a folder as .zip)",
    )
    classes: File | None = file_option(
        None, "FILE", "The classes in the model's order: one to a line, or a config.json.", page="Its order of classes"
    )
    preprocessor: File | None = file_option(
        None, "FILE", "A preprocessor_config.json. Default: beside the model.", page="Its preprocessor_config.json"
    )
    tokenizer: File | None = file_option(
        None,
        "PATH",
        "A tokenizer.json, for text. Default: beside the model.",
        page="A tokenizer.json, also for prompts",
    )
    prompts: File | None = file_option(
        None, "FILE", "Prompts for --generate: one to a line, or JSON Lines.", page="Prompts, one to a line"
    )
    base: Base | None = Field(default=None, description="With a base, each run is also a paired comparison.")

    @field_validator("targets")
    @classmethod
    def _one_run_per_target(cls, targets: list[str]) -> list[str]:
        return list(dict.fromkeys(targets))

    @model_validator(mode="after")
    def _chain_has_an_end(self) -> Self:
        if self.reference_between and not self.reference_model:
            raise ValueError("reference_between needs reference_model, the original at the end of the chain")
        return self

    @model_validator(mode="after")
    def _data_options_have_data(self) -> Self:
        if self.dataset and (self.inputs or self.expected):
            raise ValueError("--dataset takes the place of --inputs and --expected. Leave them out")
        for keys, is_there, needed in (
            (("metric", "limit", "batch", "classes"), self.dataset, "--dataset"),
            (("max_drop", "tokenizer", "context"), self.dataset or self.generate, "--dataset or --generate"),
            (("prompt", "prompts"), self.generate, "--generate, with the number of tokens"),
        ):
            for key in () if is_there else keys:
                if FLAGS[key].write(self) is not None:
                    raise ValueError(f"{FLAGS[key].spelt} needs {needed}")
        if "cache" in self.checks and not self.decodes:
            raise ValueError("the check 'cache' needs --generate")
        return self

    @classmethod
    def of(cls, options: Options, rest: Mapping[str, Any], originals: Sequence[ModelFiles] = ()) -> Self:
        """Make a job of its options, its originals, and the other fields' values by the keys of their flags."""
        given = nested((FLAGS[key].place, value) for key, value in rest.items() if value or key in ("target", "name"))
        if originals:
            *between, truth = originals
            given |= {"reference_model": truth.model, "reference_config": truth.config}
            given |= {"reference_data": truth.external_data, "reference_between": between}
        return cls.model_validate(options.model_dump() | given)

    @property
    def originals(self) -> list[ModelFiles]:
        """The models that the job's was made from, nearest first. The last is the truth."""
        if not self.reference_model:
            return []
        truth = ModelFiles(model=self.reference_model, config=self.reference_config, external_data=self.reference_data)
        return [*self.reference_between, truth]

    def chain_names(self) -> list[str]:
        """Name the job's model and then its originals, no two alike.

        Uploads come without their folders, so an original that shares its file name is known by its step, counted from
        the truth.
        """
        names = [self.model.filename, *(original.model.filename for original in self.originals)]
        return [
            f"{name} (step {len(names) - at})" if at and names.count(name) > 1 else name
            for at, name in enumerate(names)
        ]

    @property
    def has_own_inputs(self) -> bool:
        return bool(self.inputs or self.dataset or self.zero_missing)

    @property
    def model_name(self) -> str:
        return self.name or self.model.filename

    def model_files(self) -> list[File]:
        """List every file that decides what the model computes."""
        optional = (self.config, *(op.file for op in self.custom_ops))
        return [self.model, *filter(None, optional), *self.external_data, *self.attachments]

    def files(self) -> list[File]:
        """List every file that the job names."""
        values = (value_at(self, flag.place) for flag in FILE_FLAGS.values())
        items = (item for value in values for item in (value if isinstance(value, list) else [value]))
        named = [file for item in items if (file := item.file if isinstance(item, CustomOp) else item)]
        others = [*self.reference_between, *filter(None, [self.base and self.base.feeding])]
        named += self.base.attachments if self.base else []
        return [*named, *(file for one in others for file in one.files())]


# Every option by its key, and those of them that name files.
FLAGS = flags_of(JobSpec) | {
    "sha256": Flag(FILES, "HEX", "The SHA-256 that the model must have.", codecs.CHECKSUM, "sha256", place=("model",))
}
FILE_FLAGS = {key: flag for key, flag in FLAGS.items() if isinstance(flag, FileFlag)}
# Those that can be typed on a command line or in a job file.
TYPED_FLAGS = {key: flag for key, flag in FLAGS.items() if flag.metavar is not None}
