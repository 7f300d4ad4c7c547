"""Runs tasks and actors on threads of this process, without Ray.

The kernels release the GIL, so threads use several cores. Arguments are pickled as they are on
Ray, so no two threads share a mutable object through them.
"""

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Self, override

from distpack.runtime.cancellation import cancellation_event
from distpack.runtime.resources import get_local_cpu_count, get_local_memory_bytes
from distpack.runtime.runner import Runner, WorkerActor

_MAX_QUEUED_TASKS = 1024  # items may be built on demand, to bound memory


def _copy[Value](value: Value) -> Value:
    return pickle.loads(pickle.dumps(value))


class _ThreadPool(ThreadPoolExecutor):
    """An executor whose running tasks can be cancelled."""

    def __init__(self, thread_count: int) -> None:
        self._cancelled = threading.Event()
        super().__init__(thread_count, "distpack", cancellation_event.set, (self._cancelled,))

    def close(self) -> None:
        """Cancel all tasks and join the threads, so that no task writes a file afterwards."""
        self._cancelled.set()
        self.shutdown(cancel_futures=True)


class _ThreadActor(_ThreadPool):
    def __init__(self) -> None:
        super().__init__(1)
        self.state = WorkerActor()


class LocalRunner(Runner):
    """Uses one thread for each CPU, up to `max_workers`. Leaving its context joins all threads."""

    name = "local"

    def __init__(self, max_workers: int | None = None) -> None:
        self._thread_count = get_local_cpu_count(max_workers)
        self._pools: set[_ThreadPool] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._pools:
            self._pools.pop().close()

    @override
    def get_cpu_count(self) -> int:
        return self._thread_count

    @override
    def get_memory_bytes(self) -> int:
        return get_local_memory_bytes()

    @override
    def map[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        thread_state = threading.local()

        def run_task(item: Item) -> Result:
            if not hasattr(thread_state, "context"):
                thread_state.context = _copy(context)
            return function(thread_state.context, _copy(item))

        # New threads for each stage free the previous stage's thread-local caches. Results come
        # in input order, so of several invalid records, the first is the one reported.
        with closing(_ThreadPool(self.get_cpu_count())) as pool:
            self._pools.add(pool)
            yield from enumerate(pool.map(run_task, items, buffersize=_MAX_QUEUED_TASKS))

    @override
    def map_batches[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        return self.map(function, context, items)

    @override
    def prepare_map_batches(self, module_name: str) -> None:
        """Do nothing: threads have no start-up cost."""

    @override
    def set_node_check(self, check: Callable[[str], None]) -> None:
        """Do nothing: there is no other node."""

    @override
    def request_cpus(self, task_count: int) -> AbstractContextManager[None]:
        return nullcontext()

    @override
    def get_target_actor_count(self) -> int:
        return self.get_cpu_count()

    @override
    def start_actor(self) -> _ThreadActor:
        actor = _ThreadActor()
        self._pools.add(actor)
        return actor

    @override
    def stop_actor(self, actor: _ThreadActor) -> None:
        actor.close()
        actor.state.workers.clear()
        self._pools.discard(actor)

    @override
    def submit_call(
        self, actor: _ThreadActor, function: Callable[..., Any], *args: Any
    ) -> Future[Any]:
        return actor.submit(function, actor.state, *_copy(args))

    @override
    def wait_for_calls(self, calls: list[Future[Any]], timeout_seconds: float) -> list[Future[Any]]:
        finished_calls = wait(calls, timeout_seconds, FIRST_COMPLETED).done
        return [call for call in calls if call in finished_calls]

    @override
    def get_result(self, call: Future[Any]) -> Any:
        return call.result()
