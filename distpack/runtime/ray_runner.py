"""Runs tasks, actors and the Ray Data pipeline on the connected Ray cluster."""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import chain, pairwise
from typing import Any, override

import pyarrow as pa
import ray
from ray import exceptions
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distpack import storage
from distpack.errors import CorruptFileError, DistpackError
from distpack.kernels.arithmetic import ceil_div
from distpack.runtime.ray_compat import get_task_attempt_number
from distpack.runtime.runner import (
    MAX_ATTEMPTS,
    ActorHandle,
    ActorLostError,
    CallHandle,
    RetryLimitError,
    Runner,
    WorkerActor,
)
from distpack.runtime.worker_setup import WorkerSetup, get_endpoint_environment

logger = logging.getLogger(__name__)

_RESOURCE_REFRESH_SECONDS = 2
_CPU_REQUEST_RENEWAL_SECONDS = 5
_MAX_REQUESTED_CPUS = 1 << 15  # an autoscaler bin-packs a request one CPU at a time
# A Ray Data task costs the driver about 10 ms, so a large stage puts several items in one.
_MAX_ITEMS_PER_DATA_TASK = 32
_MIN_DATA_TASKS_PER_CPU = 4
_MAX_PRESTARTED_WORKERS = 32  # they start before the size of the job is known
_WORKER_LOSS_ERRORS = (
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
    exceptions.ObjectLostError,
    exceptions.LocalRayletDiedError,
)
_ACTOR_LOSS_ERRORS = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    *_WORKER_LOSS_ERRORS,
)


def _call_function(setup: WorkerSetup, function: Callable[..., Any], *args: Any) -> Any:
    """Return a `DistpackError` as a value, so that Ray neither logs nor retries it."""
    try:
        setup.apply_once()
        return function(*args)
    except CorruptFileError as error:
        return error
    except DistpackError as error:
        return DistpackError(str(error))


def _run_task(setup: WorkerSetup, function: Callable[..., Any], *args: Any) -> tuple[int, Any]:
    """Return the task's retry count and the result of `function`."""
    retry_count = get_task_attempt_number()
    if retry_count > MAX_ATTEMPTS:  # Ray Data retries a crashed worker's task without limit
        return retry_count, DistpackError(str(RetryLimitError()))
    return retry_count, _call_function(setup, function, *args)


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, DistpackError):
        raise result
    return result


def _get_task_result(task_index: int, retry_count: int, result: Any) -> Any:
    if retry_count:
        logger.warning("Task %d lost its worker and ran again (retry %d).", task_index, retry_count)
    return _raise_if_error(result)


class RayWorkerActor(WorkerActor):
    def __init__(self, setup: WorkerSetup) -> None:
        super().__init__()
        self._setup = setup

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return _call_function(self._setup, function, self, *args)


def _import_module(context: None, module_name: str) -> None:
    import_module(module_name)


