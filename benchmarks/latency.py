"""Is the reported p50 the model's own? normcheck beside a bare loop and OpenVINO's benchmark_app. Goal: within 2%.

A pair is two fresh processes. Once both are ready to time, they take turns of a fifth of a second, the other being
stopped, so that they meet the same machine. The few calls that span a stop do not move a median.

benchmark_app fills the inputs once. On ResNet-18, the copy and the Python binding take 1.3%. The rest of the difference
is likely the refilled input and the parent's check of memory and time.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
from scipy import stats
from trained import minilm, resnet18

# `normcheck run --checks none`, which waits for a line before it times. Each side says what benchmark_app says.
OURS = """
import sys
from normcheck.plan.flags import JobFlags
from normcheck.engine.local import plan_here, run_jobs
runtime, model, inputs, seconds = sys.argv[1:]
job = JobFlags(model=model, target=[f"{runtime}:cpu"], inputs=[inputs], checks="none", time=seconds).request()
wait = lambda step: step.endswith("being timed") and input("First inference took\\n")
[run] = run_jobs([plan_here(job)], wait)[0].runs
print("Median:", run.latency.p50_ms, "ms")
"""
BARE_LOOP = """
import statistics, sys, time, numpy
runtime, model, inputs, seconds = sys.argv[1], sys.argv[2], dict(numpy.load(sys.argv[3])), float(sys.argv[4])
if runtime == "onnxruntime":
    import onnxruntime
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    call = lambda: session.run(None, inputs)
else:
    import openvino
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    call = lambda: request.infer(inputs)
call()
print("First inference took", flush=True)
samples, end = [], time.perf_counter() + seconds
while (before := time.perf_counter()) < end:
    call()
    samples.append(time.perf_counter() - before)
print("Median:", statistics.median(samples[len(samples) // 5 :]) * 1000, "ms")
"""
TURN_SECONDS = 0.2


def start(command: list[str]) -> list[psutil.Process]:
    """The process and its children, stopped as they begin to time."""
    process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if not any("First inference took" in line for line in process.stdout):
        raise SystemExit(f"{command[0]} ended before it timed anything.")
    tell(family := [process, *process.children(recursive=True)], "suspend")
    return family


def tell(family: list[psutil.Process], action: str) -> None:
    for member in family:
        with suppress(psutil.NoSuchProcess):
            getattr(member, action)()


def medians(ours: list[str], theirs: list[str]) -> list[float]:
    families = [start(ours), start(theirs)]
    print(file=families[0][0].stdin, flush=True)
    while running := [family for family in families if family[0].poll() is None]:
        for family in random.sample(running, len(running)):
            tell(family, "resume")
            time.sleep(TURN_SECONDS)
            tell(family, "suspend")
    return [float(re.search(r"Median: +([\d.]+) ms", family[0].stdout.read())[1]) for family in families]


def peers(runtime: str, model: Path, inputs: dict[str, np.ndarray], seconds: str) -> dict[str, list[str]]:
    found = {"a bare loop": [sys.executable, "-c", BARE_LOOP, runtime, str(model), "inputs.npz", seconds]}
    if runtime == "openvino":
        app = [str(Path(sys.executable).with_name("benchmark_app")), "-m", str(model), "-hint", "latency"]
        app += ["-infer_precision", "f32", "-t", seconds, "-i", ",".join(f"{name}:{name}.npy" for name in inputs)]
        shapes = ",".join(f"{name}{list(array.shape)}".replace(" ", "") for name, array in inputs.items())
        # Left alone, it would feed a picture as bytes.
        found["benchmark_app"] = app + (["-data_shape", shapes] if len(inputs) > 1 else ["-ip", "f32"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--seconds", default="4")
    arguments, numbers = parser.parse_args(), np.random.default_rng(0)
    ids = numbers.integers(1000, 20000, (1, 128))
    models = {
        "ResNet-18": (resnet18(), {"image": numbers.standard_normal((1, 3, 224, 224), np.float32)}),
        "MiniLM": (minilm(), {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}),
    }
    for title, (model, inputs) in models.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            np.savez("inputs.npz", **inputs)
            for name, array in inputs.items():
                np.save(f"{name}.npy", array)
            for runtime in ("onnxruntime", "openvino"):
                ours = [sys.executable, "-c", OURS, runtime, str(model), "inputs.npz", arguments.seconds]
                for peer, command in peers(runtime, model, inputs, arguments.seconds).items():
                    own, theirs = np.transpose([medians(ours, command) for _ in range(arguments.pairs)])
                    logs = np.log(own / theirs)
                    low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
                    print(
                        f"{title} on {runtime}, {np.median(own):.1f} ms: {np.exp(logs.mean()):.3f} times {peer} "
                        f"(95%: {low:.3f} to {high:.3f}; goal 0.98 to 1.02)",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
