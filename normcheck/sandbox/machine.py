"""What a child sees of the machine that it runs on, which may be a board or an emulator."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

# Linux names no 64-bit Arm core. It gives these part numbers, under Arm's own number as the implementer.
_ARM = "0x41"
_ARM_PARTS = {
    "0xd03": "Cortex-A53",
    "0xd04": "Cortex-A35",
    "0xd05": "Cortex-A55",
    "0xd07": "Cortex-A57",
    "0xd08": "Cortex-A72",
    "0xd09": "Cortex-A73",
    "0xd0a": "Cortex-A75",
    "0xd0b": "Cortex-A76",
    "0xd0c": "Neoverse-N1",
    "0xd0d": "Cortex-A77",
    "0xd40": "Neoverse-V1",
    "0xd41": "Cortex-A78",
    "0xd42": "Cortex-A78AE",
    "0xd46": "Cortex-A510",
    "0xd47": "Cortex-A710",
    "0xd49": "Neoverse-N2",
    "0xd4f": "Neoverse-V2",
    "0xd80": "Cortex-A520",
    "0xd81": "Cortex-A720",
}
# Where an ELF file names the processor that it is for.
_ELF_MACHINE = slice(18, 20)


def describe() -> dict[str, Any]:
    emulator = _emulator()
    return {
        "name": platform.node(),
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": f"{platform.machine()}, emulated by {emulator}" if emulator else processor(_read("/proc/cpuinfo")),
        "cores": os.cpu_count(),
        "emulated": bool(emulator),
        "is_arm": is_arm(),
        "lacks_vnni": lacks_vnni(),
    }


def is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def lacks_vnni() -> bool:
    """Whether this is an x86 processor whose 8-bit instructions add pairs of products in 16 bits."""
    flags = cpu_info("flags") or ""
    # An emulated Arm processor may be shown its host's flags.
    return "avx2" in flags and "vnni" not in flags and not is_arm()


def cpu_info(key: str) -> str | None:
    return next(iter(_values(key, _read("/proc/cpuinfo"))), None)


def processor(info: str) -> str:
    """The processor's name, from the text of /proc/cpuinfo. An Arm board has its kinds of core, and its own model."""
    cores = dict.fromkeys(zip(_values("CPU implementer", info), _values("CPU part", info), strict=False))
    names = [(maker == _ARM and _ARM_PARTS.get(part)) or f"Arm core {maker}:{part}" for maker, part in cores]
    name = " + ".join(names or _values("model name", info)[:1]) or platform.machine()
    model = next(iter(_values("Model", info)), None) or _read("/proc/device-tree/model").strip("\0\n ")
    return f"{name} ({model})" if model else name


def sensors() -> dict[str, float | None]:
    """The hottest thermal zone in degrees Celsius, and the fastest core's clock in MHz. None where Linux has none."""
    return {
        "temperature_c": _highest("/sys/class/thermal", "thermal_zone*/temp"),
        "clock_mhz": _highest("/sys/devices/system/cpu/cpufreq", "policy*/scaling_cur_freq"),
    }


def _highest(folder: str, pattern: str) -> float | None:
    """The highest of some sensors' values, which Linux gives in thousandths."""
    texts = (_read(path).strip() for path in Path(folder).glob(pattern))
    return max((int(text) / 1000 for text in texts if re.fullmatch("-?[0-9]+", text)), default=None)


def _emulator() -> str | None:
    """The program that emulates this process's processor, if one does.

    qemu answers for /proc/self/exe with the program that it runs, but leaves the thread's own link to the kernel.
    """
    with suppress(OSError):
        claimed, real = Path("/proc/self/exe"), Path("/proc/thread-self/exe")
        with claimed.open("rb") as ours, real.open("rb") as theirs:
            differ = ours.read(20)[_ELF_MACHINE] != theirs.read(20)[_ELF_MACHINE]
        name = real.readlink().name
        return name if differ or name.startswith("qemu") else None
    return None


def _values(key: str, info: str) -> list[str]:
    return [value.strip() for value in re.findall(rf"^{key}\s*: (.+)", info, re.MULTILINE)]


def _read(path: str | Path) -> str:
    with suppress(OSError):  # a sensor that sleeps refuses to be read
        return Path(path).read_bytes().decode(errors="replace")
    return ""
