"""The devices of this machine: the `devices` command, and those on which `run` checks a model by default."""

from functools import cache

from normcheck.engine.planning import plan_within_limits
from normcheck.errors import InputError
from normcheck.execute.devices import probe_devices, real_targets
from normcheck.plan.request import JobRequest
from normcheck.sandbox.host import is_installed
from normcheck.schema.fleet import DeviceList
from normcheck_cli.flags import JsonFile
from normcheck_cli.terminal import check_writable, note, progress, say, table, write_json


def devices(json: JsonFile = None) -> None:
    """List the targets that open on this machine and its boards, and say why the others do not."""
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


# A job file asks for each of its models, and a probe starts every runtime.
_real_targets = cache(real_targets)


def default_targets(job: JobRequest) -> list[str]:
    """Choose the targets of a job that names none, and say which: the real devices here that can run its model."""
    plan = plan_within_limits(job.spec, job.locate)
    base = plan.base if job.spec.base and not job.spec.base.target else None
    targets = _real_targets(frozenset(one.model.format.name for one in (plan, base) if one))
    if plan.language:  # OpenCV has no empty tensor, as a cache is at first
        targets = [target for target in targets if target.runtime != "opencv"]
    if not targets:
        raise InputError(
            f"no real device that runs {plan.model.format.title} models opens here. "
            "`normcheck devices` says why, and lists any software devices, for --target and --allow-software."
        )
    reference = plan.choose_reference(is_installed)
    if reference and not (plan.all_stored or plan.original):
        # The reference agrees with itself, which proves nothing. If it is alone, its run says what to do about that.
        targets = [target for target in targets if target.kernels != reference.kernels] or targets
    chosen = list(map(str, targets))
    note(f"No target is given, so {job.spec.model_name} runs on: {' '.join(chosen)}")
    return chosen
