"""Builds the rows of one shard and writes them as Arrow or Parquet."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from distpack import storage
from distpack.formats.field_arrays import KEPT_FIELDS_COLUMN
from distpack.formats.manifest import HISTOGRAM_BIN_COUNT, ShardInfo
from distpack.formats.padding_mask import MASK_COLUMN, build_mask_column
from distpack.formats.row_index import MIN_INDEXED_SHARD_BYTES, RowIndexWriter
from distpack.formats.stats import PackingStats
from distpack.kernels.ragged import Ragged
from distpack.output.fence import WriteFence
from distpack.stages.pack.kept_fields import build_field_columns
from distpack.stages.pack.padding import pad_sequences
from distpack.stages.pack.references import ReferenceResolver
from distpack.stages.pack.row_counts import count_rows
from distpack.stages.pack.shuffle import (
    ROW_INDEX_COLUMN,
    RangePartitioner,
    SequenceBatch,
    ShuffleBlocks,
    merge_batches,
)

BATCH_TOKENS = 1 << 20
_INDEX_SUFFIXES = {"arrow": "rows", "bin": "idx"}


class ShardCommit(Struct, omit_defaults=True):
    """The histograms have `HISTOGRAM_BIN_COUNT` equal-width bins from 0 to `seq_len`."""

    shard: ShardInfo
    stats: PackingStats
    document_count: int = field(name="documents")
    source_token_counts: dict[int, int] = field(name="source_tokens")
    length_histogram: list[int] = field(default_factory=list, name="lengths")  # of sequences
    fill_histogram: list[int] = field(default_factory=list, name="fills")  # of row lengths
    job_key: str = ""  # empty in release 0.1.0

    def get_file_sizes(self) -> dict[str, int | None]:
        """Return the files in `data/`. `is_shard_reusable` checks the others."""
        files = (file for file in self.shard.list_files() if file.path.startswith("data/"))
        return {file.path.removeprefix("data/"): file.size for file in files}


class ShardDestination(NamedTuple):
    directory: str
    fence: WriteFence
    job_key: str

    def get_location(self, path: str) -> str:
        return storage.join_location(self.directory, path)


def is_shard_reusable(destination: ShardDestination, commit: ShardCommit) -> bool:
    """Return whether this job wrote the shard of `commit`, and its files are still intact."""
    if not commit.job_key:  # the journal vouches for it, but Megatron file names have changed
        is_own_shard = commit.shard.index is None
    else:
        is_own_shard = commit.job_key == destination.job_key
    checksums = {
        destination.get_location(file.path): file.checksum for file in commit.shard.list_files()
    }
    return is_own_shard and all(
        storage.get_file_type(location) and storage.compute_checksum(location) == checksum
        for location, checksum in checksums.items()
    )


class ShardWriteSpec(NamedTuple):
    file_format: str
    split: str
    seq_len: int
    partitioner: RangePartitioner
    resolver: ReferenceResolver | None = None
    sequence_multiple: int = 1
    pad_id: int = 0
    replay_source_indices: tuple[int, ...] = ()

    def get_shard_path(self, shard_index: int) -> str:
        return f"data/{self.split}-{shard_index:05}.{self.file_format}"

    def get_paths(self, shard_index: int) -> list[str]:
        """Return the path of the shard, followed by that of its index if the format has one."""
        paths = [self.get_shard_path(shard_index)]
        if suffix := _INDEX_SUFFIXES.get(self.file_format):
            paths.append(f"index/{self.split}-{shard_index:05}.{suffix}")
        return paths

    def read_sequences(self, blocks: ShuffleBlocks) -> list[SequenceBatch]:
        batches = blocks.read_batches(self.partitioner.directory)
        if self.resolver:
            for fields, tokens in batches:
                tokens.update(self.resolver.read_tokens(fields))
        return batches


def _build_rows(
    spec: ShardWriteSpec, batches: list[SequenceBatch], start_row: int, end_row: int
) -> pa.RecordBatch:
    sequences = merge_batches(batches, start_row, end_row)
    if spec.sequence_multiple > 1:
        sequences = pad_sequences(sequences, spec.sequence_multiple, spec.pad_id)
    fields = dict(sequences.fields)
    kept_fields = fields.pop(KEPT_FIELDS_COLUMN, None)
    row_offsets = np.searchsorted(fields.pop(ROW_INDEX_COLUMN), np.arange(start_row, end_row + 1))
    columns = {
        name: Ragged(tokens.values, tokens.offsets[row_offsets])
        for name, tokens in sequences.tokens.items()
    }
    fields = {"seq_lengths": sequences.tokens["input_ids"].lengths.astype(np.int32), **fields}
    columns |= {name: Ragged(values, row_offsets) for name, values in fields.items()}
    arrays = {name: column.to_arrow(large=False) for name, column in columns.items()}
    if kept_fields is not None:
        arrays |= build_field_columns(kept_fields, row_offsets)
    batch = pa.record_batch(list(arrays.values()), list(arrays))
    if spec.sequence_multiple > 1 and "labels" not in columns:
        return batch.append_column(MASK_COLUMN, build_mask_column(batch))
    return batch


def _open_writer(file_format: str, output: storage.OutputStream, schema: pa.Schema) -> Any:
    if file_format == "arrow":
        return pa.ipc.new_stream(output, schema)
    from pyarrow import parquet

    return parquet.ParquetWriter(output, schema, compression="snappy", write_statistics=False)


def _compute_histogram(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    bin_indices = (lengths * HISTOGRAM_BIN_COUNT - 1) // seq_len
    return np.bincount(bin_indices, minlength=HISTOGRAM_BIN_COUNT)


def count_documents(batches: list[SequenceBatch]) -> int:
    return sum(int((batch.fields["seq_offset"] == 0).sum()) for batch in batches)


def count_source_tokens(batches: list[SequenceBatch]) -> dict[int, int]:
    token_counts: dict[int, int] = {}
    for batch in batches:
        sums = np.bincount(batch.fields["seq_source"], batch.tokens["input_ids"].lengths)
        for source_index in np.flatnonzero(sums).tolist():
            token_counts[source_index] = token_counts.get(source_index, 0) + int(sums[source_index])
    return token_counts


def write_shard(
    destination: ShardDestination, task: tuple[ShardWriteSpec, ShuffleBlocks]
) -> ShardCommit:
    spec, blocks = task
    sequence_batches, seq_len = spec.read_sequences(blocks), spec.seq_len
    start_row, end_row = spec.partitioner.get_row_boundaries(blocks.shard_range)
    length_histogram, fill_histogram = np.zeros((2, HISTOGRAM_BIN_COUNT), np.int64)

    def iter_row_batches() -> Iterator[pa.RecordBatch]:
        nonlocal length_histogram, fill_histogram
        batch_size = max(BATCH_TOKENS // seq_len, 1)
        for start in range(start_row, end_row, batch_size):
            batch = _build_rows(spec, sequence_batches, start, min(start + batch_size, end_row))
            row_lengths = Ragged.from_arrow(batch["input_ids"]).lengths
            if not 0 < row_lengths.min() <= row_lengths.max() <= seq_len:
                raise RuntimeError(
                    f"row lengths must be in [1, {seq_len}], but the plan produced lengths from "
                    f"{row_lengths.min()} to {row_lengths.max()}"
                )
            sequence_lengths = Ragged.from_arrow(batch["seq_lengths"]).values.astype(np.int64)
            length_histogram += _compute_histogram(sequence_lengths, seq_len)
            fill_histogram += _compute_histogram(row_lengths, seq_len)
            yield batch

    path, *index_paths = spec.get_paths(blocks.shard_range.start)
    row_batches = iter_row_batches()
    first_batch = next(row_batches)
    index_writer, row_index = RowIndexWriter(first_batch.schema), None
    with (
        destination.fence.open_output(destination.get_location(path)) as output,
        _open_writer(spec.file_format, output, first_batch.schema) as writer,
    ):
        for batch in chain([first_batch], row_batches):
            writer.write_batch(batch)
            if index_paths:
                counts = count_rows(batch, spec.replay_source_indices)
                index_writer.add_batch(batch, output.size, counts)
    if index_paths and output.size >= MIN_INDEXED_SHARD_BYTES:
        with destination.fence.open_output(destination.get_location(index_paths[0])) as index_file:
            row_index = index_writer.write_index(index_file, index_paths[0])
    source_token_counts = count_source_tokens(sequence_batches)
    row_count, sequence_count = end_row - start_row, int(length_histogram.sum())
    token_count = sum(source_token_counts.values())
    shard_counts = row_count, sequence_count, token_count
    return ShardCommit(
        ShardInfo(
            path, output.size, output.checksum, spec.split, *shard_counts, row_index=row_index
        ),
        PackingStats(sequence_count, sequence_count, row_count, token_count, seq_len),
        count_documents(sequence_batches),
        source_token_counts,
        length_histogram.tolist(),
        fill_histogram.tolist(),
        destination.job_key,
    )
