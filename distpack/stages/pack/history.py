"""Finds how much of each input record the earlier phases used, for `--after`.

Records are identified by file and record index, so the result is independent of the seed, the row
length, the filters and the release with which those phases were packed.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from distpack.errors import DistpackError
from distpack.formats.manifest import FileInfo, InputSummary, ShardInfo
from distpack.formats.phases import Phase, RecordUsage
from distpack.formats.shard_reader import iter_shard_batches, read_verified_file
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.packing.continuation import GroupUsage
from distpack.packing.mixing import SourceSize
from distpack.runtime.runner import Runner
from distpack.stages.pack.partitions import (
    DocumentPartition,
    PackContext,
    PartitionReader,
)

type _SparseUsage = tuple[np.ndarray, RecordUsage]  # with the distinct records that it describes


class InputMatches(NamedTuple):
    """Relates the job's input to that of an earlier phase."""

    file_pairs: list[tuple[int, int]]  # a file's index in the job, and in the phase
    continued_sources: dict[int, int]  # likewise for a source
    resumable_source_indices: set[int]  # whose documents have the same token offsets in both


class EarlierPhase(NamedTuple):
    phase: Phase
    label: str  # for messages
    directory: str
    usage_files: FileInfo | list[ShardInfo]  # its stored usage, or else its train shards
    matches: InputMatches


class History(NamedTuple):
    phases: list[EarlierPhase]
    validation_hashes: np.ndarray

    def estimate_source_size(self, source_index: int, token_count: int) -> SourceSize:
        """Estimate a source's position from the manifests alone, for a dry run."""
        epochs = max(
            (
                earlier.phase.source_epochs[earlier.matches.continued_sources[source_index]]
                for earlier in self.phases
                if source_index in earlier.matches.continued_sources
            ),
            default=0,
        )
        remaining_count = round((1 - epochs % 1) * token_count)
        return SourceSize(token_count, round(epochs * token_count), remaining_count)


def _sum_by_record(
    record_indices: np.ndarray, offsets: np.ndarray, lengths: np.ndarray
) -> _SparseUsage:
    """Return the usage of the sequences that the parallel arrays describe."""
    distinct_indices, positions = np.unique(record_indices, return_inverse=True)
    weights = (offsets == 0, lengths, None)
    sums = (np.bincount(positions, values).astype(np.int64) for values in weights)
    return distinct_indices, RecordUsage(*(values.astype(np.uint32) for values in sums))


def _scan_shard(context: tuple[str, np.ndarray], shard: ShardInfo) -> _SparseUsage:
    (directory, file_offsets), parts = context, []
    for batch in iter_shard_batches(directory, shard):
        file_indices, record_indices, offsets, lengths = (
            Ragged.from_arrow(batch[name]).flat
            for name in ("seq_file", "seq_record", "seq_offset", "seq_lengths")
        )
        if "seq_padding" in batch.schema.names:
            lengths = lengths - Ragged.from_arrow(batch["seq_padding"]).flat
        parts.append(np.stack([file_offsets[file_indices] + record_indices, offsets, lengths]))
    return _sum_by_record(*np.concatenate(parts, axis=1))


def _scan_partition(
    context: tuple[PackContext, np.ndarray], partition: DocumentPartition
) -> _SparseUsage:
    reader, file_offsets = PartitionReader(context[0], partition), context[1]
    sequences, record_indices = reader.sequences, file_offsets[reader.file_indices]
    record_indices = (record_indices + reader.record_indices)[sequences.document_index]
    return _sum_by_record(record_indices, sequences.offset, sequences.length)


def _merge_usage(results: Iterable[tuple[int, _SparseUsage]], record_count: int) -> RecordUsage:
    usage = RecordUsage.allocate(record_count)
    for _, (record_indices, part) in results:
        usage.add_usage(record_indices, part)
    return usage


def _compute_file_offsets(record_counts: list[int]) -> np.ndarray:
    return lengths_to_offsets(np.array(record_counts, np.int64))


def compute_own_usage(
    context: PackContext,
    partitions: list[DocumentPartition],
    inputs: list[InputSummary],
    runner: Runner,
) -> bytes:
    file_offsets = _compute_file_offsets([file.records for file in inputs])
    results = runner.map(_scan_partition, (context, file_offsets), partitions)
    return _merge_usage(results, file_offsets[-1]).to_bytes()


def _read_usage(earlier: EarlierPhase, file_offsets: np.ndarray, runner: Runner) -> RecordUsage:
    if isinstance(earlier.usage_files, FileInfo):
        data = read_verified_file(earlier.directory, earlier.usage_files)
        return RecordUsage.from_bytes(data.to_pybytes())
    results = runner.map(_scan_shard, (earlier.directory, file_offsets), earlier.usage_files)
    return _merge_usage(results, file_offsets[-1])


def _locate_group(context: PackContext, group: DocumentPartition) -> list[tuple[int, int]]:
    """Return the file index and the record index of the first and of the last document."""
    reader = PartitionReader(context, group)
    return [(int(reader.file_indices[i]), int(reader.record_indices[i])) for i in (0, -1)]


def attach_usage(
    history: History,
    context: PackContext,
    groups: list[DocumentPartition],
    inputs: list[InputSummary],
    runner: Runner,
) -> tuple[list[DocumentPartition], dict[str, bytes]]:
    """Return `groups` with their usage, and the usage file of each phase by path."""
    file_offsets = _compute_file_offsets([file.records for file in inputs])
    bounds, files = dict(runner.map(_locate_group, context, groups)), {}
    record_ranges, usages = [], []
    for index in range(len(groups)):
        (first_file, first_record), (last_file, last_record) = bounds[index]
        start = file_offsets[first_file] + first_record
        record_ranges.append((start, file_offsets[last_file] + last_record + 1))
        usages.append(GroupUsage(file_offsets[first_file : last_file + 1] - start, []))
    for earlier in history.phases:
        old_files = earlier.phase.files
        old_offsets = _compute_file_offsets([file.record_count for file in old_files])
        old_usage = _read_usage(earlier, old_offsets, runner)
        files[earlier.phase.usage_path] = old_usage.to_bytes()
        usage = RecordUsage.allocate(file_offsets[-1])
        for index, old_index in earlier.matches.file_pairs:
            if inputs[index].records != old_files[old_index].record_count:
                raise DistpackError(
                    f"{inputs[index].name} has {inputs[index].records:,} records, but "
                    f"{earlier.label} read {old_files[old_index].record_count:,} from it. --after "
                    "needs the same records. Read it with the same input_format and task."
                )
            old_range = old_usage.get_range(*old_offsets[old_index : old_index + 2])
            usage.add_usage(slice(*file_offsets[index : index + 2]), old_range)
        for group, record_range, group_usage in zip(groups, record_ranges, usages):
            is_resumable = group.source_index in earlier.matches.resumable_source_indices
            policy = context.sources[group.source_index].policy
            if "concat" in (policy.strategy, earlier.phase.settings["strategy"]):
                # Its sequences do not each have the boundary tokens, as `compute_levels` assumes.
                is_resumable &= not policy.boundary_tokens.wraps_each_sequence
            group_usage.phases.append((usage.get_range(*record_range).to_bytes(), is_resumable))
    return [group._replace(usage=usage) for group, usage in zip(groups, usages)], files
