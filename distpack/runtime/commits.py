"""Resumable tasks. A task is complete once its commit, written last, lists complete files."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from distpack import storage
from distpack.runtime.progress import ProgressCallback

logger = logging.getLogger(__name__)

_REMOTE_READ_THREADS = 32

# `Runner.map` or `Runner.map_batches`.
type MapFunction = Callable[[Callable[..., Any], Any, Sequence[Any]], Iterator[tuple[int, Any]]]


class TaskCommit(Protocol):
    def get_file_sizes(self) -> dict[str, int | None]:
        """Return the size, or None if it is not recorded, of each file that the task wrote."""


def _get_commit_location(directory: str, key: str) -> str:
    return storage.join_location(directory, f"{key}.json")


def iter_commits[Commit: TaskCommit](
    directory: str,
    commit_type: type[Commit],
    keys: Iterable[str] | None = None,
    data_directory: str | None = None,
) -> Iterator[tuple[str, Commit]]:
    """Yield the key and the commit of each task in `directory` whose files are complete.

    `keys` limits which commits are read. Their files are in `data_directory`, or else beside them.
    """
    file_sizes = storage.list_file_sizes(directory)
    stored_keys = {name.removesuffix(".json") for name in file_sizes if name.endswith(".json")}
    selected_keys = sorted(stored_keys if keys is None else stored_keys.intersection(keys))
    if data_directory and selected_keys:
        file_sizes = storage.list_file_sizes(data_directory)

    def read_valid_commit(key: str) -> Commit | None:
        commit = storage.read_json_or_none(_get_commit_location(directory, key), commit_type)
        if commit is not None and all(
            name in file_sizes and size in (None, file_sizes[name])
            for name, size in commit.get_file_sizes().items()
        ):
            return commit
        logger.info("Commit %s or one of its files is incomplete. Its task will run again.", key)
        return None

    with ThreadPoolExecutor(1 if storage.is_local(directory) else _REMOTE_READ_THREADS) as pool:
        commits = pool.map(read_valid_commit, selected_keys, buffersize=8 * _REMOTE_READ_THREADS)
        yield from ((key, commit) for key, commit in zip(selected_keys, commits) if commit)


def load_commits[Commit: TaskCommit](
    directory: str,
    commit_type: type[Commit],
    keys: Iterable[str] | None = None,
    data_directory: str | None = None,
) -> dict[str, Commit]:
    """Return the commits of `iter_commits` by key."""
    return dict(iter_commits(directory, commit_type, keys, data_directory))


def write_commit(directory: str, key: str, commit: Any) -> None:
    storage.write_checksummed_json(_get_commit_location(directory, key), commit)


@storage.retry_transient_errors
def _run_and_commit[Commit: TaskCommit](
    task_context: tuple[Callable[..., Commit], Any, str], keyed_item: tuple[str, Any]
) -> Commit:
    (function, context, directory), (key, item) = task_context, keyed_item
    commit = function(context, item)
    write_commit(directory, key, commit)
    return commit


class _KeyedItems(Sequence[Any]):
    """Builds each item when the runner submits it, so that they are never all in memory."""

    def __init__(self, keys: list[str], get_item: Callable[[str], Any]) -> None:
        self._keys, self._get_item = keys, get_item

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        return self._keys[index], self._get_item(self._keys[index])


def run_tasks[Commit: TaskCommit](
    map_function: MapFunction,
    function: Callable[..., Commit],
    context: Any,
    keys: list[str],
    get_item: Callable[[str], Any],
    directory: str,
) -> Iterator[tuple[str, Commit]]:
    """Run and commit `function(context, get_item(key))` for each key. Yield keys with commits."""
    task_context, items = (function, context, directory), _KeyedItems(keys, get_item)
    for index, commit in map_function(_run_and_commit, task_context, items):
        yield keys[index], commit


def run_uncommitted_tasks[Commit: TaskCommit](
    map_function: MapFunction,
    function: Callable[..., Commit],
    context: Any,
    items: dict[str, Any],
    directory: str,
    commits: dict[str, Commit],
    on_progress: ProgressCallback,
    get_item: Callable[[Any], Any] = lambda item: item,
) -> list[Commit]:
    """Return the commit of `function(context, item)` for each of `items`, in order.

    Only items whose key is not in `commits` are run. Their commits are added to `commits`.
    `get_item` converts an item when its task is submitted, so that large ones are built lazily.
    """
    keys = [key for key in items if key not in commits]
    if reused_count := len(items) - len(keys):
        location = storage.redact_uri(directory)
        logger.info("Reusing %d of %d tasks from %s.", reused_count, len(items), location)
    on_progress(reused_count)
    for key, commit in run_tasks(
        map_function, function, context, keys, lambda key: get_item(items[key]), directory
    ):
        commits[key] = commit
        on_progress(1)
    return [commits[key] for key in items]
