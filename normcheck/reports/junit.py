"""JUnit XML: a suite for each job and a case for each run. A failure is the model's, and an error the lab's."""

from collections.abc import Sequence

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from normcheck.reports.command import reproduce
from normcheck.reports.wording import details, figures, input_notes, is_good, job_notes, printable, reason, standing
from normcheck.schema.flags import Typed
from normcheck.schema.results import Job, Run


def as_junit(jobs: Sequence[Job], typed: Typed | None = None) -> str:
    document = JUnitXml("normcheck")
    for job in jobs:
        suite = TestSuite(printable(job.name))
        suite.timestamp = f"{job.created_at:%Y-%m-%dT%H:%M:%S}"
        for name, value in {"job": job.id, "branch": job.branch, "commit": job.commit}.items():
            if value:
                suite.add_property(name, printable(value))
        suite.add_testcases([_case(job, run, typed) for run in job.runs])
        document.add_testsuite(suite)
    document.update_statistics()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document.tostring().decode()}'


def _case(job: Job, run: Run, typed: Typed | None) -> TestCase:
    seconds = (run.finished_at - run.started_at).total_seconds() if run.started_at and run.finished_at else 0
    case = TestCase(printable(run.target), printable(job.name), round(seconds, 3))
    measured = [", ".join(f"{name}: {value}" for name, value in figures(run).items() if value != "-")]
    explanation = [*details(run), *job_notes(job), *input_notes(job)]
    if is_good(run):
        measured += explanation
        if run.outcome == "measured" and not run.comparison:
            case.result = [Skipped("Timed, but not checked.")]
    else:
        problem = (Failure if standing(run) == "fail" else Error)(printable(reason(run)), run.outcome or run.state)
        problem.text = "\n".join(map(printable, [*explanation, f"reproduce: {reproduce(job, run, typed)}"]))
        case.result = [problem]
    case.system_out = "\n".join(map(printable, measured))
    return case
