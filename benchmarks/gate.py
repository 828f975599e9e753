"""How often `normcheck compare` is right, at its default settings.

identical   ResNet-18 against a copy. Goal: of 40 trials, at most 1 slower and at least 32 pass
slower      22 equal convolutions against 20. Goal: of 20 trials, at least 18 slower, each within 60 s
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from trained import resnet18


def convolutions(folder: Path, count: int) -> Path:
    layers = "\n".join(f"x{n + 1} = Conv<pads=[1,1,1,1]>(x{n}, w{n})" for n in range(count))
    graph = f"g (float[1,64,28,28] x0) => (float[1,64,28,28] x{count}) {{ {layers} }}"
    model, numbers = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {graph}'),
        np.random.default_rng(0),
    )
    for n in range(count):
        weights = numbers.standard_normal((64, 64, 3, 3), np.float32) / 24
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
    onnx.save(model, path := folder / f"{count}.onnx")
    return path


def twins(folder: Path) -> list[Path]:
    """Two files that differ only in a comment. One file against itself would not be timed."""
    model = onnx.load(original := resnet18())
    model.doc_string += " A copy."
    onnx.save(model, copy := folder / "copy.onnx")
    return [original, copy]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sides", choices=["identical", "slower"])
    parser.add_argument("--trials", type=int)
    parser.add_argument("--target", default="openvino:cpu")
    arguments, outcomes, times, found = parser.parse_args(), Counter(), [], []
    identical = arguments.sides == "identical"
    with tempfile.TemporaryDirectory() as folder:
        sides = twins(Path(folder)) if identical else [convolutions(Path(folder), count) for count in (20, 22)]
        command = [
            sys.executable,
            "-m",
            "normcheck_cli",
            "compare",
            *sides,
            "--target",
            arguments.target,
            *([] if identical else ["--allow-change"]),
            "--json",
            "-",
        ]
        for _ in range(arguments.trials or (40 if identical else 20)):
            started = time.perf_counter()
            [run] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)["runs"]
            times.append(time.perf_counter() - started)
            outcomes[run["outcome"]] += 1
            found.append(run["comparison"])
            print(f"{times[-1]:.0f} s, {run['outcome']}: {run['message']}", flush=True)
    pairs, bases = [ratio for one in found for ratio in one["ratios"]], [one["base_p50_ms"] for one in found]
    print(f"{dict(outcomes)}; median {statistics.median(times):.0f} s, longest {max(times):.0f} s")
    print(f"{len(pairs)} pairs: ratio {statistics.geometric_mean(pairs):.3f}, spread {np.log(pairs).std():.1%}")
    print(f"the base's own p50 spread by {np.log(bases).std():.1%} between trials")


if __name__ == "__main__":
    main()
