"""What is answered. These types are the job document of `--json` and of the API."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from normcheck.schema.options import CheckName
from normcheck.schema.spec import JobSpec
from normcheck.signature import Signature

Outcome: TypeAlias = Literal[
    "pass",
    "measured",
    "mismatch",
    "crash",
    "timeout",
    "unsupported",
    "fallback",
    "slower",
    "unavailable",
    "error",
    "inconclusive",
    "cancelled",
]
Verdict: TypeAlias = Literal["pass", "measured", "fail", "inconclusive"]
Cause: TypeAlias = Literal["node", "fusion", "precision", "nondeterministic", "reference", "unknown"]
State: TypeAlias = Literal["queued", "running", "finished", "cancelled"]
# JSON has no spelling for the last three.
Element: TypeAlias = int | float | Literal["nan", "inf", "-inf"]

FAILURES = {"fail", "mismatch", "crash", "timeout", "unsupported", "fallback", "slower"}


def verdict_of(outcomes: Iterable[str | None]) -> Verdict:
    """Give the one verdict of a job's outcomes, or of several jobs' verdicts."""
    seen = set(outcomes)
    if seen & FAILURES:
        return "fail"
    if seen == {"pass"}:
        return "pass"
    return "measured" if seen and seen <= {"measured", "pass"} else "inconclusive"


class Document(BaseModel):
    # Unknown keys are ignored, so that a client keeps working when the service learns to say more.
    model_config = ConfigDict(allow_inf_nan=False, json_schema_serialization_defaults_required=True)


class WorstElement(Document):
    index: list[int]
    got: Element
    expected: Element


class ErrorBin(Document):
    up_to: float = Field(description="A power of ten, ten times the bin's lower end; 0 for the exact elements.")
    count: int


class OutputResult(Document):
    """One output of one inference. Norms cover the elements that are finite on both sides."""

    name: str
    input_set: str = Field(description="A given set's number, 'generated', or a derived set's label.")
    passed: bool | None = Field(description="Null with no finite value, or where rounding can jump.")
    message: str | None = None
    rule: Literal["floor", "default", "explicit", "exact"] | None = None
    limits: dict[str, float] = {}
    l1: float | None = None
    linf: float | None = None
    l2_rel: float | None = None
    cosine: float | None = None
    max_expected: float | None = None
    floors: float | None = Field(default=None, description="The error as a multiple of the rounding floor.")
    floor_rms: float | None = None
    floor_linf: float | None = None
    top1_agreement: float | None = None
    top_k_agreement: float | None = None
    nonfinite_mismatches: int = 0
    histogram: list[ErrorBin] = Field(
        default=[],
        description="Of |d|, for the cold call and for outputs that fail. Above 262,144 elements, of a sample.",
    )
    worst: WorstElement | None = None

    @property
    def is_broken(self) -> bool:
        """Whether it fails in a way that no norm shows, as with a NaN or a wrong shape."""
        return self.passed is False and (self.nonfinite_mismatches > 0 or (self.linf is None and self.l2_rel is None))


class Check(Document):
    name: CheckName
    passed: bool | None = Field(default=None, description="Null when it was skipped or could not decide.")
    skipped: bool = False
    message: str | None = Field(default=None, description="Why it failed or was skipped.")
    outputs: list[OutputResult] = []


class Latency(Document):
    load_ms: float | None = None
    prepare_ms: float | None = None
    first_ms: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    warmup_calls: int = 0
    samples_ms: list[float] = []
    peak_memory_mb: float | None = Field(default=None, description="The runtime's process, in MiB resident.")


class Change(Document):
    """The candidate's answers against the base's, under the job's rule."""

    changed: bool | None = Field(description="Null where the rule gave no verdict.")
    message: str
    reference: str | None = Field(default=None, description="The target that ran the base.")
    outputs: list[OutputResult] = Field(default=[], description="Each output, on the input set where it moved most.")


class FirstTokenRatio(Document):
    """The candidate's time to the first token over the base's, from the same pairs as its time per token."""

    ratio: float
    low: float
    high: float
    base_ms: float
    candidate_ms: float


class Comparison(Document):
    """The candidate's latency over the base's, from pairs of fresh processes, and how its answers moved.

    The latency of a generation is its mean time per token.
    """

    ratio: float
    low: float
    high: float
    confidence: float = Field(description="That the true ratio lies from `low` to `high`, at whichever pair it stops.")
    margin: float
    ratios: list[float] = Field(description="One for each pair, in the order measured. None if the sides are the same.")
    base_p50_ms: float
    candidate_p50_ms: float
    base_model: str = Field(description="Its file name.")
    base_target: str
    base_runtime_version: str | None = None
    answers: Change | None = Field(default=None, description="Null with no checks, or with one model on both sides.")
    first_token: FirstTokenRatio | None = None
    seconds: float


