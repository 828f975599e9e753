"""The `demo` command: the embedded service, filled with real runs of models that are built here, not downloaded."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer
from onnx import TensorProto, helper, numpy_helper

from normcheck.client import Client
from normcheck.errors import InputError, ServiceError
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.options import Options
from normcheck.signature import Tensors
from normcheck.startup import importing
from normcheck_cli.logs import log_to_stderr
from normcheck_cli.outputs import show_job
from normcheck_cli.remote import send_and_wait
from normcheck_cli.serve import DEFAULT_PORT, DataDir, read_settings
from normcheck_cli.terminal import progress, say

_IMAGE: list[int | str] = ["batch", 3, 32, 32]


def demo(
    exit: Annotated[bool, typer.Option("--exit", help="Stop after printing the results.")] = False,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Default: 8000, or a free one.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Start the embedded service and fill its dashboard with real runs: a history, a fault and a comparison."""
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
    """Make the jobs: a history of three models, one that a runtime gets wrong, and a branch against its baseline."""

    def job(model: Path, version: int, on: list[str] = targets, **more: Any) -> JobRequest:
        usual = {"time": 0.2, "branch": "main", "commit": f"v{version}", "labels": {"team": "vision"}}
        return make_request(model, on, Options.model_validate(usual | more))

    history = [job(attention(folder), 1, profile=True, labels={"team": "language"})]
    history += [job(classifier(folder, layers=2 if version < 5 else 5), version) for version in range(1, 8)]
    history += [job(upscaler(folder, "linear"), 7)]
    deeper = {"branch": "deeper", "baseline": "main", "allow_change": True, "compare_time": 10, "profile": True}
    return history, job(upscaler(folder, "cubic"), 8), job(classifier(folder, layers=8), 8, targets[:1], **deeper)


def classifier(folder: Path, layers: int) -> Path:
    """A small convolutional net that every runtime gets right. Each layer makes it slower."""
    random = np.random.default_rng(0)
    nodes, weights, last = [], {"dense": random.normal(0, 0.3, (32, 10))}, "image"
    for layer in range(1, layers + 1):
        weights[f"kernel{layer}"] = random.normal(0, 0.1, (32, 3 if layer == 1 else 32, 3, 3))
        nodes += [
            helper.make_node("Conv", [last, f"kernel{layer}"], [f"features{layer}"], f"conv{layer}", pads=[1] * 4),
            helper.make_node("Relu", [f"features{layer}"], [last := f"active{layer}"], f"relu{layer}"),
        ]
    nodes += [
        helper.make_node("GlobalMaxPool", [last], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["flat"], "flatten"),
        helper.make_node("MatMul", ["flat", "dense"], ["logits"], "classify"),
    ]
    return _save(folder / f"{layers}-layers" / "classifier.onnx", nodes, weights, _IMAGE, ["batch", 10])


def upscaler(folder: Path, mode: str) -> Path:
    """A model that enlarges a picture. A "cubic" one must ignore pixels outside it, and OpenVINO 2026.5 does not."""
    cubic = {"cubic_coeff_a": -0.5, "exclude_outside": 1} if mode == "cubic" else {}
    resize = helper.make_node("Resize", ["mixed", "", "scales"], ["large"], "upscale", mode=mode)
    resize.attribute.extend(helper.make_attribute(name, value) for name, value in cubic.items())
    nodes = [
        helper.make_node("Conv", ["image", "widen"], ["features"], "widen", pads=[1] * 4),
        helper.make_node("Sigmoid", ["features"], ["active"], "activate"),
        helper.make_node("Conv", ["active", "mix"], ["mixed"], "mix"),
        resize,
        helper.make_node("Conv", ["large", "sharpen"], ["sharp"], "sharpen", pads=[1] * 4),
        helper.make_node("Tanh", ["sharp"], ["picture"], "squash"),
    ]
    random = np.random.default_rng(1)
    shapes = {"widen": (8, 3, 3, 3), "mix": (3, 8, 1, 1), "sharpen": (3, 3, 3, 3)}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights["scales"] = np.array([1, 1, 2, 2])
    return _save(folder / mode / "upscaler.onnx", nodes, weights, [1, 3, 16, 16], [1, 3, 32, 32])


def attention(folder: Path) -> Path:
    """One head of self-attention."""
    nodes = [
        *(helper.make_node("MatMul", ["tokens", f"to_{part}"], [part], part) for part in ("query", "key", "value")),
        helper.make_node("Transpose", ["key"], ["keys"], "transpose", perm=[0, 2, 1]),
        helper.make_node("MatMul", ["query", "keys"], ["scores"], "score"),
        helper.make_node("Softmax", ["scores"], ["shares"], "softmax", axis=2),
        helper.make_node("MatMul", ["shares", "value"], ["context"], "gather"),
    ]
    random = np.random.default_rng(2)
    weights = {f"to_{part}": random.normal(0, 0.05, (128, 128)) for part in ("query", "key", "value")}
    return _save(folder / "attention.onnx", nodes, weights, [1, 128, 128], [1, 128, 128])


def _save(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    weights: Tensors,
    input_shape: Sequence[int | str],
    output_shape: Sequence[int | str],
) -> Path:
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()],
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), path)
    return path
