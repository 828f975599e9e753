"""The trace: what one target did with a plan."""

from dataclasses import dataclass, field

from normcheck.records.folder import Record, RecordedArray
from normcheck.records.placement import TargetFacts
from normcheck.schema.options import CheckName
from normcheck.schema.results import Environment, Latency, Outcome
from normcheck.signature import Signature


@dataclass(frozen=True)
class Hints:
    """What an expectation can tell whoever makes a trace, to spare calls. A trace can be made without it."""

    # The given sample on which a stale answer would show, for `changed_input`. Without it, the second is taken.
    telling: str | None = None
    # The derived samples whose inputs are valid, so that an exception on one of them ends the run.
    valid: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Failure:
    """How a runtime refused, raised, died or was stopped."""

    outcome: Outcome
    message: str
    log: str = ""
    # The label of the sample that it had last.
    sample: str | None = None


@dataclass(frozen=True)
class Call:
    """One inference, made for one check."""

    check: CheckName
    sample: str
    outputs: dict[str, RecordedArray] = field(default_factory=dict)
    # Set if the runtime raised on a derived sample that was not known to be valid.
    failure: Failure | None = None


@dataclass(frozen=True)
class Trace(Record):
    """Everything that was seen of one target. It holds no verdict."""

    target: TargetFacts
    environment: Environment
    # In the order in which they were made. The first is the cold call, which is made whatever the checks.
    calls: list[Call] = field(default_factory=list)
    # The checks for which every call was made.
    finished: list[CheckName] = field(default_factory=list)
    # The runtime's view of the model.
    signature: Signature | None = None
    latency: Latency | None = None
    # What ended it early.
    failure: Failure | None = None
    log: str = ""
    # It ran on a processor whose 8-bit kernels add pairs of products in 16 bits, and so can saturate.
    saturating_kernels: bool = False
