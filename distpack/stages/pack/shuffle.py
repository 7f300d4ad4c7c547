"""The global shuffle: routes each sequence through storage to the shard that contains its row.

A pass writes one file per task, with one block for each of at most `FAN_OUT` shard ranges. Passes
repeat until each range is one shard, so memory is bounded and the request count grows as
tasks × FAN_OUT × passes, not as tasks × shards. Every block is sorted by row index.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from distpack import storage
from distpack.formats.field_arrays import KEPT_FIELDS_COLUMN, concatenate_arrays, take_items
from distpack.formats.partitioned_file import read_partitions, write_partitions
from distpack.kernels.ragged import Ragged, arrow_to_numpy, lengths_to_offsets, numpy_to_arrow
from distpack.kernels.spans import copy_spans
from distpack.packing.strategies import PartitionOffsets
from distpack.runtime import commits
from distpack.runtime.progress import Progress
from distpack.runtime.runner import Runner
from distpack.stages.pack.kept_fields import read_group_fields
from distpack.stages.pack.layout import SplitLayout
from distpack.stages.pack.partitions import DocumentPartition, PackContext, PartitionReader
from distpack.stages.pack.references import build_references

FAN_OUT = 256
TASK_BYTES = 128 << 20

# Serialized names: `run.json` and the scratch files of a stopped job contain them.
STAGE_NAME = "scatter"
ROW_INDEX_COLUMN = "place"
_FIRST_PASS_KEY_PREFIX = "lot-"


class SequenceBatch(NamedTuple):
    """Sequences sorted by `ROW_INDEX_COLUMN`, with scalars in `fields` and lists in `tokens`."""

    fields: dict[str, np.ndarray]  # except `KEPT_FIELDS_COLUMN`, which is an Arrow array
    tokens: dict[str, Ragged]

    def to_arrow(self) -> pa.RecordBatch:
        arrays = [
            *(
                values if name == KEPT_FIELDS_COLUMN else numpy_to_arrow(values)
                for name, values in self.fields.items()
            ),
            *(column.to_arrow() for column in self.tokens.values()),
        ]
        return pa.record_batch(arrays, [*self.fields, *self.tokens])

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> SequenceBatch:
        fields, tokens = {}, {}
        for name, array in zip(batch.schema.names, batch.columns):
            if pa.types.is_large_list(array.type):
                tokens[name] = Ragged.from_arrow(array)
            else:
                fields[name] = array if name == KEPT_FIELDS_COLUMN else arrow_to_numpy(array)
        return cls(fields, tokens)


class ShuffleBlocks(NamedTuple):
    """The sequences of a shard range: one block from each of several files, in input order."""

    shard_range: range
    file_names: np.ndarray  # of strings
    byte_ranges: np.ndarray  # (start, end) for each file

    def read_batches(self, directory: str) -> list[SequenceBatch]:
        return [
            SequenceBatch.from_arrow(batch)
            for file_name, byte_range in zip(self.file_names, self.byte_ranges)
            for batch in read_partitions(directory, file_name, byte_range)
        ]


class ShuffleCommit(Struct):
    file_name: str = field(name="name")
    offsets: list[int]

    def get_file_sizes(self) -> dict[str, int | None]:
        return {self.file_name: self.offsets[-1]}


class RangePartitioner(NamedTuple):
    """Divides the rows of a split evenly into contiguous shards."""

    directory: str  # of the shuffle files
    row_count: int
    shard_count: int
    fan_out: int
    moves_references: bool = False  # instead of tokens, which limits the shuffle to one pass

    def divide_range(self, shard_range: range) -> list[range]:
        """Divide `shard_range` evenly into at most `fan_out` subranges."""
        size = len(shard_range)
        count = min(self.fan_out, size)
        return [shard_range[size * i // count : size * (i + 1) // count] for i in range(count)]

    def get_row_boundaries(self, shard_range: range) -> list[int]:
        """Return the first row of each subrange of `shard_range`, followed by the end row."""
        starts = [subrange.start for subrange in self.divide_range(shard_range)]
        return [self.row_count * index // self.shard_count for index in (*starts, shard_range.stop)]


def merge_batches(batches: list[SequenceBatch], start_row: int, end_row: int) -> SequenceBatch:
    """Return the sequences of rows `[start_row, end_row)`, preserving the order within a row."""
    selections = []
    for batch in batches:
        start, end = np.searchsorted(batch.fields[ROW_INDEX_COLUMN], [start_row, end_row]).tolist()
        selections.append((batch, start, end))
    fields = {
        name: concatenate_arrays(
            [batch.fields[name][start:end] for batch, start, end in selections]
        )
        for name in batches[0].fields
    }
    order = np.argsort(fields[ROW_INDEX_COLUMN], kind="stable")
    batch_offsets = [
        batch.tokens["input_ids"].offsets[start : end + 1] for batch, start, end in selections
    ]
    batch_lengths = [np.diff(offsets) for offsets in batch_offsets]
    merged_offsets = lengths_to_offsets(np.concatenate(batch_lengths)[order])
    destinations = np.empty(len(order), np.int64)
    destinations[order] = merged_offsets[:-1]
    tokens = {}
    for name, first_column in batches[0].tokens.items():
        values, start = np.empty(merged_offsets[-1], first_column.values.dtype), 0
        for batch, offsets, lengths in zip(batches, batch_offsets, batch_lengths):
            end = start + len(lengths)
            source_values = batch.tokens[name].values
            copy_spans(source_values, offsets[:-1], lengths, values, destinations[start:end])
            start = end
        tokens[name] = Ragged(values, merged_offsets)
    return SequenceBatch(
        {name: take_items(values, order) for name, values in fields.items()}, tokens
    )


def _shuffle_partition(
    context: tuple[PackContext, SplitLayout, RangePartitioner],
    task: tuple[DocumentPartition, PartitionOffsets],
) -> ShuffleCommit:
    pack_context, layout, partitioner = context
    partition, offsets = task
    reader = PartitionReader(pack_context, partition)
    sequences, row_indices = layout.assign_rows(pack_context.policy, reader, offsets)
    order = np.argsort(row_indices, kind="stable")
    row_boundaries = partitioner.get_row_boundaries(range(partitioner.shard_count))
    block_offsets = np.searchsorted(row_indices[order], row_boundaries)

    references = {}
    if partitioner.moves_references:
        references = build_references(reader, sequences)

    kept_fields = read_group_fields(pack_context, partition)

    def build_block(indices: np.ndarray) -> pa.RecordBatch:
        block = sequences.take(indices)
        fields = {
            ROW_INDEX_COLUMN: row_indices[indices],
            "seq_source": np.full(len(indices), partition.source_index, np.int32),
            "seq_file": reader.file_indices[block.document_index].astype(np.int32),
            "seq_record": reader.record_indices[block.document_index],
            "seq_offset": block.offset.astype(np.int32),
        }
        if kept_fields is not None:
            fields[KEPT_FIELDS_COLUMN] = take_items(kept_fields, block.document_index)
        fields |= {name: values[indices] for name, values in references.items()}
        column_names = () if references else pack_context.column_names
        tokens = {name: reader.read_tokens(name, block) for name in column_names}
        return SequenceBatch(fields, tokens).to_arrow()

    blocks = (build_block(order[start:end]) for start, end in pairwise(block_offsets))
    return ShuffleCommit(*write_partitions(partitioner.directory, blocks))


def _repartition_blocks(partitioner: RangePartitioner, blocks: ShuffleBlocks) -> ShuffleCommit:
    batches = blocks.read_batches(partitioner.directory)
    row_ranges = pairwise(partitioner.get_row_boundaries(blocks.shard_range))
    new_blocks = (merge_batches(batches, start, end).to_arrow() for start, end in row_ranges)
    return ShuffleCommit(*write_partitions(partitioner.directory, new_blocks))


class _PassOutput(NamedTuple):
    """The commits of a pass, with one row per task. Arrays are a fifth the size of lists."""

    file_names: np.ndarray
    offsets: np.ndarray

    def group_by_subrange(self, subranges: list[range], tasks: slice) -> list[ShuffleBlocks]:
        file_names = self.file_names[tasks]
        return [
            ShuffleBlocks(subrange, file_names, self.offsets[tasks, index : index + 2])
            for index, subrange in enumerate(subranges)
        ]


def _select_non_empty(blocks: ShuffleBlocks, files: slice) -> ShuffleBlocks:
    byte_ranges = blocks.byte_ranges[files]
    is_selected = byte_ranges[:, 1] > byte_ranges[:, 0]
    file_names = blocks.file_names[files][is_selected]
    return ShuffleBlocks(blocks.shard_range, file_names, byte_ranges[is_selected])


def _plan_repartition_tasks(blocks: ShuffleBlocks) -> dict[str, tuple[ShuffleBlocks, slice]]:
    """Divide the files into keyed tasks of about `TASK_BYTES`. One shard needs none."""
    shard_range = blocks.shard_range
    if len(shard_range) == 1:
        return {}
    sizes = blocks.byte_ranges[:, 1] - blocks.byte_ranges[:, 0]
    non_empty_indices = np.flatnonzero(sizes)
    task_indices = np.cumsum(sizes[non_empty_indices]) // TASK_BYTES
    tasks = {}
    for indices in np.split(non_empty_indices, np.flatnonzero(np.diff(task_indices)) + 1):
        file_names = blocks.file_names[indices].tolist()
        key = storage.compute_fingerprint(shard_range.start, shard_range.stop, file_names)
        tasks[key] = blocks, slice(int(indices[0]), int(indices[-1]) + 1)
    return tasks


@dataclass
class Shuffler:
    """Shuffles the sequences of one split."""

    partitioner: RangePartitioner
    runner: Runner
    progress: Progress

    def _run_pass(
        self,
        function: Callable[[Any, Any], ShuffleCommit],
        context: Any,
        keys: list[str],
        get_task: Callable[[str], Any],
        max_block_count: int,
    ) -> _PassOutput:
        directory = self.partitioner.directory
        output = _PassOutput(
            np.empty(len(keys), object), np.zeros((len(keys), max_block_count + 1), np.int64)
        )
        pending_indices = {key: index for index, key in enumerate(keys)}

        def run_pending_tasks() -> Iterator[tuple[str, ShuffleCommit]]:
            yield from commits.run_tasks(
                self.runner.map, function, context, list(pending_indices), get_task, directory
            )

        with self.progress.track_stage(STAGE_NAME, len(keys), "task") as advance:
            stored_commits = commits.iter_commits(directory, ShuffleCommit, keys)
            for key, commit in chain(stored_commits, run_pending_tasks()):
                index = pending_indices.pop(key)
                output.file_names[index] = commit.file_name
                output.offsets[index, : len(commit.offsets)] = commit.offsets
                advance(1)
        return output

    def _repartition(self, block_groups: list[ShuffleBlocks]) -> list[ShuffleBlocks]:
        partitioner, tasks_by_group = (
            self.partitioner,
            list(map(_plan_repartition_tasks, block_groups)),
        )
        tasks = {key: task for group in tasks_by_group for key, task in group.items()}
        max_shard_count = max(len(blocks.shard_range) for blocks in block_groups)
        output = self._run_pass(
            _repartition_blocks,
            partitioner,
            list(tasks),
            lambda key: _select_non_empty(*tasks[key]),
            min(max_shard_count, partitioner.fan_out),
        )
        next_groups, end = [], 0
        for blocks, group_tasks in zip(block_groups, tasks_by_group):
            start, end = end, end + len(group_tasks)
            if group_tasks:
                subranges = partitioner.divide_range(blocks.shard_range)
                next_groups += output.group_by_subrange(subranges, slice(start, end))
            else:
                next_groups.append(blocks)
        return next_groups

    def shuffle_sequences(
        self,
        context: PackContext,
        layout: SplitLayout,
        tasks: Iterator[tuple[DocumentPartition, PartitionOffsets]],
        task_count: int,
    ) -> list[ShuffleBlocks]:
        """Return the blocks of each shard. `tasks` is consumed as the runner submits them."""
        partitioner = self.partitioner
        keys = [f"{_FIRST_PASS_KEY_PREFIX}{index}" for index in range(task_count)]
        keyed_tasks = zip(keys, tasks)
        subranges = partitioner.divide_range(range(partitioner.shard_count))
        block_groups = self._run_pass(
            _shuffle_partition,
            (context, layout, partitioner),
            keys,
            lambda key: next(task for task_key, task in keyed_tasks if task_key == key),
            len(subranges),
        ).group_by_subrange(subranges, slice(None))
        while len(block_groups) < partitioner.shard_count:
            block_groups = self._repartition(block_groups)
        return block_groups
