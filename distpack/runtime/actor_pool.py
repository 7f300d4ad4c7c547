"""A pool of actors that requeues the unflushed items of a lost actor."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

from distpack.runtime.runner import (
    MAX_ATTEMPTS,
    ActorHandle,
    ActorLostError,
    CallHandle,
    RetryLimitError,
    Runner,
    WorkerActor,
)

logger = logging.getLogger(__name__)

ACTOR_START_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 2
_BUFFERING_WORKER_KEY = -1  # in `WorkerActor.workers`, whose other keys are ranks


class BufferingWorker[Item, Result](Protocol):
    """A worker whose every result covers all the items that it has received since its last one."""

    def add(self, item: Item, /) -> Result | None: ...

    def flush(self) -> Result: ...


class _RunningCall(NamedTuple):
    actor: ActorHandle
    item_indices: list[int]  # of the items that the actor has not flushed
    adds_item: bool


def _check_ready(actor: WorkerActor) -> None:
    """Do nothing. The call returns once the actor has started."""


def _add_item[Item, Result](
    actor: WorkerActor, create_worker: Callable[[], BufferingWorker[Item, Result]], item: Item
) -> Result | None:
    if _BUFFERING_WORKER_KEY not in actor.workers:
        actor.workers[_BUFFERING_WORKER_KEY] = create_worker()
    return actor.workers[_BUFFERING_WORKER_KEY].add(item)


def _flush_worker(actor: WorkerActor) -> object:
    return actor.workers[_BUFFERING_WORKER_KEY].flush()


class ActorPool:
    """Starts and stops actors. Leaving its context stops them all."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.ready_actors: list[ActorHandle] = []
        self._pending_actors: dict[CallHandle, ActorHandle] = {}  # by their `_check_ready` call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.scale_down(0)

    def scale_down(self, actor_count: int) -> None:
        """Stop every pending actor, and every ready actor but the first `actor_count`."""
        for actor in [*self._pending_actors.values(), *self.ready_actors[actor_count:]]:
            self.runner.stop_actor(actor)
        self.ready_actors, self._pending_actors = self.ready_actors[:actor_count], {}

    def remove_actor(self, actor: ActorHandle) -> None:
        self.runner.stop_actor(actor)
        self.ready_actors = [other for other in self.ready_actors if other is not actor]

    def scale_up(self, actor_count: int) -> None:
        while len(self.ready_actors) + len(self._pending_actors) < actor_count:
            actor = self.runner.start_actor()
            self._pending_actors[self.runner.submit_call(actor, _check_ready)] = actor

    def _promote_pending_actor(self, ready_call: CallHandle) -> bool:
        """Append the actor of `ready_call` to `ready_actors`. Return False if it has died."""
        actor = self._pending_actors.pop(ready_call)
        try:
            self.runner.get_result(ready_call)
        except ActorLostError:
            logger.warning("An actor died while starting. Starting another.")
            self.runner.stop_actor(actor)
            return False
        self.ready_actors.append(actor)
        return True

    def wait_for_actors(self, actor_count: int) -> None:
        """Block until `actor_count` actors are ready.

        Return with fewer, but at least one, if no pending actor starts within
        `ACTOR_START_TIMEOUT_SECONDS`.
        """
        failed_start_count = 0
        while len(self.ready_actors) < actor_count:
            self.scale_up(actor_count)
            ready_calls = self.runner.wait_for_calls(
                list(self._pending_actors), ACTOR_START_TIMEOUT_SECONDS
            )
            if not ready_calls and self.ready_actors:
                logger.info("Only %d of %d actors started.", len(self.ready_actors), actor_count)
                return
            failed_start_count += sum(not self._promote_pending_actor(call) for call in ready_calls)
            if failed_start_count > MAX_ATTEMPTS * actor_count:
                raise RetryLimitError

    def map_with_flush[Item, Result](
        self,
        create_worker: Callable[[], BufferingWorker[Item, Result]],
        items: Sequence[Item],
        on_progress: Callable[[int], None],
    ) -> Iterator[Result]:
        """Distribute `items` to one worker on each actor, and yield the workers' results.

        Each item is covered by exactly one result. Call this at most once on a pool.
        """
        with self.runner.request_cpus(len(items)):
            yield from self._distribute_items(create_worker, items, on_progress)

    def _distribute_items[Item, Result](
        self,
        create_worker: Callable[[], BufferingWorker[Item, Result]],
        items: Sequence[Item],
        on_progress: Callable[[int], None],
    ) -> Iterator[Result]:
        runner, queue, idle_actors = self.runner, deque(range(len(items))), list(self.ready_actors)
        running_calls: dict[CallHandle, _RunningCall] = {}
        unflushed_items: dict[int, list[int]] = {}  # by the id of an idle actor
        failure_counts: Counter[int] = Counter()  # by item index
        failed_start_count = 0
        while queue or running_calls or unflushed_items:
            if queue:
                self.scale_up(min(runner.get_target_actor_count(), len(queue) + len(running_calls)))
            for actor in list(idle_actors):
                if not queue and id(actor) not in unflushed_items:
                    continue
                idle_actors = [other for other in idle_actors if other is not actor]
                item_indices, adds_item = unflushed_items.pop(id(actor), []), bool(queue)
                if adds_item:
                    item_indices.append(queue.popleft())
                    item = items[item_indices[-1]]
                    call = runner.submit_call(actor, _add_item, create_worker, item)
                else:
                    call = runner.submit_call(actor, _flush_worker)
                running_calls[call] = _RunningCall(actor, item_indices, adds_item)
            calls = [*running_calls, *self._pending_actors]
            for call in runner.wait_for_calls(calls, _POLL_SECONDS):
                if call in self._pending_actors:
                    if self._promote_pending_actor(call):
                        idle_actors.append(self.ready_actors[-1])
                        failed_start_count = 0
                    elif (failed_start_count := failed_start_count + 1) > MAX_ATTEMPTS:
                        raise RetryLimitError
                    continue
                actor, item_indices, adds_item = running_calls.pop(call)
                try:
                    result = runner.get_result(call)
                except ActorLostError:
                    logger.warning("An actor was lost. Requeueing its items %s.", item_indices)
                    self.remove_actor(actor)
                    queue.extendleft(reversed(item_indices))
                    on_progress(adds_item - len(item_indices))
                    failure_counts[item_indices[-1]] += 1
                    if failure_counts[item_indices[-1]] > MAX_ATTEMPTS:
                        raise RetryLimitError from None
                    continue
                idle_actors.append(actor)
                on_progress(adds_item)
                if result is None:
                    unflushed_items[id(actor)] = item_indices
                else:
                    yield result
