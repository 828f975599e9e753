"""Check a neural network's accuracy and latency on a device.

The names in `__all__` are the library's whole public surface. They load on first use, because the
child process imports this package in environments that have nothing but numpy and a runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normcheck.engine.local import verify
    from normcheck.errors import InputError
    from normcheck.schema.options import Limits, Options, Rule
    from normcheck.schema.results import Job, Run

__version__ = "0.1.0"
__all__ = ["InputError", "Job", "Limits", "Options", "Rule", "Run", "verify"]

_HOMES = {
    "InputError": "errors",
    "Job": "schema.results",
    "Limits": "schema.options",
    "Options": "schema.options",
    "Rule": "schema.options",
    "Run": "schema.results",
    "verify": "engine.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'normcheck' has no attribute {name!r}")
    return getattr(import_module(f"normcheck.{_HOMES[name]}"), name)
