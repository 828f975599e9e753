"""Pruning, when asked and by the hour. Any number of API processes may do it at once."""

import logging
import threading
from fnmatch import fnmatchcase
from functools import partial

from normcheck.errors import ServiceError
from normcheck.schema.service import Amount, PruneReport
from normcheck_api.service import Service
from normcheck_api.store import closer_looks, expectations, retention

logger = logging.getLogger(__name__)
_PERIOD_SECONDS = 3600


def prune(
    service: Service,
    days: float | None,
    *,
    dry_run: bool,
    project: str | None = None,
    stop: threading.Event | None = None,
) -> PruneReport:
    """Cut old jobs down and remove the blobs that nothing needs.

    `days` is the period of `project` alone, or else of every project that has none of its own in the settings.
    Each step commits by itself, so a pass that is stopped or killed leaves nothing half done.
    """
    database, stop = service.database, stop or threading.Event()
    patterns = service.settings.keep_branches.replace(",", " ").split()
    if project and days is not None:
        before = retention.cutoffs(database, {project: days}, None)
    else:
        before = retention.cutoffs(database, service.settings.project_retention_days, days)
    jobs, last = retention.count_due(database, before) if dry_run else 0, 0
    while not (dry_run or stop.is_set()) and (numbers := retention.prune_jobs(database, before, last)):
        jobs, last = jobs + len(numbers), numbers[-1]
    survey = retention.survey(
        database, lambda branch: any(fnmatchcase(branch, one) for one in patterns), before if dry_run else None
    )
    remove_blob = partial(retention.remove_blob, database, unheld_at=survey.moment, remove_content=service.blobs.remove)
    removed = {
        sha256: size
        for sha256, size in survey.unneeded.items()
        if dry_run or (not stop.is_set() and remove_blob(sha256))
    }
    if not dry_run:
        service.blobs.remove_abandoned()
    report = PruneReport(
        dry_run=dry_run,
        before=before.others,
        before_by_project=before.by_project,
        jobs=jobs,
        removed=_amount(removed),
        kept_for_baselines=_amount(survey.only_baselines),
        kept_for_grace=_amount(survey.only_held),
    )
    if not dry_run and (jobs or removed):
        logger.info("pruned %d jobs, and %d blobs of %d bytes", jobs, len(removed), report.removed.bytes)
    return report


def remove_spent_expectations(service: Service) -> None:
    """Remove the expectations of jobs that have ended. They are no record, so they need no period of retention."""
    if spent := expectations.spent_blobs(service.database) | closer_looks.spent_blobs(service.database):
        survey = retention.survey(service.database, lambda branch: True)
        for sha256 in spent & survey.unneeded.keys():
            retention.remove_blob(service.database, sha256, survey.moment, service.blobs.remove)
        spent -= survey.only_held.keys()
    expectations.forget_blobs(service.database, spent)
    closer_looks.forget(service.database, spent)


def prune_until(service: Service, stop: threading.Event) -> None:
    """Prune by the hour until `stop` is set. With no period of retention, only spent expectations go."""
    days = service.settings.retention_days
    shortest = min(filter(None, (days, *service.settings.project_retention_days.values())), default=None)
    # Not at start: an operator who has just set the period gets time for a dry run.
    while not stop.wait(min(_PERIOD_SECONDS, max(1, shortest * 86400)) if shortest else _PERIOD_SECONDS):
        try:
            if shortest:
                prune(service, days, dry_run=False, stop=stop)
            remove_spent_expectations(service)
        except (ServiceError, OSError) as error:
            logger.warning("pruning stopped until its next turn: %s", error)
        except Exception:
            logger.exception("pruning failed")


def _amount(sizes: dict[str, int]) -> Amount:
    return Amount(blobs=len(sizes), bytes=sum(sizes.values()))
