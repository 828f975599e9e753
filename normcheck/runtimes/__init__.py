"""The adapters, one module or folder for each runtime, and the table that finds them by name.

An adapter imports its runtime only when it is used. The other modules are shared by several adapters.
"""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from normcheck.runtimes.base import Adapter

ENTRY_POINT = "normcheck.runtimes"
_BUILT_IN = {
    "onnxruntime": "normcheck.runtimes.onnxruntime:OnnxRuntime",
    "openvino": "normcheck.runtimes.openvino:OpenVino",
    "onnx": "normcheck.runtimes.onnx:OnnxEvaluator",
    "mnn": "normcheck.runtimes.mnn:Mnn",
    "browser": "normcheck.runtimes.onnxruntime.browser:Browser",
    "opencv": "normcheck.runtimes.opencv:OpenCv",
    "magicmind": "normcheck.runtimes.magicmind:MagicMind",
    "one": "normcheck.runtimes.one:One",
    "litert": "normcheck.runtimes.litert:LiteRt",
}


@cache
def addresses() -> dict[str, str]:
    """Each runtime's name, and its adapter as `module:Class`."""
    added = {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT)}
    return _BUILT_IN | {name: address for name, address in added.items() if name not in _BUILT_IN}


def address_of(runtime: str) -> str | None:
    """One runtime's adapter. Only a name that is not built in starts a search of the installed packages."""
    return _BUILT_IN.get(runtime) or addresses().get(runtime)


@cache
def load_adapter(address: str) -> type[Adapter]:
    module, _, name = address.partition(":")
    adapter: type[Adapter] = getattr(import_module(module), name)
    return adapter
