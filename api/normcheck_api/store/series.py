"""Filing each finished run under its series, and reading a series back."""

from collections.abc import Collection
from functools import cache

from sqlalchemy import BigInteger, Connection, Double, Executable, bindparam, insert, select, tuple_

from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.history import Facts, History, Point, Series, SeriesPage, series_target
from normcheck_api.shifts import error_growth, find_shifts
from normcheck_api.store import commits, metrics, projects
from normcheck_api.store.database import Database, upsert
from normcheck_api.store.schema import jobs, points, runs, series

_POINT = [
    (points if name in points.c else runs).c[name] for name in Point.model_fields if name not in ("run_id", "metrics")
]
_LAST = 2**63 - 1
_ORDER = (points.c.commit_order, points.c.committed_at, points.c.run_number)
_PLACES = select(*_ORDER[:2]).where(points.c.series_id == bindparam("series"))
_PLACE = _PLACES.where(points.c.run_number == bindparam("before"))
_BY_ID = select(series).where(series.c.id == bindparam("series"))


def record(connection: Connection, run_id: str, result: RunResult) -> None:
    """File a finished run under its series. A run that never reached a device has no hardware, and so no series."""
    environment = result.environment
    if not (environment and environment.device_name):
        return
    of_job = (jobs.c.spec, jobs.c.reference, jobs.c.project, jobs.c.dirty, *commits.PLACE)
    run = connection.execute(select(runs.c.number, runs.c.target, *of_job).join(jobs).where(runs.c.id == run_id)).one()
    spec, target = JobSpec.model_validate(run.spec), Target.parse(run.target)
    own = Series.of(spec, target, environment, result.dataset, run.project)
    facts = Facts.of(spec, target, environment, run.reference)
    connection.execute(upsert(connection, series).on_conflict_do_nothing(), own.model_dump())
    place = {"run_number": run.number, "series_id": own.id}
    place |= {"commit_order": run.commit_order, "committed_at": run.committed_at}
    # With uncommitted changes, a run tells nothing about the branch or the commit that they were made on.
    code = {} if run.dirty else {"branch": spec.branch, "commit": spec.commit}
    connection.execute(insert(points), place | code | facts.model_dump())


def page(
    database: Database,
    name: str | None = None,
    target: str | None = None,
    job: str | None = None,
    run: str | None = None,
    after: int | None = None,
    limit: int = 100,
    within: Collection[str] | None = None,
) -> SeriesPage:
    """List a page of series, in the order in which they began. `within` are the projects to look in."""
    query = select(series).where(series.c.number > (after or 0)).order_by(series.c.number).limit(limit + 1)
    query = query.where(projects.among(series.c.project, within))
    if name:
        query = query.where(series.c.name == name)
    if target:
        query = query.where(series.c.target == series_target(Target.parse(target)))
    if of_runs := [column == value for column, value in ((runs.c.job_id, job), (runs.c.id, run)) if value]:
        query = query.where(series.c.id.in_(select(points.c.series_id).join(runs).where(*of_runs)))
    with database.read() as connection:
        rows = connection.execute(query).mappings().all()
    return SeriesPage(
        series=[Series.model_validate(row) for row in rows[:limit]],
        next_cursor=str(rows[limit - 1]["number"]) if len(rows) > limit else None,
    )


def history(
    database: Database,
    series_id: str,
    branch: str | None = None,
    before: int | None = None,
    limit: int = 200,
    within: Collection[str] | None = None,
    until: commits.Place | None = None,
) -> History | None:
    """The newest points, in the order of their commits, and the shifts on each branch. `before` is a point's run."""
    values: dict[str, object] = {"series": series_id, "branch": branch, "before": _LAST if before is None else before}
    with database.read() as connection:
        own = connection.execute(_BY_ID, values).mappings().first()
        if own is None or (within is not None and own["project"] not in within):
            return None
        place = until if before is None else connection.execute(_PLACE, values).first()
        values["place"], values["made"] = place or (values["before"], 0)
        query = _newest_points(of_branch=bool(branch), has_none=branch == commits.NO_BRANCH)
        result = connection.execute(query, values | {"most": limit + 1})
        names, rows = list(map(str, result.keys())), result.all()
        # The runs of a series are all on a data set, or none is.
        on_data = rows and metrics.has_dataset(connection, rows[0].run_id)
        measured = metrics.of_runs(connection, [row.run_id for row in rows if on_data])
        main = branch or commits.default_branch(connection, own["project"])
    found = [
        Point.model_validate(dict(zip(names, row, strict=True), metrics=measured[row.run_id]))
        for row in reversed(rows[:limit])
    ]
    shifts = find_shifts(found)
    on_main = [point for point in found if (point.branch or commits.NO_BRANCH) == main]
    return History(
        **dict(Series.model_validate(own)),
        points=found,
        shifts=shifts,
        error_growth=error_growth(shifts, on_main or found),
        next_cursor=str(rows[limit - 1].number) if len(rows) > limit else None,
    )


def last_place(database: Database, series_id: str, branch: str) -> commits.Place | None:
    """Give the newest commit at which a series has a point on a branch."""
    on_branch = points.c.branch == (None if branch == commits.NO_BRANCH else branch)
    newest = _PLACES.where(on_branch).order_by(*(column.desc() for column in _ORDER)).limit(1)
    with database.read() as connection:
        row = connection.execute(newest, {"series": series_id}).first()
    return commits.Place(*row) if row else None


@cache
def _newest_points(*, of_branch: bool, has_none: bool) -> Executable:
    """Build the query for a series' newest points. It is cached, since building it takes as long as running it."""
    cursor = tuple_(
        bindparam("place", type_=BigInteger), bindparam("made", type_=Double), bindparam("before", type_=BigInteger)
    )
    newest_first = [column.desc() for column in _ORDER]
    newest = select(points.c.run_number).where(points.c.series_id == bindparam("series"), tuple_(*_ORDER) < cursor)
    if of_branch:
        newest = newest.where(points.c.branch == (None if has_none else bindparam("branch")))
    # Chosen before the join, so that no plan can read more runs than are shown.
    chosen = newest.order_by(*newest_first).limit(bindparam("most"))
    query = select(runs.c.number, runs.c.id.label("run_id"), *_POINT).join_from(points, runs)
    return query.where(points.c.run_number.in_(chosen)).order_by(*newest_first)
