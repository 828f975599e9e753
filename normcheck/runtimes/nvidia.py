"""Facts about NVIDIA GPUs from the CUDA driver API, which numbers devices as the runtimes do."""

import ctypes
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from normcheck.runtimes.base import UnavailableError

_WINDOWS = sys.platform == "win32"
_COMPUTE_CAPABILITY_MAJOR = 75  # of CUdevice_attribute


class Gpu(NamedTuple):
    name: str
    driver: str
    # 8 is Ampere, the first with TF32 and bfloat16.
    generation: int


def gpus() -> list[Gpu]:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if _WINDOWS else "libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"no NVIDIA driver is installed ({error})") from None

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            raise UnavailableError(f"the NVIDIA driver opens no GPU ({function} gave CUDA error {status})")

    def number(function: str, *arguments: object) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *arguments)
        return value.value

    call("cuInit", 0)
    major, rest = divmod(number("cuDriverGetVersion"), 1000)
    driver = f"{_driver_release()} (CUDA {major}.{rest // 10})"
    found = []
    for ordinal in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        generation = number("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        found.append(Gpu(name.value.decode(errors="replace"), driver, generation))
    return found


def _driver_release() -> str:
    release = ctypes.create_string_buffer(80)
    with suppress(OSError):
        nvml = ctypes.CDLL("nvml.dll" if _WINDOWS else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(release, len(release))
            nvml.nvmlShutdown()
    return release.value.decode(errors="replace") or "unknown release"


def preload_tensorrt() -> None:
    """Load TensorRT's libraries from NVIDIA's wheel.

    The wheel keeps them where the loader does not look, and `preload_dlls` leaves them out.
    """
    spec = find_spec("tensorrt_libs")
    for folder in (spec.submodule_search_locations if spec else None) or ():
        for name in ("libnvinfer.so.10", "libnvinfer_plugin.so.10", "libnvonnxparser.so.10"):
            if (library := Path(folder, name)).exists():
                ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
