"""A summary for a pull request: the worst runs first, each with the command that repeats it."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from normcheck.reports.command import reproduce
from normcheck.reports.metrics import BEFORE_EXCLUSION, amount, difference, exclusion, interval, worst_metric
from normcheck.reports.wording import (
    details,
    figures,
    generation_figures,
    generation_table,
    input_notes,
    is_good,
    job_notes,
    metric_table,
    printable,
    standing,
    tables,
    texts,
    worst_first,
)
from normcheck.schema.flags import Typed
from normcheck.schema.results import Job, Run, verdict_of

_SIGNS = {"fail": "❌", "inconclusive": "⚠️", "measured": "⏱️", "pass": "✅"}
# GitHub refuses a comment of over 65,536 characters.
_ROOM_FOR_ROWS, _ROOM_FOR_SECTIONS = 20_000, 42_000
_MOST_LINES, _LONGEST_LINE = 40, 600


def as_markdown(jobs: Sequence[Job], typed: Typed | None = None, service: str | None = None) -> str:
    """Write the jobs' summary. With the service's address, each run links to its page."""
    ranked, verdict = worst_first(jobs), verdict_of(job.verdict for job in jobs)
    counts = Counter(run.outcome or run.state for _, run in ranked)
    columns = ["l1", "linf", "p50 ms", *(["over base"] if any(run.comparison for _, run in ranked) else [])]
    columns = ["metric", "drop (95% interval)", *columns] if any(run.metrics for _, run in ranked) else columns
    columns += ["first token ms", "tokens/s"] * any(run.generation for _, run in ranked)
    rows = [_row(job, run, columns, service) for job, run in ranked]
    sections = filter(None, (_section(job, run, typed) for job, run in ranked))
    blocks = [
        f"## {_SIGNS[verdict]} normcheck: {verdict}",
        ", ".join(f"{count} {outcome}" for outcome, count in counts.items()),
        _table(["model", "target", "outcome", *columns], _fitting(rows, _ROOM_FOR_ROWS)),
        *_fitting(list(sections), _ROOM_FOR_SECTIONS),
    ]
    return "\n\n".join(blocks)


def _row(job: Job, run: Run, columns: Sequence[str], service: str | None) -> str:
    cells, target = figures(run) | (generation_figures(run.generation) if run.generation else {}), _text(run.target)
    # The section below has them all.
    if metric := worst_metric(run.metrics):
        cells["metric"] = _text(f"{metric.name} {amount(metric, metric.value)}")
        cells["drop (95% interval)"] = difference(metric, metric.drop) + (
            f" ({interval(metric)})" if metric.interval else ""
        )
    if service:
        target = f"[{target}]({quote(f'{service}/ui/runs/{run.id}', safe=':/%[]')})"
    return _line([_text(job.name), target, f"{_SIGNS[standing(run)]} {cells['outcome']}", *map(cells.get, columns)])


def _section(job: Job, run: Run, typed: Typed | None) -> str | None:
    # It goes in a block of code, since escaping and shortening would spoil it for pasting.
    to_paste = run.diagnosis and run.diagnosis.remedy and exclusion(run.diagnosis.remedy)
    # So does generated text, in which GitHub would still find links.
    generated = texts(run)
    lines = [line for line in (*details(run), *job_notes(job), *input_notes(job)) if line.strip() != to_paste]
    lines = [line for line in lines if line not in generated]
    lines = [line.removesuffix(f" {BEFORE_EXCLUSION}") for line in lines]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["[...]"]
    shortened = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} [...]" for line in lines)
    blocks = ["\n".join(_bullet(line) for line in shortened)] if lines else []
    for own in (generation_table([run]), metric_table([run])):
        if own.rows:
            blocks.insert(0, _table(own.header[1:], (_line(map(_text, row[1:])) for row in own.rows)))
    if generated:
        blocks.append(_code(generated, "text"))
    if to_paste:
        blocks += [BEFORE_EXCLUSION, _code([to_paste], "python")]
    if not is_good(run):
        blocks.append(_code([reproduce(job, run, typed)], "sh"))
    for table in tables(run):
        blocks += [f"**{table.title}**", _table(table.header, (_line(map(_text, row)) for row in table.rows))]
    heading = f"### {_text(job.name)} on {_text(run.target)}: {run.outcome or run.state}"
    return "\n\n".join([heading, *blocks]) if blocks else None


def _bullet(line: str) -> str:
    return f"{'  ' * line.startswith('  ')}- {_text(line.strip(), first=True)}"


def _fitting(parts: list[str], room: int) -> list[str]:
    for count, part in enumerate(parts):
        room -= len(part) + 2
        if room < 0:
            return [*parts[:count], f"and {len(parts) - count} more, none worse than those above"]
    return parts


def _table(header: Sequence[str], rows: Iterable[str]) -> str:
    return "\n".join([_line(header), _line(["---"] * len(header)), *rows])


def _line(cells: Iterable[str | None]) -> str:
    return f"| {' | '.join(cell or '' for cell in cells)} |"


def _text(text: str, *, first: bool = False) -> str:
    """Escape text so that it has no markup, and mentions no person or issue.

    `first` is for text at the start of a block.
    """
    # An underscore inside a word is no emphasis, and most names have one.
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(printable(text), quote=False))
    text = re.sub(r"[@#]", "\\g<0>&#8203;", text)
    return re.sub(r"^(\d+(?=[.)](?:\s|$))|(?=[-+]))", r"\1\\", text) if first else text


def _code(lines: Sequence[str], language: str) -> str:
    content = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content}\n{fence}"
