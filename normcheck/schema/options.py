"""The options of a job: everything about it but its files and targets.

With `spec.py`, this is the table of options. A field made by `option`, `file_option` or `limit` is at once a flag, a
key of job files, a field of the API's JSON and of its form, and a part of the command that repeats a run.
"""

from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from normcheck.schema import codecs
from normcheck.schema.flags import (
    Group,
    limit,
    option,
)
from normcheck.schema.targets import Target
from normcheck.signature import TensorInfo

CheckName: TypeAlias = Literal[
    "signature", "first_run", "changed_input", "repeat", "swap_backends", "after_timing", "cache"
]
# The checks of every model. Only a language model has `cache`, and older workers would refuse a job that lists it.
CHECKS: tuple[CheckName, ...] = get_args(CheckName)[:-1]
JOB, FILES, GIVEN, DATA, LANGUAGE, GENERATED, SIGNATURE, RULE, LATENCY, LIMITS, LABELS = Group
# The nodes that may run on another device than the target's. "shapes" are those that do no real arithmetic.
Fallback: TypeAlias = Literal["none", "shapes", "any"]
# The project of the jobs that name none.
DEFAULT_PROJECT = "default"
PERPLEXITY = ("perplexity", "ppl")
# The most tokens of one text that perplexity takes at once, unless --context says more.
USUAL_WINDOW = 2048
TARGET_METAVAR, _DECLARATION, _DERIVED = "RUNTIME:DEVICE", "NAME=float32[1,8]", "from the rounding floor"

# Databases and terminals cannot be trusted with control characters.
_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
Text: TypeAlias = Annotated[str, Field(min_length=1, max_length=255, pattern=_PRINTABLE)]
# A database's index holds it together with a name and a branch, so it is shorter than those.
ProjectName: TypeAlias = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100, pattern=_PRINTABLE)
]
LabelValue: TypeAlias = Annotated[str, Field(max_length=255, pattern=_PRINTABLE)]
TargetText: TypeAlias = Annotated[str, AfterValidator(lambda text: str(Target.parse(text)))]
Side: TypeAlias = Annotated[int, Field(ge=1, le=16384)]
Limit: TypeAlias = Annotated[float, Field(ge=0)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, le=86400)]
Shapes: TypeAlias = dict[str, list[Annotated[int, Field(ge=0, le=2**31)]]]
Prompt: TypeAlias = Annotated[str, Field(min_length=1, max_length=2**20, pattern=r"^[^\x00]*$")]


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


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
        None, JOB, TARGET_METAVAR, "The target that gives the expected outputs.", page=("Reference", "the default")
    )
    rule: Rule = Field(default_factory=Rule)
    outputs: list[str] = option([], JOB, "NAME", "Compare only these tensors, which may be inner ones.", key="output")
    checks: list[CheckName] = option(
        list(CHECKS),
        JOB,
        "LIST",
        f"Some of {', '.join(CHECKS)} and, with --generate, cache; or none.",
        codecs.some_of("check", get_args(CheckName)),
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
        "top1, top5, map, miou, psnr, cosine, agreement, perplexity or a plug-in's. Default: by the labels.",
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
    generate: int | None = option(
        None,
        LANGUAGE,
        "N",
        "Generate this many tokens for each prompt, and judge and time every step.",
        page=("Tokens to generate, for a language model", "none"),
        ge=1,
        le=32768,
    )
    prompt: Annotated[list[Prompt], BeforeValidator(_listed)] = option(
        [], LANGUAGE, "TEXT", "Repeat for more. Default: two sentences.", page=("Prompt", ""), max_length=1000
    )
    context: int | None = option(
        None,
        LANGUAGE,
        "N",
        "The most tokens that it takes, and perplexity's window. Default: by its graph and config.json, up to 2048.",
        ge=2,
        le=2**20,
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
    timeout: Seconds = option(
        600, LIMITS, "SECONDS", "Seconds for each runtime, beside timing, and for normcheck's own work."
    )
    memory_mb: int | None = option(
        None,
        LIMITS,
        "MIB",
        "For each runtime, and for normcheck's own work. Default and most: 80% of the machine's.",
        key="memory",
        ge=1,
        le=2**31,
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
        False, JOB, "", "Accept a device that is emulated in software.", page=("Accept a software device", "")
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
    project: ProjectName | None = option(
        None,
        LABELS,
        "NAME",
        "On the service: whose names, baselines and history these are. Default: the repository.",
        codecs.UNLESS_EMPTY,
        page=("Project", "the default"),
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

    @property
    def decodes(self) -> bool:
        """Whether it asks for a language model."""
        return bool(self.generate) or any(name.lower() in PERPLEXITY for name in self.metrics)

    @property
    def checks_cache(self) -> bool:
        return "cache" in self.checks or self.checks == list(CHECKS)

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
