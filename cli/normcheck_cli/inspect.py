"""The `inspect` command, which shows a model's inputs and outputs."""

import typer

from normcheck.engine.inspection import inspect_model
from normcheck.plan.flags import JobFlags
from normcheck.runtimes.torch.formulas import spelt_range
from normcheck.schema.flags import Typed
from normcheck.signature import Signature
from normcheck_cli.flags import JsonFile, job_flags
from normcheck_cli.outputs import EXIT_CODES
from normcheck_cli.terminal import check_writable, progress, say, table, write_json


@job_flags("target", "config", "sha256", "custom_op", "shape", "declare_input", "declare_output", "timeout")
def inspect(typed: Typed, json: JsonFile = None) -> None:
    """Show a model's inputs and outputs, and compare the file's view with a runtime's and a declared one."""
    check_writable(json)
    with progress() as report:
        found = inspect_model(JobFlags(**typed), report)
    if write_json(json, found.model_dump_json(indent=1)):
        say(f"{found.name}: {found.format}, SHA-256 {found.sha256}", "bold")
        _show(Signature(found.inputs, found.outputs))
        for size in found.free_sizes:
            traced = "" if size.traced is None else f", traced at {size.traced}"
            say(f"free size {size.name}: {spelt_range((size.min, size.max))}{traced}")
        for problem in found.differences:
            say(f"differs: {problem}", "red")
        for view in found.runtimes:
            say()
            say(f"{view.target}: {view.message}", "green" if view.agrees else "red" if view.signature else "yellow")
            if view.signature and not view.agrees:
                _show(view.signature)
    raise typer.Exit(EXIT_CODES[found.verdict])


def _show(signature: Signature) -> None:
    sides = (("input", signature.inputs), ("output", signature.outputs))
    rows = [(side, info.name, str(info), info.layout or "-") for side, infos in sides for info in infos]
    table(("", "name", "type", "layout"), rows)
    counts = ", ".join(f"{len(infos)} {side}{'' if len(infos) == 1 else 's'}" for side, infos in sides)
    say(f"{counts}, batch size {'not fixed' if signature.batch_size is None else signature.batch_size}")
