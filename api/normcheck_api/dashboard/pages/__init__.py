"""One file for each page: its routes, and what its template needs worked out."""

from fastapi import Depends, FastAPI

from normcheck_api.dashboard import assets
from normcheck_api.dashboard.pages import compare, fleet, history, job, job_list, matrix, sign_in, submit, variants
from normcheck_api.dashboard.switch import choose_project


def install(app: FastAPI) -> None:
    for part in (matrix, job_list, job, submit, variants, history, compare, fleet):
        app.include_router(part.router, include_in_schema=False, dependencies=[Depends(choose_project)])
    for router in (sign_in.router, assets.router, job.actions):
        app.include_router(router, include_in_schema=False)