class NodeTime(Document):
    """One node's time, as the runtime's own profiler names and measures it. Fused nodes are one."""

    node: str
    operator: str
    ms: float = Field(description="For one call.")
    share: float


class SweepPoint(Document):
    shapes: dict[str, list[int]] = Field(description="Of every input.")
    outcome: Outcome
    message: str | None = None
    reference: str | None = Field(default=None, description="What its outputs were compared with.")
    batch_size: int = Field(description="The first size of the first input.")
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    items_per_second: float | None = Field(default=None, description="The batch size over the mean latency.")
    peak_memory_mb: float | None = None


class InputSet(Document):
    """An input set that was generated in whole or in part, or derived from the user's."""

    label: str = Field(description="As in an output's `input_set`.")
    shapes: dict[str, list[int]] = Field(description="Of every input.")
    generated: list[str] = Field(description="The inputs that the user did not give.")


class Host(Document):
    name: str
    os: str
    cpu: str
    cores: int | None
    python: str
    normcheck: str


class Environment(Document):
    """Where the run took place, as observed. Fields stay null when it ended before they could be read."""

    host: Host = Field(description="The machine that ran the target. With `board=` that is the board.")
    board: str | None = None
    temperature_c: float | None = Field(default=None, description="A board's hottest sensor, as its timing ended.")
    clock_mhz: float | None = Field(default=None, description="A board's fastest core, at the same moment.")
    runtime: str
    runtime_version: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_index: int | None = None
    software_device: bool = False
    driver_version: str | None = None
    precision: str | None = None
    placement: dict[str, int] = Field(default={}, description="The number of nodes on each device.")
    fallback_nodes: list[str] = Field(default=[], description="Nodes that ran elsewhere; the first 200.")
    fallback_arithmetic: list[str] = Field(default=[], description="Those of them that do real arithmetic.")
    reference_version: str | None = None
    expectation_from: str | None = Field(default=None, description="The worker that ran the reference for the job.")


class Norms(Document):
    """The worst of each norm over all of a run's comparisons."""

    l1: float | None = None
    linf: float | None = None
    l2_rel: float | None = None
    cosine: float | None = None
    floors: float | None = None


class BlamedNode(Document):
    name: str
    operator: str
    domain: str
    attributes: dict[str, JsonValue]


class NodeError(Document):
    node: str
    operator: str
    l2_rel: float | None = None
    linf: float | None = None
    problem: str | None = Field(default=None, description="A difference that no norm shows.")


class StepError(Document):
    """One step on the way from the original to the target, on the input set that failed."""

    name: str = Field(description="A model's file name or, for the last step, the target.")
    ran_on: str | None = Field(default=None, description="The target that ran the model.")
    passed: bool | None = Field(default=None, description="Against the original. Null for that itself, or if unknown.")
    l2_rel: float | None = Field(default=None, description="Of its worst output, against the original's.")
    linf: float | None = None
    added_l2_rel: float | None = Field(default=None, description="Of its worst output, against the step before.")
    problem: str | None = Field(default=None, description="A difference that no norm shows, or why it did not run.")


class TensorPair(Document):
    """The first inner tensor that is wrong while what it is made from is right, and its right counterpart."""

    name: str
    counterpart: str
    against: str = Field(description="The model or the target that gave the counterpart.")
    paired_by: Literal["name", "metadata", "values", "place"]
    l2_rel: float | None = None
    problem: str | None = Field(default=None, description="A difference that no norm shows.")


class LayerError(Document):
    """What one layer costs when it alone is quantised, or computed in 16 bits."""

    node: str = Field(description="As `nodes_to_exclude` takes it.")
    operator: str
    l2_rel: float = Field(description="The error that it adds alone, at the model's outputs.")
    snr_db: float | None = Field(default=None, description="Signal to noise at its own output. Null with no noise.")
    clipped: float | None = Field(default=None, description="The share of its values that lie outside their range.")


class Remedy(Document):
    """The model with some layers kept in float, as it was really run."""

    nodes_to_exclude: list[str]
    metric: str = Field(description="Or 'l2_rel', for a job with no data set.")
    drop_before: float
    drop_after: float
    samples: int = Field(description="Both drops are of these.")
    enough: bool = Field(description="Whether the drop is then within what the job allows.")


