"""A whole `run --time 0` with stored inputs and outputs, beside Polygraphy.

uv run --with polygraphy==0.53.6 python benchmarks/startup.py
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from polygraphy.comparator import RunResults
from polygraphy.json import save_json
from trained import resnet18

PROGRAMS = Path(sys.executable).parent
TINY = '<ir_version: 10, opset_import: ["" : 17]> g (float[2,4] x) => (float[2,4] y) { a = Tanh(x) \n y = Mul(a, x) }'


def store_tensors(model: Path) -> None:
    session = onnxruntime.InferenceSession(model)
    inputs = {one.name: np.random.default_rng(0).standard_normal(one.shape, np.float32) for one in session.get_inputs()}
    outputs = dict(zip((one.name for one in session.get_outputs()), session.run(None, inputs), strict=True))
    np.savez("inputs.npz", **inputs)
    np.savez("outputs.npz", **outputs)
    save_json([inputs], "inputs.json")
    results = RunResults()
    results.add([outputs], runner_name="stored")
    results.save("outputs.json")


def seconds(command: list[object], cache: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        list(map(str, command)), check=True, capture_output=True, env=os.environ | {"NORMCHECK_CACHE_DIR": cache}
    )
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        onnx.save(onnx.parser.parse_model(TINY), "tiny.onnx")
        for model in (Path("tiny.onnx"), resnet18()):
            store_tensors(model)
            ours = [PROGRAMS / "normcheck", "run", model, "--target", "onnxruntime:cpu", "--time", "0"]
            ours += ["--inputs", "inputs.npz", "--expected", "outputs.npz"]
            peer = [PROGRAMS / "polygraphy", "run", model, "--onnxrt"]
            peer += ["--load-inputs", "inputs.json", "--load-outputs", "outputs.json"]
            ways = {
                "polygraphy": peer,
                "floor cached": ours,
                "empty cache": ours,
                "--linf 1e-4": [*ours, "--linf", 1e-4],
            }
            taken: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(rounds + 1):
                for way in random.sample(list(ways), len(ways)):
                    taken[way].append(
                        seconds(ways[way], tempfile.mkdtemp(dir=".") if way == "empty cache" else "cache")
                    )
            for way, times in taken.items():
                ratio = statistics.median(np.divide(times, taken["polygraphy"])[1:])
                print(f"{model.name}, {way}: {statistics.median(times[1:]):.2f} s, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
