"""Lets one large task use several CPUs, with results that do not depend on their number."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_PENDING_BYTES_PER_THREAD = 2 << 20


def map_in_order[Worker, Item, Result](
    function: Callable[[Worker, Item], Result],
    sized_items: Iterable[tuple[Item, int]],
    first_worker: Worker,
    create_worker: Callable[[], Worker],
    thread_count: int,
) -> Generator[Result]:
    """Yield `function(worker, item)` for each `(item, byte_count)`, with one worker per thread.

    The calling thread iterates over `sized_items`, and stops reading ahead at a byte limit. Results
    and exceptions come in the order of a sequential loop. Close the iterator to join the threads.
    """
    if thread_count == 1:
        yield from (function(first_worker, item) for item, _ in sized_items)
        return
    thread_state, unused_workers = threading.local(), iter([first_worker])

    def process_item(item: Item) -> Result:
        if not hasattr(thread_state, "worker"):
            thread_state.worker = next(unused_workers, None) or create_worker()
        return function(thread_state.worker, item)

    pool = ThreadPoolExecutor(thread_count, "distpack-task")
    pending: deque[tuple[Future[Result], int]] = deque()
    pending_bytes, item_iterator = 0, iter(sized_items)
    try:
        while True:
            try:
                item, byte_count = next(item_iterator)
            except Exception as error:
                # An earlier item may raise too, and its exception takes precedence.
                while pending:
                    yield pending.popleft()[0].result()
                if isinstance(error, StopIteration):
                    return
                raise
            pending.append((pool.submit(process_item, item), byte_count))
            pending_bytes += byte_count
            while pending_bytes > thread_count * _MAX_PENDING_BYTES_PER_THREAD:
                pending_bytes -= pending[0][1]
                yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
