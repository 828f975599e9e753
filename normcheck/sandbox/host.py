"""Facts about this machine."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

import normcheck
from normcheck.schema.results import Host


@cache
def this_host() -> Host:
    return Host(
        name=platform.node(),
        os=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=_cpu_info("model name") or platform.processor() or platform.machine(),
        cores=os.cpu_count(),
        python=platform.python_version(),
        normcheck=normcheck.__version__,
    )


@cache
def usable_memory() -> int:
    """The bytes of memory that the machine has, or fewer in a container that has a limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # without a limit, it says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def lacks_vnni() -> bool:
    """Whether this is an x86 processor whose 8-bit instructions add pairs of products in 16 bits."""
    flags = _cpu_info("flags") or ""
    return "avx2" in flags and "vnni" not in flags


def _cpu_info(key: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{key}\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return None