def _map_dataset(
    setup: WorkerSetup,
    function: Callable[..., Any],
    context: Any,
    items: Sequence[Any],
    task_count: int,
    max_workers: int | None,
) -> Iterator[tuple[int, tuple[int, Any]]]:
    """Divide `items` among Ray Data tasks. Only this function writes the pickles that it loads."""
    from ray import data

    def pack_shards(batch: pa.Table) -> pa.Table:
        results = []
        for index, item in chain.from_iterable(map(pickle.loads, batch["item"].to_pylist())):
            results.append((index, _run_task(setup, function, context, item)))
            if isinstance(results[-1][1][1], DistpackError):
                break
        return pa.table({"item": [pickle.dumps(results)]})

    data_context = data.DataContext.get_current().copy()
    data_context.enable_progress_bars = data_context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    boundaries = (len(items) * task_index // task_count for task_index in range(task_count + 1))
    tables = [
        pa.table({"item": [pickle.dumps([(index, items[index]) for index in range(start, end)])]})
        for start, end in pairwise(boundaries)
    ]
    with data.DataContext.current(data_context):
        dataset = data.from_blocks(tables).map_batches(
            pack_shards,
            batch_size=None,
            batch_format="pyarrow",
            compute=data.TaskPoolStrategy(size=max_workers and min(max_workers, task_count)),
        )
    del tables
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from chain.from_iterable(map(pickle.loads, batch["item"].to_pylist()))


def _list_cpu_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _list_other_cpu_nodes() -> list[dict[str, Any]]:
    driver_node_id = ray.get_runtime_context().get_node_id()
    return [node for node in _list_cpu_nodes() if node["NodeID"] != driver_node_id]


class RayRunner(Runner):
    """Uses up to `max_workers` CPUs of the cluster, including those of nodes that join later."""

    name = "ray"

    def __init__(self, max_workers: int | None, is_distributed: bool = True) -> None:
        self._max_workers, self.is_distributed = max_workers, is_distributed
        self._setup = WorkerSetup(storage.generate_unique_name(), get_endpoint_environment())
        self._remote_task = ray.remote(max_retries=MAX_ATTEMPTS, num_cpus=1)(_run_task)
        self._actor_class = ray.remote(num_cpus=1, enable_task_events=False)(RayWorkerActor)
        self._resources: dict[str, float] = {}
        self._resources_expire_at = self._request_expires_at = 0.0
        self._requested_cpu_count = 0
        self._warmup_thread: threading.Thread | None = None

    @override
    def get_cpu_count(self) -> int:
        if time.monotonic() > self._resources_expire_at:
            self._resources = ray.cluster_resources()
            self._resources_expire_at = time.monotonic() + _RESOURCE_REFRESH_SECONDS
        cpu_count = max(int(self._resources.get("CPU", 0)), 1)
        return min(cpu_count, self._max_workers or cpu_count)

    @override
    def has_other_nodes(self) -> bool:
        return bool(_list_other_cpu_nodes())

    @override
    def get_memory_bytes(self) -> int:
        names = ("memory", "object_store_memory")
        nodes = _list_cpu_nodes()
        return int(sum(node["Resources"].get(name, 0) for node in nodes for name in names))

    @override
    def map[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        with self.request_cpus(len(items)):
            yield from self._run_tasks(function, context, items)

    def _run_tasks[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        context_ref, next_index = ray.put(context), 0
        running_tasks: dict[CallHandle, int] = {}
        try:
            while running_tasks or next_index < len(items):
                max_running = self._max_workers or 2 * self.get_cpu_count()
                while next_index < len(items) and len(running_tasks) < max_running:
                    task = self._remote_task.remote(
                        self._setup, function, context_ref, items[next_index]
                    )
                    running_tasks[task] = next_index
                    next_index += 1
                for task in self.wait_for_calls(list(running_tasks), _RESOURCE_REFRESH_SECONDS):
                    index = running_tasks.pop(task)
                    yield index, _get_task_result(index, *ray.get(task))
        except _WORKER_LOSS_ERRORS:
            raise RetryLimitError from None
        finally:
            for task in running_tasks:
                ray.cancel(task, force=True)

    def start_worker_imports(self, module_name: str) -> None:
        """Make worker processes import `module_name`, without waiting for them."""
        for _ in range(min(self.get_cpu_count(), _MAX_PRESTARTED_WORKERS)):
            self._remote_task.remote(self._setup, _import_module, None, module_name)

    @override
    def prepare_map_batches(self, module_name: str) -> None:
        def start_ray_data() -> None:
            try:
                for index, outcome in _map_dataset(
                    self._setup, _import_module, None, [module_name], 1, 1
                ):
                    _get_task_result(index, *outcome)
            except Exception:  # a persistent error is raised again by `map_batches`
                logger.info("The Ray Data warm-up for %s failed.", module_name, exc_info=True)

        if self._warmup_thread is None:
            self._warmup_thread = threading.Thread(target=start_ray_data, daemon=True)
            self._warmup_thread.start()

    def join_warmup_thread(self, timeout_seconds: float | None = None) -> None:
        if self._warmup_thread:
            self._warmup_thread.join(timeout_seconds)

    @override
    def map_batches[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        self.join_warmup_thread()
        if not items:
            return
        min_task_count = min(_MIN_DATA_TASKS_PER_CPU * self.get_cpu_count(), len(items))
        task_count = max(min_task_count, ceil_div(len(items), _MAX_ITEMS_PER_DATA_TASK))
        try:
            with self.request_cpus(task_count):
                for index, outcome in _map_dataset(
                    self._setup, function, context, items, task_count, self._max_workers
                ):
                    yield index, _get_task_result(index, *outcome)
        except _WORKER_LOSS_ERRORS:
            raise RetryLimitError from None

    @override
    def set_node_check(self, check: Callable[[str], None]) -> None:
        self._setup = self._setup._replace(
            setup_id=storage.generate_unique_name(), node_check=check
        )
        tasks = [
            self._remote_task.options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
            ).remote(self._setup, os.getpid)
            for node in _list_other_cpu_nodes()
        ]
        for _, result in ray.get(tasks):
            _raise_if_error(result)

    @override
    @contextmanager
    def request_cpus(self, task_count: int) -> Iterator[None]:
        if not self.is_distributed or not task_count:
            yield
            return
        self._requested_cpu_count = min(task_count, self._max_workers or _MAX_REQUESTED_CPUS)
        self._request_expires_at = 0.0
        self._renew_cpu_request()
        try:
            yield
        finally:
            self._requested_cpu_count = 0
            if ray.is_initialized():  # an abandoned generator may be closed after the shutdown
                request_resources(num_cpus=0)

    def _renew_cpu_request(self) -> None:
        """A cluster has one request, which Ray Data and other jobs overwrite."""
        if self._requested_cpu_count and time.monotonic() > self._request_expires_at:
            request_resources(num_cpus=self._requested_cpu_count)
            self._request_expires_at = time.monotonic() + _CPU_REQUEST_RENEWAL_SECONDS

    @override
    def get_target_actor_count(self) -> int:
        return self.get_cpu_count()

    @override
    def start_actor(self) -> ActorHandle:
        return self._actor_class.remote(self._setup)

    @override
    def stop_actor(self, actor: ActorHandle) -> None:
        ray.kill(actor)

    @override
    def submit_call(
        self, actor: ActorHandle, function: Callable[..., Any], *args: Any
    ) -> CallHandle:
        return actor.call.remote(function, *args)

    @override
    def wait_for_calls(self, calls: list[CallHandle], timeout_seconds: float) -> list[CallHandle]:
        self._renew_cpu_request()
        finished_calls = ray.wait(calls, timeout=timeout_seconds, fetch_local=False)[0]
        if finished_calls and len(calls) > 16:  # collect the rest in one more request
            return ray.wait(calls, num_returns=len(calls), timeout=0, fetch_local=False)[0]
        return finished_calls

    @override
    def get_result(self, call: CallHandle) -> Any:
        try:
            return _raise_if_error(ray.get(call))
        except _ACTOR_LOSS_ERRORS:
            raise ActorLostError from None
