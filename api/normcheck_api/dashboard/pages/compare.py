"""Paired comparisons, and any two jobs side by side."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from normcheck.reports.metrics import amount, difference
from normcheck.schema.results import Job, Run, RunResult
from normcheck_api.dashboard import charts, wording
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.switch import TheProject, follow
from normcheck_api.history import by_name
from normcheck_api.routes import TheService
from normcheck_api.routes.jobs import load_job
from normcheck_api.store import jobs, overview

router = APIRouter(route_class=PageRoute)
_TIMES = {"p50": "p50_ms", "p90": "p90_ms", "p99": "p99_ms", "load": "load_ms", "first call": "first_ms"}
_FACTS = {
    "runtime": attrgetter("runtime_version"),
    "device": attrgetter("device_name"),
    "driver": attrgetter("driver_version"),
    "precision": attrgetter("precision"),
    "host": attrgetter("host.name"),
}


class Difference(NamedTuple):
    what: str
    base: str
    candidate: str
    change: str


@router.get("/ui/compare")
def compare_page(
    request: Request, service: TheService, project: TheProject, base: str = "", candidate: str = ""
) -> Response:
    tag = unless_unchanged(request, service)
    # A job's address does as well as its id.
    ids = {"base": base, "candidate": candidate}
    ids = {side: text.strip().rstrip("/").rpartition("/")[2] for side, text in ids.items()}
    chosen = {side: load_job(request, service, job_id) for side, job_id in ids.items() if job_id}
    for job in chosen.values():
        project = follow(request, job)
    if len(chosen) == 2:
        sides = _runs_by_row(chosen)
        rows = list(dict.fromkeys(row for runs in sides.values() for row in runs))
        return render(
            request,
            "side_by_side.html",
            tag=tag,
            ids=ids,
            jobs=chosen,
            rows=rows,
            sides=sides,
            differences=_differences,
            chart=charts.spreads(rows, sides),
        )
    same_model = jobs.JobFilter(projects=[project], name=next((job.name for job in chosen.values()), None))
    return render(
        request,
        "compare.html",
        tag=tag,
        ids=ids,
        chosen=chosen,
        recent=jobs.page(service.database, same_model, None, 20).jobs,
        paired=[] if chosen else overview.paired_runs(service.database, project, 6),
    )


def _runs_by_row(chosen: dict[str, Job]) -> dict[str, dict[str, Run]]:
    """Arrange two jobs' runs in rows. Runs on one target share a row. So do the runs of two jobs that have one each."""
    if all(len(job.runs) == 1 for job in chosen.values()):
        row = " → ".join(dict.fromkeys(job.runs[0].target for job in chosen.values()))
        return {side: {row: job.runs[0]} for side, job in chosen.items()}
    return {side: {run.target: run for run in job.runs} for side, job in chosen.items()}


def _differences(base: Run | None, candidate: Run | None) -> Iterator[Difference]:
    pair = [run or RunResult() for run in (base, candidate)]
    yield from _metrics(*pair)
    for what, key in (("tokens/s", "tokens_per_s"), ("first token, ms", "first_token_ms")):
        before, after = (getattr(run.generation, key, None) for run in pair)
        if before or after:
            change = wording.change(after / before if before and after else None)
            yield Difference(what, wording.figure(before), wording.figure(after), change)
    for what, key in _TIMES.items():
        before, after = (getattr(run.latency, key, None) for run in pair)
        ratio = after / before if before and after else None
        if before or after:
            yield Difference(what, wording.milliseconds(before), wording.milliseconds(after), wording.change(ratio))
    norms = [run.worst_norms() for run in pair]
    for key in ("l1", "linf", "l2_rel"):
        before, after = (getattr(each, key) for each in norms)
        factor = f"\N{MULTIPLICATION SIGN}{wording.figure(after / before)}" if before and after else wording.MISSING
        yield Difference(key, wording.figure(before), wording.figure(after), factor)
    for what, read in _FACTS.items():
        before, after = (run.environment and read(run.environment) for run in pair)
        if before or after:
            changed = "changed" if before and after and before != after else ""
            yield Difference(what, before or wording.MISSING, after or wording.MISSING, changed)


def _metrics(base: RunResult, candidate: RunResult) -> Iterator[Difference]:
    """Set two runs' metrics side by side. Only on the same samples does their difference mean anything."""
    uses = [run.dataset for run in (base, candidate)]
    same_samples = len({use and use.key for use in uses}) == 1
    if any(uses):
        before, after = (f"{use.name}, {use.samples:,} samples" if use else wording.MISSING for use in uses)
        yield Difference("data set", before, after, "changed" if all(uses) and not same_samples else "")
    olds, news = by_name(base.metrics), by_name(candidate.metrics)
    for name in olds | news:
        old, new, change = olds.get(name), news.get(name), wording.MISSING
        if old and new and same_samples:
            change = ("+" if new.value > old.value else "") + difference(new, new.value - old.value)
        before, after = (amount(one, one.value) if one else wording.MISSING for one in (old, new))
        yield Difference(name, before, after, change.replace("-", "\N{MINUS SIGN}"))
