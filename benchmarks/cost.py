"""What a verdict costs, beside a bare script and beside Polygraphy. Each way is whole processes, in shuffled rounds.

uv run --with polygraphy==0.53.6 python benchmarks/cost.py [NAME ...]
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import psutil
from polygraphy.json import save_json
from trained import MODELS

from normcheck import Options
from normcheck.engine.local import plan_here
from normcheck.plan.request import make_request

PROGRAMS, TARGET = Path(sys.executable).parent, "onnxruntime:cpu"
BARE = "import sys, numpy, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load('x.npz')))"


def cost(commands: list[list[object]], cache: str, *, watch: bool) -> tuple[float, float]:
    """The seconds that these commands take, and with `watch` the peak of their largest process, in MiB."""
    started, peak = time.perf_counter(), 0.0
    for command in commands:
        variables = os.environ | {"NORMCHECK_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
        process = psutil.Popen(list(map(str, command)), env=variables, stdout=subprocess.DEVNULL)
        while watch and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(one.memory_info().rss / 2**20 for one in (process, *process.children(True))))
            time.sleep(0.005)
        if process.wait():
            sys.exit(f"{command} failed")
    return time.perf_counter() - started, peak


def compare(model: Path, rounds: int) -> None:
    # All get the inputs that normcheck generates first. It also tries others.
    inputs = plan_here(make_request(model, [TARGET], Options())).first_sample().inputs
    np.savez("x.npz", **inputs)
    save_json([inputs], "x.json")
    ours = [PROGRAMS / "normcheck", "run", model, "--target", TARGET, "--time", "0"]
    peer = [PROGRAMS / "polygraphy", "run", model, "--onnxrt", "--load-inputs", "x.json"]
    ways = {
        "bare script": [[sys.executable, "-c", BARE, model]],
        "normcheck, cached": [ours],
        "Polygraphy, save and compare": [[*peer, "--save-outputs", "y.json"], [*peer, "--load-outputs", "y.json"]],
        "normcheck, empty cache": [ours],
    }
    taken: dict[str, list[tuple[float, float]]] = {way: [] for way in ways}
    # The first round fills the caches, and the second watches memory, which takes time.
    for number in range(rounds + 2):
        for way in random.sample(list(ways), len(ways)):
            with tempfile.TemporaryDirectory(dir=".") as empty:
                taken[way].append(cost(ways[way], empty if "empty" in way else "cache", watch=number == 1))
    names = list(ways)
    for way, yardstick in zip(names, (names[0], names[0], names[2], names[2]), strict=True):
        seconds, theirs = ([spent for spent, _ in taken[one][2:]] for one in (way, yardstick))
        ratio, memory = statistics.median(np.divide(seconds, theirs)), taken[way][1][1] / taken[names[0]][1][1]
        print(f"{model.name}, {way}: {statistics.median(seconds):.2f} s, {ratio:.2f} times {yardstick}; ", end="")
        print(f"{taken[way][1][1]:.0f} MiB, {memory:.2f} times the bare script's", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["distilgpt2", "resnet18"], metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name in given.names:
            compare(MODELS[name].f32(), given.rounds)
