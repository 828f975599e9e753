"""Which devices really open on this machine."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from normcheck.sandbox.host import (
    environment_names,
    how_to_install,
    is_installed,
    python_of,
    refuse_two_onnxruntimes,
)
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.fleet import Device
from normcheck.schema.targets import Target, known_targets

_PROBE_SECONDS = 120


def probe_devices(only: Collection[str] = ()) -> list[Device]:
    """List each device that opens, and each target that has none with the reason.

    `only` holds kinds or families, such as `cpu` or `cuda`. Named environments list only what they have.
    """
    return _probe_everywhere(
        [t for t in known_targets() if not only or {t.device_type.kind, t.device_type.family} & set(only)]
    )


def real_targets(formats: frozenset[str]) -> list[Target]:
    """Give one target for each piece of hardware and each runtime that opens it and reads all these formats.

    Software devices are left out, and so is ONNX's own evaluator, which is a slow statement of the standard.
    A named environment counts only for a device that does not open without it.
    """
    readers = [target for target in known_targets() if formats <= target.adapter.formats and target.runtime != "onnx"]
    found: dict[tuple[str, str, int], Target] = {}
    for device in _probe_everywhere(readers):
        target = Target.parse(device.target)
        if device.available and not device.software and not target.probed_options:
            found.setdefault((target.runtime, target.device, device.index), target.at_index(device.index))
    return list(found.values())


def _probe_everywhere(targets: list[Target]) -> list[Device]:
    """Probe the targets in this Python, and then in each named environment."""
    refuse_two_onnxruntimes()
    for name in environment_names():
        python_of(name)
    targets = targets + [target.having(env=name) for name in environment_names() for target in targets]
    # Targets that would start the same child share it.
    groups = groupby(targets, lambda target: Launch(target).key())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [device for devices in pool.map(_probe, [list(group) for _, group in groups]) for device in devices]
    return [device for device in found if device.runtime_version or "env" not in Target.parse(device.target).keys]


def _probe(targets: list[Target]) -> list[Device]:
    if not is_installed(targets[0]):
        return [_absent(target, how_to_install(target), None) for target in targets]
    found: list[Device] = []
    waiting = list(targets)
    while waiting:
        session = Session(waiting[0], Supervision(timeout=_PROBE_SECONDS))
        try:
            with session.imported():
                while waiting:
                    found += _present(waiting[0], session)
                    del waiting[0]
        except RunError as error:
            # A driver that crashes must not hide the runtime's other devices, so they get a new child.
            version = session.environment.runtime_version
            for _ in range(1 if version else len(waiting)):
                found.append(_absent(waiting.pop(0), error.message, version))
    return found


def _present(target: Target, session: Session) -> list[Device]:
    kind, family, version = target.device_type.kind, target.device_type.family, session.environment.runtime_version
    try:
        found = session.probe(target.device)
    except RunError as error:
        if error.outcome != "unavailable":
            raise
        return [_absent(target, error.message, version)]
    return [
        Device(
            target=str(target.having(**hardware.options)),
            kind=kind,
            available=True,
            id=family if kind == "cpu" else f"{family}.{hardware.index}",
            index=hardware.index,
            name=hardware.name or session.environment.host.cpu,
            software=hardware.software,
            runtime_version=version,
            driver_version=hardware.driver,
        )
        for hardware in found
    ]


def _absent(target: Target, message: str, version: str | None) -> Device:
    reason = message.split(" is not available: ", 1)[-1]
    return Device(
        target=str(target), kind=target.device_type.kind, available=False, reason=reason, runtime_version=version
    )
