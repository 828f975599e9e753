"""What is asked: the files, the targets and the options of a job.

This is also the table of options. A field made by `option`, `file_option` or `limit` is at once a flag, a key of job
files, a field of the API's JSON and of its form, and a part of the command that repeats a run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

from normcheck.schema import codecs
from normcheck.schema.codecs import Codec
from normcheck.schema.flags import (
    FileFlag,
    Flag,
    Group,
    chain_option,
    file_option,
    flags_of,
    limit,
    nested,
    option,
    value_at,
)
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo

CheckName: TypeAlias = Literal["signature", "first_run", "changed_input", "repeat", "swap_backends", "after_timing"]
CHECKS: tuple[CheckName, ...] = get_args(CheckName)
JOB, FILES, GIVEN, DATA, GENERATED, SIGNATURE, RULE, LATENCY, LIMITS, LABELS = Group
# The nodes that may run on another device than the target's. "shapes" are those that do no real arithmetic.
Fallback: TypeAlias = Literal["none", "shapes", "any"]
_TARGET, _DECLARATION, _DERIVED = "RUNTIME:DEVICE", "NAME=float32[1,8]", "from the rounding floor"

# Databases and terminals cannot be trusted with control characters.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
Text: TypeAlias = Annotated[str, Field(min_length=1, max_length=255, pattern=_PRINTABLE)]
LabelValue: TypeAlias = Annotated[str, Field(max_length=255, pattern=_PRINTABLE)]
TargetText: TypeAlias = Annotated[str, AfterValidator(lambda text: str(Target.parse(text)))]
Side: TypeAlias = Annotated[int, Field(ge=1, le=16384)]
Limit: TypeAlias = Annotated[float, Field(ge=0)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, le=86400)]
Shapes: TypeAlias = dict[str, list[Annotated[int, Field(ge=0, le=2**31)]]]


class Request(BaseModel):
    """A document that a user sends. Unknown keys are refused: one could be the limit that would have failed a run."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Limits(Request):
    """Limits on an output's error, which is target - expected. Every limit that is set must hold."""

    l1: Limit | None = limit("LIMIT", "Limit on the mean absolute error.", ("Limit on the mean error (l1)", _DERIVED))
    linf: Limit | None = limit(
        "LIMIT", "Limit on the largest absolute error.", ("Limit on the largest error (linf)", _DERIVED)
    )
    rel_max: Limit | None = limit("LIMIT", "Limit on the largest error over the largest expected value.")
    rtol: Limit | None = limit("LIMIT", "Each error must be within atol + rtol * |expected|.")
    atol: Limit | None = limit("LIMIT", "See rtol. The one left out is 0.")
    cosine: float | None = limit("LEAST", "The least cosine with the expected output.", ge=-1, le=1)
    top_k: int | None = limit("K", "Each row's K largest elements must be the expected ones.", ge=1, le=2**31)
    agreement: float | None = limit("SHARE", "The share of those that must be. Default: 1.", ge=0, le=1)


class Rule(Limits):
    """Limits for all outputs. An output with no limit at all gets the default rule."""

    outputs: dict[str, Limits] = Field(
        default_factory=dict, description="Limits for single outputs, which override those of the same name."
    )

    def limits_for(self, output: str) -> dict[str, float]:
        own = self.outputs.get(output, Limits())
        return self.model_dump(exclude={"outputs"}, exclude_none=True) | own.model_dump(exclude_none=True)


