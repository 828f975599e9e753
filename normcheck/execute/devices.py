"""Which devices really open on this machine, and on its boards."""

import os
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import groupby

from normcheck.sandbox.board_names import board_named, board_names
from normcheck.sandbox.device import taking_turns
from normcheck.sandbox.host import (
    environment_names,
    how_to_install,
    is_installed,
    python_of,
    refuse_two_onnxruntimes,
)
from normcheck.sandbox.launch import Launch
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Child, RunError, Supervision
from normcheck.schema.fleet import Device
from normcheck.schema.targets import Target, known_targets

_PROBE_SECONDS = 120


def probe_devices(only: Collection[str] = ()) -> list[Device]:
    """List each device that opens, and each target that has none with the reason.

    `only` holds kinds or families, such as `cpu` or `cuda`, and names of boards. Named environments and boards list
    only what they have.
    """
    boards = [board_named(name).name for name in board_names() if not only or name in only]
    targets = [t for t in known_targets() if not only or {t.device_type.kind, t.device_type.family} & set(only)]
    with ThreadPoolExecutor(len(boards) or 1) as pool:
        on_boards = pool.map(probe_board, boards)
        return _probe_everywhere(targets) + [device for devices in on_boards for device in devices]


def probe_board(name: str) -> list[Device]:
    """The devices of a board. One that does not open, or has no runtime, is one entry that says why."""
    targets, supervision = (
        [target.having(board=name) for target in known_targets()],
        Supervision(timeout=_PROBE_SECONDS),
    )
    try:
        with Child(targets[0], supervision) as child:
            modules = sorted({target.adapter.module for target in targets})
            installed = child.ask("installed", "starting", modules=modules)["found"]
    except RunError as error:
        said = error.log.rpartition("\n")[2]
        return [_absent(targets[0], f"{error.message} {said}".strip(), None)]
    # One after another, since a board may have little memory.
    groups = _by_child([target for target in targets if target.adapter.module in installed])
    found = [device for group in groups for device in _probe(group, supervision)]
    return found or [_absent(targets[0], "the board's Python has no runtime. Install one there, with pip.", None)]


def real_targets(formats: frozenset[str]) -> list[Target]:
    """Give one target for each piece of hardware and each runtime that opens it and reads all these formats.

    Software devices are left out, and so is ONNX's own evaluator, which is a slow statement of the standard.
    A named environment counts only for a device that does not open without it, and a board never.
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
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [device for devices in pool.map(_probe_in_turn, _by_child(targets)) for device in devices]
    return [device for device in found if device.runtime_version or "env" not in Target.parse(device.target).keys]


def _probe_in_turn(targets: list[Target]) -> list[Device]:
    """A probe tries a GPU out, and starting its runtime takes the CPU. So it stands still while a worker here times."""
    with ExitStack() as stack:
        supervision = Supervision()
        with suppress(OSError):  # a user who cannot write the folder of locks can still list devices
            supervision = stack.enter_context(taking_turns(threading.Event()))
        return _probe(targets, replace(supervision, timeout=_PROBE_SECONDS))


def _by_child(targets: list[Target]) -> list[list[Target]]:
    """Group the targets that would start the same child, and so can share it."""
    return [list(group) for _, group in groupby(targets, lambda target: Launch(target).key())]


def _probe(targets: list[Target], supervision: Supervision) -> list[Device]:
    if not is_installed(targets[0]):
        return [_absent(target, how_to_install(target), None) for target in targets]
    found: list[Device] = []
    waiting = list(targets)
    while waiting:
        session = Session(waiting[0], supervision)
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
    place = f"{target.board}.{family}" if target.board else family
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
            id=place if kind == "cpu" else f"{place}.{hardware.index}",
            board=target.board,
            index=hardware.index,
            name=hardware.name or session.environment.host.cpu,
            software=hardware.software,
            runtime_version=version,
            driver_version=hardware.driver,
        )
        for hardware in found
    ]


def _absent(target: Target, message: str, version: str | None) -> Device:
    reason, kind = message.split(" is not available: ", 1)[-1], target.device_type.kind
    return Device(
        target=str(target), kind=kind, available=False, reason=reason, board=target.board, runtime_version=version
    )
