"""Runs jobs that start subprocesses, on threads or Dask workers, and cancels them on interrupt."""

import asyncio
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from ..errors import UsageError, import_optional_dependency
from .executor import share_with_workers
from .progress import ProgressBar
from .threads import CORE_COUNT, is_in_worker, run_as_worker

# A job ends soon after its subprocess, unless it is blocked in user code.
CANCEL_TIMEOUT_SECONDS = 10

_thread_state = threading.local()
_jobs_changed = threading.Condition()
_running_jobs: set[_Job[Any, Any]] = set()
_cancelled_batches: set[str] = set()


def run_jobs[Item, Result](
    label: str,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    unit: str = " modules",
    count_units: Callable[[Item], int] = lambda _: 1,
    jobs: int | None = None,
    client: Any = None,
    on_result: Callable[[Item, Result], None] | None = None,
) -> list[Result]:
    """Apply `function` to each item, and return the results in order.

    As each job finishes, `on_result` is called in this thread, and the progress bar advances by
    `count_units(item)`. `jobs` run concurrently: by default one per core, or one per thread of a
    Dask `client`. After an error or an interrupt, every callback passed to
    `register_cancel_callback` is called.
    """
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise UsageError(f"jobs must be a positive integer, got {jobs!r}.")
    batch_id = uuid.uuid4().hex
    pending_jobs = [_Job[Item, Result](batch_id, item) for item in items]
    if is_in_worker() or not items:
        finished_jobs = ((position, function(item)) for position, item in enumerate(items))
    elif client is None:
        finished_jobs = _run_on_threads(function, pending_jobs, jobs or CORE_COUNT)
    else:
        finished_jobs = _run_on_cluster(function, pending_jobs, jobs or len(pending_jobs), client)
    results: dict[int, Result] = {}
    done_count, total_count = 0, sum(map(count_units, items))
    with ProgressBar(label, total_count, unit=unit) as progress, closing(finished_jobs):
        for position, result in finished_jobs:
            results[position] = result
            if on_result:
                on_result(items[position], result)
            done_count += count_units(items[position])
            progress.update(done_count)
    return [results[position] for position in range(len(items))]


def count_job_slots(client: Any) -> int:
    """Return the number of jobs that `run_jobs` runs concurrently by default."""
    return CORE_COUNT if client is None else max(1, sum(client.nthreads().values()))


@contextmanager
def register_cancel_callback(callback: Callable[[], object]) -> Iterator[None]:
    """Have another thread call `callback` if this job is cancelled. It must not block."""
    job: _Job[Any, Any] | None = getattr(_thread_state, "job", None)
    if job is None:
        yield
        return
    with _jobs_changed:
        job.cancel_callbacks.append(callback)
        if job.batch_id in _cancelled_batches:
            callback()
    try:
        yield
    finally:
        with _jobs_changed:
            job.cancel_callbacks.remove(callback)


class _Job[Item, Result]:
    def __init__(self, batch_id: str, item: Item) -> None:
        self.batch_id, self._item = batch_id, item
        self.cancel_callbacks: list[Callable[[], object]] = []

    def run(self, function: Callable[[Item], Result]) -> Result:
        cancel_event = threading.Event()
        with _jobs_changed:
            if self.batch_id in _cancelled_batches:
                raise CancelledError
            self.cancel_callbacks = [cancel_event.set]
            _running_jobs.add(self)
        _thread_state.job = self
        try:
            with run_as_worker(cancel_event):
                return function(self._item)
        finally:
            _thread_state.job = None
            with _jobs_changed:
                _running_jobs.remove(self)
                _jobs_changed.notify_all()


def _cancel_batch(batch_id: str) -> None:
    """Cancel this process's jobs of `batch_id`, and wait for their cleanup."""
    with _jobs_changed:
        _cancelled_batches.add(batch_id)
        for job in _running_jobs:
            for callback in job.cancel_callbacks if job.batch_id == batch_id else ():
                callback()
        _jobs_changed.wait_for(
            lambda: all(job.batch_id != batch_id for job in _running_jobs), CANCEL_TIMEOUT_SECONDS
        )


async def _cancel_batch_on_worker(batch: str) -> None:
    await asyncio.to_thread(_cancel_batch, batch)


def _run_on_threads[Result, Item](
    function: Callable[[Item], Result], pending_jobs: list[_Job[Item, Result]], concurrency: int
) -> Generator[tuple[int, Result]]:
    pool = ThreadPoolExecutor(concurrency)
    try:
        positions = {
            pool.submit(job.run, function): index for index, job in enumerate(pending_jobs)
        }
        for future in as_completed(positions):
            yield positions[future], future.result()
    except BaseException:
        _cancel_batch(pending_jobs[0].batch_id)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _run_on_cluster[Result, Item](
    function: Callable[[Item], Result],
    pending_jobs: list[_Job[Item, Result]],
    concurrency: int,
    client: Any,
) -> Generator[tuple[int, Result]]:
    function_future = share_with_workers(client, function)
    unsubmitted_jobs = enumerate(pending_jobs)
    futures = import_optional_dependency("distributed").as_completed(loop=client.loop)
    positions: dict[Any, int] = {}
    workers: dict[Any, str] = {}

    def fill_idle_threads() -> None:
        # By default, Dask would queue every job on the one worker that has the function.
        client.wait_for_workers(1)
        idle_threads = Counter(client.nthreads()) - Counter(workers.values())
        idle_workers = islice(idle_threads.elements(), concurrency - len(workers))
        for worker, (position, job) in zip(idle_workers, unsubmitted_jobs, strict=False):
            options = {"workers": worker, "allow_other_workers": True, "pure": False}
            futures.add(future := client.submit(job.run, function_future, **options))
            positions[future], workers[future] = position, worker

    try:
        fill_idle_threads()
        for future in futures:
            yield positions.pop(future), future.result()
            del workers[future]
            fill_idle_threads()
    except BaseException:
        # Dask does not stop a task that has started.
        client.cancel(list(positions))
        client.run(_cancel_batch_on_worker, pending_jobs[0].batch_id, on_error="ignore")
        raise
    finally:
        client.cancel([function_future])
