"""Give a command the flags of a job, so that `run`, `submit` and a job file cannot drift apart."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args, get_origin

import typer

from normcheck.plan.flags import JobFlags

JsonFile = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write JSON there; - for stdout.")]
Command: TypeAlias = Callable[..., None]
# The flags that were typed, by the names of JobFlags' fields.
Typed: TypeAlias = dict[str, Any]


def job_flags(*only: str, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace a command's first parameter, a `Typed`, with all the flags of a job or with some."""
    names = ["model", *(only or (name for name in JobFlags.model_fields if name != "model"))]
    names = [name for name in names if name not in without]

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[1:]

        @wraps(command)
        def wrapper(**values: Any) -> None:
            given = {name: values.pop(name, None) for name in names}
            command(
                {name: value for name, value in given.items() if value is not None and value is not False}, **values
            )

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*map(_parameter, names), *own)
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def keep_typed_flags(command: Command, words: Sequence[str]) -> None:
    """Typer builds a validator for every flag. Only --help and a misspelt flag need those that were not typed."""
    signature = inspect.signature(command)
    typed = {word.partition("=")[0].removeprefix("--").replace("-", "_") for word in words if word.startswith("-")}
    arguments = {
        name
        for name, parameter in signature.parameters.items()
        if any(isinstance(part, typer.models.ArgumentInfo) for part in get_args(parameter.annotation))
    }
    if typed <= signature.parameters.keys() - arguments:
        spare = JobFlags.model_fields.keys() - typed - arguments
        kept = [parameter for name, parameter in signature.parameters.items() if name not in spare]
        command.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in kept}


@cache
def _parameter(name: str) -> inspect.Parameter:
    field = JobFlags.model_fields[name]
    extra: Any = field.json_schema_extra
    if name == "model":
        how = typer.Argument(metavar=extra["x-form"], help=field.description)
    else:
        flag = f"--{name.replace('_', '-')}"
        how = typer.Option(
            flag, metavar=extra["x-form"] or None, help=field.description, rich_help_panel=extra["x-group"]
        )
    many = get_origin(field.annotation) is list
    kind: Any = list[str] | None if many else field.annotation
    default = None if many else field.default
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=Annotated[kind, how]
    )
