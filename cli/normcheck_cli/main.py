"""The list of commands, and how each kind of error ends the process."""

import gc
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Annotated, NoReturn

import normcheck
from normcheck.errors import InputError, ServiceError
from normcheck_cli import head_start

if TYPE_CHECKING:
    import typer

# Each command's module. It has a function of that name or, for a group of commands, an `app`.
_COMMANDS = {
    "run": "jobs",
    "submit": "jobs",
    "compare": "jobs",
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


def make_app(commands: Iterable[str] = _COMMANDS) -> "typer.Typer":
    import typer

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

    app = typer.Typer(callback=root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in commands:
        module = import_module(f"normcheck_cli.{_COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def program() -> None:
    """For a process that does nothing but this one command."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    main(alone=True)


def main(*, alone: bool = False) -> None:
    signal.signal(signal.SIGTERM, _interrupt)
    named = [word for word in sys.argv[1:2] if word in _COMMANDS]
    hurried = alone and named in (["run"], ["compare"])
    try:
        with head_start.ending_at_once() if hurried else nullcontext():
            with head_start.importing():
                if hurried:
                    head_start.begin(named[0], sys.argv[2:])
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
            import traceback

            traceback.print_exc()
        _fail(f"internal error: {error!r}. NORMCHECK_DEBUG=1 shows where.", 3)
    finally:
        gc.freeze()  # or the interpreter looks through every object once more as it ends


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def _fail(message: str, code: int) -> NoReturn:
    from normcheck_cli.terminal import note

    note(f"normcheck: {message}")
    sys.exit(code)
