"""Resumable steps that exchange the rows of uint64 matrices through storage.

A row's partition is given by the high bits of its first column. A file has at most `2 **
FAN_OUT_BITS` partitions, so a shuffle with more takes several passes, each for some of the bits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from distpack import storage
from distpack.formats.partitioned_file import read_partitions, write_partitions
from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import arrow_to_numpy, numpy_to_arrow
from distpack.runtime import commits
from distpack.runtime.progress import ProgressCallback
from distpack.runtime.runner import Runner

FAN_OUT_BITS = 8
PARTITION_BYTES = 64 << 20


class Partitioning(NamedTuple):
    """A row belongs to the partition `key >> shift`, which is less than `2 ** bit_count`."""

    shift: int
    bit_count: int
    column_count: int

    @classmethod
    def by_hash(cls, row_count: int, column_count: int) -> Partitioning:
        partition_count = max(ceil_div(8 * row_count * column_count, PARTITION_BYTES), 2)
        bit_count = (partition_count - 1).bit_length()
        return cls(64 - bit_count, bit_count, column_count)


class _ShuffleFile(Struct, array_like=True):
    name: str
    offset_bytes: bytes  # int64, which takes a fifth of the driver's memory that a list would

    @property
    def offsets(self) -> np.ndarray:
        return np.frombuffer(self.offset_bytes, "<i8")


class _StepCommit(Struct):
    prefix: int  # the partition bits that earlier passes have sorted by
    files: list[_ShuffleFile] = []
    row_count: int = 0
    has_changed: bool = False

    def get_file_sizes(self) -> dict[str, int | None]:
        return {file.name: int(file.offsets[-1]) for file in self.files}


class Partition(NamedTuple):
    directory: str
    column_count: int
    file_ranges: list[tuple[str, int, int]]

    def read_rows(self) -> np.ndarray:
        arrays = [
            arrow_to_numpy(batch.column(0))
            for name, *offsets in self.file_ranges
            for batch in read_partitions(self.directory, name, offsets)
        ]
        return np.concatenate([np.empty(0, np.uint64), *arrays]).reshape(-1, self.column_count)


class ShuffledRows:
    """The output of one pass. `has_changed` is set if any task of a step returned True."""

    def __init__(
        self, directory: str, routing: Partitioning, task_commits: list[_StepCommit]
    ) -> None:
        self._directory, self._routing = directory, routing
        self.row_count = sum(commit.row_count for commit in task_commits)
        self.has_changed = any(commit.has_changed for commit in task_commits)
        self._files_by_prefix = defaultdict[int, list[_ShuffleFile]](list)
        for commit in task_commits:
            self._files_by_prefix[commit.prefix] += commit.files

    def list_indices(self) -> list[int]:
        """Return the indices of the partitions that have rows, in ascending order."""
        return [
            prefix << self._routing.bit_count | index
            for prefix, files in sorted(self._files_by_prefix.items())
            if files
            for index in np.flatnonzero(np.diff(sum(file.offsets for file in files))).tolist()
        ]

    def get_partition(self, partition_index: int) -> Partition:
        prefix, index = divmod(partition_index, 1 << self._routing.bit_count)
        file_ranges: list[Any] = [
            (file.name, *file.offsets[index : index + 2].tolist())
            for file in self._files_by_prefix.get(prefix, ())
        ]
        non_empty_ranges = [(name, start, end) for name, start, end in file_ranges if end > start]
        return Partition(self._directory, self._routing.column_count, non_empty_ranges)

    def iter_bounded_parts(self, partition_index: int) -> Iterator[tuple[int, int]]:
        """Divide the file ranges of a partition into slices of about `PARTITION_BYTES`."""
        file_ranges = self.get_partition(partition_index).file_ranges
        first_index = byte_count = 0
        for count, (_, start, end) in enumerate(file_ranges, 1):
            byte_count += end - start
            if byte_count >= PARTITION_BYTES or count == len(file_ranges):
                yield first_index, count
                first_index, byte_count = count, 0


@kernel
def _sort_by_partition(
    rows: np.ndarray, shift: int, ends: np.ndarray, sorted_rows: np.ndarray
) -> None:
    mask = ix(len(ends) - 1)
    for i in range(len(rows)):
        ends[rows[i, 0] >> ix(shift) & mask] += 1
    offset = 0
    for index in range(len(ends)):
        ends[index], offset = offset, offset + ends[index]
    for i in range(len(rows)):
        partition_index = rows[i, 0] >> ix(shift) & mask
        for column in range(rows.shape[1]):
            sorted_rows[ix(ends[partition_index]), column] = rows[i, column]
        ends[partition_index] += 1


class RowWriter:
    """Buffers the rows that a task emits, and writes them to partitioned files."""

    def __init__(self, directory: str, routing: Partitioning, commit: _StepCommit) -> None:
        self._directory, self._routing, self._commit = directory, routing, commit
        self._arrays: list[np.ndarray] = []

    def add_rows(self, rows: np.ndarray) -> None:
        if len(rows):
            self._arrays.append(rows)
        if sum(array.nbytes for array in self._arrays) >= PARTITION_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._arrays:
            return
        rows, self._arrays = np.ascontiguousarray(np.concatenate(self._arrays)), []
        ends, sorted_rows = np.zeros(1 << self._routing.bit_count, np.int64), np.empty_like(rows)
        _sort_by_partition(rows, self._routing.shift, ends, sorted_rows)
        name, offsets = write_partitions(
            self._directory,
            (
                pa.record_batch([numpy_to_arrow(part.reshape(-1))], ["values"])
                for part in np.split(sorted_rows, ends[:-1])
            ),
        )
        self._commit.files.append(_ShuffleFile(name, np.array(offsets, "<i8").tobytes()))
        self._commit.row_count += len(rows)


type StepFunction = Callable[[Any, RowWriter], bool | None]


def _run_step_task(
    context: tuple[StepFunction, str, Partitioning], item: tuple[int, Any]
) -> _StepCommit:
    (function, directory, routing), (prefix, task_input) = context, item
    commit = _StepCommit(prefix)
    writer = RowWriter(directory, routing, commit)
    commit.has_changed = bool(function(task_input, writer))
    writer.flush()
    return commit


def _copy_rows(partition: Partition, writer: RowWriter) -> None:
    writer.add_rows(partition.read_rows())


class StepRunner(NamedTuple):
    """Runs steps, each of which commits its tasks in a subdirectory of `directory`."""

    directory: str
    runner: Runner
    on_progress: ProgressCallback

    def _run_pass(
        self,
        name: str,
        function: StepFunction,
        task_count: int,
        get_item: Callable[[int], tuple[int, Any]],
        routing: Partitioning,
    ) -> ShuffledRows:
        directory = storage.join_location(self.directory, name)
        task_commits = run_indexed_tasks(
            self.runner,
            _run_step_task,
            (function, directory, routing),
            range(task_count),
            get_item,
            directory,
            _StepCommit,
            lambda _: self.on_progress(0),  # it also checks the job's lease
        )
        return ShuffledRows(directory, routing, task_commits)

    def _refine_partitions(
        self, name: str, rows: ShuffledRows, routing: Partitioning
    ) -> ShuffledRows:
        parts = [
            (index, *part)
            for index in rows.list_indices()
            for part in rows.iter_bounded_parts(index)
        ]

        def get_item(task_index: int) -> tuple[int, Partition]:
            index, start, end = parts[task_index]
            partition = rows.get_partition(index)
            return index, partition._replace(file_ranges=partition.file_ranges[start:end])

        refined_rows = self._run_pass(name, _copy_rows, len(parts), get_item, routing)
        refined_rows.has_changed = rows.has_changed
        return refined_rows

    def run_step(
        self,
        name: str,
        function: StepFunction,
        indices: Sequence[int],
        get_input: Callable[[int], Any],
        partitioning: Partitioning,
    ) -> ShuffledRows:
        """Call `function(get_input(index), writer)` for each index, and partition what it emits."""
        rows, remaining_bits = None, partitioning.bit_count
        while rows is None or remaining_bits:
            bit_count = min(remaining_bits, FAN_OUT_BITS)
            remaining_bits -= bit_count
            routing = partitioning._replace(
                shift=partitioning.shift + remaining_bits, bit_count=bit_count
            )
            if rows is None:
                rows = self._run_pass(
                    name, function, len(indices), lambda i: (0, get_input(indices[i])), routing
                )
            else:
                rows = self._refine_partitions(f"{name}-{remaining_bits}", rows, routing)
        return rows


def run_indexed_tasks[Commit: commits.TaskCommit](
    runner: Runner,
    function: Callable[..., Commit],
    context: Any,
    indices: Sequence[int],
    get_item: Callable[[int], Any],
    directory: str,
    commit_type: type[Commit],
    on_progress: ProgressCallback,
) -> list[Commit]:
    """Return the commit of `function(context, get_item(index))` for each index, reusing any."""
    items = {str(index): index for index in indices}
    commits_by_key = commits.load_commits(directory, commit_type, list(items))
    return commits.run_uncommitted_tasks(
        runner.map, function, context, items, directory, commits_by_key, on_progress, get_item
    )
