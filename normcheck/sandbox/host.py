"""Facts about this machine: its hardware, its runtimes, and the other Pythons that `NORMCHECK_ENV_<NAME>` names."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import Distribution
from importlib.util import find_spec
from pathlib import Path

import psutil

import normcheck
from normcheck.errors import InputError, suggest
from normcheck.sandbox.board_names import board_named
from normcheck.sandbox.machine import cpu_info
from normcheck.schema.results import Host
from normcheck.schema.targets import Target

_PREFIX = "NORMCHECK_ENV_"


@cache
def this_host() -> Host:
    return Host(
        name=platform.node(),
        os=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=cpu_info("model name") or platform.processor() or platform.machine(),
        cores=os.cpu_count(),
        python=platform.python_version(),
        normcheck=normcheck.__version__,
    )


def host_before_start(target: Target) -> Host:
    """What is known of a target's machine before its child has told of it."""
    if not target.board:
        return this_host()
    unknown = dict.fromkeys(("os", "cpu", "python"), "unknown")
    return this_host().model_copy(update={"name": target.board, "cores": None, **unknown})


@cache
def usable_memory() -> int:
    """The bytes of memory that the machine has, or fewer in a container that has a limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # without a limit, it says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def memory_limit_mb(asked: int | None, usable: int | None = None) -> int:
    """The MiB that one process of a job may use, on this machine or on one with so many `usable` bytes."""
    most = int((usable or usable_memory()) * 0.8 / 2**20)
    return min(asked or most, most)


def environment_names() -> list[str]:
    return sorted(
        key.removeprefix(_PREFIX).lower() for key, path in os.environ.items() if key.startswith(_PREFIX) and path
    )


def python_of(name: str) -> Path:
    variable = _PREFIX + name.upper()
    value = next((path for key, path in os.environ.items() if key.upper() == variable), "")
    if not value:
        raise InputError(f"no environment {name!r}: set {variable} to its Python; {suggest(name, environment_names())}")
    # Not resolved: a virtual environment's Python is a link, and works only under that name.
    path = Path(value).expanduser().absolute()
    python = path / "bin/python" if path.is_dir() else path
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise InputError(f"{variable} must be a Python or a virtual environment, and {value} is neither.")
    return python


def is_installed(target: Target) -> bool:
    """Whether the target's runtime is installed. For another Python it is assumed: only its child can tell."""
    return target.has_own_python or find_spec(target.adapter.module) is not None


def require_installed(targets: Iterable[Target]) -> None:
    refuse_two_onnxruntimes()
    for target in targets:
        if "env" in target.keys:
            python_of(target.keys["env"])
        if target.board:
            board_named(target.board)
        if not is_installed(target):
            raise InputError(f"{target}: {how_to_install(target)}")


def refuse_two_onnxruntimes() -> None:
    if all(any(Distribution.discover(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        raise InputError(
            "onnxruntime and onnxruntime-gpu are both installed, and they overwrite each other's files. "
            "Uninstall both, then install only one of normcheck's extras 'cpu' and 'cuda'."
        )


def how_to_install(target: Target) -> str:
    module, extra = target.adapter.module, target.device_type.extra
    if extra is None:
        return f"the Python package {module!r} is not installed."
    return f"{module} is not installed. Add normcheck's {extra!r} extra: pip install '.[{extra}]' in its checkout."
