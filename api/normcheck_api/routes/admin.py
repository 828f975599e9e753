"""Administering the service: its tokens, and pruning on request."""

from fastapi import APIRouter, HTTPException, Response

from normcheck.errors import InputError, suggest
from normcheck.schema.service import NewToken, PruneReport, PruneRequest, Token, TokenList, TokenRequest
from normcheck_api import pruning
from normcheck_api.routes import TheService, problems
from normcheck_api.store import projects, tokens

router = APIRouter()


@router.post(
    "/tokens", tags=["tokens"], status_code=201, responses=problems({409: "The first token must be an admin's."})
)
def create_token(wanted: TokenRequest, response: Response, service: TheService) -> NewToken:
    """Make a token. From the first token on, every request needs one."""
    if wanted.role != "admin" and not service.authenticator.needs_token():
        raise HTTPException(409, "the first token closes the service, so it must have the role admin.")
    response.headers["Cache-Control"] = "no-store"
    return service.authenticator.issue(wanted.name, wanted.role, wanted.projects)


@router.get("/tokens", tags=["tokens"])
def list_tokens(service: TheService) -> TokenList:
    return TokenList(tokens=tokens.list_all(service.database))


@router.delete("/tokens/{token_id}", tags=["tokens"], responses=problems({404: "There is no such token."}))
def revoke_token(token_id: str, service: TheService) -> Token:
    """Revoke a token. Once this has answered, no API process accepts the token."""
    token = service.authenticator.revoke(token_id)
    if token is None:
        raise HTTPException(404, f"there is no token {token_id!r}.")
    return token


@router.post("/prune", tags=["retention"])
def prune(asked: PruneRequest, service: TheService) -> PruneReport:
    """Cut old jobs down to their summaries, and remove the blobs that no other job and no baseline needs."""
    settings, project = service.settings, asked.project
    if project and project not in (known := projects.default_branches(service.database, None)):
        raise InputError(f"there is no project {project!r}: {suggest(project, sorted(known))}")
    usual = settings.project_retention_days.get(project or "", settings.retention_days)
    days = usual if asked.days is None else asked.days
    if days is None and (project or not settings.project_retention_days):
        raise InputError("the service has no NORMCHECK_RETENTION_DAYS. Say how many days to keep, as --days 90.")
    return pruning.prune(service, days, dry_run=asked.dry_run, project=project)
