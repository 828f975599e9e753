"""One model over the commits of one branch: its state on each target, and a line for each series."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from normcheck_api.dashboard.charts import SERIES_COLOURS
from normcheck_api.dashboard.filters import Filters, Form, containing, meant
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.story import story_of
from normcheck_api.dashboard.timeline import Strand, Timeline
from normcheck_api.history import Series, series_target_of
from normcheck_api.routes import TheService
from normcheck_api.store import overview, series, states
from normcheck_api.store.commits import NO_BRANCH, USUAL_DEFAULT_BRANCHES, Place
from normcheck_api.store.database import Database
from normcheck_api.store.states import ModelState, Subject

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
    models = meant(filters.model, filters.models())
    if not (filters.model and len(models) == 1):
        return render(request, "models.html", tag=tag, models=sorted(models, key=str.casefold))
    [name], project, base = models, filters.project, filters.default_branch
    branch, commit = filters.one_branch()
    with service.database.snapshot() as database:
        branches, of_base = overview.branches_of(database, project, name), _states(database, project, base, name)
        if not (filters.typed["branch"] or commit or of_base or base in branches):
            branch = next((one for one in (*USUAL_DEFAULT_BRANCHES, NO_BRANCH) if one in branches), branches[0])
        known = series.page(database, name=name, limit=500, within=[project]).series
        known = [each for each in known if series_id in ("", each.id)]
        # A series that is asked for may have ended long ago.
        until = commit.place if commit else series.last_place(database, series_id, branch) if series_id else None
        now = of_base if branch == base and not until else _states(database, project, branch, name, until)
        targets = sorted(_on_targets(filters.typed["target"], list(now), known if series_id else None))
        subjects = {Subject(project, name, branch, target): now[target] for target in targets}
        drawn, others = _by_age(database, known, branch, targets)
        strands = [_strand(database, branch, subjects, _named(drawn), until, runs)]
        if of_base and branch not in (base, NO_BRANCH):
            alike = {Subject(project, name, base, target): of_base[target] for target in targets if target in of_base}
            strands.append(_strand(database, base, alike, strands[0].histories, None, runs))
        ended = {target: [run for run in strands[0].runs if run.target == target] for target in targets}
        stories = {one.target: story_of(database, one, now[one.target], runs, ended[one.target]) for one in subjects}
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
        stories=stories,
        strand=strands[0],
        others=others,
        timeline=head and Timeline(strands, runs, head),
    )


def _on_targets(typed: str, targets: list[str], only: Sequence[Series] | None) -> list[str]:
    """Choose the targets that were asked for. A series' target stands for all that it holds."""
    if only is not None:
        targets = [target for target in targets if series_target_of(target) in {each.target for each in only}]
    return [target for target in targets if typed in (target, series_target_of(target))] or containing(typed, targets)


def _states(
    database: Database, project: str, branch: str, name: str, until: Place | None = None
) -> dict[str, ModelState]:
    found = states.read(database, project, branch, name=name, until=until)
    return {target: state for (_, target), state in found.items()}


def _by_age(
    database: Database, known: Sequence[Series], branch: str, targets: Sequence[str]
) -> tuple[list[Series], list[Series]]:
    """Give the series of these targets that there are colours for, and the rest. The longest abandoned go first."""
    wanted = set(map(series_target_of, targets))
    places = {each.id: series.last_place(database, each.id, branch) for each in known if each.target in wanted}
    found = sorted((each for each in known if places.get(each.id)), key=lambda each: places[each.id] or Place())
    return sorted(found[-len(SERIES_COLOURS) :], key=attrgetter("target")), found[: -len(SERIES_COLOURS)]


def _strand(
    database: Database,
    branch: str,
    subjects: Mapping[Subject, ModelState],
    drawn: Mapping[str, Series],
    until: Place | None,
    most: int,
) -> Strand:
    """Read one branch's runs of these subjects, and its points of these series."""
    ended = [run for one, state in subjects.items() for run in states.recent(database, one, state.newest.place, most)]
    read = {name: series.history(database, each.id, branch, limit=most, until=until) for name, each in drawn.items()}
    return Strand(branch, ended, {name: history for name, history in read.items() if history and history.points})


def _named(drawn: list[Series]) -> dict[str, Series]:
    """Name each series by its target, with whatever else tells two series apart."""
    named: dict[str, Series] = {}
    seen: Counter[str] = Counter()
    for one in drawn:
        alike = [other for other in drawn if other.target == one.target]
        parts = [one.target]
        parts += [one.hardware] if len({other.hardware for other in alike}) > 1 else []
        parts += [one.inputs] if len({other.inputs for other in alike}) > 1 else []
        seen[name := " · ".join(parts)] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = one
    return named
