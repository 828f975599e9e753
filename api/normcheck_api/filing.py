"""Which project a job goes to."""

from starlette.exceptions import HTTPException

from normcheck.errors import InputError, quoted
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.service import Checkout
from normcheck.schema.spec import JobSpec
from normcheck_api.access.authenticator import Caller
from normcheck_api.store import projects
from normcheck_api.store.database import Database
from normcheck_api.store.jobs import Filing


def file_job(database: Database, spec: JobSpec, checkout: Checkout, caller: Caller) -> Filing:
    """Choose the project that the job names, or else that of its repository, or else the token's or the default."""
    if spec.project:
        if not caller.sees(spec.project):
            raise HTTPException(403, f"this token is bound to {_bound(caller)}, and not to {spec.project!r}.")
        return Filing(spec.project, checkout)
    repository = checkout.repository
    if repository is None:
        return Filing(_permitted(DEFAULT_PROJECT, caller), checkout)
    has_left = False
    if caller.sees(DEFAULT_PROJECT):
        earlier = _with_heir(database, spec.model_name, repository.lower(), caller)
        if earlier.heir == repository.lower() or _goes_on_as_before(database, earlier, caller):
            return Filing(DEFAULT_PROJECT, checkout)
        has_left = caller.token_id in earlier.senders
    name = repository if caller.projects else projects.spelling(database, repository)
    return Filing(_permitted(name, caller), checkout, former_sender=caller.token_id if has_left else None)


def _with_heir(database: Database, name: str, repository: str, caller: Caller) -> projects.Unfiled:
    """Look a model up among those that were sent with no repository. The first that their sender names takes it over.

    Its jobs then go on in the default project, beside those of any client that still names none.
    """
    earlier = projects.find_unfiled(database, name)
    if earlier.heir is None and (caller.token_id or projects.NO_TOKEN) in earlier.senders:
        return projects.inherit(database, name, repository)
    return earlier


def _goes_on_as_before(database: Database, earlier: projects.Unfiled, caller: Caller) -> bool:
    """A token from before there were projects was compared with this model, even if another token always sent it."""
    return bool(earlier.senders) and earlier.heir is None and projects.predates_projects(database, caller.token_id)


def _permitted(name: str, caller: Caller) -> str:
    if caller.projects is None or name in caller.projects:
        return name
    meant = [own for own in caller.projects if own.lower() == name.lower()] or list(caller.projects)
    if len(meant) > 1:
        raise InputError(f"this token is bound to {_bound(caller)}. Choose one with --project.")
    return meant[0]


def _bound(caller: Caller) -> str:
    return quoted(caller.projects or ())
