"""Probes and metrics for whoever runs the service."""

from typing import Literal

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from normcheck_api.metrics import Metrics
from normcheck_api.routes import TheService

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"]


@router.get("/healthz")
async def alive() -> Health:
    return Health(status="ok")


@router.get("/readyz")
def ready(service: TheService) -> Health:
    """Tell whether both the database and the broker answer. Jobs are accepted even while the broker does not."""
    service.database.ping()
    if not service.dispatcher.is_reachable():
        raise HTTPException(503, "the broker does not answer.")
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService) -> Response:
    """Give the metrics for Prometheus. They are read from the database, so every API process gives the same figures."""
    return Response(generate_latest(Metrics(service.database)), media_type=CONTENT_TYPE_LATEST)
