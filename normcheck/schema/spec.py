"""What is asked: the files, the targets and the options of a job."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self, TypeAlias, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo

CheckName: TypeAlias = Literal["signature", "first_run", "changed_input", "repeat", "swap_backends", "after_timing"]
CHECKS: tuple[CheckName, ...] = get_args(CheckName)
SHA256 = r"^[0-9a-f]{64}$"

# Databases and terminals cannot be trusted with control characters.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
Text: TypeAlias = Annotated[str, Field(min_length=1, max_length=255, pattern=_PRINTABLE)]
LabelValue: TypeAlias = Annotated[str, Field(max_length=255, pattern=_PRINTABLE)]
TargetText: TypeAlias = Annotated[str, AfterValidator(lambda text: str(Target.parse(text)))]
Side: TypeAlias = Annotated[int, Field(ge=1, le=16384)]
Limit: TypeAlias = Annotated[float, Field(ge=0)]
Shapes: TypeAlias = dict[str, list[Annotated[int, Field(ge=1, le=2**31)]]]


class Request(BaseModel):
    """A misspelt key must not be ignored: it could be the limit that would have failed the run."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Limits(Request):
    """Every limit that is set must hold. With d = target - expected:"""

    l1: Limit | None = Field(default=None, description="mean |d| <= l1")
    linf: Limit | None = Field(default=None, description="max |d| <= linf")
    rel_max: Limit | None = Field(default=None, description="max |d| <= rel_max * max |expected|")
    rtol: Limit | None = Field(default=None, description="each |d| <= atol + rtol * |expected|")
    atol: Limit | None = Field(default=None, description="see rtol; the one left out is 0")
    cosine: float | None = Field(default=None, ge=-1, le=1, description="the cosine with expected >= cosine")
    top_k: int | None = Field(default=None, ge=1, le=2**31, description="each row's k largest are the expected ones")
    agreement: float | None = Field(default=None, ge=0, le=1, description="the share of them that must be; else 1")


class Rule(Limits):
    """Limits for all outputs. An output with no limit at all gets the default rule."""

    outputs: dict[str, Limits] = Field(
        default_factory=dict, description="Limits for single outputs, which override those of the same name."
    )

    def limits_for(self, output: str) -> dict[str, float]:
        own = self.outputs.get(output, Limits())
        return self.model_dump(exclude={"outputs"}, exclude_none=True) | own.model_dump(exclude_none=True)


class ImageOptions(Request):
    """How a picture becomes a tensor: (pixel - mean) * scale, with pixels from 0 to 255."""

    size: tuple[Side, Side] | None = Field(default=None, description="Width and height. Default: the model's.")
    mean: list[float] = Field(default=[0], description="One number, or one for each channel in `order`.")
    scale: list[float] = [1]
    order: Literal["rgb", "bgr"] = "rgb"


class Declared(Request):
    """The signature that the model must have. An empty side is not declared."""

    inputs: list[TensorInfo] = []
    outputs: list[TensorInfo] = []


