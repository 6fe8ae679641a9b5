"""An ordered `map` that computes ahead of its consumer in background threads."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MIN_DEPTH = 2
_MAX_DEPTH = 128


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], *, worker_count: int = 1, max_bytes: int = 0
) -> Generator[R, None, None]:
    """Yields `function(item)` in order, while `worker_count` threads compute the following items.

    Closing the generator cancels the calls that have not started and waits for the others.

    Args:
        function: Called in a worker thread. Its exceptions are raised at the item's position.
        items: Consumed in the caller's thread, at most `max(2, worker_count)` items ahead of the results.
        worker_count: The number of threads.
        max_bytes: If positive, results must have `nbytes`. Once the consumer has had to wait for a result after the
            first two, the queue grows to this many bytes or 128 items, whichever is less.

    >>> list(map_with_prefetch(abs, [-1, 2, -3], worker_count=2))
    [1, 2, 3]
    """
    executor = ThreadPoolExecutor(worker_count, "jaxdet-prefetch")
    queue = collections.deque[Future[R]]()
    remaining_items = iter(items)
    depth = max(_MIN_DEPTH, worker_count)
    try:
        for index in itertools.count():
            for item in itertools.islice(remaining_items, depth + 1 - len(queue)):
                queue.append(executor.submit(function, item))
            if not queue:
                return
            if max_bytes and index >= _MIN_DEPTH and not queue[0].done():
                item_bytes = max(queue[0].result().nbytes, 1)  # type: ignore[attr-defined]
                depth = max(depth, min(max_bytes // item_bytes, _MAX_DEPTH))
            yield queue.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
