"""What a conformance run found, and what changed since an earlier one. This is the document of `--json`."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Final, Literal, TypeAlias, get_args

from pydantic import Field, ValidationError

from normcheck.errors import InputError, explain
from normcheck.schema.results import Document, Environment, Outcome
from normcheck.schema.targets import Target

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
# A refusal is better than a wrong answer, and that is better than taking the process down.
_BADNESS: dict[Status, int] = {"pass": 0, "skipped": 1, "unsupported": 1, "mismatch": 2, "crash": 3}
# Another build or another machine is what a baseline is for.
_FREE_KEYS = ("board", "env", "index", "pool", "threads")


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


def read_baseline(path: Path, target: Target) -> Report:
    fix = f"Write one with: normcheck conformance --target {target} --json FILE"
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the baseline {path}: {error.strerror}. {fix}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the baseline {path} is not JSON: {error}. {fix}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"the baseline {path} is not a conformance report. {fix}")
    if (found := content.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"the baseline {path} has format version {found}, and this normcheck reads {FORMAT_VERSION}. {fix}"
        )
    try:
        report = Report.model_validate(content)
    except ValidationError as error:
        raise InputError(f"the baseline {path} is damaged: {explain(error.errors()[:3])}. {fix}") from None
    if not _same_target(report.target, target):
        raise InputError(f"the baseline {path} is for {report.target}, not for {target}. {fix}")
    return report


def _same_target(text: str, target: Target) -> bool:
    try:
        return Target.parse(text).without(*_FREE_KEYS) == target.without(*_FREE_KEYS)
    except InputError:  # its adapter is not installed here
        return False


def _is_worse(before: Status, after: Status) -> bool:
    return _BADNESS[after] > _BADNESS[before]


def compare(earlier: Sequence[CaseResult], cases: Sequence[CaseResult], only: Collection[str] = ()) -> Changes:
    """What changed between two runs. `only` holds the operators that were asked for: no other's case has vanished."""
    before = {case.name: case for case in earlier}
    changes = Changes(worse=[], better=[], new=[], vanished=[], unchanged=0)
    for case in cases:
        old = before.pop(case.name, None)
        change = Change(name=case.name, operator=case.operator, before=old.status if old else None, after=case.status)
        if old is None:
            changes.new.append(change)
        elif _is_worse(old.status, case.status):
            changes.worse.append(change)
        elif _is_worse(case.status, old.status):
            changes.better.append(change)
        else:
            changes.unchanged += 1
    changes.vanished = [
        Change(name=old.name, operator=old.operator, before=old.status, after=None)
        for old in before.values()
        if old.operator in only or not only
    ]
    return changes
