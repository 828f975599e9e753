"""The list of commands, and how each kind of error ends the process."""

import io
import os
import signal
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module
from types import FrameType
from typing import Annotated, NoReturn

import typer

import normcheck
from normcheck.errors import InputError, ServiceError
from normcheck.startup import importing
from normcheck_cli.flags import Command, CommandGroup
from normcheck_cli.terminal import note

# Each command's module, which has a function of that name or, for a group of commands, an `app`. Only the module
# of the command that was named is imported, so that a local run does without the service and its client.
_COMMANDS = {
    "run": "jobs",
    "submit": "jobs",
    "compare": "jobs",
    "cancel": "cancel",
    "inspect": "inspect",
    "devices": "devices",
    "conformance": "conformance",
    "serve": "serve",
    "migrate": "serve",
    "worker": "worker",
    "demo": "demo",
    "prune": "prune",
    "token": "tokens",
    "workers": "fleet",
}


def make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    def print_version(asked: bool) -> None:
        if asked:
            print(f"normcheck {normcheck.__version__}")
            raise typer.Exit

    def root(
        version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
    ) -> None:
        """Does this model give the right answer on that device, and how fast?

        Exit codes: 0 passed, 1 failed, 2 bad usage or input, 3 no verdict.
        """

    app = typer.Typer(
        cls=CommandGroup, callback=root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for name in commands:
        module = import_module(f"normcheck_cli.{_COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(cls=Command)(getattr(module, name))
    return app


def program() -> None:
    """Run the command as a process of its own: settle its encodings and streams, then call `main`."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Python fixes the encoding of paths and arguments as it starts. UTF-8 extends ASCII, so nothing is lost.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    main()


def main() -> None:
    """Run the command in `sys.argv`, and end with its exit code."""
    signal.signal(signal.SIGTERM, _interrupt)
    # Under nohup it is ignored, and stays so.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        named = [word for word in sys.argv[1:2] if word in _COMMANDS]
        with importing():
            app = make_app(named or _COMMANDS)
        app(prog_name="normcheck")
    except KeyboardInterrupt:
        sys.exit(130)
    except InputError as error:
        _fail(str(error), 2)
    except (ServiceError, OSError) as error:
        _fail(str(error), 3)
    except MemoryError:
        _fail("out of memory. Try smaller inputs.", 3)
    except Exception as error:
        # Python's own exit code, 1, would blame the model.
        if os.environ.get("NORMCHECK_DEBUG"):
            traceback.print_exc()
        _fail(f"internal error: {error!r}. NORMCHECK_DEBUG=1 shows where.", 3)


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def _hang_up(number: int, frame: FrameType | None) -> NoReturn:
    # The shell and the terminal may each send one, and the second must not cut the clearing up short.
    signal.signal(number, lambda *arguments: None)
    raise KeyboardInterrupt


def _fail(message: str, code: int) -> NoReturn:
    note(f"normcheck: {message}")
    sys.exit(code)
