"""Where a command's results go: report files, the terminal and the exit code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from normcheck.errors import InputError
from normcheck.reports.csv import as_csv
from normcheck.reports.junit import as_junit
from normcheck.reports.markdown import as_markdown
from normcheck.schema.flags import Typed
from normcheck.schema.results import Batch, Job, verdict_of
from normcheck_cli.flags import REPORTS
from normcheck_cli.report import EXIT_CODES, show_batch, show_job
from normcheck_cli.terminal import check_writable, write_json

JunitFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML there.", rich_help_panel=REPORTS)]
MarkdownFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a summary for a pull request there.", rich_help_panel=REPORTS)
]
CsvFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write one row for each run there.", rich_help_panel=REPORTS)
]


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
