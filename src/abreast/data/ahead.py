"""Doing work before it is asked for."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_ahead(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int,
    start_thread: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """`map`, in order, with `threads` threads keeping a bounded lead. With none it is `map` itself.

    Threads are enough: reading, decoding and resizing all release the interpreter lock.
    """
    if not threads:
        yield from map(work, jobs)
        return
    pool = ThreadPoolExecutor(threads, "loader", start_thread)
    try:
        futures = (pool.submit(work, job) for job in jobs)
        lead = deque(itertools.islice(futures, threads + 1))
        while lead:
            lead.extend(itertools.islice(futures, 1))
            yield lead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
