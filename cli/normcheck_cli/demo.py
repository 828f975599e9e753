"""The `demo` command: the embedded service, filled with real runs."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from normcheck.client import Client
from normcheck.errors import InputError, ServiceError
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.spec import Options
from normcheck_cli.demo_models import attention, classifier, upscaler
from normcheck_cli.logs import log_to_stderr
from normcheck_cli.remote import send_and_wait
from normcheck_cli.report import show_job
from normcheck_cli.serve import DEFAULT_PORT, DataDir, read_settings
from normcheck_cli.terminal import progress, say


def demo(
    exit: Annotated[bool, typer.Option("--exit", help="Stop after printing the results.")] = False,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 8000, or a free one.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Start the embedded service and fill its dashboard with real runs: a history, a fault and a comparison."""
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
            history, fault, comparison = _jobs(Path(scratch), targets)
            with progress() as report:
                passed, *_, failed = send_and_wait(client, [*history, fault], report)
                # Its baseline is the newest of those.
                [compared] = send_and_wait(client, [comparison], report)
            for job in (passed, failed, compared):
                say()
                show_job(job)
            say()
            if not exit:
                say(f"The dashboard is up at {running.url}; Ctrl-C stops it. Try your own model:")
                say(f"  NORMCHECK_URL={running.url} normcheck submit MODEL.onnx --target openvino:cpu")
                running.until_interrupted()


def _jobs(folder: Path, targets: list[str]) -> tuple[list[JobRequest], JobRequest, JobRequest]:
    """Make the demo's jobs: a team's versions of three models, the one that a runtime gets wrong, and a branch against
    its baseline.
    """

    def job(model: Path, version: int, on: list[str] = targets, **more: Any) -> JobRequest:
        usual = {"time": 0.2, "branch": "main", "commit": f"v{version}", "labels": {"team": "vision"}}
        return make_request(model, on, Options.model_validate(usual | more))

    history = [job(attention(folder), 1, profile=True, labels={"team": "language"})]
    history += [job(classifier(folder, layers=2 if version < 5 else 5), version) for version in range(1, 8)]
    history += [job(upscaler(folder, "linear"), 7)]
    deeper = {"branch": "deeper", "baseline": "main", "compare_time": 10, "profile": True}
    return history, job(upscaler(folder, "cubic"), 8), job(classifier(folder, layers=8), 8, targets[:1], **deeper)
