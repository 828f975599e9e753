"""Read an earlier report, and tell what changed since."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import ValidationError

from normcheck.conformance.report import FORMAT, FORMAT_VERSION, CaseResult, Change, Changes, Report, Status
from normcheck.errors import InputError, explain
from normcheck.schema.targets import Target

# A refusal is better than a wrong answer, and that is better than taking the process down.
_BADNESS: dict[Status, int] = {"pass": 0, "skipped": 1, "unsupported": 1, "mismatch": 2, "crash": 3}
# Another build or another machine is what a baseline is for.
_FREE_KEYS = ("env", "index", "pool", "threads")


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
