"""Where a command's results go: report files, the terminal and the exit code."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from normcheck.errors import InputError
from normcheck.reports.csv import as_csv
from normcheck.reports.junit import as_junit
from normcheck.reports.markdown import as_markdown
from normcheck.reports.metrics import metric_standing
from normcheck.reports.wording import (
    WORST_FIRST,
    details,
    figures,
    generation_table,
    input_notes,
    job_notes,
    metric_table,
    standing,
    tables,
    worst_first,
)
from normcheck.schema.flags import Typed
from normcheck.schema.results import Batch, Job, Run, verdict_of
from normcheck_cli.flags import REPORTS
from normcheck_cli.terminal import check_writable, say, table, write_json

JunitFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML there.", rich_help_panel=REPORTS)]
MarkdownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a summary for a pull request there.", rich_help_panel=REPORTS)
]
CsvFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write one row for each run there.", rich_help_panel=REPORTS)
]
EXIT_CODES = {"pass": 0, "measured": 0, "fail": 1, "inconclusive": 3}
_STYLES = {"fail": "red", "inconclusive": "yellow", "measured": "", "pass": "green"}


@dataclass(frozen=True)
class Outputs:
    """The report files that a command was asked for."""

    json: Path | None
    junit: Path | None
    markdown: Path | None
    csv: Path | None

    def check(self) -> None:
        flags: dict[Path, str] = {}
        for flag, path in vars(self).items():
            if path and flags.setdefault(path.resolve(), flag) != flag:
                raise InputError(f"--{flags[path.resolve()]} and --{flag} both name {path}. Give each its own file.")
        for path in vars(self).values():
            check_writable(path)

    def conclude(self, jobs: list[Job], typed: Typed, file: Path | None, service: str | None = None) -> NoReturn:
        batch = Batch(verdict=verdict_of(job.verdict for job in jobs), jobs=jobs)
        typed = {"file": file, **typed} if file else typed
        documents = {self.json: (batch if file else jobs[0]).model_dump_json(indent=1)} if self.json else {}
        if self.junit:
            documents[self.junit] = as_junit(jobs, typed)
        if self.markdown:
            documents[self.markdown] = as_markdown(jobs, typed, service)
        if self.csv:
            documents[self.csv] = as_csv(jobs).removesuffix("\n")
        stdout_is_free = [write_json(path, document) for path, document in documents.items()]
        if all(stdout_is_free):
            show_batch(batch) if file else show_job(jobs[0])
        raise typer.Exit(EXIT_CODES[batch.verdict])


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
    if (metrics := metric_table(runs)).rows:
        say()
        table(metrics.header, metrics.rows, [_STYLES[metric_standing(one)] for run in runs for one in run.metrics])
        say()
    if (generations := generation_table(runs)).rows:
        table(generations.header, generations.rows, [_STYLES[standing(run)] for run in runs if run.generation])
        say()
    rows = [figures(run) for run in runs]
    header = [name for name in rows[0] if name != "over base" or any(run.comparison for run in runs)]
    table(header, [[row[name] for name in header] for row in rows], [_STYLES[standing(run)] for run in runs])
    for line in input_notes(job):
        say(line)
    for place, run in enumerate(runs):
        _show_run(run, runs[:place])
    say()
    verdict = job.verdict or "inconclusive"
    say(f"verdict: {verdict}", f"bold {_STYLES[verdict]}")


def _show_run(run: Run, earlier: list[Run]) -> None:
    if lines := details(run):
        # A reference's error ends every target's run.
        same = next((one for one in earlier if run.outcome == "error" and details(one) == lines), None)
        lines = [f"The same as for {same.target}."] if same else lines
        say()
        say(f"{run.target}: {run.outcome}", "bold")
        for line in lines:
            say(f"  {line}")
    for title, header, rows in tables(run):
        say()
        say(f"{run.target}: {title}", "bold")
        table(header, rows)
