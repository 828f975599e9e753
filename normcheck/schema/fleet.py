"""What workers and the service say to each other, and which worker can take which run."""

import hashlib
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import Field

from normcheck.schema.codecs import SHA256
from normcheck.schema.options import Text
from normcheck.schema.results import Document, Host, RunResult
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target

UPLOADED_CODE = "leave to run uploaded native code"
_REAL_DEVICE = "a device that is not software"
# A worker ignores the fields of a job that it does not know, and keeps its own defaults. So each change that bears on a
# verdict has a name here, workers list those that they have, and `needs` asks for them.
FEATURES = ("placement", "base answers", "chain", "pytorch", "metrics", "generation", "base attachments")
# The first member of the zip file that holds a job's expectation.
EXPECTATION_MANIFEST = "normcheck-expectation.json"
# A fault of the lab is proven if the worker's machine also fails a check that has nothing to do with the job.
LabFault: TypeAlias = Literal["proven", "suspected"]
WorkerState: TypeAlias = Literal["idle", "busy", "draining", "drained", "quarantined", "offline"]


class Device(Document):
    """One device as one runtime sees it."""

    target: Text
    kind: Literal["cpu", "gpu", "npu"]
    available: bool
    reason: str | None = Field(default=None, description="Why it is not available.")
    id: Text | None = Field(default=None, description="The hardware, such as 'cpu', 'cuda.0' or 'pi.cpu'.")
    board: Text | None = None
    index: int = 0
    name: str | None = None
    software: bool = False
    runtime_version: str | None = None
    driver_version: str | None = None


class DeviceList(Document):
    devices: list[Device]


class WorkerOffer(Document):
    name: Text
    host: Host
    pool: Text | None = None
    devices: list[Device] = Field(min_length=1, description="The worker's one device, under each runtime.")
    references: list[Device] = Field(description="What it can run references on: that device, and the CPU.")
    custom_ops: list[Text] = Field(default=[], description="The libraries that its operator installed.")
    allows_uploaded_code: bool = False
    features: list[Text] = Field(default=[], description="The changes to verdicts that its version has.")
    expects_for: list[Text] = Field(
        default=[],
        description="The runtimes for whose runs it can make an expectation. With none, it uses none either.",
    )

    @property
    def is_hosts_cpu(self) -> bool:
        return self.devices[0].kind == "cpu" and not self.devices[0].board

    def capabilities(self) -> frozenset[str]:
        """List what the worker can do. It can take a run whose `needs` are all among these."""
        found = {f"pool {self.pool}"} if self.pool else set()
        found |= {f"custom op {name}" for name in self.custom_ops}
        found |= {UPLOADED_CODE} if self.allows_uploaded_code else set()
        found |= set(map(_feature, self.features))
        found |= {f"expectations for {runtime}" for runtime in self.expects_for}
        found |= {_REAL_DEVICE} if self.devices[0].kind != "cpu" and not self.devices[0].software else set()
        for role, devices in (("target", self.devices), ("reference", self.references)):
            for device in devices:
                found |= {f"{role} {device.target}", f"{role} {device.target} index {device.index}"}
        return frozenset(found)

    def queue_name(self) -> str:
        digest = hashlib.sha256("\n".join(sorted(self.capabilities())).encode()).hexdigest()
        return f"{self.devices[0].kind}.{digest[:8]}"


def _feature(name: str) -> str:
    return f"a version that has the feature {name!r}"


def file_needs(formats: Collection[str], *, pickled_tensors: bool) -> frozenset[str]:
    """List what a job's files ask of a worker, by their content: the formats of all its models, and its tensors.

    `torch.export.load` unpickles, and evaluates strings of the archive's JSON. So every `.pt2` counts as code.
    """
    found = _pytorch() if pickled_tensors or "pt2" in formats else frozenset()
    return found | {"reference torch:cpu"} if pickled_tensors else found


def _pytorch() -> frozenset[str]:
    return frozenset({UPLOADED_CODE, _feature("pytorch")})


