"""One model over the commits of one branch: its state on each target, and a line for each series."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from normcheck_api.dashboard.charts import SERIES_COLOURS
from normcheck_api.dashboard.filters import Filters, Form, containing, meant
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.standing import standing_of
from normcheck_api.dashboard.timeline import Strand, Timeline
from normcheck_api.history import History, Series, series_target_of
from normcheck_api.routes import TheService
from normcheck_api.store import overview, series, states
from normcheck_api.store.commits import NO_BRANCH, Place
from normcheck_api.store.database import Database
from normcheck_api.store.states import State, Subject

router = APIRouter(route_class=PageRoute)
_RUNS = {"": "last 50", "200": "last 200", "1000": "last 1,000"}
_FORM = Form("History", takes_labels=False, menus={"runs": ("Runs", _RUNS)}, others={"target": "Target"})


@router.get("/ui/history")
def history_page(
    request: Request,
    service: TheService,
    filters: Annotated[Filters, Depends(_FORM)],
    series_id: Annotated[str, Query(alias="series")] = "",
    runs: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Response:
    tag = unless_unchanged(request, service)
    models = meant(filters.model, filters.models()) if filters.model else filters.models()
    if not (filters.model and len(models) == 1):
        return render(request, "models.html", tag=tag, models=sorted(models, key=str.casefold))
    [name], project, (branch, until), base = models, filters.project, filters.one_branch(), filters.default_branch
    with service.database.snapshot() as database:
        branches = overview.branches_of(database, project, name)
        has_default = bool(states.read(database, project, base, name=name))
        if not (filters.typed["branch"] or until or has_default or base in branches):
            branch = NO_BRANCH if NO_BRANCH in branches else branches[0]
        known = series.page(database, name=name, limit=500, within=[project]).series
        known = [each for each in known if series_id in ("", each.id)]
        if series_id and not until:  # it may have ended long ago
            until = series.last_place(database, series_id, branch)
        now = {cell[1]: state for cell, state in states.read(database, project, branch, name=name, until=until).items()}
        targets = sorted(_on_targets(filters.typed["target"], list(now), known if series_id else None))
        shown, subject = {target: now[target] for target in targets}, Subject(project, name, branch, "")
        own, others = _strand(database, subject, shown, known, until, runs)
        strands = [own]
        if has_default and branch not in (base, NO_BRANCH):
            of_base = states.read(database, project, base, name=name)
            shown_of_base = {target: of_base[name, target] for target in targets if (name, target) in of_base}
            lines = list(own.histories.values())
            strands += _strand(database, subject._replace(branch=base), shown_of_base, lines, None, runs, own)[:1]
        standings = {
            target: standing_of(database, subject._replace(target=target), state, runs)
            for target, state in shown.items()
        }
    request.state.switch.branch = branch
    head = max((state.newest for state in now.values()), default=None)
    return render(
        request,
        "history.html",
        tag=tag,
        name=name,
        branch=branch,
        other_branches=[other for other in branches if other != branch],
        offered={"target": sorted(now)},
        head=head,
        standings=standings,
        strand=own,
        others=others,
        timeline=head and Timeline(strands, runs, head),
    )


def _on_targets(typed: str, targets: list[str], only: Sequence[Series] | None) -> list[str]:
    """Choose the targets that were asked for. A series' target stands for all that it holds."""
    if only is not None:
        targets = [target for target in targets if series_target_of(target) in {each.target for each in only}]
    return [target for target in targets if typed in (target, series_target_of(target))] or containing(typed, targets)


def _strand(
    database: Database,
    subject: Subject,
    shown: dict[str, State],
    known: Sequence[Series],
    until: Place | None,
    most: int,
    beside: Strand | None = None,
) -> tuple[Strand, list[Series]]:
    """Read one branch's runs on these targets. It also gives the series for which there is no colour left."""
    ended = [
        run
        for target, state in shown.items()
        for run in states.recent(database, subject._replace(target=target), state.newest.place, most)
    ]
    targets = set(map(series_target_of, shown))
    found = ((series.last_place(database, each.id, subject.branch), each) for each in known if each.target in targets)
    # Old hardware and old inputs are the first to be left out.
    by_age = [each for _, each in sorted((pair for pair in found if pair[0]), key=lambda pair: pair[0] or Place())]
    drawn, others = by_age[-len(SERIES_COLOURS) :], by_age[: -len(SERIES_COLOURS)]
    read = (series.history(database, each.id, subject.branch, limit=most, until=until) for each in drawn)
    histories = [history for history in read if history and history.points]
    if beside:
        names = {history.id: name for name, history in beside.histories.items()}
        return Strand(subject.branch, ended, {names[history.id]: history for history in histories}), others
    return Strand(subject.branch, ended, _named(sorted(histories, key=lambda history: history.target))), others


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
