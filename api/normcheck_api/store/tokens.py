"""Tokens, by the hash of their secret. No row is ever deleted, so a service that had one stays closed."""

import secrets
from contextlib import suppress

from sqlalchemy import Connection, insert, select, update
from sqlalchemy.exc import IntegrityError

from normcheck.schema.service import Role, Token
from normcheck_api.store.database import Database, now
from normcheck_api.store.schema import tokens

_SHOWN = [tokens.c[name] for name in Token.model_fields]
_VALID = tokens.c.revoked_at.is_(None)


def create(database: Database, name: str, role: Role, sha256: str) -> Token:
    with database.write() as connection:
        return _insert(connection, name, role, sha256)


def adopt(database: Database, name: str, role: Role, sha256: str) -> bool:
    """Make this the secret of the token that a setting names. False if it is known, and not valid for this role."""
    # Another process that starts at this moment may store it first.
    with suppress(IntegrityError), database.write() as connection:
        if connection.scalar(select(tokens.c.id).where(tokens.c.sha256 == sha256)) is None:
            earlier = select(tokens.c.id).where(tokens.c.name == name, tokens.c.role == role, _VALID)
            if token_id := connection.scalar(earlier):
                connection.execute(update(tokens).where(tokens.c.id == token_id).values(sha256=sha256))
            else:
                _insert(connection, name, role, sha256)
    token = find(database, sha256)
    return token is not None and token.role == role


def revoke(database: Database, token_id: str) -> Token | None:
    with database.write() as connection:
        connection.execute(update(tokens).where(tokens.c.id == token_id, _VALID).values(revoked_at=now(connection)))
        row = connection.execute(select(*_SHOWN).where(tokens.c.id == token_id)).mappings().first()
    return Token.model_validate(dict(row)) if row else None


def find(database: Database, sha256: str) -> Token | None:
    with database.read() as connection:
        row = connection.execute(select(*_SHOWN).where(tokens.c.sha256 == sha256, _VALID)).mappings().first()
    return Token.model_validate(dict(row)) if row else None


def ever_made(database: Database) -> bool:
    with database.read() as connection:
        return connection.scalar(select(tokens.c.id).limit(1)) is not None


def everyone(database: Database) -> list[Token]:
    with database.read() as connection:
        rows = connection.execute(select(*_SHOWN).order_by(tokens.c.created_at, tokens.c.id)).mappings()
        return [Token.model_validate(dict(row)) for row in rows]


def _insert(connection: Connection, name: str, role: Role, sha256: str) -> Token:
    token = Token(id=secrets.token_hex(6), name=name, role=role, created_at=now(connection))
    connection.execute(insert(tokens).values(**token.model_dump(), sha256=sha256))
    return token
