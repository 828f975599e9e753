"""The front page: the state of each model on each target."""

import html
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from markupsafe import Markup

from normcheck.reports.metrics import amount
from normcheck.reports.wording import SEVERITY
from normcheck.schema.results import Verdict, verdict_of
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.filters import Filters, Form, containing
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.routes import TheService
from normcheck_api.store import jobs, metrics, overview, states
from normcheck_api.store.choices import Commit
from normcheck_api.store.commits import NO_BRANCH, USUAL_DEFAULT_BRANCHES
from normcheck_api.store.database import Database
from normcheck_api.store.overview import OpenRun
from normcheck_api.store.states import Ended, ModelState

router = APIRouter(route_class=PageRoute)
_MOST_MODELS, _MOST_TARGETS = 300, 40
_PROBLEMS: tuple[Verdict, ...] = ("fail", "inconclusive")
_FORM = Form("Matrix", model_key="model", menus={"show": ("Show", {"": "all models", "problems": "problems only"})})


@dataclass
class Row:
    """One model. By target: its state, the first metric of that, and the run that is still to come."""

    states: dict[str, ModelState] = field(default_factory=dict)
    metrics: dict[str, str] = field(default_factory=dict)
    coming: dict[str, OpenRun] = field(default_factory=dict)

    @cached_property
    def statuses(self) -> dict[str, str]:
        ended = {target: wording.trusted(state.shown) for target, state in self.states.items()}
        return {target: run.state for target, run in self.coming.items()} | ended

    @cached_property
    def head(self) -> Ended | None:
        """A run of the model's newest commit."""
        return max((state.newest for state in self.states.values()), default=None)

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """One for each state. A pass counts as inconclusive while a later run has left something open."""
        return [
            verdict_of([wording.trusted(state.shown), *(["inconclusive"] if _is_open(state) else [])])
            for state in self.states.values()
        ]

    @property
    def problem(self) -> Verdict | None:
        return next((verdict for verdict in _PROBLEMS if verdict in self.verdicts), None)

    def cells(self, targets: list[str]) -> Markup:
        """Write the row's cells as HTML. A template is too slow for thousands of cells."""
        parts = ((each, self.states.get(each), self.metrics.get(each), self.coming.get(each)) for each in targets)
        return Markup("".join([_cell(*part, self.head) for part in parts]))


@dataclass
class Matrix:
    """The rows that fit on the page, the worst first, and the totals of all."""

    branch: str
    every_row: Mapping[str, Row]
    only_problems: bool

    @cached_property
    def names(self) -> list[str]:
        rows, order = self.every_row, [*_PROBLEMS, None]
        names = (name for name, row in rows.items() if row.problem or not self.only_problems)
        return sorted(names, key=lambda name: (order.index(rows[name].problem), name.casefold()))

    @cached_property
    def rows(self) -> dict[str, Row]:
        return {name: self.every_row[name] for name in self.names[:_MOST_MODELS]}

    @cached_property
    def every_target(self) -> list[str]:
        """List the targets that have failures first, and then those with the most models."""
        cells = [cell for row in self.every_row.values() for cell in row.statuses.items()]
        failing = {target for target, status in set(cells) if verdict_of([status]) == "fail"}
        counts = Counter(target for target, _ in cells)
        return sorted(counts, key=lambda target: (target not in failing, -counts[target]))

    @cached_property
    def targets(self) -> list[str]:
        return sorted(self.every_target[:_MOST_TARGETS])

    @cached_property
    def counts(self) -> dict[str, int]:
        found = Counter(status for row in self.every_row.values() for status in row.statuses.values())
        return {status: found[status] for status in (*SEVERITY, "suspect") if found[status]}

    @cached_property
    def verdicts(self) -> Counter[Verdict]:
        return Counter(verdict for row in self.every_row.values() for verdict in row.verdicts)


