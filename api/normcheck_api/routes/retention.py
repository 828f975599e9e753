"""Retention on request."""

from fastapi import APIRouter

from normcheck.errors import InputError
from normcheck.schema.service import PruneReport, PruneRequest
from normcheck_api.routes import TheService
from normcheck_api.storage import retention

router = APIRouter(tags=["retention"])


@router.post("/prune")
def prune(asked: PruneRequest, service: TheService) -> PruneReport:
    """Cut old jobs down to their summaries, and remove the blobs that no other job and no baseline needs."""
    days = service.settings.retention_days if asked.days is None else asked.days
    if days is None:
        raise InputError("the service has no NORMCHECK_RETENTION_DAYS. Say how many days to keep, as --days 90.")
    return retention.prune(service, days, dry_run=asked.dry_run)
