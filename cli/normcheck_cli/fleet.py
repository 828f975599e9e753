"""`workers`: see the fleet, and drain or resume a part of it."""

import time
from collections.abc import Sequence
from typing import Annotated

import typer

from normcheck.client import Client
from normcheck.errors import InputError, suggest
from normcheck.schema.fleet import Worker
from normcheck_cli.flags import Command, CommandGroup, JsonFile
from normcheck_cli.remote import connect
from normcheck_cli.terminal import check_writable, say, table, write_json

app = typer.Typer(cls=CommandGroup)
Which = Annotated[
    list[str], typer.Argument(metavar="WORKER", help="A worker's name or id, or a host for all of its workers.")
]
_STYLES = {"quarantined": "red", "offline": "dim", "drained": "yellow", "draining": "yellow"}
_ID_CHARACTERS = 8


@app.callback(invoke_without_command=True)
def workers(context: typer.Context, json: JsonFile = None) -> None:
    """List the workers and queues of the service at NORMCHECK_URL, or drain and resume workers."""
    if context.invoked_subcommand:
        return
    check_writable(json)
    with connect(admin=True) as client:
        fleet = client.workers()
    if not write_json(json, fleet.model_dump_json(indent=1)):
        return
    if fleet.workers:
        header = ("worker", "id", "state", "heartbeat", "canary", "run", "device", "pool", "version", "runtimes")
        table(header, [_row(one) for one in fleet.workers], [_STYLES.get(one.state, "") for one in fleet.workers])
    else:
        say("There are no workers. Start them with `normcheck worker` on each machine.")
    for one in fleet.workers:
        if one.canary and not one.canary.passed:
            say(f"{one.name}: {one.canary.message}")
    if fleet.backlog:
        say()
        rows = [(one.target, str(one.depth), _span(one.age_seconds)) for one in fleet.backlog]
        table(("target", "queued", "oldest"), rows)


@app.command(cls=Command)
def drain(
    which: Which, wait: Annotated[bool, typer.Option("--wait", help="Return only when their runs have ended.")] = False
) -> None:
    """Let workers finish their runs and take no others, even after a restart."""
    with connect(admin=True) as client:
        ids = {one.id for one in _order(client, which, "drain")}
        while wait and any(one.id in ids and one.job_id for one in client.workers().workers):
            time.sleep(0.5)


@app.command(cls=Command)
def resume(which: Which) -> None:
    """End a drain. A quarantined worker runs its canary now, and returns if that passes."""
    with connect(admin=True) as client:
        for one in _order(client, which, "resume"):
            if one.state == "quarantined":
                say(f"{one.name} returns if the canary that it now runs passes.")


def _order(client: Client, which: Sequence[str], verb: str) -> list[Worker]:
    fleet = client.workers().workers
    chosen: dict[str, None] = {}
    for word in which:
        found = [one for one in fleet if word in (one.name, one.name.rpartition("/")[0], one.id, _short_id(one))]
        if not found:
            raise InputError(f"no worker {word!r}: {suggest(word, dict.fromkeys(one.name for one in fleet))}")
        chosen |= dict.fromkeys(one.id for one in found)
    changed = [client.ask(Worker, "POST", f"/workers/{worker_id}/{verb}") for worker_id in chosen]
    for one in changed:
        say(f"{one.name} ({_short_id(one)}) is {one.state}.")
    return changed


def _row(worker: Worker) -> tuple[str, ...]:
    canary = {True: "passed", False: "failed", None: "not run"}[worker.canary.passed] if worker.canary else "-"
    device = worker.devices[0]
    return (
        worker.name,
        _short_id(worker),
        worker.state + (", drained" if worker.drained and not worker.state.startswith("drain") else ""),
        f"{_span(worker.heartbeat_age_seconds)} ago",
        canary,
        worker.run_id or ("a job's reference" if worker.job_id else "-"),
        f"{device.name or device.kind}{' (software)' if device.software else ''}",
        worker.pool or "-",
        worker.host.normcheck,
        "; ".join(f"{one.target} {one.runtime_version or ''}".strip() for one in worker.devices),
    )


def _short_id(worker: Worker) -> str:
    return worker.id[:_ID_CHARACTERS]


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
