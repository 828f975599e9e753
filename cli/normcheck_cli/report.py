"""A job on the terminal: the worst runs first, then why."""

from collections import Counter

from normcheck.reports.wording import WORST_FIRST, details, figures, job_notes, standing, tables, worst_first
from normcheck.schema.results import Batch, Job, Run
from normcheck_cli.terminal import say, table

EXIT_CODES = {"pass": 0, "measured": 0, "fail": 1, "inconclusive": 3}
_STYLES = {"fail": "red", "inconclusive": "yellow", "measured": "", "pass": "green"}


def show_batch(batch: Batch) -> None:
    jobs = sorted(batch.jobs, key=lambda job: WORST_FIRST.index(job.verdict or "inconclusive"))
    for job in jobs:
        show_job(job)
        say()
    counts = Counter(job.verdict for job in jobs)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    say(f"verdict of all jobs: {batch.verdict} ({summary})", f"bold {_STYLES[batch.verdict]}")


def show_job(job: Job) -> None:
    runs = [run for _, run in worst_first([job])]
    say(job.name + (f" against {job.reference}" if job.reference else ""), "bold")
    for line in job_notes(job):
        say(line)
    rows = [figures(run) for run in runs]
    header = [name for name in rows[0] if name != "over base" or any(run.comparison for run in runs)]
    table(header, [[row[name] for name in header] for row in rows], [_STYLES[standing(run)] for run in runs])
    for run in runs:
        _show_run(run)
    say()
    verdict = job.verdict or "inconclusive"
    say(f"verdict: {verdict}", f"bold {_STYLES[verdict]}")


def _show_run(run: Run) -> None:
    if lines := details(run):
        say()
        say(f"{run.target}: {run.outcome}", "bold")
        for line in lines:
            say(f"  {line}")
    for title, header, rows in tables(run):
        say()
        say(f"{run.target}: {title}", "bold")
        table(header, rows)