class ImageOptions(Request):
    """How a picture becomes a tensor: (pixel - mean) * scale, with one number for all channels or one for each."""

    size: tuple[Side, Side] | None = option(
        None,
        GIVEN,
        "WxH",
        "Resize pictures to this. Default: the model's size.",
        codecs.SIDES,
        "image_size",
        page=("Size of pictures", "the model's"),
    )
    mean: list[float] = option(
        [0],
        GIVEN,
        "A[,B,C]",
        "Subtracted from pixels, which run from 0 to 255.",
        codecs.FRACTIONS,
        "image_mean",
        page=("Mean of pixels", "0.485,0.456,0.406"),
    )
    scale: list[float] = option(
        [1],
        GIVEN,
        "A[,B,C]",
        "Multiplies them after that. The flag also takes 1/255.",
        codecs.FRACTIONS,
        "image_scale",
        page=("Scale of pixels", "1/255"),
    )
    order: Literal["rgb", "bgr"] = option(
        "rgb", GIVEN, "rgb|bgr", "The model's order of channels. Default: rgb.", codecs.LOWER_CASE, "image_order"
    )
    std: list[Annotated[float, Field(gt=0)]] | None = option(
        None,
        GIVEN,
        "A[,B,C]",
        "Divides them. If it and the mean are at most 1, pixels run from 0 to 1, as in torchvision.",
        codecs.FRACTIONS,
        "image_std",
        page=("Deviation of pixels", "0.229,0.224,0.225"),
    )
    resize: Side | None = option(
        None,
        GIVEN,
        "N",
        "Resize the shorter side to this, and then crop the centre.",
        key="image_resize",
        page=("Shorter side, before a crop", "no crop"),
    )
    filter: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None = option(
        None, GIVEN, "NAME", "bilinear (the default), bicubic, nearest or lanczos.", codecs.LOWER_CASE, "image_filter"
    )
    stated: list[Literal["mean", "scale", "order"]] = Field(
        [], description="These override a preprocessor's config even at their defaults. Default: those that are given."
    )

    @model_validator(mode="before")
    @classmethod
    def _note_stated(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {"stated": [name for name in ("mean", "scale", "order") if name in given]} | given

    def overrides(self, name: Literal["mean", "scale", "order"]) -> bool:
        return name in self.stated or getattr(self, name) != getattr(ImageOptions(), name)

    @property
    def changes_pixels(self) -> bool:
        return self != ImageOptions(stated=self.stated)


class Declared(Request):
    """The signature that the model must have. An empty side is not declared."""

    inputs: list[TensorInfo] = option(
        [], SIGNATURE, _DECLARATION, "An input that the model must have. Name all.", codecs.TENSORS, "declare_input"
    )
    outputs: list[TensorInfo] = option(
        [], SIGNATURE, _DECLARATION, "An output that the model must have. Name all.", codecs.TENSORS, "declare_output"
    )


class Options(Request):
    """Everything about a job but its files and targets."""

    reference: TargetText | None = option(
        None, JOB, _TARGET, "The target that gives the expected outputs.", page=("Reference", "the default")
    )
    rule: Rule = Field(default_factory=Rule)
    outputs: list[str] = option([], JOB, "NAME", "Compare only these tensors, which may be inner ones.", key="output")
    checks: list[CheckName] = option(
        list(CHECKS), JOB, "LIST", f"Some of {', '.join(CHECKS)}; or none.", codecs.some_of("check", CHECKS)
    )
    shapes: Shapes = option(
        {},
        GENERATED,
        "NAME=1x3x224x224",
        "An input's shape, or a dimension's size.",
        codecs.SHAPES,
        "shape",
        page=("Input shape", "image=1x3x224x224"),
    )
    sweep: list[Shapes] = option(
        [],
        LATENCY,
        "NAME=1,2,4",
        "More shapes, or sizes of a dimension, to check and time.",
        codecs.SWEEP,
        max_length=64,
    )
    ranges: dict[str, tuple[float, float]] = option(
        {}, GENERATED, "[NAME=]LOW:HIGH", "The values of one input; * or no name is all floats.", codecs.RANGES, "range"
    )
    zero_missing: bool = option(False, GIVEN, "", "Fill the inputs that are not given with zeros.")
    layouts: dict[str, Literal["NCHW", "NHWC"]] = option(
        {}, GIVEN, "[NAME=]NHWC|NCHW", "How files hold a 4-D tensor; * or no name is all.", codecs.LAYOUTS, "layout"
    )
    image: ImageOptions = Field(default_factory=ImageOptions)
    metrics: list[Text] = option(
        [],
        DATA,
        "NAME",
        "top1, top5, map, miou, psnr, cosine, agreement or a plug-in's. Default: by the labels.",
        codecs.METRICS,
        "metric",
        page=("Metric", "by the labels"),
        max_length=16,
    )
    max_drop: float | None = option(
        None,
        DATA,
        "SHARE",
        "0.01 allows one point of a metric from 0 to 1, and 1% of any other. Default: 1% of the reference's value.",
        codecs.SHARE,
        page=("Largest drop", "1% of the reference's value"),
        ge=0,
        le=1,
    )
    limit: int | None = option(
        None,
        DATA,
        "N",
        "Take a seeded sample of this many, across all classes.",
        page=("Samples", "all"),
        ge=1,
        le=2**31,
    )
    batch: int | None = option(
        None,
        DATA,
        "N",
        "Samples in one call, if the model leaves that open.",
        page=("Samples in one call", "to fit"),
        ge=1,
        le=65536,
    )
    declared: Declared = Field(default_factory=Declared)
    seed: int = option(0, GENERATED, "N", "The seed of generated inputs, and of --limit.", ge=0, lt=2**63)
    time: float = option(
        1,
        LATENCY,
        "SECONDS",
        "Budget per target; 0 checks accuracy only.",
        page=("Seconds of timing per target", "1"),
        ge=0,
        le=86400,
    )
    profile: bool = option(
        False, LATENCY, "", "Also time each node, with the runtime's own profiler.", page=("Also time each node", "")
    )
    margin: float = option(
        0.05, LATENCY, "SHARE", "How much slower than the base is allowed.", codecs.SHARE, ge=0, le=100
    )
    allow_change: bool = option(False, LATENCY, "", "The answers are meant to differ from the base's.")
    compare_time: Seconds = option(45, LATENCY, "SECONDS", "Seconds for each comparison.")
    timeout: Seconds = option(600, LIMITS, "SECONDS", "Seconds for each runtime, beside timing.")
    memory_mb: int | None = option(
        None, LIMITS, "MIB", "For each runtime. Default and most: 80% of the machine's.", key="memory", ge=1, le=2**31
    )
    allow_fallback: bool = option(
        True, JOB, "", "Fail if any node runs on another device.", codecs.NEGATED, "no_fallback"
    )
    allow_arithmetic_fallback: bool = option(
        False,
        JOB,
        "",
        "Let arithmetic run on another device too, and not only shape and index nodes.",
        key="allow_fallback",
        page=("Let arithmetic leave the device", ""),
    )
    allow_software: bool = option(
        False, JOB, "", "Accept a GPU that is emulated in software.", page=("Accept a software device", "")
    )
    diagnose: bool = option(True, JOB, "", "Do not look for the node at fault.", codecs.NEGATED, "no_diagnose")
    diagnose_time: Seconds = option(60, JOB, "SECONDS", "Seconds for each diagnosis.")
    queue_timeout: float | None = option(
        None, LIMITS, "SECONDS", "How long a run waits while no worker can take it.", repeat=False, ge=0, le=604800
    )
    priority: int = option(
        0, LIMITS, "N", "From -100 to 100. On the service, higher runs start first.", repeat=False, ge=-100, le=100
    )
    baseline: Text | None = option(
        None, LATENCY, "BRANCH|COMMIT|JOB", "On the service: compare with that job's model.", codecs.UNLESS_EMPTY
    )
    name: Text | None = option(
        None,
        LABELS,
        "NAME",
        "The model's name. Default: its file name.",
        codecs.UNLESS_EMPTY,
        page=("Name", "the file's name"),
    )
    branch: Text | None = option(
        None, LABELS, "NAME", "The model's branch.", codecs.UNLESS_EMPTY, page=("Branch", ""), repeat=False
    )
    commit: Text | None = option(
        None, LABELS, "HASH", "The model's commit.", codecs.UNLESS_EMPTY, page=("Commit", ""), repeat=False
    )
    labels: dict[Text, LabelValue] = option(
        {}, LABELS, "KEY=VALUE", "Free labels.", codecs.LABELS, "label", page=("Label", "key=value"), repeat=False
    )

    @model_validator(mode="before")
    @classmethod
    def _allow_fallback_as_its_flag(cls, given: Any) -> Any:
        """Alone, `allow_fallback: true` is the flag. A job's document has it by default, but beside the other key."""
        if isinstance(given, dict) and given.get("allow_fallback") is True:
            return {"allow_arithmetic_fallback": True} | given
        return given

    @property
    def fallback(self) -> Fallback:
        return "any" if self.allow_arithmetic_fallback else "shapes" if self.allow_fallback else "none"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.allow_arithmetic_fallback and not self.allow_fallback:
            raise ValueError("--allow-fallback and --no-fallback contradict each other")
        for name, (low, high) in self.ranges.items():
            if low > high:
                raise ValueError(f"the range of {name!r} must go from low to high, not {low:g} to {high:g}")
        if (self.declared.inputs or self.declared.outputs) and "signature" not in self.checks:
            raise ValueError("a declared signature needs the check 'signature'")
        return self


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
        None, LATENCY, _TARGET, "Compare latency with the base on this target.", codecs.UNLESS_EMPTY, "base_target"
    )
    job: Text | None = Field(default=None, description="The job that `baseline` led to.")
    feeding: Feeding | None = Field(default=None, description="That job's, if it had a data set.")

    def files(self) -> list[File]:
        return [*filter(None, (self.model, self.config)), *self.external_data]


class JobSpec(Options):
    """A whole job: its options, its targets, and its files by their content."""

    model: Annotated[File, file_option(..., "MODEL", "The model.", or_text="a URL")]
    targets: Annotated[
        list[TargetText],
        option(
            ...,
            JOB,
            _TARGET,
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
        None, "PATH", "A tokenizer.json, for text. Default: beside the model.", page="Its tokenizer.json"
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
        for key in ("metric", "max_drop", "limit", "batch", "classes", "tokenizer"):
            if not self.dataset and FLAGS[key].write(self) is not None:
                raise ValueError(f"{FLAGS[key].spelt} needs --dataset")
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
        return [*named, *(file for one in others for file in one.files())]


# Every option by its key, and those of them that name files.
FLAGS = flags_of(JobSpec) | {
    "sha256": Flag(FILES, "HEX", "The SHA-256 that the model must have.", codecs.CHECKSUM, "sha256", place=("model",))
}
FILE_FLAGS = {key: flag for key, flag in FLAGS.items() if isinstance(flag, FileFlag)}
# Those that can be typed on a command line or in a job file.
TYPED_FLAGS = {key: flag for key, flag in FLAGS.items() if flag.metavar is not None}
