"""All norms and the verdict on 50 million floats, beside Polygraphy's comparator. Goal: 20x, under 64 MB, linear.

uv run --with polygraphy==0.53.6 python benchmarks/norms.py
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from normcheck.judge.rules import histogram, judge_output
from normcheck.signature import TensorInfo


def ours(got: np.ndarray, expected: np.ndarray, limits: dict[str, float]) -> bool:
    histogram(got, expected)
    return judge_output(TensorInfo("y"), "0", got, expected, limits, "f32").passed


def polygraphy(got: np.ndarray, expected: np.ndarray) -> bool:
    sides = (IterationResult({"y": values}, runner_name=name) for name, values in (("a", got), ("b", expected)))
    return bool(SimpleCompareFunc(atol=1e-4, rtol=1e-4)(*sides)["y"])


def cost(verdict: Callable[[], bool], repeats: int) -> tuple[float, float]:
    """The least seconds, and the extra MB."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        assert verdict()
        times.append(time.perf_counter() - started)
    tracemalloc.start()
    verdict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=50)
    rows, numbers = parser.parse_args().millions * 1000, np.random.default_rng(0)
    G_LOGGER.module_severity = G_LOGGER.ERROR
    expected = numbers.standard_normal((rows, 1000), np.float32)
    got = expected + numbers.standard_normal(expected.shape, np.float32) * np.float32(1e-6)
    peer, megabytes = cost(partial(polygraphy, got, expected), 2)
    print(f"Polygraphy: {peer:.2f} s, {megabytes:.0f} MB")
    for title, limits in (("default rule", {}), ("--rtol --atol", {"rtol": 1e-4, "atol": 1e-4})):
        whole, megabytes = cost(partial(ours, got, expected, limits), 2)
        fifth, _ = cost(partial(ours, got[: rows // 5], expected[: rows // 5], limits), 2)
        print(f"{title}: {whole:.3f} s, {peer / whole:.1f}x faster, {megabytes:.1f} MB")
        print(f"  five times the floats take {whole / fifth:.1f} times as long")


if __name__ == "__main__":
    main()
