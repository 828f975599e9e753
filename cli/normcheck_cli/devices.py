"""`devices`."""

from normcheck_cli.flags import JsonFile
from normcheck_cli.terminal import check_writable, progress, say, table, write_json


def devices(json: JsonFile = None) -> None:
    """List the targets that open on this machine, and say why the others do not."""
    from normcheck.execute.devices import probe_devices
    from normcheck.schema.fleet import DeviceList

    check_writable(json)
    with progress() as report:
        report("probing devices")
        found = probe_devices()
    if not write_json(json, DeviceList(devices=found).model_dump_json(indent=1)):
        return
    rows = [
        (
            device.target + (f",index={device.index}" if device.index else ""),
            device.id or "",
            f"{device.name}{' (software)' if device.software else ''}",
            device.runtime_version or "-",
            device.driver_version or "-",
        )
        for device in found
        if device.available
    ]
    table(("target", "device", "name", "version", "driver"), rows)
    if absent := [(device.target, device.reason or "") for device in found if not device.available]:
        say()
        table(("not available", "why"), absent, ["dim"] * len(absent))