@router.get("/")
def matrix_page(request: Request, service: TheService, filters: Annotated[Filters, Depends(_FORM)]) -> Response:
    tag = unless_unchanged(request, service)
    branch, commit = filters.one_branch()
    wanted, only_problems = filters.of_jobs(), bool(filters.chosen("show"))
    with service.database.snapshot() as database:
        coming = [] if commit else overview.open_runs(database, filters.project, filters.labels)
        rows = _rows(database, filters, branch, coming, commit)
        # Repositories that share a project may differ in their main branch, and a model may come with none.
        others, seen = [], set(rows)
        for other in (*USUAL_DEFAULT_BRANCHES, NO_BRANCH) if branch == filters.default_branch and not commit else ():
            found = {} if other == branch else _rows(database, filters, other, coming)
            if own := {name: row for name, row in found.items() if name not in seen}:
                others.append(Matrix(other, own, only_problems))
                seen.update(own)
        running, queued, recent = (
            jobs.page(database, wanted.model_copy(update={"state": state}), None, 10)
            for state in ("running", "queued", None)
        )
    if filters.typed["branch"] or commit:
        request.state.switch.branch = branch
    return render(
        request,
        "matrix.html",
        tag=tag,
        matrix=Matrix(branch, rows, only_problems),
        others=[other for other in others if other.rows],
        head=max(filter(None, (row.head for row in rows.values())), default=None),
        in_progress=sum(len(row.coming) for row in rows.values()),
        open_jobs=list({job.id: job for job in running.jobs + queued.jobs}.values()),
        more_open=bool(running.next_cursor or queued.next_cursor),
        recent_jobs=[job for job in recent.jobs if job.ended],
    )


def _rows(
    database: Database, filters: Filters, branch: str, coming: list[OpenRun], commit: Commit | None = None
) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(Row)
    found = states.read(database, filters.project, branch, filters.labels, commit=commit and commit.name)
    measured = metrics.first_of(database, [state.shown.id for state in found.values() if state.shown.has_metrics])
    names = wording.shortened({metric.name for metric in measured.values()}, 16)
    for (name, target), state in found.items():
        rows[name].states[target] = state
        if metric := measured.get(state.shown.id):
            rows[name].metrics[target] = f"{names[metric.name]} {amount(metric, metric.value)}"
    for run in (run for run in coming if run.branch == branch):
        rows[run.name].coming.setdefault(run.target, run)
    return {name: rows[name] for name in containing(filters.model, rows)}


def _is_open(state: ModelState) -> bool:
    return bool(state.later and wording.trusted(state.later) != "measured")


@lru_cache(_MOST_MODELS * _MOST_TARGETS)
def _cell(target: str, state: ModelState | None, metric: str | None, coming: OpenRun | None, head: Ended | None) -> str:
    """Write one cell as HTML. It is cached, since few cells change between two polls."""
    if state:
        run, notes, is_old = state.shown, [], head and state.shown.is_behind(head)
        run_id, status, figures = run.id, wording.trusted(run), "not measured"
        if metric or run.nonfinite or run.p50_ms is not None or run.l2_rel is not None:
            figures = f"{wording.milliseconds(run.p50_ms)} · {metric or f'err {wording.error(run)}'}"
        notes += ["suspect"] if run.suspect and run.fails else []
        notes += [f"at {wording.short(run.commit) or f'{run.finished_at:%F}'}"] if is_old else []
        notes += [f"then {wording.trusted(state.later)}"] if state.later else []
        look = " is-old" if is_old else ""
        look += " is-open" if _is_open(state) else ""
        notes += [coming.state] if coming else []
    elif coming:
        run_id, status, figures, notes, look = coming.id, coming.state, "not measured", [], ""
    else:
        return '<td><span class="cell none">not run</span></td>'
    icon = f'<svg class="icon i-{status}" aria-hidden="true"><use href="#i-{status}"/></svg>'
    aside = f"<i>{html.escape(', '.join(notes))}</i>" if notes else ""
    content = f"<b>{icon}<span>{status}</span></b><span>{html.escape(figures)}</span>{aside}"
    link = f'class="cell is-{status}{look}" href="/ui/runs/{run_id}" data-target="{html.escape(target)}"'
    return f"<td><a {link}>{content}</a></td>"
