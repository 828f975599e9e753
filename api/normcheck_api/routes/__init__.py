"""HTTP only: each route translates a request, calls the store or the service, and answers."""

from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import BaseModel, Field

from normcheck_api.access.authenticator import Caller
from normcheck_api.service import Service


class Problem(BaseModel):
    detail: str = Field(description="The cause and the fix.")


def problems(by_status: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """Describe a route's error answers for the OpenAPI document."""
    return {status: {"model": Problem, "description": text} for status, text in by_status.items()}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]
