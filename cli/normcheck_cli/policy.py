"""The flags with which an operator says what native code a machine's workers may load."""

from pathlib import Path
from typing import Annotated

import typer

from normcheck.errors import InputError
from normcheck_workers.offers import NativeCode

InstalledOps = Annotated[
    list[str] | None,
    typer.Option("--custom-op", metavar="NAME=FILE", help="Install a library that jobs can then use by its name."),
]
AllowUploadedCode = Annotated[
    bool,
    typer.Option(
        "--allow-uploaded-code",
        help="Load libraries and PyTorch files that jobs bring. They run with the worker's rights.",
    ),
]


def native_code(installed: list[str] | None, allow_uploaded: bool) -> NativeCode:
    libraries = {}
    for text in installed or ():
        name, _, file = text.partition("=")
        libraries[name] = Path(file).expanduser().absolute()
        if not (name and libraries[name].is_file()):
            raise InputError(f"--custom-op takes NAME=FILE with a file that exists, not {text!r}.")
    return NativeCode(libraries, allow_uploaded)
