"""The project and the branch that a page shows, which its links keep, and the projects that it can switch to."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import Job
from normcheck_api.routes import TheCaller, TheService
from normcheck_api.routes.projects import list_projects


@dataclass
class Switch:
    project: str
    choices: list[str]
    branch: str | None = None
    commit: str | None = None

    @property
    def in_links(self) -> str | None:
        """The project for addresses to name. A service that uses none needs none."""
        return None if self.choices == [DEFAULT_PROJECT] else self.project


def choose_project(
    request: Request, service: TheService, caller: TheCaller, project: str = "", branch: str = "", commit: str = ""
) -> str:
    """Take the project from the address. With none, it is the default one if that has jobs, or else the first."""
    choices = [one.name for one in list_projects(service, caller).projects] or [DEFAULT_PROJECT]
    request.state.switch = switch = Switch(DEFAULT_PROJECT if DEFAULT_PROJECT in choices else choices[0], choices)
    if project and project not in choices:
        raise HTTPException(404, f"there is no project {project!r} with jobs that you can see.")
    switch.project, switch.branch, switch.commit = project or switch.project, branch.strip(), commit.strip()
    return switch.project


def follow(request: Request, job: Job) -> str:
    """A page about one job is in that job's project and on its branch, whatever its address says."""
    switch: Switch = request.state.switch
    switch.project, switch.branch = job.project or switch.project, job.branch
    return switch.project


TheProject = Annotated[str, Depends(choose_project)]
