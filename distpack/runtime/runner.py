"""The operations that a stage needs from an execution engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from distpack.errors import DistpackError

MAX_ATTEMPTS = 10

# For distpack's own processes. At the default, garbage collection takes a fifth of import time.
GC_THRESHOLD = 200_000

# Opaque values that only the runner that returned them can interpret.
type ActorHandle = Any
type CallHandle = Any


class ActorLostError(Exception):
    """The actor that was running a call has died, and its workers are lost."""


class RetryLimitError(DistpackError):
    """One task or actor call lost its process `MAX_ATTEMPTS` times."""

    def __init__(self) -> None:
        super().__init__(
            f"A worker process died {MAX_ATTEMPTS} times at the same step, most likely because it "
            "ran out of memory. Finished work is kept: lower --workers (or --max-words, when "
            "training) and run the same command."
        )


class WorkerActor:
    """The state of one actor: its worker objects, by rank.

    One actor class serves every stage, so that the actors that counted words go on to train, and
    one actor can hold several ranks when the cluster has no room for a replacement.
    """

    def __init__(self) -> None:
        self.workers: dict[int, Any] = {}


class Runner(ABC):
    """Runs tasks and actors. Functions receive copies of their arguments on every runner."""

    name: ClassVar[str]
    is_distributed = False  # whether tasks can run on other machines, now or later

    @abstractmethod
    def get_cpu_count(self) -> int:
        """Return the number of tasks that can run concurrently at this moment."""

    def has_other_nodes(self) -> bool:
        """Return whether tasks can run on another machine than the driver's at this moment."""
        return False

    @abstractmethod
    def get_memory_bytes(self) -> int:
        """Return the total memory of the nodes that have CPUs."""

    @abstractmethod
    def map[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(index, function(context, items[index]))` in any order, retrying lost tasks.

        Each item is accessed once, in ascending order, shortly before its task starts.
        """

    @abstractmethod
    def map_batches[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result]]:
        """Like `map`, but through Ray Data where the runner has it."""

    @abstractmethod
    def prepare_map_batches(self, module_name: str) -> None:
        """Start `map_batches` in the background, for a function in the module `module_name`."""

    @abstractmethod
    def set_node_check(self, check: Callable[[str], None]) -> None:
        """Call `check(node_name)` on the other nodes now, and in each process before it works."""

    @abstractmethod
    def request_cpus(self, task_count: int) -> AbstractContextManager[None]:
        """Ask an autoscaler for the CPUs that `task_count` tasks can use, within the context."""

    @abstractmethod
    def get_target_actor_count(self) -> int:
        """Return the number of actors to start for a stage that can use every CPU."""

    @abstractmethod
    def start_actor(self) -> ActorHandle:
        """Request an actor that holds a new `WorkerActor`, without waiting for it."""

    @abstractmethod
    def stop_actor(self, actor: ActorHandle) -> None:
        """Stop `actor` and free its state."""

    @abstractmethod
    def submit_call(
        self, actor: ActorHandle, function: Callable[..., Any], *args: Any
    ) -> CallHandle:
        """Queue `function(worker_actor, *args)` on `actor`, which runs one call at a time."""

    @abstractmethod
    def wait_for_calls(self, calls: list[CallHandle], timeout_seconds: float) -> list[CallHandle]:
        """Return the finished `calls`, waiting up to `timeout_seconds` for the first."""

    @abstractmethod
    def get_result(self, call: CallHandle) -> Any:
        """Wait for the result of `call`. Raise `ActorLostError` if its actor has died."""