class Diagnosis(Document):
    cause: Cause
    message: str = Field(description="One sentence for a person.")
    step: str | None = Field(default=None, description="The model's file name, or the target, that is first wrong.")
    steps: list[StepError] = Field(default=[], description="With an original: from it to the target, in order.")
    tensor: TensorPair | None = None
    module: str | None = Field(default=None, description="The path of the PyTorch module, such as 'layer1.0.bn1'.")
    source: str | None = Field(default=None, description="Its line of Python, as 'FILE:LINE: CODE'.")
    nodes: list[str] = Field(default=[], description="A node with no name is known by its first output.")
    details: list[BlamedNode] = Field(default=[], description="Of the first 50 of those.")
    complete: bool = Field(default=False, description="Whether `nodes` could be narrowed no further.")
    witness: str | None = Field(default=None, description="The target that ran the rest of the model.")
    reproducer: str | None = Field(default=None, description="A folder; on the service, the URL of a zip file.")
    command: str | None = Field(default=None, description="Shows the fault, when run in the reproducer's folder.")
    errors_by_node: list[NodeError] = Field(default=[], description="In graph order, with every tensor exposed.")
    layers: list[LayerError] = Field(default=[], description="For a quantised or 16-bit model: the worst first.")
    remedy: Remedy | None = None
    probes: int = 0
    seconds: float = 0


class ClassDrop(Document):
    name: str
    samples: int
    value: float
    reference: float


class FlippedSample(Document):
    """A sample that the two sides answer differently."""

    name: str = Field(description="Its file, or its row.")
    label: str | None = None
    answer: str
    reference_answer: str
    picture: str | None = Field(default=None, description="A small JPEG or PNG, as a data: URL.")
    text: str | None = Field(default=None, description="Its first 200 characters.")


class MetricResult(Document):
    """One metric of a run, against one reference."""

    name: str
    value: float
    reference: float | None = Field(default=None, description="Null where nothing gives one.")
    drop: float | None = Field(default=None, description="By how much `value` is worse. Below 0 it is better.")
    interval: tuple[float, float] | None = Field(default=None, description="Of the drop: 95%, paired by sample.")
    max_drop: float | None = Field(default=None, description="The drop that is allowed, in the metric's own unit.")
    passed: bool | None = Field(default=None, description="Null where the interval does not decide.")
    message: str = ""
    against: str | None = Field(default=None, description="The model that gave `reference`, and its target.")
    bounded: bool = Field(default=True, description="Whether it runs from 0 to 1, so that a drop is told in points.")
    higher_is_better: bool = True
    labelled: bool = Field(default=True, description="False if the reference's answers stood in for labels.")
    samples: int
    samples_needed: int | None = Field(default=None, description="About how many would decide.")
    lost: int | None = Field(default=None, description="The samples that only the reference has right.")
    gained: int | None = Field(default=None, description="The samples that only the target has right.")
    classes: list[ClassDrop] = Field(default=[], description="The ten that lost most.")
    flipped: list[FlippedSample] = Field(default=[], description="Up to 24, the lost ones first.")


class DataSetUse(Document):
    """The data set of a run, as it was read."""

    name: str
    key: str = Field(description="Equal for runs on the same samples, labels and preprocessing.")
    samples: int = Field(description="Those that were asked for, with any that could not be read.")
    total: int = Field(description="Before --limit.")
    class_order: str | None = Field(default=None, description="Which class has which number, and why.")
    preprocessing: str | None = None
    batch_size: int
    timed_batch_size: int = Field(default=1, description="The samples in the call whose latency is given.")
    unreadable: list[str] = Field(default=[], description="The first 100, each with its reason.")
    unreadable_count: int = 0
    samples_per_second: float | None = Field(default=None, description="On the target, with decoding.")


class DeviceCheck(Document):
    """In a run with a metric: whether the target runs the model as it is written. `checks` has the details."""

    outcome: Outcome
    message: str


class WrongStep(Document):
    check: CheckName
    prompt: int = Field(description="Counted from 1.")
    step: int = Field(description="Step 0 takes the prompt, and each later one the token before it.")
    position: int = Field(description="Of the last token that the step takes, from 0.")


class Divergence(Document):
    """How far the target's predictions lie from the reference's, over all steps."""

    kl: float = Field(description="The mean of KL(reference || target), in nats.")
    max_kl: float
    agreement: float = Field(description="The share of steps with the same top token.")
    kl_limit: float | None = Field(default=None, description="Null where the default rule judges.")
    kl_by_step: list[float] = Field(default=[], description="The mean over the prompts.")


