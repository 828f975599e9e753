"""Work that runs ahead of whoever takes its results, but only a few steps. Closing a stream ends its threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat
from typing import TypeVar

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def ahead(stream: Iterator[_Result]) -> Generator[_Result, None, None]:
    """The same stream, which must hold no None, drawn on another thread."""
    with closing(_pooled(lambda _: next(stream, None), repeat(0), 1)) as results:
        while (result := next(results)) is not None:
            yield result


def spread(work: Callable[[_Task], _Result], tasks: Iterable[_Task], threads: int) -> Generator[_Result, None, None]:
    """The result of each task, in order. One thread is the caller's own."""
    yield from _pooled(work, tasks, threads) if threads > 1 else map(work, tasks)


def _pooled(work: Callable[[_Task], _Result], tasks: Iterable[_Task], threads: int) -> Generator[_Result, None, None]:
    pool, started = ThreadPoolExecutor(threads, "normcheck-decode"), deque[Future[_Result]]()
    try:
        for task in tasks:
            started.append(pool.submit(work, task))
            if len(started) > threads + 1:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
