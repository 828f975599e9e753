"""JUnit XML: a suite for each job, and a case for each run and for each of its metrics.

A failure is the model's, and an error the lab's.
"""

from collections.abc import Iterable, Sequence

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from normcheck.reports.command import reproduce
from normcheck.reports.metrics import layer_lines, metric_details, metric_line, metric_standing
from normcheck.reports.wording import (
    details,
    figures,
    generation_figures,
    input_notes,
    is_good,
    job_notes,
    printable,
    reason,
    standing,
)
from normcheck.schema.flags import Typed
from normcheck.schema.results import Job, MetricResult, Run


def as_junit(jobs: Sequence[Job], typed: Typed | None = None) -> str:
    document = JUnitXml("normcheck")
    for job in jobs:
        suite = TestSuite(printable(job.name))
        suite.timestamp = f"{job.created_at:%Y-%m-%dT%H:%M:%S}"
        for name, value in {"job": job.id, "branch": job.branch, "commit": job.commit}.items():
            if value:
                suite.add_property(name, printable(value))
        suite.add_testcases([case for run in job.runs for case in _cases(job, run, typed)])
        document.add_testsuite(suite)
    document.update_statistics()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document.tostring().decode()}'


def _cases(job: Job, run: Run, typed: Typed | None) -> list[TestCase]:
    repeat = f"reproduce: {reproduce(job, run, typed)}"
    cases, seen = [_run_case(job, run, repeat)], set()
    for metric in run.metrics:
        # With a base and an original, a metric comes twice, and CI systems tell cases apart by their names.
        name = f"{metric.name} against {metric.against}" if metric.name in seen else metric.name
        seen.add(metric.name)
        cases.append(_metric_case(job, run, metric, name, repeat))
    return cases


def _run_case(job: Job, run: Run, repeat: str) -> TestCase:
    seconds = (run.finished_at - run.started_at).total_seconds() if run.started_at and run.finished_at else 0
    case = TestCase(printable(run.target), printable(job.name), round(seconds, 3))
    cells = figures(run) | (generation_figures(run.generation) if run.generation else {})
    measured = [", ".join(f"{name}: {value}" for name, value in cells.items() if value != "-")]
    explanation = [*details(run), *job_notes(job), *input_notes(job)]
    own = _apart_from_metrics(run)
    if is_good(own):
        measured += explanation
        if own.outcome == "measured" and not run.comparison:
            case.result = [Skipped("Timed, but not checked.")]
    else:
        problem = (Failure if standing(own) == "fail" else Error)(printable(reason(own)), own.outcome or own.state)
        problem.text = _text([*explanation, repeat])
        case.result = [problem]
    case.system_out = _text(measured)
    return case


def _apart_from_metrics(run: Run) -> Run:
    """Give the run as its device check ended, unless it went wrong in a way that no other case would show."""
    check = run.device_check
    if check is None or is_good(run):
        return run
    checked = run.model_copy(update={"outcome": check.outcome, "message": check.message})
    is_shown = run.outcome in ("mismatch", "inconclusive") and standing(run) in map(metric_standing, run.metrics)
    return checked if is_shown else run


def _metric_case(job: Job, run: Run, metric: MetricResult, name: str, repeat: str) -> TestCase:
    case = TestCase(printable(f"{run.target}: {name}"), printable(job.name), 0)
    message, result = printable(metric.message or metric_line(metric)), metric_standing(metric)
    if result == "measured" or (result != "pass" and is_good(run)):
        case.result = [Skipped(message)]
    elif result != "pass":
        problem = Failure(message, "mismatch") if result == "fail" else Error(message, result)
        layers = [run.diagnosis.message, *layer_lines(run, run.diagnosis)] if run.diagnosis else []
        problem.text = _text([metric_line(metric), *metric_details(metric), *layers, *job_notes(job), repeat])
        case.result = [problem]
    case.system_out = _text([metric_line(metric)])
    return case


def _text(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
