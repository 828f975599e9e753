"""The flags that commands share, and how `--help` lays flags out."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from normcheck.schema.spec import TYPED_FLAGS

REPORTS = "Reports"
JsonFile = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write JSON there; - for stdout.", rich_help_panel=REPORTS)
]
_Function: TypeAlias = Callable[..., None]


class Command(TyperCommand):
    """A command with plain help. Typer's own shows Python's types, and has headings only when Rich draws it."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)


class CommandGroup(TyperGroup):
    """A group of commands with the same plain help."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)
        with formatter.section("Commands"):  # Click's own list cuts each summary short
            formatter.write_dl([(name, (one.help or "").partition("\n")[0]) for name, one in self.commands.items()])


def _write_help(command: TyperCommand | TyperGroup, context: Any, formatter: Any) -> None:
    command.format_usage(context, formatter)
    command.format_help_text(context, formatter)
    sections = defaultdict(list)
    for parameter in sorted(command.get_params(context), key=lambda one: not isinstance(one, TyperArgument)):
        if record := parameter.get_help_record(context):
            if isinstance(parameter, TyperArgument):
                sections["Arguments"].append((parameter.metavar or "", record[1]))
            else:
                sections[getattr(parameter, "rich_help_panel", None) or "Options"].append(record)
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows)


def job_flags(*only: str, without: Collection[str] = ()) -> Callable[[_Function], _Function]:
    """Give a command all the flags of a job, or some. Its first parameter gets those that were typed, by key."""
    keys = [key for key in TYPED_FLAGS if (not only or key in ("model", *only)) and key not in without]

    def decorate(command: _Function) -> _Function:
        own = list(inspect.signature(command).parameters.values())[1:]

        @wraps(command)
        def wrapper(**values: Any) -> None:
            given = {key: values.pop(key) for key in keys}
            command({key: value for key, value in given.items() if value is not None and value is not False}, **values)

        parameters = [one.replace(kind=inspect.Parameter.KEYWORD_ONLY) for one in (*map(_parameter, keys), *own)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(key: str) -> inspect.Parameter:
    flag = TYPED_FLAGS[key]
    if key == "model":
        how = typer.Argument(
            metavar="MODEL", help="A file, a test folder, an nnpackage, a URL or hf://owner/repo/path."
        )
    else:
        how = typer.Option(flag.spelt, metavar=flag.metavar or None, help=flag.full_help, rich_help_panel=flag.group)
    kind, default = (bool, False) if flag.typed is bool else (flag.typed | None, None)
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, how])