def _has_other_base_model(spec: JobSpec) -> bool:
    if not (spec.base and spec.base.model):
        return False
    own = filter(None, (spec.model, spec.config, *spec.external_data))
    return [file.sha256 for file in spec.base.files()] != [file.sha256 for file in own]


def needs(
    spec: JobSpec,
    target: Target,
    reference: Target | None,
    online: Collection[WorkerOffer] = (),
    of_files: frozenset[str] = frozenset(),
) -> frozenset[str]:
    """List what a worker must have for a run. `of_files` are the job's `file_needs`.

    If only a software device is `online` for it, the run goes there and is `unavailable` at once, with the reason.
    """
    found = {f"pool {target.keys['pool']}"} if "pool" in target.keys else set()
    found |= {UPLOADED_CODE if op.file else f"custom op {op.name}" for op in spec.custom_ops}
    found |= of_files | ({_feature("chain")} if spec.reference_between else set())
    if spec.dataset or spec.preprocessor or spec.image.std or spec.image.resize or spec.image.filter:
        found.add(_feature("metrics"))
    if spec.decodes:
        found.add(_feature("generation"))
    if spec.checks and _has_other_base_model(spec):
        found.add(_feature("base answers"))
    if spec.base and spec.base.attachments:
        found.add(_feature("base attachments"))
    base = Target.parse(spec.base.target) if spec.base and spec.base.target else None
    named = map(Target.parse, filter(None, (*spec.targets, spec.reference)))
    if any(one and one.runtime == "torch" for one in (target, reference, base, *named)):
        found |= _pytorch()
    # A base may be on the worker's own device or on its CPU, like a reference.
    for role, asked in (("target", target), ("reference", reference), ("reference", base)):
        if asked:
            found.add(f"{role} {asked.as_probed()}" + (f" index {asked.index}" if asked.index else ""))
            # The defaults on fallback and on software devices.
            found |= {_feature("placement")} if asked.device_type.kind != "cpu" or asked.probed_options else set()
    anywhere, real = frozenset(found), frozenset(found | {_REAL_DEVICE})
    if spec.allow_software or all(not one or one.device_type.kind == "cpu" for one in (target, reference, base)):
        return anywhere
    return anywhere if can_serve(online, anywhere) and not can_serve(online, real) else real


def expectation_needs(spec: JobSpec, reference: Target, of_files: frozenset[str]) -> frozenset[str] | None:
    """List what a worker must have to make a job's expectation. None where each run had better make its own."""

    def is_on_hosts_cpu(target: Target) -> bool:
        return target.device_type.kind == "cpu" and not target.board

    targets = list(map(Target.parse, spec.targets))
    if not is_on_hosts_cpu(reference) or (len(targets) == 1 and is_on_hosts_cpu(targets[0])):
        return None
    if spec.base and spec.base.target:  # it need not have that device, but must know the adapter
        targets.append(Target.parse(spec.base.target))
        spec = spec.model_copy(update={"base": spec.base.model_copy(update={"target": None})})
    found = needs(spec, reference.without("pool"), reference, of_files=of_files)
    return found.union(f"expectations for {target.runtime}" for target in targets)


def in_words(wanted: frozenset[str], online: Iterable[WorkerOffer]) -> str:
    """Name what keeps these workers from a run, for its message: its target, or what the nearest one with it lacks."""
    target = next(need for need in wanted if need.startswith("target "))
    name, having = target.removeprefix("target "), [one.capabilities() for one in online]
    if lacks := [sorted(wanted - found) for found in having if target in found]:
        return f"{_listed(min(lacks, key=lambda lack: (len(lack), lack)))} together with {name}"
    # Whoever starts a worker for it must know of these.
    settings = sorted(need for need in wanted if need.startswith(("pool ", "custom op ", UPLOADED_CODE)))
    return f"{name} with {_listed(settings)}" if settings else name


def _listed(lacking: Iterable[str]) -> str:
    spelt = {UPLOADED_CODE: "leave to run uploaded code (--allow-uploaded-code)", _REAL_DEVICE: _REAL_DEVICE}
    spelt |= {_feature(name): "a newer version of normcheck" for name in FEATURES}
    return " and ".join(dict.fromkeys(spelt.get(need, f"the {need}") for need in lacking))


