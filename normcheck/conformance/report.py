"""What a conformance run found. This is the document of `--json`, which `--baseline` reads back."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Final, Literal, TypeAlias, get_args

from pydantic import Field

from normcheck.schema.results import Document, Environment, Outcome

FORMAT: Final = "normcheck-conformance"
# Raise it when a key goes or changes its meaning. New keys need no new version.
FORMAT_VERSION: Final = 1

Status: TypeAlias = Literal["pass", "mismatch", "unsupported", "crash", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILURES: tuple[Status, ...] = ("mismatch", "crash")
Counts: TypeAlias = dict[Status, int]
# The status of each outcome that has one. The others count as skipped.
STATUS_OF: dict[Outcome | None, Status] = {
    "pass": "pass",
    "mismatch": "mismatch",
    "unsupported": "unsupported",
    "fallback": "unsupported",
    "crash": "crash",
    "timeout": "crash",
}


class CaseResult(Document):
    name: str
    operator: str
    status: Status
    outcome: Outcome | None = Field(default=None, description="The engine's own. Null if the case was not run.")
    message: str | None = None
    unconfirmed: str | None = Field(default=None, description="A failure that a fresh process did not repeat.")


class Change(Document):
    name: str
    operator: str
    before: Status | None
    after: Status | None


class Changes(Document):
    worse: list[Change]
    better: list[Change]
    new: list[Change]
    vanished: list[Change]
    unchanged: int


class Report(Document):
    format: Literal["normcheck-conformance"] = FORMAT
    format_version: Literal[1] = FORMAT_VERSION
    target: str
    verdict: Literal["pass", "fail", "inconclusive"]
    onnx_version: str
    environment: Environment
    rtol: float | None = Field(description="The user's. Null where each case has its own.")
    atol: float | None
    created_at: datetime
    finished_at: datetime
    warnings: list[str] = Field(default=[])
    changes: Changes | None = Field(default=None, description="Against the baseline, if there was one.")
    totals: Counts
    operators: dict[str, Counts]
    cases: list[CaseResult]


def count(cases: Iterable[CaseResult]) -> Counts:
    found = Counter(case.status for case in cases)
    return {status: found[status] for status in STATUSES}


def count_by_operator(cases: Iterable[CaseResult]) -> dict[str, Counts]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.operator].append(case)
    return {operator: count(group) for operator, group in groups.items()}