class GeneratedText(Document):
    """What both sides make of one prompt when each follows its own tokens. With no tokenizer, ids stand for text."""

    number: int
    prompt: str = Field(description="Its last 400 characters.")
    text: str
    reference_text: str | None = None
    first_difference: int | None = Field(default=None, description="The step. Null if the tokens are the same.")
    shared: int = Field(default=0, description="The characters that both texts have before that step.")


class Generation(Document):
    """A run on a language model. Its times are of the first prompt, and `latency` has those of single tokens."""

    steps: int
    prompts: int
    prompt_tokens: int = Field(description="Of the first prompt.")
    cache: str = Field(description="How the model's cache was understood.")
    first_token_ms: float | None = None
    tokens_per_s: float | None = Field(default=None, description="After the first token.")
    token_ms: list[float] = Field(default=[], description="The median time of each step from step 1 on.")
    peak_memory_mb: float | None = Field(default=None, description="The runtime's process, in MiB resident.")
    divergence: Divergence | None = None
    first_wrong: WrongStep | None = None
    texts: list[GeneratedText] = Field(default=[], description="Of up to 8 prompts, the worst first.")


class RunResult(Document):
    """What the engine found out about one target."""

    outcome: Outcome | None = None
    message: str | None = Field(default=None, description="One sentence for a person.")
    warnings: list[str] = []
    checks: list[Check] = []
    metrics: list[MetricResult] = []
    dataset: DataSetUse | None = None
    device_check: DeviceCheck | None = None
    generation: Generation | None = None
    input_sets: list[InputSet] = []
    random_operators: list[str] = Field(default=[], description="Each as its operator and its node's name.")
    fixed_noise: bool = Field(default=False, description="Whether they gave the same noise on both sides.")
    latency: Latency | None = None
    comparison: Comparison | None = None
    profile: list[NodeTime] = Field(default=[], description="Slowest first; the first 1,000.")
    sweep: list[SweepPoint] = []
    environment: Environment | None = None
    signature: Signature | None = Field(default=None, description="The runtime's view of the model.")
    diagnosis: Diagnosis | None = None
    log: str = Field(default="", description="The end of what the runtime printed.")

    @property
    def broken_outputs(self) -> list[OutputResult]:
        return [output for check in self.checks for output in check.outputs if output.is_broken]

    @property
    def fails_on_nan(self) -> bool:
        return any(output.nonfinite_mismatches for output in self.broken_outputs)

    def worst_norms(self) -> Norms:
        """Give the worst of each norm. With a broken output there is none, since the others' would look harmless."""
        if self.broken_outputs:
            return Norms()

        def values(norm: str) -> list[float]:
            found = (getattr(output, norm) for check in self.checks for output in check.outputs)
            return [value for value in found if value is not None]

        largest = {norm: max(values(norm), default=None) for norm in ("l1", "linf", "l2_rel", "floors")}
        return Norms(**largest, cosine=min(values("cosine"), default=None))


class Attempt(Document):
    number: int
    worker: str
    started_at: datetime
    ended_at: datetime | None = None
    ending: Literal["finished", "expired", "cancelled"] | None = None
    fault: str | None = Field(default=None, description="Why the lab failed it, if it `expired` for that reason.")


class Run(RunResult):
    id: str
    target: str
    state: State
    queue_place: int | None = Field(default=None, description="While queued: 1 if it is next on its kind of worker.")
    attempts: list[Attempt] = []
    suspect: bool = Field(default=False, description="Its device has failed a canary, with no good one in between.")
    started_at: datetime | None = None
    finished_at: datetime | None = None


class JobHeader(Document):
    id: str
    state: State
    verdict: Verdict | None = None
    project: str | None = Field(default=None, description="On the service, every job has one.")
    repository: str | None = None
    name: str
    branch: str | None = None
    commit: str | None = None
    dirty: bool = Field(default=False, description="Its checkout had uncommitted changes, so it is no baseline.")
    token_id: str | None = Field(default=None, description="Of the token that sent it.")
    token_name: str | None = None
    labels: dict[str, str] = {}
    reference: str | None = Field(default=None, description="Null when the job needs none.")
    created_at: datetime
    finished_at: datetime | None = None
    pruned_at: datetime | None = Field(default=None, description="When retention left only its summary.")

    @property
    def ended(self) -> bool:
        return self.state in ("finished", "cancelled")


class Job(JobHeader):
    spec: JobSpec
    runs: list[Run]


class Batch(Document):
    """The jobs of one job file."""

    verdict: Verdict
    jobs: list[Job]
