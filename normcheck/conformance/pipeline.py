"""A conformance run, top to bottom."""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from normcheck.conformance.baseline import compare, read_baseline
from normcheck.conformance.judging import Settings
from normcheck.conformance.report import FAILURES, CaseResult, Changes, Counts, Report, count, count_by_operator
from normcheck.conformance.runner import Runner
from normcheck.conformance.suite import open_suite
from normcheck.errors import InputError
from normcheck.sandbox.installed import require_installed
from normcheck.sandbox.process import Supervision
from normcheck.sandbox.session import Session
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
    """Bad input raises `InputError`, and a target that does not open raises `RunError`.

    `progress` is told the results so far and the number of cases.
    """
    if "onnx" not in target.adapter.formats:
        raise InputError(f"{target.runtime} does not read ONNX models, so it cannot run ONNX's cases.")
    if target.files:
        raise InputError(f"a file fits one model, not every case. Leave {next(iter(target.files))}= out.")
    earlier = read_baseline(baseline, target) if baseline else None
    statuses = {case.name: case.status for case in earlier.cases} if earlier else {}
    created_at, environment = datetime.now(UTC), _probe(target)
    with open_suite(operators) as suite:
        if earlier and not any(case.name in statuses for case in suite.cases):
            raise InputError(
                f"the baseline {baseline} has none of the {len(suite.cases)} cases to run, so nothing could get worse. "
                "Use the --op that it was written with, or write a new one."
            )
        runner = Runner(suite, target, settings, statuses, environment)
        processes = settings.processes or _usual_processes(target)
        cases = runner.run(processes, lambda done: progress(done, len(suite.cases)))
    totals, by_operator = count(cases), count_by_operator(cases)
    changes = compare(earlier.cases, cases, by_operator if operators else ()) if earlier else None
    report = Report(
        target=str(target),
        verdict=_verdict(totals, changes),
        onnx_version=suite.onnx_version,
        environment=runner.environment,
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


def _probe(target: Target) -> Environment:
    require_installed([target])
    with Session(target, Supervision(timeout=_PROBE_SECONDS)).started() as session:
        session.probe(target.device)
    return session.environment


def _usual_processes(target: Target) -> int:
    """An accelerator gets one, since a fault in one process can reset the device under the others."""
    return min(os.cpu_count() or 1, _MOST_PROCESSES) if target.device_type.kind == "cpu" else 1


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
