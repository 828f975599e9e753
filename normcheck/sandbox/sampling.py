"""The timing loops, which run in the child process, and the percentiles that their samples support."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

import numpy as np

_WARMUP_SHARE = 0.2
_LEAST_SAMPLES = 5
# Every sample is stored, and more than this moves no percentile that is reported.
_MOST_SAMPLES = 10_000
_LONG_CALL_SECONDS = 0.1
# With 64 samples, at least two lie above the true 90th percentile with 99% confidence; 662 for the 99th.
_SAMPLES_NEEDED = {50: 1, 90: 64, 99: 662}


def percentile(samples: Sequence[float], rank: int) -> float | None:
    """The 50th, 90th or 99th percentile. None if there are too few samples for it."""
    return float(np.percentile(samples, rank)) if len(samples) >= _SAMPLES_NEEDED[rank] else None


@contextmanager
def without_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def sample(
    call: Callable[[], object], seconds: float, own_ms: Callable[[], float | None] = lambda: None
) -> tuple[int, list[float]]:
    """Warm up for a fifth of the budget and time single calls for the rest: warm-up calls, and samples in ms.

    Where `own_ms` gives the last call's duration, that is the sample.
    """
    with without_collections():
        started = perf_counter()
        warmup_calls = 0
        while not warmup_calls or perf_counter() - started < seconds * _WARMUP_SHARE:
            call()
            warmup_calls += 1
        samples: list[float] = []
        while len(samples) < _MOST_SAMPLES:
            before = perf_counter()
            call()
            after = perf_counter()
            samples.append(own_ms() or (after - before) * 1000)
            if after - started >= seconds and len(samples) >= _LEAST_SAMPLES:
                break
    return warmup_calls, [round(elapsed, 6) for elapsed in samples]


def block(call: Callable[[], object], seconds: float, own_ms: Callable[[], float | None]) -> float:
    """The median call of one short turn, in ms."""
    with without_collections():
        samples: list[float] = []
        started = perf_counter()
        while True:
            before = perf_counter()
            call()
            after = perf_counter()
            samples.append(own_ms() or (after - before) * 1000)
            # The first call meets the other side's caches and sleeping threads. To a long call, that is nothing.
            if after - started >= (seconds if len(samples) > 1 else _LONG_CALL_SECONDS):
                return float(np.median(samples[1:] or samples))
