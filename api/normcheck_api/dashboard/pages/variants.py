"""Accuracy against latency, for the variants and targets of one run's model."""

from collections.abc import Sequence

from fastapi import APIRouter, HTTPException, Request, Response

from normcheck.schema.results import verdict_of
from normcheck_api.dashboard import wording
from normcheck_api.dashboard.accuracy_charts import Choice, trade_offs
from normcheck_api.dashboard.pages.job import load_run
from normcheck_api.dashboard.rendering import PageRoute, render, unless_unchanged
from normcheck_api.routes import TheService
from normcheck_api.store import metrics
from normcheck_api.store.metrics import Variant

router = APIRouter(route_class=PageRoute)
_MOST_VARIANTS = 100


@router.get("/ui/runs/{run_id}/variants")
def variants_page(run_id: str, request: Request, service: TheService, metric: str = "") -> Response:
    tag = unless_unchanged(request, service)
    job, run = load_run(request, service, run_id)
    own = next((each for each in run.metrics if metric in ("", each.name)), None)
    if not (own and run.dataset):
        raise HTTPException(404, f"this run has no metric{metric and f' {metric!r}'}. A job with --dataset has one.")
    found = metrics.variants(
        service.database, job, run.dataset.key, own.name, labelled=own.labelled, most=_MOST_VARIANTS + 1
    )
    shown = found[:_MOST_VARIANTS]
    per_sample = len({variant.timed_batch_size for variant in shown}) > 1
    choices, targets = _choices(shown, per_sample=per_sample), sorted({variant.target for variant in shown})
    return render(
        request,
        "variants.html",
        tag=tag,
        job=job,
        run=run,
        metric=own,
        own_model=metrics.model_of(job.spec),
        choices=choices,
        targets=targets,
        per_sample=per_sample,
        more=len(found) > len(shown),
        figure=trade_offs(choices, targets, f"p50, ms for {'each sample' if per_sample else 'a call'}"),
    )


def _choices(variants: Sequence[Variant], *, per_sample: bool) -> list[Choice]:
    """Order the variants from the fastest, and mark the best trade-offs."""
    choices = [
        Choice(
            variant,
            _label(variant, variants),
            variant.p50_ms and variant.p50_ms / (max(variant.timed_batch_size, 1) if per_sample else 1),
            failed=verdict_of([variant.outcome]) == "fail",
        )
        for variant in variants
    ]
    choices.sort(key=lambda choice: (not choice.ms, choice.ms or 0, -_merit(choice)))
    leader: Choice | None = None
    for place, choice in enumerate(choices):
        if choice.ms and not choice.failed and (leader is None or _merit(choice) > _merit(leader)):
            choices[place] = leader = choice._replace(best=True)
    return choices


def _merit(choice: Choice) -> float:
    metric = choice.variant.metric
    return metric.value if metric.higher_is_better else -metric.value


def _label(variant: Variant, variants: Sequence[Variant]) -> str:
    """Name a model by the first thing that tells it from the other models."""

    def names(one: Variant) -> tuple[str, ...]:
        return one.filename, one.name, f"{one.name} {wording.short(one.commit)}".strip()

    taken = [names(other) for other in variants if other.model != variant.model]
    free = (name for place, name in enumerate(names(variant)) if all(name != other[place] for other in taken))
    return next(free, f"{variant.name} {variant.model[:8]}")