class Options(Request):
    """Everything about a job but its files and targets."""

    reference: TargetText | None = Field(default=None, description="The target that gives expected outputs.")
    rule: Rule = Field(default_factory=Rule)
    outputs: list[str] = Field(default=[], description="The tensors to compare. Default: the model's outputs.")
    checks: list[CheckName] = Field(default=list(CHECKS), description="An empty list only measures.")
    shapes: Shapes = Field(default={}, description="An input's shape, or the one size of a symbolic dimension.")
    sweep: list[Shapes] = Field(default=[], max_length=64, description="More shapes to check and time, one by one.")
    ranges: dict[str, tuple[float, float]] = Field(
        default={}, description="Lowest and highest generated value by input; '*' is every float input."
    )
    zero_missing: bool = Field(default=False, description="Fill the inputs that are not given with zeros.")
    layouts: dict[str, Literal["NCHW", "NHWC"]] = Field(
        default={}, description="How the four-dimensional tensors lie in the job's files, by name; '*' is all."
    )
    image: ImageOptions = Field(default_factory=ImageOptions)
    declared: Declared = Field(default_factory=Declared)
    seed: int = Field(default=0, ge=0, lt=2**63)
    time: float = Field(default=1, ge=0, le=86400, description="Seconds of timing per target.")
    profile: bool = Field(default=False, description="Also time each node, in a separate pass.")
    margin: float = Field(default=0.05, ge=0, le=100, description="The share by which it may be slower than a base.")
    compare_time: float = Field(default=45, gt=0, le=86400, description="Seconds after which no pair is added to five.")
    timeout: float = Field(default=600, gt=0, le=86400, description="Seconds per runtime, beside timing.")
    memory_mb: int | None = Field(default=None, ge=1, le=2**31, description="Default and most: 80% of the machine's.")
    allow_fallback: bool = Field(default=True, description="Whether some nodes may run on another device.")
    diagnose: bool = True
    diagnose_time: float = Field(default=60, gt=0, le=86400, description="Seconds for each diagnosis.")
    queue_timeout: float | None = Field(
        default=None, ge=0, le=604800, description="Seconds that a run waits while no worker can take it."
    )
    priority: int = Field(default=0, ge=-100, le=100, description="On the service, higher runs start first.")
    baseline: Text | None = Field(default=None, description="A branch, commit or job whose model is to be the base.")
    name: Text | None = Field(default=None, description="The model's name. Default: its file name.")
    branch: Text | None = None
    commit: Text | None = None
    labels: dict[Text, LabelValue] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, (low, high) in self.ranges.items():
            if low > high:
                raise ValueError(f"the range of {name!r} must go from low to high, not {low:g} to {high:g}")
        if (self.declared.inputs or self.declared.outputs) and "signature" not in self.checks:
            raise ValueError("a declared signature needs the check 'signature'")
        return self


class File(Request):
    """A file by its content. `filename` tells its format and is shown, but is never used as a path."""

    filename: Text
    sha256: str = Field(pattern=SHA256)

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


class Base(Request):
    """The other side of a paired comparison of latency. What it leaves out is the job's own."""

    model: File | None = None
    config: File | None = None
    external_data: list[File] = []
    target: TargetText | None = None
    job: Text | None = Field(default=None, description="The job that `baseline` led to.")

    def files(self) -> list[File]:
        return [*filter(None, (self.model, self.config)), *self.external_data]


class JobSpec(Options):
    model: File
    targets: list[TargetText] = Field(min_length=1)
    config: File | None = Field(default=None, description="The second file of a two-file format.")
    external_data: list[File] = Field(default=[], description="The files that an ONNX model refers to.")
    reference_model: File | None = Field(default=None, description="The model that the reference runs instead.")
    reference_data: list[File] = Field(default=[], description="The files that it refers to.")
    attachments: list[File] = Field(default=[], description="The files that targets name, such as a schedule.")
    custom_ops: list[CustomOp] = []
    inputs: list[TensorFile] = []
    expected: list[TensorFile] = []
    base: Base | None = Field(default=None, description="With a base, each run is also a paired comparison.")

    @field_validator("targets")
    @classmethod
    def _one_run_per_target(cls, targets: list[str]) -> list[str]:
        return list(dict.fromkeys(targets))

    @property
    def model_name(self) -> str:
        return self.name or self.model.filename

    def model_files(self) -> list[File]:
        """Everything that decides what the model computes."""
        optional = (self.config, *(op.file for op in self.custom_ops))
        return [self.model, *filter(None, optional), *self.external_data, *self.attachments]

    def files(self) -> list[File]:
        original = [self.reference_model, *self.reference_data] if self.reference_model else []
        return [*self.model_files(), *original, *self.inputs, *self.expected, *(self.base or Base()).files()]
