"""The adapters, one module or folder for each runtime, and the table that finds them by name.

An adapter imports its runtime only when it is used. The other modules are shared by several adapters.
"""

from functools import cache
from importlib import import_module

from normcheck.runtimes.base import Adapter

# Each runtime's name, and its adapter's address as `module:Class`. Other packages add theirs by an entry point.
BUILT_IN = {
    "onnxruntime": "normcheck.runtimes.onnxruntime:OnnxRuntime",
    "openvino": "normcheck.runtimes.openvino:OpenVino",
    "onnx": "normcheck.runtimes.onnx:OnnxEvaluator",
    "mnn": "normcheck.runtimes.mnn:Mnn",
    "browser": "normcheck.runtimes.onnxruntime.browser:Browser",
    "opencv": "normcheck.runtimes.opencv:OpenCv",
    "magicmind": "normcheck.runtimes.magicmind:MagicMind",
    "one": "normcheck.runtimes.one:One",
    "litert": "normcheck.runtimes.litert:LiteRt",
    "torch": "normcheck.runtimes.torch:Torch",
}
# These run what cannot leave the user's process, so they are no device that could be listed or offered.
IN_PROCESS = {"pytorch": "normcheck.runtimes.torch.live:Eager"}


@cache
def load_adapter(address: str) -> type[Adapter]:
    module, _, name = address.partition(":")
    adapter: type[Adapter] = getattr(import_module(module), name)
    return adapter
