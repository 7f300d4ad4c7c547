"""A group of stateful workers, one for each rank. A lost worker is restored from a replay log."""

import logging
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, cast

from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.runner import (
    MAX_ATTEMPTS,
    ActorLostError,
    CallHandle,
    RetryLimitError,
    WorkerActor,
)

logger = logging.getLogger(__name__)


class WorkerRank(NamedTuple):
    """The initial worker of each rank, from which `convert_all` builds the first real one."""

    rank: int
    world_size: int


class _MethodCall(NamedTuple):
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    replaces_worker: bool = False


def _run_calls(actor: WorkerActor, worker_rank: WorkerRank, calls: list[_MethodCall]) -> Any:
    """Run `calls` in order on one rank's worker, and return the result of the last."""
    workers, rank, result = actor.workers, worker_rank.rank, None
    for call in calls:
        result = call.method(workers.setdefault(rank, worker_rank), *call.args, **call.kwargs)
        if call.replaces_worker:
            workers[rank], result = result, None
    return result


class WorkerGroup[Worker]:
    """Calls a method on every worker, and returns the results in rank order."""

    def __init__(self, pool: ActorPool) -> None:
        self._pool, self._runner = pool, pool.runner
        self._actors = list(pool.ready_actors)
        self._replay_log: list[_MethodCall] = []

    @property
    def world_size(self) -> int:
        return len(self._actors)

    def query_all[**Arguments, Result](
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Call a method that does not change the worker."""
        return self._call_all(_MethodCall(method, args, kwargs))

    def update_all[**Arguments, Result](
        self,
        method: Callable[Concatenate[Worker, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Call a deterministic method that changes the worker. Do not mutate `args` afterwards."""
        return self._call_and_log(_MethodCall(method, args, kwargs))

    def convert_all[**Arguments, NewWorker](
        self,
        convert: Callable[Concatenate[Worker, Arguments], NewWorker],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> WorkerGroup[NewWorker]:
        """Replace each worker with `convert(worker, *args)`, and return this group, retyped."""
        self._call_and_log(_MethodCall(convert, args, kwargs, replaces_worker=True))
        return cast(WorkerGroup[NewWorker], self)

    def _call_and_log(self, call: _MethodCall) -> list[Any]:
        results = self._call_all(call)
        self._replay_log.append(call)
        return results

    def _call_all(self, call: _MethodCall) -> list[Any]:
        handles = [self._submit_calls(rank, [call]) for rank in range(self.world_size)]
        results = []
        for rank, handle in enumerate(handles):
            for _ in range(MAX_ATTEMPTS):
                try:
                    results.append(self._runner.get_result(handle))
                    break
                except ActorLostError:
                    handle = self._restore_worker(rank, call)
            else:
                raise RetryLimitError
        return results

    def _submit_calls(self, rank: int, calls: list[_MethodCall]) -> CallHandle:
        worker_rank = WorkerRank(rank, self.world_size)
        return self._runner.submit_call(self._actors[rank], _run_calls, worker_rank, calls)

    def _restore_worker(self, rank: int, call: _MethodCall) -> CallHandle:
        """Replay the log and then `call` on the ready actor that holds the fewest ranks."""
        logger.warning(
            "Worker %d was lost. Replaying its log (length %d).", rank, len(self._replay_log)
        )
        pool = self._pool
        pool.remove_actor(self._actors[rank])
        pool.wait_for_actors(len(pool.ready_actors) + 1)
        self._actors[rank] = min(
            pool.ready_actors, key=lambda actor: sum(actor is other for other in self._actors)
        )
        return self._submit_calls(rank, [*self._replay_log, call])


def start_worker_group(pool: ActorPool, world_size: int) -> WorkerGroup[WorkerRank]:
    """Resize `pool` to `world_size` actors, or to fewer if the cluster has no room for them."""
    pool.wait_for_actors(world_size)
    pool.scale_down(world_size)
    return WorkerGroup(pool)