def can_serve(offers: Iterable[WorkerOffer], wanted: frozenset[str]) -> bool:
    return any(wanted <= offer.capabilities() for offer in offers)


def are_compatible(one_version: str, other_version: str) -> bool:
    """Tell whether a worker's version can work with the service's.

    A worker of another minor version could pass a job while ignoring an option that it does not know.
    """
    return one_version.split(".")[:2] == other_version.split(".")[:2]


class CanaryResult(Document):
    passed: bool | None = Field(description="Null when it could not be run, which proves nothing.")
    message: str = Field(max_length=4000)
    unfit: bool = Field(default=False, description="Its machine cannot do runs, as on a full disk. It then takes none.")


class Canary(CanaryResult):
    finished_at: datetime


class Worker(WorkerOffer):
    id: str
    queue: str
    state: WorkerState
    drained: bool = Field(default=False, description="By an operator. It stays so through restarts, until resumed.")
    run_id: str | None = None
    job_id: str | None = Field(default=None, description="With no `run_id`, it is making that job's expectation.")
    canary: Canary | None = Field(default=None, description="The latest.")
    last_good_canary: datetime | None = None
    last_heartbeat: datetime
    heartbeat_age_seconds: float = 0


class Backlog(Document):
    """The queued runs of one target."""

    target: str
    depth: int
    oldest_at: datetime = Field(description="When the oldest was submitted.")
    age_seconds: float


class WorkerList(Document):
    workers: list[Worker]
    backlog: list[Backlog] = Field(default=[], description="Of each target that has queued runs.")


class Standing(Document):
    """What the service wants of a worker just now."""

    drained: bool = False
    quarantined: bool = False
    canary_wanted: bool = False

    @property
    def takes_runs(self) -> bool:
        return not (self.drained or self.quarantined)


class Registration(Standing):
    id: str
    queue: str
    heartbeat_seconds: float
    canary_seconds: float


class Lease(Document):
    """Names one attempt at a run. The service ignores any but the latest."""

    run_id: Text
    attempt: int = Field(ge=1, le=1000)


class CloserLook(Document):
    """What a failed run asks of the worker that made its job's expectation."""

    target: Text
    subject: str = Field(pattern=SHA256, description="Which expectation, since each shape of a sweep has its own.")
    outputs: dict[str, list[str]] = Field(default={}, description="Those that failed, by input set.")
    texts: dict[int, tuple[list[int], list[int]]] = Field(
        default={}, description="Of a generation: each prompt's tokens, and those that followed it."
    )
    thorough: bool = Field(default=True, description="Whether the floors of those texts get all their trials.")


class LookRequest(Document):
    id: str = Field(pattern="^[0-9a-f]{32}$", description="Chosen by the worker, which repeats it until it is done.")
    lease: Lease
    question: CloserLook


class LookReply(Document):
    done: bool
    sha256: str | None = Field(default=None, description="If it is done with no blob, the run takes the look itself.")


class Claim(Lease):
    job_id: str
    target: str
    reference: str | None
    spec: JobSpec
    makes_expectation: bool = Field(default=False, description="Then it is for no run, and `run_id` is no run's.")
    closer_look: CloserLook | None = Field(default=None, description="What to add to an expectation that it has made.")
    expectation_sha256: str | None = Field(
        default=None, description="The blob that another claim has made for the job."
    )


class Heartbeat(Document):
    lease: Lease | None = None
    stopping: bool = Field(default=False, description="It will sign off after this run.")


class LeaseReply(Document):
    held: bool = Field(description="False once the run was cancelled or given to another attempt.")


class HeartbeatReply(LeaseReply, Standing):
    canary_seconds: float


class MadeExpectation(Document):
    lease: Lease
    sha256: str | None = Field(pattern=SHA256, description="Already uploaded. Null if each run is to make its own.")


class Finish(Document):
    lease: Lease
    result: RunResult
    reproducer_sha256: str | None = Field(default=None, pattern=SHA256, description="A zip file, already uploaded.")
    lab_fault: LabFault | None = Field(default=None, description="Set if the lab failed the run, or may have.")
