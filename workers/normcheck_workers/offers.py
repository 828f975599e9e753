"""Turn the devices that opened on this machine into one offer for each worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from normcheck.errors import InputError, suggest
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import FEATURES, Device, WorkerOffer
from normcheck.schema.targets import check_word, known_targets


@dataclass(frozen=True)
class NativeCode:
    """What the operator lets this machine's workers load."""

    installed: Mapping[str, Path] = field(default_factory=dict)
    allow_uploaded: bool = False


def absent_boards(devices: Sequence[Device]) -> dict[str, str]:
    """Give the boards on which nothing opened, each with the reason."""
    opened = {device.board for device in devices if device.available}
    return {one.board: one.reason or "" for one in reversed(devices) if one.board and one.board not in opened}


def make_offers(
    devices: Sequence[Device],
    code: NativeCode,
    only: Sequence[str] = (),
    pool: str | None = None,
    host_name: str | None = None,
) -> list[WorkerOffer]:
    """Make one worker's offer for each piece of hardware.

    `only` holds device ids such as `cuda.1`, kinds such as `gpu`, or names of boards. A board that does not open now
    is no error, since it may yet come.
    """
    by_id: dict[str, list[Device]] = {}
    # The first of each stands for its hardware, and so must not be a Python under an emulator.
    for device in sorted(devices, key=lambda device: device.software and device.kind == "cpu"):
        if device.id:
            by_id.setdefault(device.id, []).append(device)
    names = {key: {key, key.partition(".")[0], own[0].board or own[0].kind} for key, own in by_id.items()}
    wanted, awaited = {name.lower() for name in only}, absent_boards(devices)
    for name in wanted.difference(*names.values()):
        if name.partition(".")[0] not in awaited:
            raise InputError(f"no device {name!r} opens here (`normcheck devices` says why): {suggest(name, by_id)}")
    if not (by_id or awaited):
        raise InputError("no device opens here. `normcheck devices` says why.")
    if host_name and not (host_name.isprintable() and len(host_name) <= 200):
        raise InputError("--host-name must be up to 200 printable characters.")
    host = this_host()
    return [
        WorkerOffer(
            name=f"{host_name or host.name}/{key}",
            host=host,
            pool=check_word("pool", pool) if pool else None,
            custom_ops=sorted(code.installed),
            allows_uploaded_code=code.allow_uploaded,
            features=list(FEATURES),
            expects_for=sorted({target.runtime for target in known_targets()}),
            devices=own,
            references=own + (by_id.get("cpu", []) if key != "cpu" else []),
        )
        for key, own in by_id.items()
        if not wanted or wanted & names[key]
    ]
