"""The `conformance` command: its flags, its progress bar and its report on the terminal."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from normcheck.conformance import check_conformance
from normcheck.conformance.report import FAILURES, STATUSES, CaseResult, Change, Changes, Counts, Report, count
from normcheck.conformance.suite import Settings
from normcheck.errors import InputError, explain, quoted
from normcheck.sandbox.supervision import RunError
from normcheck.schema.spec import FLAGS
from normcheck.schema.targets import Target
from normcheck_cli.flags import JsonFile
from normcheck_cli.outputs import EXIT_CODES
from normcheck_cli.terminal import check_writable, note, progress, say, table, write_json

_STYLES = {"fail": "red", "inconclusive": "yellow", "pass": "green"}
_MOST_LISTED = 20
_MOST_CHARACTERS = 240


def conformance(
    target: Annotated[list[str], typer.Option(metavar="RUNTIME:DEVICE", help="Where to run, such as openvino:cpu.")],
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this operator. Repeat for more.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier --json. Fail only on cases that got worse.")
    ] = None,
    rtol: Annotated[float | None, typer.Option(metavar="LIMIT", help="For floats. Default: each case's own.")] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="LIMIT", help="For floats. Default: each case's own, at least 1e-5.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each case.")] = 30,
    processes: Annotated[
        int | None, typer.Option(metavar="N", help="Cases at a time. Default: up to 4 on a CPU, 1 elsewhere.")
    ] = None,
    allow_fallback: Annotated[bool, typer.Option("--allow-fallback", help=FLAGS["allow_fallback"].help)] = False,
    allow_software: Annotated[bool, typer.Option("--allow-software", help=FLAGS["allow_software"].help)] = False,
    json: JsonFile = None,
) -> None:
    """Run ONNX's own test cases for its operators on one target."""
    if len(target) > 1:
        raise InputError("conformance takes one --target. Run it once for each.")
    try:
        settings = Settings(
            rtol=rtol,
            atol=atol,
            timeout=timeout,
            processes=processes,
            allow_fallback=allow_fallback,
            allow_software=allow_software,
        )
    except ValidationError as error:
        raise InputError(f"--{explain(error.errors()[:1])}") from None
    operators = [name.strip() for names in op or () for name in names.split(",")]
    check_writable(json)
    try:
        with _progress_bar() as advance:
            report = check_conformance(Target.parse(target[0]), operators, settings, baseline, advance)
    except RunError as error:
        note(f"normcheck: {error.message}")
        raise typer.Exit(EXIT_CODES["inconclusive"]) from None
    if write_json(json, report.model_dump_json(indent=1)):
        _show(report, filtered=bool(operators))
    raise typer.Exit(EXIT_CODES[report.verdict])


@contextmanager
def _progress_bar() -> Iterator[Callable[[Sequence[CaseResult], int], None]]:
    def tally(done: Sequence[CaseResult]) -> str:
        counts = count(done)
        return ", ".join(f"{counts[status]} {status}" for status in ("pass", *FAILURES))

    if not sys.stderr.isatty():
        with progress() as report:
            yield lambda done, total: report(f"{len(done)}/{total} cases: {tally(done)}")
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("preparing the cases", total=None)
        yield lambda done, total: bar.update(task, total=total, completed=len(done), description=tally(done))


def _show(report: Report, *, filtered: bool) -> None:
    version = report.environment.runtime_version
    say(f"{report.target} {version} on {len(report.cases)} cases of onnx {report.onnx_version}", "bold")
    if report.changes:
        _show_changes(report.changes, {case.name: case.message for case in report.cases})
    say()
    rows = sorted(report.operators.items(), key=lambda row: list(_STYLES).index(_standing(row[1])))
    table(
        ("operator", *STATUSES),
        [(name, *(str(counts[status]) for status in STATUSES)) for name, counts in (*rows, ("total", report.totals))],
        [*(_STYLES[_standing(counts)] for _, counts in rows), "bold"],
    )
    for status in () if report.changes else FAILURES:
        _section(status, [f"{case.name}: {case.message}" for case in report.cases if case.status == status])
    if filtered or report.verdict == "inconclusive":
        _show_refusals([case for case in report.cases if case.status == "unsupported"])
    _section(
        "failed once, but not in a fresh process",
        [f"{case.name}: {case.unconfirmed}" for case in report.cases if case.unconfirmed],
    )
    reasons = Counter(case.message for case in report.cases if case.status == "skipped")
    _section("skipped", [f"{number}: {reason}" for reason, number in reasons.most_common()], reasons.total())
    say()
    for warning in report.warnings:
        say(f"warning: {warning}", "yellow")
    summary = ", ".join(f"{report.totals[status]} {status}" for status in STATUSES)
    if report.changes:
        summary = f"{len(report.changes.worse)} worse than the baseline; {summary}"
    say(f"verdict: {report.verdict} ({summary})", f"bold {_STYLES[report.verdict]}")


def _standing(counts: Counts) -> str:
    if any(counts[status] for status in FAILURES):
        return "fail"
    return "pass" if counts["pass"] and not counts["unsupported"] else "inconclusive"


def _show_changes(changes: Changes, messages: dict[str, str | None]) -> None:
    def line(change: Change) -> str:
        return f"{change.name} ({change.operator}): {' -> '.join(filter(None, (change.before, change.after)))}"

    _section("worse than the baseline", [f"{line(change)}: {messages[change.name]}" for change in changes.worse])
    for title, group in (("better", changes.better), ("new", changes.new), ("vanished", changes.vanished)):
        lines = [line(change) for change in sorted(group, key=lambda change: change.after not in FAILURES)]
        _section(title, _first(lines), len(lines))


def _show_refusals(cases: Sequence[CaseResult]) -> None:
    names = defaultdict(list)
    for case in cases:
        names[case.message].append(case.name)
    lines = [f"{quoted(group, 1)}: {message}" for message, group in names.items()]
    _section("unsupported", _first(lines), len(cases))


def _first(lines: list[str]) -> list[str]:
    return [*lines[:_MOST_LISTED], "and more, which --json lists"] if len(lines) > _MOST_LISTED else lines


def _section(title: str, lines: Sequence[str], number: int | None = None) -> None:
    if lines:
        say()
        say(f"{title} ({number or len(lines)})", "bold")
    for line in lines:
        half = _MOST_CHARACTERS // 2
        # A runtime's message tends to begin with a source path and to end with the cause.
        say(f"  {line}" if len(line) <= _MOST_CHARACTERS else f"  {line[:half]} [...] {line[-half:]}")
