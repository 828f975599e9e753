"""One file for each page: its routes, and what its template needs worked out."""

from fastapi import FastAPI

from normcheck_api.dashboard import assets
from normcheck_api.dashboard.pages import compare, fleet, history, job, matrix, sign_in, variants


def install(app: FastAPI) -> None:
    for part in (matrix, job, variants, history, compare, fleet, sign_in, assets):
        app.include_router(part.router, include_in_schema=False)
    app.include_router(job.actions, include_in_schema=False)
