"""Conformance: ONNX's own tests of its operators as ordinary jobs on one target, and what changed since a baseline."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from normcheck.conformance.report import (
    FAILURES,
    STATUS_OF,
    CaseResult,
    Changes,
    Counts,
    Report,
    compare,
    count,
    count_by_operator,
    read_baseline,
)
from normcheck.conformance.suite import Settings, Suite, open_suite
from normcheck.engine.batch import Settled, run_batch
from normcheck.engine.local import plan_here
from normcheck.errors import InputError
from normcheck.judge.outcome import agrees_but_proves_little
from normcheck.plan import Plan
from normcheck.plan.request import make_request
from normcheck.sandbox.host import require_installed
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.results import Environment
from normcheck.schema.targets import Target

# The parent does much of each case's work, under one interpreter lock.
_MOST_PROCESSES = 4
_PROBE_SECONDS = 120


def check_conformance(
    target: Target,
    operators: Sequence[str],
    settings: Settings,
    baseline: Path | None = None,
    progress: Callable[[Sequence[CaseResult], int], None] = lambda done, total: None,
) -> Report:
    """Run the cases of these operators, or of all. Bad input raises `InputError`.

    A target that does not open raises `RunError`. `progress` is told the results so far and the number of cases.
    """
    if "onnx" not in target.adapter.formats:
        raise InputError(f"{target.runtime} does not read ONNX models, so it cannot run ONNX's cases.")
    if target.files:
        raise InputError(f"a file fits one model, not every case. Leave {next(iter(target.files))}= out.")
    earlier = read_baseline(baseline, target) if baseline else None
    statuses = {case.name: case.status for case in earlier.cases} if earlier else {}
    created_at, environment = datetime.now(UTC), _probe(target, settings)
    with open_suite(operators) as suite:
        if earlier and not any(case.name in statuses for case in suite.cases):
            raise InputError(
                f"the baseline {baseline} has none of the {len(suite.cases)} cases to run, so nothing could get worse. "
                "Use the --op that it was written with, or write a new one."
            )
        passed_before = {name for name, status in statuses.items() if status == "pass"}
        cases, seen = _run(suite, target, settings, passed_before, progress)
    totals, by_operator = count(cases), count_by_operator(cases)
    changes = compare(earlier.cases, cases, by_operator if operators else ()) if earlier else None
    report = Report(
        target=str(target),
        verdict=_verdict(totals, changes),
        onnx_version=suite.onnx_version,
        environment=seen or environment,
        rtol=settings.rtol,
        atol=settings.atol,
        created_at=created_at,
        finished_at=datetime.now(UTC),
        changes=changes,
        totals=totals,
        operators=by_operator,
        cases=cases,
    )
    report.warnings = list(_warnings(report, earlier))
    return report


def _run(
    suite: Suite,
    target: Target,
    settings: Settings,
    passed_before: Collection[str],
    progress: Callable[[Sequence[CaseResult], int], None],
) -> tuple[list[CaseResult], Environment | None]:
    """Each case's result, and the environment of one that passed, which also names the device."""
    operators = {case.name: case.operator for case in suite.cases}
    done: dict[str, CaseResult] = {}
    environment = None

    def note(name: str, **found: Any) -> None:
        done[name] = CaseResult(name=name, operator=operators[name], **found)
        progress(list(done.values()), len(operators))

    def plans() -> Iterator[Plan]:
        for case in suite.cases:
            folder, options = suite.folder / case.name, case.options(target.precision, settings)
            try:
                if reason := case.reason_to_skip():
                    raise InputError(reason)
                yield plan_here(make_request(folder, [str(target)], options, expected=[folder]))
            except InputError as error:
                note(case.name, status="skipped", message=str(error))

    def tell(settled: Settled) -> None:
        nonlocal environment
        name, result, first = settled
        status, message = STATUS_OF.get(result.outcome, "skipped"), None if result.outcome == "pass" else result.message
        if agrees_but_proves_little(result):
            status, message = "pass", "It gives what the case expects, though that is too plain to prove much."
        if result.outcome == "pass" and result.environment:
            environment = result.environment.model_copy(update={"placement": {}, "fallback_nodes": []})
        unconfirmed = first and f"{first.outcome}: {first.message}"
        note(name, status=status, outcome=result.outcome, message=message, unconfirmed=unconfirmed)

    progress([], len(operators))
    run_batch(plans(), target, settings.processes or _usual_processes(target), passed_before, tell)
    return [done[name] for name in operators], environment


def _probe(target: Target, settings: Settings) -> Environment:
    require_installed([target])
    supervision = Supervision(timeout=_PROBE_SECONDS, allow_software=settings.allow_software)
    with Session(target, supervision).started() as session:
        return session.environment


def _usual_processes(target: Target) -> int:
    """How many cases run at a time. An accelerator gets one, since a fault can reset it under the others.

    So does a board, whose cores and memory are not this machine's.
    """
    return min(os.cpu_count() or 1, _MOST_PROCESSES) if target.device_type.kind == "cpu" and not target.board else 1


def _verdict(totals: Counts, changes: Changes | None) -> Literal["pass", "fail", "inconclusive"]:
    if changes.worse if changes else any(totals[status] for status in FAILURES):
        return "fail"
    return "pass" if totals["pass"] + totals["mismatch"] else "inconclusive"


def _warnings(report: Report, earlier: Report | None) -> Iterator[str]:
    if report.verdict == "inconclusive":
        yield "No case got as far as a comparison, so nothing is proved."
    if report.environment.software_device:
        yield f"{report.environment.device_name} is a software device, not an accelerator."
    if earlier and (earlier.rtol, earlier.atol) != (report.rtol, report.atol):
        yield "The baseline was written with another --rtol or --atol, which can cause or hide changes."
    if earlier and earlier.onnx_version != report.onnx_version:
        yield f"The baseline has the cases of onnx {earlier.onnx_version}. A case can change and keep its name."
