"""The projects that a token can see."""

from fastapi import APIRouter

from normcheck.schema.service import Project, ProjectList
from normcheck_api.routes import TheCaller, TheService
from normcheck_api.store import projects

router = APIRouter(tags=["projects"])


@router.get("/projects")
def list_projects(service: TheService, caller: TheCaller) -> ProjectList:
    """List the projects that have jobs, and those that the token is bound to. A project begins with its first job."""
    found = dict.fromkeys(caller.projects or ()) | projects.default_branches(service.database, caller.projects)
    return ProjectList(projects=[Project(name=name, default_branch=found[name]) for name in sorted(found)])
