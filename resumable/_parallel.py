"""Ordered work on a few short-lived threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_WORKERS = 4


def ordered_map(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Like `map`, with a bounded number of results computed ahead.

    The threads belong to this one call: a shared pool would be dead in a forked child. For the same reason large
    tensor copies belong in `function`, as OpenMP hangs in a forked child's main thread but works in a new one.
    """
    workers = min(_MAX_WORKERS, os.cpu_count() or 1)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="resumable")
    try:
        for item in items:
            try:
                pending.append(pool.submit(function, item))
            except RuntimeError:  # The interpreter is exiting and starts no more threads.
                while pending:
                    yield pending.popleft().result()
                yield function(item)
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items in lists of at most `limit` bytes, so that small items share one hand-over to a thread."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
