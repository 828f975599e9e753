"""One model over commits, on every target."""

from collections import Counter
from itertools import takewhile
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from normcheck_api.dashboard.charts import SERIES_COLOURS
from normcheck_api.dashboard.charts.history import Timeline
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.history import History, Point
from normcheck_api.routes import TheService
from normcheck_api.store import matrix, overview, series

router = APIRouter(route_class=PageRoute)


@router.get("/ui/history")
def history_page(
    request: Request,
    service: TheService,
    name: str = "",
    branch: str = "",
    target: str = "",
    series_id: Annotated[str, Query(alias="series")] = "",
    runs: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    tag = unless_unchanged(request, service)
    with service.database.snapshot() as database:
        known = series.page(database, name=name, limit=500).series if name else []
        waiting = [each for each in known if target in ("", each.target) and series_id in ("", each.id)]
        histories: list[History] = []
        # The series that began last come first: old hardware and old inputs are the first to be left out.
        while waiting and len(histories) < len(SERIES_COLOURS):
            history = series.history(database, waiting.pop().id, branch or None, limit=runs)
            histories += [history] if history and history.points else []
        choices = overview.choices(database)
        models = [] if name else sorted({cell.name for cell in matrix.cells(database, None, []).finished})
    named = _named(sorted(histories, key=lambda history: history.target))
    shifts = [(label, shift) for label, history in named.items() for shift in history.shifts]
    return render(
        request,
        "history.html",
        tag=tag,
        filters={"name": name, "branch": branch, "target": target, "runs": runs},
        choices=choices,
        models=models,
        targets=sorted({(each.target, each.target) for each in known}),
        histories=named,
        others=waiting,
        shifts=sorted(shifts, key=lambda pair: pair[1].finished_at, reverse=True),
        timeline=Timeline(named),
        since=_since,
    )


def _since(history: History) -> Point:
    """Find the first of the latest runs that all ended alike."""
    *_, first = takewhile(lambda point: point.outcome == history.points[-1].outcome, reversed(history.points))
    return first


def _named(histories: list[History]) -> dict[str, History]:
    """Name each history by its target, with whatever else tells two series apart."""
    named: dict[str, History] = {}
    seen: Counter[str] = Counter()
    for history in histories:
        alike = [other for other in histories if other.target == history.target]
        parts = [history.target]
        parts += [history.hardware] if len({other.hardware for other in alike}) > 1 else []
        parts += [history.inputs] if len({other.inputs for other in alike}) > 1 else []
        seen[name := " · ".join(parts)] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = history
    return named
