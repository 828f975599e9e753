"""The `demo` command: the embedded service, filled with real runs."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from normcheck.client import Client
from normcheck.errors import InputError, ServiceError
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.options import Options
from normcheck.startup import importing
from normcheck_cli import demo_models as models
from normcheck_cli.logs import log_to_stderr
from normcheck_cli.outputs import show_job
from normcheck_cli.remote import send_and_wait
from normcheck_cli.serve import DEFAULT_PORT, DataDir, read_settings
from normcheck_cli.terminal import progress, say


def demo(
    exit: Annotated[bool, typer.Option("--exit", help="Stop after printing the results.")] = False,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 8000, or a free one.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Start the embedded service and fill its dashboard with real runs of each kind of job."""
    with importing():
        from normcheck_cli.server import listen, serving

    log_to_stderr(logging.WARNING)
    try:
        listener = listen("127.0.0.1", DEFAULT_PORT if port is None else port)
    except InputError:
        if port is not None:
            raise
        listener = listen("127.0.0.1", 0)
    with tempfile.TemporaryDirectory(prefix="normcheck-demo-") as scratch:
        # Never the user's real database or broker.
        settings = read_settings(data_dir=data_dir or Path(scratch), database_url=None, broker_url=None)
        with serving(settings, listener) as running, Client(running.url) as client:
            offered = {device.target for worker in client.workers().workers for device in worker.devices}
            targets: list[str] = [target for target in ("onnxruntime:cpu", "openvino:cpu") if target in offered]
            if not targets:
                raise ServiceError("neither OpenVINO nor ONNX Runtime opens here. `normcheck devices` says why.")
            say(f"The dashboard is at {running.url}. It fills as the jobs run.")
            history, telling, comparison = _jobs(Path(scratch), targets)
            with progress() as report:
                shown = send_and_wait(client, [*history, *telling], report)[len(history) :]
                # Its baseline is the newest of those.
                shown += send_and_wait(client, [comparison], report)
            for job in shown:
                say()
                show_job(job)
            say()
            if not exit:
                say(f"The dashboard is up at {running.url}; Ctrl-C stops it. Try your own model:")
                say(f"  NORMCHECK_URL={running.url} normcheck submit MODEL.onnx --target openvino:cpu")
                running.until_interrupted()


def _jobs(folder: Path, targets: list[str]) -> tuple[list[JobRequest], list[JobRequest], JobRequest]:
    """Make the jobs: a history of three models, those whose results are printed, and a branch against its baseline."""

    def job(model: Path, version: int, on: list[str] = targets, files: Any = None, **more: Any) -> JobRequest:
        usual = {"time": 0.2, "branch": "main", "commit": f"v{version}", "labels": {"team": "vision"}}
        return make_request(model, on, Options.model_validate(usual | more), **files or {})

    language, first = {"team": "language"}, targets[:1]
    history = [job(models.attention(folder), 1, profile=True, labels=language)]
    history += [job(models.classifier(folder, layers=2 if version < 5 else 5), version) for version in range(1, 8)]
    history += [job(models.upscaler(folder, "linear"), 7)]
    (deployed, *originals), (decoder, tokenizer) = models.conversion(folder), models.storyteller(folder)
    quantised, original, samples = models.quantisation(folder)
    telling = [
        job(decoder, 8, first, {"tokenizer": tokenizer}, generate=16, prompt="the cat sat", labels=language),
        job(models.upscaler(folder, "cubic"), 8),
        job(deployed, 8, first, {"reference_model": originals}, labels=language),
        job(quantised, 8, first, {"reference_model": [original], "dataset": samples}),
    ]
    deeper = {"branch": "deeper", "baseline": "main", "allow_change": True, "compare_time": 10, "profile": True}
    return history, telling, job(models.classifier(folder, layers=8), 9, first, **deeper)
