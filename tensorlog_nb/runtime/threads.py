"""Ordered parallel map over local threads, in bounded memory. NumPy releases the GIL."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice

CORE_COUNT = os.process_cpu_count() or 1
# More threads than this only contend for the GIL between NumPy calls, each with a chunk in memory.
WORKER_COUNT = min(CORE_COUNT, 8)

_thread_state = threading.local()


class _WorkCancelledError(BaseException):
    """Stops work whose result is no longer needed."""


@contextmanager
def run_as_worker(cancel_event: threading.Event | None = None) -> Iterator[None]:
    """Mark this thread as a worker, which starts no threads and shows no progress bar."""
    previous = vars(_thread_state).get("cancelled")
    _thread_state.cancelled = cancel_event or previous or threading.Event()
    try:
        yield
    finally:
        _thread_state.cancelled = previous


def is_in_worker() -> bool:
    return vars(_thread_state).get("cancelled") is not None


def raise_if_cancelled() -> None:
    """Raise in a cancelled worker. An interrupt itself reaches only the main thread."""
    if is_in_worker() and _thread_state.cancelled.is_set():
        raise _WorkCancelledError


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Yield `map(function, items)`, computed in parallel. Closing it cancels pending work."""
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    items = chain(first_items, iterator)
    if len(first_items) < 2 or is_in_worker():
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool, cancel_event = ThreadPoolExecutor(WORKER_COUNT), threading.Event()
    worker_function = run_as_worker(cancel_event)(function)
    try:
        yield from pool.map(worker_function, items, buffersize=2 * WORKER_COUNT)
    finally:
        cancel_event.set()
        pool.shutdown(cancel_futures=True)
