"""Writes Megatron `.bin` and `.idx` pairs: unsegmented documents in input order, by source."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from distpack import storage
from distpack.formats.manifest import FileInfo, Manifest, ShardInfo
from distpack.formats.megatron_index import add_content_fingerprint, write_megatron_index
from distpack.formats.stats import PackingStats
from distpack.runtime.cancellation import raise_if_cancelled
from distpack.stages.pack.partitions import (
    DocumentPartition,
    MeasuredPartitions,
    PackContext,
    PartitionReader,
)
from distpack.stages.pack.shards import ShardCommit, ShardDestination

FILE_TOKENS = 1 << 30
_FILE_DOCUMENTS = 1 << 24


class MegatronFileSpec(NamedTuple):
    prefix: str  # without the content fingerprint
    split: str
    source_index: int
    partitions: list[DocumentPartition]

    @property
    def paths(self) -> tuple[str, str]:
        return f"{self.prefix}.bin", f"{self.prefix}.idx"


def iter_file_specs(
    partitions: MeasuredPartitions, source_names: list[str], tokens_per_file: int
) -> Iterator[MegatronFileSpec]:
    """Group partitions into files. Skip empty partitions: Megatron fails on an empty file."""
    non_empty = [(partition, stats) for partition, stats in partitions if stats.token_count]
    by_source = groupby(non_empty, lambda pair: (pair[0].split, pair[0].source_index))
    for (split, source_index), source_partitions in by_source:
        files: list[list[DocumentPartition]] = []
        token_count = document_count = 0
        for partition, stats in source_partitions:
            if not files or token_count >= tokens_per_file or document_count >= _FILE_DOCUMENTS:
                files.append([])
                token_count = document_count = 0
            files[-1].append(partition)
            token_count += stats.token_count
            document_count += sum(ref.chunk.document_count for ref in partition.chunk_refs)
        for file_index, file_partitions in enumerate(files):
            # Megatron splits blend.txt at whitespace. No source name contains "+".
            source_name = source_names[source_index].replace(" ", "+")
            prefix = f"data/{split}-{source_name}-{file_index:05}"
            yield MegatronFileSpec(prefix, split, source_index, file_partitions)


def write_megatron_files(
    context: tuple[ShardDestination, PackContext], spec: MegatronFileSpec
) -> ShardCommit:
    (destination, pack_context), partition_lengths = context, []
    fence = destination.fence
    with fence.reserve_staged_file() as staged_data, fence.reserve_staged_file() as staged_index:
        with storage.open_output(staged_data, checksummed=True) as data_file:
            for partition in spec.partitions:
                raise_if_cancelled()
                reader = PartitionReader(pack_context, partition)
                token_ids = reader.read_tokens("input_ids", reader.sequences)
                data_file.write(token_ids.flat.view(np.uint8).data)
                partition_lengths.append(token_ids.lengths.astype(np.int32))
        lengths = np.concatenate(partition_lengths)
        with storage.open_output(staged_index, checksummed=True) as index_file:
            write_megatron_index(index_file, lengths, token_ids.values.dtype)
        prefix = add_content_fingerprint(spec.prefix, [data_file.checksum, index_file.checksum])
        data_path, index_path = f"{prefix}.bin", f"{prefix}.idx"
        fence.publish_file(staged_data, destination.get_location(data_path))
        fence.publish_file(staged_index, destination.get_location(index_path))
    document_count, token_count = len(lengths), int(lengths.sum())
    shard = ShardInfo(
        path=data_path,
        size=data_file.size,
        checksum=data_file.checksum,
        split=spec.split,
        rows=document_count,
        sequences=document_count,
        tokens=token_count,
        index=FileInfo(index_path, index_file.size, index_file.checksum),
        source=spec.source_index,
    )
    stats = PackingStats(document_count, document_count, document_count, token_count)
    return ShardCommit(
        shard, stats, document_count, {spec.source_index: token_count}, job_key=destination.job_key
    )


def compute_blend(manifest: Manifest, split: str) -> list[tuple[float, str]]:
    """Return the normalized weight and the path prefix of each file of `split`.

    A source's requested fraction is divided among its files by token count.
    """
    shards = [shard for shard in manifest.shards if shard.split == split]
    source_token_counts: Counter[int | None] = Counter()
    for shard in shards:
        source_token_counts[shard.source] += shard.tokens

    def compute_weight(shard: ShardInfo) -> float:
        requested_fraction = manifest.sources[shard.source or 0].requested_share
        return requested_fraction * shard.tokens / source_token_counts[shard.source]

    weights = list(map(compute_weight, shards))
    total_weight = sum(weights) or 1
    return [
        (weight / total_weight, shard.path.removesuffix(".bin"))
        for weight, shard in zip(weights, shards)
    ]
