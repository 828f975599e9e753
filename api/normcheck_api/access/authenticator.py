"""Who is asking: making and revoking tokens, and turning a secret into a caller."""

import hashlib
import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from normcheck.schema.service import NewToken, Role, Token
from normcheck_api.settings import Settings
from normcheck_api.store import tokens
from normcheck_api.store.database import Database

logger = logging.getLogger(__name__)
# An answer from the database is reused this long. A change waits as long before it is confirmed, so that
# by then no API process still goes by an older answer.
_FRESH_SECONDS = 0.5


@dataclass(frozen=True)
class Caller:
    """Whoever sent a request."""

    token_id: str | None
    name: str
    role: Role
    # Those that its token is bound to. None if it sees all.
    projects: tuple[str, ...] | None = None

    def sees(self, project: str) -> bool:
        return self.projects is None or project in self.projects

    def within(self, project: str | None) -> list[str] | None:
        """Give the projects that a list may draw on: the one that was asked for, or else all that the caller sees."""
        if project:
            return [project] if self.sees(project) else []
        return None if self.projects is None else list(self.projects)

    def may(self, role: Role) -> bool:
        return self.role in (role, "admin") or (self.role, role) == ("submit", "read")

    def may_cancel(self, sender: str | None) -> bool:
        """A job from before there were tokens has no sender, and so is an admin's alone."""
        return self.may("admin") or (self.may("submit") and sender == self.token_id)


# Whoever reaches a service that has never had a token.
ANYONE = Caller(None, "anyone", "admin")


class Authenticator:
    """Makes and revokes tokens, and tells whose a secret is. It remembers the database's answers briefly."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._closed = False
        self._open_until = 0.0
        self._known: dict[str, tuple[Caller, float]] = {}
        self._local: dict[str, Caller] = {}

    def adopt(self, settings: Settings) -> None:
        """Store the tokens that the operator set."""
        for role, secret in settings.tokens().items():
            variable = f"NORMCHECK_{role.upper()}_TOKEN"
            if not tokens.adopt(self._database, variable, role, _hashed(secret)):
                logger.warning("%s is revoked or has another role. Set a new value to replace it.", variable)

    def needs_token(self) -> bool:
        """Tell whether requests need a token. They do from the first one on, even when all are revoked."""
        if not self._closed and (asked_at := time.monotonic()) >= self._open_until:
            if tokens.ever_made(self._database):
                self._closed = True
            self._open_until = asked_at + _FRESH_SECONDS
        return self._closed

    def caller(self, secret: str | None) -> Caller | None:
        """Find out whose secret this is. Gives None if the service needs a token, and this is no valid one."""
        if known := self.recent_caller(secret):
            return known
        if not self.needs_token():
            return ANYONE
        if not secret:
            return None
        asked_at, sha256 = time.monotonic(), _hashed(secret)
        token = tokens.find(self._database, sha256)
        if token is None:
            return None
        caller = Caller(token.id, token.name, token.role, None if token.projects is None else tuple(token.projects))
        self._known[sha256] = (caller, asked_at + _FRESH_SECONDS)
        return caller

    def recent_caller(self, secret: str | None) -> Caller | None:
        """Answer as `caller` does, but from memory and so without blocking. None only means that it is not known."""
        sha256, moment = _hashed(secret or ""), time.monotonic()
        if sha256 in self._local:
            return self._local[sha256]
        if not self._closed:
            return ANYONE if moment < self._open_until else None
        caller, until = self._known.get(sha256, (None, 0))
        return caller if moment < until else None

    def issue(self, name: str, role: Role, projects: Iterable[str] | None = None) -> NewToken:
        secret, closes = _new_secret(), not self.needs_token()
        bound = None if projects is None else sorted(set(projects))
        token = tokens.create(self._database, name, role, _hashed(secret), bound)
        if closes:
            time.sleep(_FRESH_SECONDS)
        return NewToken(**dict(token), secret=secret)

    def revoke(self, token_id: str) -> Token | None:
        if token := tokens.revoke(self._database, token_id):
            time.sleep(_FRESH_SECONDS)
        return token

    def local_secret(self) -> str:
        """Make a secret for this process's own workers. It is never stored, so it does not close an open service."""
        secret = _new_secret()
        self._local[_hashed(secret)] = Caller("local", "local workers", "worker")
        return secret


def _new_secret() -> str:
    # The prefix lets a secret scanner recognise it, and keeps it from looking like a flag.
    return f"nck_{secrets.token_hex(24)}"


def _hashed(secret: str) -> str:
    """Give the hash under which a secret is stored.

    It is a fast one, since a slow hash protects only secrets that can be guessed.
    """
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()
