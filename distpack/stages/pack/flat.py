"""Writes the files of `--format bin`: whole documents, mixed and shuffled, in one flat array.

They use the shuffle of the row formats, with a "row" for each document. An `.idx` file in
Megatron's format keeps the documents' lengths.
"""

from itertools import pairwise

import numpy as np

from distpack.formats.flat_tokens import HEADER_BYTES, build_flat_header
from distpack.formats.manifest import FileInfo, ShardInfo
from distpack.formats.megatron_index import write_megatron_index
from distpack.formats.stats import PackingStats
from distpack.kernels.arithmetic import ceil_div
from distpack.stages.pack.partitions import MeasuredPartitions
from distpack.stages.pack.shards import (
    BATCH_TOKENS,
    ShardCommit,
    ShardDestination,
    ShardWriteSpec,
    count_documents,
    count_source_tokens,
)
from distpack.stages.pack.shuffle import ShuffleBlocks, merge_batches


def measure_flat_split(partitions: MeasuredPartitions, is_shuffled: bool) -> tuple[int, int, int]:
    """Return the token count, a bound on the sequence count, and the maximum file count."""
    token_count = sum(stats.token_count for _, stats in partitions)
    if is_shuffled:
        sequence_count = sum(stats.row_count for _, stats in partitions)
        return token_count, sequence_count, sequence_count
    # A file has the documents that start in its range of tokens. A short range could have none.
    longest = max(stats.longest_document.token_count for _, stats in partitions)
    sequence_count = sum(
        ref.chunk.document_count for partition, _ in partitions for ref in partition.chunk_refs
    )
    return token_count, min(sequence_count, token_count), max(token_count // longest, 1)


def write_flat_shard(
    destination: ShardDestination, task: tuple[ShardWriteSpec, ShuffleBlocks]
) -> ShardCommit:
    spec, blocks = task
    batches, fence = spec.read_sequences(blocks), destination.fence
    source_token_counts = count_source_tokens(batches)
    token_count, id_dtype = (
        sum(source_token_counts.values()),
        batches[0].tokens["input_ids"][0].dtype,
    )
    start_row, end_row = spec.partitioner.get_row_boundaries(blocks.shard_range)
    part_count, part_lengths = ceil_div(token_count, BATCH_TOKENS), []
    boundaries = [
        start_row + (end_row - start_row) * i // part_count for i in range(part_count + 1)
    ]
    path, index_path = spec.get_paths(blocks.shard_range.start)
    with fence.open_output(destination.get_location(path)) as output:
        output.write(build_flat_header(token_count, id_dtype))
        for start, end in pairwise(boundaries):
            token_ids = merge_batches(batches, start, end).tokens["input_ids"]
            output.write(token_ids.flat.view(np.uint8).data)
            part_lengths.append(token_ids.lengths)
    lengths = np.concatenate(part_lengths)
    with fence.open_output(destination.get_location(index_path)) as index_file:
        write_megatron_index(index_file, lengths, id_dtype, HEADER_BYTES)
    count, index = len(lengths), FileInfo(index_path, index_file.size, index_file.checksum)
    return ShardCommit(
        ShardInfo(path, output.size, output.checksum, spec.split, count, count, token_count, index),
        PackingStats(count, count, count, token_count),
        count_documents(batches),
        source_token_counts,
        job_key=destination.job_key,
    )
