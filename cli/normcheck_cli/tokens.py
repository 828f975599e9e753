"""The `token` commands, which make, list and revoke the service's tokens."""

import os
from typing import Annotated, Literal

import typer

from normcheck.errors import InputError, suggest
from normcheck.schema.service import NewToken, Token, TokenList
from normcheck_cli.flags import Command, CommandGroup
from normcheck_cli.remote import connect
from normcheck_cli.terminal import note, say, table

app = typer.Typer(
    cls=CommandGroup, no_args_is_help=True, help="Manage the tokens of the service at NORMCHECK_URL, as an admin."
)


@app.command(cls=Command)
def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who or what will hold it.")],
    role: Annotated[
        Literal["read", "submit", "worker", "admin"],
        typer.Option(metavar="read|submit|worker|admin", help="What it may do."),
    ],
    project: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="It sees only this project. Repeat for more. Default: all.")
    ] = None,
) -> None:
    """Make a token and print its secret. From the first one on, the service needs a token."""
    name, *projects = (os.fsencode(text).decode(errors="replace") for text in (name, *(project or ())))
    wanted = {"name": name, "role": role, **({"projects": projects} if projects else {})}
    with connect(patience=0, admin=True) as client:
        token = client.ask(NewToken, "POST", "/tokens", json=wanted)
    note(f"Token {token.id} has the role {token.role}. Its secret, for NORMCHECK_TOKEN, is shown only this once:")
    say(token.secret)


@app.command("list", cls=Command)
def list_() -> None:
    """Show every token, without its secret."""
    with connect(patience=0, admin=True) as client:
        tokens = client.ask(TokenList, "GET", "/tokens").tokens
    if not tokens:
        say("There is no token, so the service is open to this machine. `normcheck token create` makes one.")
        return
    rows = [
        [token.id, token.name, token.role, ", ".join(token.projects or ["(all)"])]
        + [f"{moment:%Y-%m-%d %H:%M} UTC" if moment else "" for moment in (token.created_at, token.revoked_at)]
        for token in tokens
    ]
    table(["id", "name", "role", "projects", "created", "revoked"], rows)


@app.command(cls=Command)
def revoke(token: Annotated[str, typer.Argument(metavar="NAME|ID", help="The token.")]) -> None:
    """End a token at once. Its jobs go on."""
    with connect(patience=0, admin=True) as client:
        tokens = client.ask(TokenList, "GET", "/tokens").tokens
        named = [one for one in tokens if one.id == token] or [one for one in tokens if one.name == token]
        meant = [one for one in named if not one.revoked_at] or named[-1:]
        if not meant:
            raise InputError(f"there is no such token: {suggest(token, (one.name for one in tokens))}")
        if len(meant) > 1:
            raise InputError(f"several tokens are named {token!r}. Give an id: {', '.join(one.id for one in meant)}.")
        revoked = client.ask(Token, "DELETE", f"/tokens/{meant[0].id}")
    say(f"Token {revoked.id}, {revoked.name}, is revoked.")
