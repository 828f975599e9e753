"""Paired comparisons, and any two jobs side by side."""

import re
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from normcheck.reports.metrics import amount, difference
from normcheck.schema.results import Job, Run, RunResult
from normcheck.schema.spec import JobSpec
from normcheck_api.dashboard import asked, charts, wording
from normcheck_api.dashboard.filters import Filters, Form
from normcheck_api.dashboard.pages.job import bases_of
from normcheck_api.dashboard.pages.job_list import Cursor, list_page
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.dashboard.switch import follow
from normcheck_api.history import by_name, content
from normcheck_api.routes import TheService
from normcheck_api.service import Service
from normcheck_api.store import jobs, overview

router = APIRouter(route_class=PageRoute)
_SIDES = ("base", "candidate")
_FORM = Form("Compare", has_one_branch=False, others={side: side.capitalize() for side in _SIDES})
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
    request: Request, service: TheService, filters: Annotated[Filters, Depends(_FORM)], cursor: Cursor = None
) -> Response:
    tag = unless_unchanged(request, service)
    ids = {side: _id_in(filters.typed[side]) for side in _SIDES}
    chosen = {side: _load(request, service, its_id) for side, its_id in ids.items() if its_id}
    for job in chosen.values():
        filters = request.state.filters = replace(filters, project=follow(request, job))
    if len(chosen) == 2:
        sides = _runs_by_row(chosen)
        rows = list(dict.fromkeys(row for runs in sides.values() for row in runs))
        return render(
            request,
            "side_by_side.html",
            tag=tag,
            ids=ids,
            jobs=chosen,
            contents={side: content(job.spec.model_files()) for side, job in chosen.items()},
            asked=list(asked.differences(*chosen.values())),
            bases=bases_of(request, service, chosen.values()),
            rows=rows,
            sides=sides,
            differences=_differences,
            chart=charts.spreads(rows, sides),
        )
    page = list_page(service.database, filters.of_jobs(), cursor, 20)
    is_searching = any(value for key, value in filters.query.items() if key != "branch") or cursor is not None
    latest = [] if is_searching else overview.paired_runs(service.database, filters.project, 6)
    paired = [_load(request, service, run_id) for run_id in latest]
    return render(
        request,
        "compare.html",
        tag=tag,
        ids=ids,
        chosen=chosen,
        page=page,
        options=_telling_options(jobs.specs(service.database, [job.id for job in page.jobs])),
        is_searching=is_searching,
        paired=paired,
        bases=bases_of(request, service, paired),
    )


def _id_in(text: str) -> str:
    """Take the id out of any address of a job or a run. Other text is an id already."""
    found = re.search(r"/(?:jobs|runs)/([^/?#\s]+)", text)
    return found[1] if found else text.partition("#")[0].strip()


def _load(request: Request, service: Service, its_id: str) -> Job:
    """Read a job by its own id or, with only that run, by a run's."""
    named = overview.run_names(service.database, [its_id]).get(its_id)
    job = jobs.get(service.database, named.job_id if named else its_id, request.state.caller.projects)
    if job is None:
        raise HTTPException(404, f"there is no job or run {its_id!r}.")
    return job.model_copy(update={"runs": [run for run in job.runs if not named or run.id == its_id]})


def _telling_options(specs: dict[str, JobSpec]) -> dict[str, dict[str, str]]:
    """Give each job's options but those that all of these jobs share."""
    options = {job_id: asked.asked(spec) for job_id, spec in specs.items()}
    telling = {key for own in options.values() for key in own if any(x.get(key) != own[key] for x in options.values())}
    return {job_id: {key: ", ".join(own[key]) for key in own if key in telling} for job_id, own in options.items()}


def _runs_by_row(chosen: dict[str, Job]) -> dict[str, dict[str, Run]]:
    """Arrange two jobs' runs in rows. Runs on one target share a row. So do the runs of two jobs that have one each."""
    if all(len(job.runs) == 1 for job in chosen.values()):
        row = " → ".join(dict.fromkeys(job.runs[0].target for job in chosen.values()))
        return {side: {row: job.runs[0]} for side, job in chosen.items()}
    return {side: {run.target: run for run in job.runs} for side, job in chosen.items()}


def _differences(base: Run | None, candidate: Run | None) -> Iterator[Difference]:
    pair = [run or RunResult() for run in (base, candidate)]
    shapes = [_input_shapes(run) for run in pair]
    if all(shapes) and shapes[0] != shapes[1]:
        yield Difference("input shapes", shapes[0], shapes[1], "changed")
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
        said = ("NaN" if run.fails_on_nan else wording.figure(x) for run, x in zip(pair, (before, after), strict=True))
        yield Difference(key, next(said), next(said), factor)
    for what, read in _FACTS.items():
        before, after = (run.environment and read(run.environment) for run in pair)
        if before or after:
            changed = "changed" if before and after and before != after else ""
            yield Difference(what, before or wording.MISSING, after or wording.MISSING, changed)


def _input_shapes(run: RunResult) -> str:
    """Give the shapes that were timed. They can differ where nothing that was asked does, as a model may fix them."""
    shapes = run.input_sets[0].shapes if run.input_sets else {}
    return ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())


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
