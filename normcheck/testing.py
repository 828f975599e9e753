"""An assertion for test suites."""

from normcheck.reports.metrics import dataset_notes, metric_line
from normcheck.reports.wording import details, printable, worst_first
from normcheck.schema.results import Job, Run

__all__ = ["assert_passes"]


def assert_passes(job: Job) -> Job:
    """Raise AssertionError, with each reason, unless every run passed. Returns the job.

    A run that is inconclusive, or was only timed, has not passed.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    others = [run for _, run in worst_first([job]) if not _passed(run)]
    if others:
        lines = [f"{job.name}: {len(others)} of {len(job.runs)} runs did not pass"]
        for run in others:
            reasons = ["Nothing was checked."] if run.outcome == "measured" else details(run)
            reasons = [*map(metric_line, run.metrics), *reasons]
            lines += [f"{run.target}: {run.outcome or run.state}", *(f"  {line}" for line in reasons)]
        raise AssertionError("\n".join(map(printable, [*lines, *dataset_notes(job)])))
    return job


def _passed(run: Run) -> bool:
    return run.outcome == "pass" or (run.outcome == "measured" and run.comparison is not None)
