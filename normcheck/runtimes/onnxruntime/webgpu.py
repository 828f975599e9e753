"""ONNX Runtime's WebGPU plugin, and the adapter that it opens."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from normcheck.runtimes import vulkan
from normcheck.runtimes.base import Hardware, UnavailableError
from normcheck.runtimes.onnxruntime import chromium
from normcheck.runtimes.onnxruntime.builds import PROBE_MODEL, PROVIDERS

_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_NEEDS = "it needs a GPU with its driver, or a software one: VK_ICD_FILENAMES can name conda-forge's mesa-lavapipe"
# The plugin shares one device among its sessions. While the probe's lives, that stays the one that was reported.
_held: list[Any] = []


def environment() -> dict[str, str]:
    return {_ALLOW_SOFTWARE: os.environ.get(_ALLOW_SOFTWARE, "1")} | chromium.environment()


def add_provider(options: Any) -> None:
    options.add_provider_for_devices([_listed_device()], {})


@cache
def probe() -> Hardware:
    listed = _listed_device().device
    if sys.platform != "linux":
        _open()
        return Hardware(listed.metadata.get("Description") or listed.vendor, software=listed.type.name == "CPU")
    vulkan.log_opened_devices()
    # The plugin gets one try, and refuses an old lavapipe. The loader ignores this where the user chose the drivers.
    if all(device.software for device in vulkan.devices()) and (spare := _swiftshader()):
        os.environ.setdefault("VK_ADD_DRIVER_FILES", str(spare))
    return vulkan.device_opened_by(_open)


@cache
def _listed_device() -> Any:
    import onnxruntime

    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        raise UnavailableError("onnxruntime-ep-webgpu is not installed; add normcheck's 'webgpu' extra") from None
    onnxruntime.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == PROVIDERS["webgpu"]:
            return device
    raise UnavailableError(f"ONNX Runtime finds no GPU; set {_ALLOW_SOFTWARE}=1 to use a software adapter")


def _open() -> None:
    """Open the device by computing something on it, since one is listed even with no driver."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    add_provider(options)
    try:
        session = onnxruntime.InferenceSession(PROBE_MODEL, options, enable_fallback=False)
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:  # ONNX Runtime's have no closer base
        cause = str(error).strip().rpartition("was false. ")[2]
        raise UnavailableError(f"WebGPU does not start ({cause}); {_NEEDS}") from None
    _held.append(session)


def _swiftshader() -> Path | None:
    """The software driver that comes with Chromium. Distributions put a script on PATH and the rest under lib."""
    program = chromium.program()
    if program is None:
        return None
    folders = (program.resolve().parent, *(program.parent.parent / lib / program.name for lib in ("lib", "lib64")))
    return next((file for folder in folders if (file := folder / "vk_swiftshader_icd.json").is_file()), None)
