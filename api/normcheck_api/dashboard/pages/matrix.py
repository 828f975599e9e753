"""The front page, and the list of jobs."""

import html
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from markupsafe import Markup

from normcheck.reports.metrics import amount
from normcheck.reports.wording import SEVERITY
from normcheck.schema.codecs import split_label
from normcheck.schema.results import State, Verdict, verdict_of
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.switch import TheProject
from normcheck_api.routes import TheService
from normcheck_api.store import jobs, matrix, overview
from normcheck_api.store.matrix import Cell

router = APIRouter(route_class=PageRoute)
_MOST_MODELS, _MOST_TARGETS = 300, 40
Labels = Annotated[list[str], Query(default_factory=list, max_length=20)]


@dataclass
class Row:
    """One model. By target: what its cell shows, and the run that will replace that."""

    shown: dict[str, Cell] = field(default_factory=dict)
    coming: dict[str, Cell] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(cell.outcome or "pass" for cell in self.shown.values())

    def cells(self, targets: list[str]) -> Markup:
        """Write the row's cells as HTML.

        A template is too slow for thousands of cells. Only the target and a metric's name are users' text.
        """
        return Markup("".join([_cell(each, self.shown.get(each), self.coming.get(each)) for each in targets]))


@lru_cache(_MOST_MODELS * _MOST_TARGETS)
def _cell(target: str, cell: Cell | None, coming: Cell | None) -> str:
    """Write one cell as HTML. It is cached, since few cells change between two polls."""
    content = '<span class="cell none">not run</span>'
    if cell:
        status, figures = wording.status(cell), "not measured"
        if metric := cell.metric:
            figures = (
                f"{wording.milliseconds(cell.p50_ms)} · {html.escape(metric.name[:12])} {amount(metric, metric.value)}"
            )
        elif cell.p50_ms is not None or cell.l2_rel is not None:
            figures = f"{wording.milliseconds(cell.p50_ms)} · err {wording.figure(cell.l2_rel)}"
        aside = "<i>suspect</i>" if cell.suspect else f"<i>{coming.state}</i>" if coming and cell.outcome else ""
        icon = f'<svg class="icon i-{status}" aria-hidden="true"><use href="#i-{status}"/></svg>'
        content = f'<a class="cell is-{status}" href="/ui/runs/{cell.run_id}"><b>{icon}{status}{aside}</b>{figures}</a>'
    return f'<td data-target="{html.escape(target)}">{content}</td>'


@router.get("/")
def matrix_page(
    request: Request,
    service: TheService,
    project: TheProject,
    label: Labels,
    branch: str = "",
    model: str = "",
    show: Literal["", "problems"] = "",
) -> Response:
    tag = unless_unchanged(request, service)
    label = [text for text in label if text]
    wanted = jobs.JobFilter(projects=[project], branch=branch or None, labels=[split_label(text) for text in label])
    with service.database.snapshot() as database:
        rows = _rows(matrix.cells(database, wanted.branch, wanted.labels, project), model)
        choices = overview.choices(database, project)
        running, queued, recent = (
            jobs.page(database, wanted.model_copy(update={"state": state}), None, 10)
            for state in ("running", "queued", None)
        )
    cells = [cell for row in rows.values() for cell in row.shown.values()]
    counts = Counter(map(wording.status, cells))
    verdicts: Counter[Verdict] = Counter()
    for status in counts.keys() - {"queued", "running"}:
        verdicts[verdict_of([status])] += counts[status]
    targets = Counter(cell.target for cell in cells)
    order = {"fail": 0, "inconclusive": 1}
    ranked = sorted((order.get(row.verdict, 2), name.casefold(), name) for name, row in rows.items())
    names = [name for rank, _, name in ranked if rank < 2 or not show]
    return render(
        request,
        "matrix.html",
        tag=tag,
        filters={"branch": branch, "label": label, "model": model, "show": show},
        choices=choices,
        rows={name: rows[name] for name in names[:_MOST_MODELS]},
        more_models=max(0, len(names) - _MOST_MODELS),
        targets=sorted(target for target, _ in targets.most_common(_MOST_TARGETS)),
        more_targets=max(0, len(targets) - _MOST_TARGETS),
        model_count=len(rows),
        counts={status: counts[status] for status in SEVERITY if counts[status]},
        verdicts=verdicts,
        not_run=len(rows) * len(targets) - len(cells),
        in_progress=sum(len(row.coming) for row in rows.values()),
        open_jobs=list({job.id: job for job in running.jobs + queued.jobs}.values()),
        more_open=bool(running.next_cursor or queued.next_cursor),
        recent_jobs=[job for job in recent.jobs if job.ended],
    )


@router.get("/ui/jobs")
def jobs_page(
    request: Request,
    service: TheService,
    project: TheProject,
    label: Labels,
    branch: str = "",
    name: str = "",
    show: Literal["", "queued", "running", "cancelled", "fail", "inconclusive", "measured", "pass"] = "",
    cursor: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
) -> Response:
    tag = unless_unchanged(request, service)
    label = [text for text in label if text]
    given = {
        "projects": [project],
        "branch": branch,
        "name": name,
        "state" if show in get_args(State) else "verdict": show,
    }
    wanted = jobs.JobFilter.model_validate(
        {key: value for key, value in given.items() if value} | {"labels": [split_label(text) for text in label]}
    )
    return render(
        request,
        "jobs.html",
        tag=tag,
        filters={"branch": branch, "label": label, "name": name, "show": show},
        choices=overview.choices(service.database, project),
        page=jobs.page(service.database, wanted, cursor, 50),
    )


def _rows(cells: matrix.Cells, part_of_name: str) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(Row)
    for cell in cells.finished:
        rows[cell.name].shown[cell.target] = cell
    for cell in cells.open:
        rows[cell.name].coming.setdefault(cell.target, cell)
        rows[cell.name].shown.setdefault(cell.target, cell)
    return {name: row for name, row in rows.items() if part_of_name.casefold() in name.casefold()}
