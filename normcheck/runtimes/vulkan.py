"""Facts about Vulkan devices from the loader. On Linux, WebGPU runs on one of them."""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Callable

from normcheck.runtimes.base import Hardware, UnavailableError
from normcheck.runtimes.native import printed_by

_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1  # of VkStructureType
_PROPERTIES_2, _DRIVER_PROPERTIES = 1000059001, 1000196000
_TYPE_CPU = 4  # of VkPhysicalDeviceType
_VERSION_1_1 = 1 << 22 | 1 << 12
# More than VkPhysicalDeviceProperties2 or VkPhysicalDeviceDriverProperties takes.
_PROPERTIES_BYTES = 2048


def device_opened_by(call: Callable[[], object]) -> Hardware:
    """The device that this call opens. Only the loader's log says which one a library chose."""
    names = re.findall(r'Using "(.*)" with driver', printed_by(call))
    found = [device for device in devices() if not names or device.name == names[-1]]
    if len(set(map(repr, found))) != 1:
        raise UnavailableError(
            "the Vulkan loader does not say which device was opened; "
            "update it, or name one driver's file in VK_ICD_FILENAMES"
        )
    return found[0]


def log_opened_devices() -> None:
    """Make the loader log each device that is opened.

    Call it before anything loads the loader, which reads this setting once.
    """
    os.environ["VK_LOADER_DEBUG"] = ",".join(filter(None, [os.environ.get("VK_LOADER_DEBUG"), "layer"]))


def has_only_software() -> bool:
    """Whether a runtime that does not say which Vulkan device it opened can only have got a software one."""
    return sys.platform == "linux" and all(device.software for device in devices())


def devices() -> list[Hardware]:
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        raise UnavailableError(f"no Vulkan loader is installed, such as Debian's libvulkan1 ({error})") from None
    found: list[Hardware] = []
    printed_by(lambda: found.extend(_enumerate(loader)))
    return found


def _enumerate(loader: ctypes.CDLL) -> list[Hardware]:
    application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_1)
    request = _structure("IPIPIPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32()
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    try:
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        handles = (ctypes.c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
        return [_describe(loader, ctypes.c_void_p(handle)) for handle in handles if handle]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: ctypes.CDLL, handle: ctypes.c_void_p) -> Hardware:
    driver = _structure("IP", _DRIVER_PROPERTIES, 0)
    properties = _structure("IP", _PROPERTIES_2, ctypes.addressof(driver))
    loader.vkGetPhysicalDeviceProperties2(handle, properties)
    *_, kind, name = struct.unpack_from("IP5I256s", properties)
    *_, driver_name, release = struct.unpack_from("IPI256s256s", driver)
    version = f"{_text(driver_name)} {_text(release)}".strip()
    return Hardware(_text(name), driver=version or None, software=kind == _TYPE_CPU)


def _structure(layout: str, *fields: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack(layout, *fields), _PROPERTIES_BYTES)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")
