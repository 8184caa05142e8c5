"""Maps a function over items, on local threads or on the workers of a Dask cluster."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ..errors import UsageError, import_optional_dependency
from .heap import reserve_heap
from .progress import ProgressBar
from .threads import map_in_order, run_as_worker

type Merge[Result] = Callable[[Result, Result], Result]

MAX_ITEMS_PER_TASK = 8
TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Executor:
    client: Any = None
    """The Dask client whose workers run the function, or None for local threads."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the client, so that a copy in another process runs locally."""
        return Executor, ()

    def map[Item, Result](
        self,
        label: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        merge: Merge[Result] | None = None,
    ) -> Iterator[Result]:
        """Yield the results in order, with a progress bar. A cluster may `merge` them."""
        if self.client is None:
            batches = ((1, [result]) for result in map_in_order(function, items))
        else:
            batches = _map_on_cluster(self.client, function, items, merge)
        with ProgressBar(label, len(items)) as progress, closing(batches):
            done_count = 0
            for item_count, results in batches:
                progress.update(done_count := done_count + item_count)
                yield from results


LOCAL_EXECUTOR = Executor()


def share_with_workers(client: Any, function: Callable[..., Any]) -> Any:
    """Return a future of `function`, so that any log index in it is serialized once."""
    if (status := getattr(client, "status", None)) != "running":
        raise UsageError(
            "The Dask client is closed."
            if status
            else f"client must be a distributed.Client, got {type(client).__name__}.",
            "Pass a running client, or None.",
        )
    # Unlike scattered data, a task's result can be recomputed when its worker dies.
    warnings.filterwarnings("ignore", "Sending large graph", UserWarning, "distributed.client")
    return client.submit(lambda: function, pure=False)


def _map_on_cluster[Item, Result](
    client: Any,
    function: Callable[[Item], Result],
    items: Sequence[Item],
    merge: Merge[Result] | None,
) -> Generator[tuple[int, list[Result]]]:
    """Yield each task's item count and results in order, merged if `merge` is given."""
    function_future = share_with_workers(client, function)
    max_pending_count = TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
    batch_size = max(1, min(MAX_ITEMS_PER_TASK, len(items) // max_pending_count))
    pending: deque[Any] = deque()
    try:
        for start in range(0, len(items), batch_size):
            batch = _TaskBatch(items[start : start + batch_size], merge)
            pending.append(client.submit(batch.run, function_future, pure=False))
            if len(pending) > max_pending_count:
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        client.cancel([function_future, *pending])


class _TaskBatch:
    """The items of one task, pickled so that the scheduler forwards them without decoding them."""

    def __init__(self, items: Sequence[Any], merge: Merge[Any] | None) -> None:
        self._pickled_items = import_optional_dependency("distributed").protocol.pickle.dumps(items)
        self._merge = merge

    @run_as_worker()
    @reserve_heap()
    def run(self, function: Callable[[Any], Any]) -> tuple[int, list[Any]]:
        results = map(function, items := pickle.loads(self._pickled_items))
        return len(items), [reduce(self._merge, results)] if self._merge else list(results)
