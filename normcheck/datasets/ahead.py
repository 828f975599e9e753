"""Work that runs ahead of whoever takes its results, on other threads and only a few steps."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Task, _Result = TypeVar("_Task"), TypeVar("_Result")


def ahead(work: Callable[[_Task], _Result], tasks: Iterable[_Task], threads: int) -> Generator[_Result, None, None]:
    """The result of each task, in order. At most two wait beside those in hand, and closing this ends the threads."""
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
