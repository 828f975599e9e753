"""Making, listing and revoking tokens."""

from fastapi import APIRouter, HTTPException, Response

from normcheck.schema.service import NewToken, Token, TokenList, TokenRequest
from normcheck_api.routes import TheService, problems
from normcheck_api.store import tokens

router = APIRouter(tags=["tokens"])


@router.post("/tokens", status_code=201, responses=problems({409: "The first token must be an admin's."}))
def create_token(wanted: TokenRequest, response: Response, service: TheService) -> NewToken:
    """Make a token. From the first token on, every request needs one."""
    if wanted.role != "admin" and not service.authenticator.needs_token():
        raise HTTPException(409, "the first token closes the service, so it must have the role admin.")
    response.headers["Cache-Control"] = "no-store"
    return service.authenticator.issue(wanted.name, wanted.role)


@router.get("/tokens")
def list_tokens(service: TheService) -> TokenList:
    return TokenList(tokens=tokens.list_all(service.database))


@router.delete("/tokens/{token_id}", responses=problems({404: "There is no such token."}))
def revoke_token(token_id: str, service: TheService) -> Token:
    """Revoke a token. Once this has answered, no API process accepts the token."""
    token = service.authenticator.revoke(token_id)
    if token is None:
        raise HTTPException(404, f"there is no token {token_id!r}.")
    return token
