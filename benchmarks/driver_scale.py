"""Measures the driver of a huge `pack` job. Its tasks return synthetic results, and read nothing.

The driver's code is unchanged. The inputs are hard links to sparse files, so they are really listed
and checked. Each task's item and result is pickled, as on Ray. With `--ray-shards`, it instead
measures the driver's CPU time for each shard that it schedules through Ray Data.
"""

import argparse
import os
import pickle
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import distpack
from benchmarks.servers import Cluster, use_loopback_environment
from distpack import storage
from distpack.corpus.reader import ReadStats
from distpack.driver import job
from distpack.formats import chunks
from distpack.formats.manifest import HISTOGRAM_BIN_COUNT, ShardInfo
from distpack.formats.stats import Ledger, PackingStats
from distpack.kernels.arithmetic import ceil_div
from distpack.packing.best_fit import LengthHistogram
from distpack.reporting import pages
from distpack.runtime.connection import connect_to_ray
from distpack.runtime.local_runner import LocalRunner
from distpack.stages import encode
from distpack.stages.pack import shards, shuffle, stage
from distpack.stages.pack.histograms import CompressedHistogram
from distpack.stages.pack.partitions import LongestDocument, PartitionStats

_BYTES_PER_TOKEN = 2.4
_TOKENS_PER_DOCUMENT = 1000
_LINKS_PER_FILE = 50_000  # ext4 allows 65,000
_FILES_PER_DIRECTORY = 1000


def create_inputs(directory: Path, file_count: int, file_bytes: int) -> None:
    for index in range(file_count):
        if index % _FILES_PER_DIRECTORY == 0:
            os.makedirs(subdirectory := f"{directory}/{index // _FILES_PER_DIRECTORY:04}")
        path = f"{subdirectory}/part-{index:07}.jsonl"
        if index % _LINKS_PER_FILE == 0:
            Path(target := path).write_bytes(b'{"text": "a"}\n' * 400_000)
            os.truncate(target, file_bytes)
        else:
            os.link(target, path)


class SyntheticRunner(LocalRunner):
    """Returns results of realistic size. `seconds` is the time spent on creating them."""

    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self._seq_len, self._rng = seq_len, np.random.default_rng(0)
        self._histograms: dict[int, CompressedHistogram] = {}
        self._unpacked_token_count = self._unpacked_document_count = 0
        self.seconds, self.task_counts = 0.0, Counter[str]()
        self._simulators: dict[Callable[..., Any], Callable[[Any, Any], Any]] = {
            encode._encode_input_split: self._encode,
            stage._measure_partition: self._measure,
            shuffle._shuffle_partition: self._shuffle,
            shuffle._repartition_blocks: self._repartition,
            shards.write_shard: self._write_shard,
        }

    def map(self, function: Any, context: Any, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        has_commit = function not in self._simulators
        for index, item in enumerate(items):
            pickle.dumps(item)
            start_time = time.process_time()
            task_function, task_context = context[:2] if has_commit else (function, context)
            result = self._simulators[task_function](task_context, item[1] if has_commit else item)
            data = pickle.dumps(result)
            self.task_counts[task_function.__name__] += 1
            self.seconds += time.process_time() - start_time
            yield index, pickle.loads(data)

    def _encode(self, _: object, input_split: Any) -> encode.EncodeCommit:
        record_counts = [
            int(file_range.size / _BYTES_PER_TOKEN) // _TOKENS_PER_DOCUMENT
            for file_range in input_split.file_ranges
        ]
        commit = encode.EncodeCommit(ReadStats(record_counts, record_counts.copy()))
        documents_per_chunk = chunks.CHUNK_TOKENS // _TOKENS_PER_DOCUMENT
        for start in range(0, sum(record_counts), documents_per_chunk):
            document_count = min(sum(record_counts) - start, documents_per_chunk)
            token_count = document_count * _TOKENS_PER_DOCUMENT
            name, columns = os.urandom(16).hex(), {"input_ids": ("<u2", 0)}
            layout = document_count, token_count, columns, 2 * token_count
            commit.chunks.append(chunks.Chunk(f"{name}.tokens", name, *layout, name[::-1]))
            self._unpacked_token_count += token_count
            self._unpacked_document_count += document_count
        return commit

    def _measure(self, _: object, partition: Any) -> tuple[PartitionStats, CompressedHistogram]:
        document_count = sum(ref.chunk.document_count for ref in partition.chunk_refs)
        if document_count not in self._histograms:  # log-normal, with a mean of 1,000 tokens
            lengths = self._rng.lognormal(6.19, 1.2, document_count).astype(np.int64) + 1
            full_rows = np.full(((lengths - 1) // self._seq_len).sum(), self._seq_len)
            lengths = np.concatenate([(lengths - 1) % self._seq_len + 1, full_rows])
            histogram = LengthHistogram.from_lengths(lengths)
            self._histograms[document_count] = CompressedHistogram.from_histogram(histogram)
        token_count, longest = document_count * _TOKENS_PER_DOCUMENT, LongestDocument(1000, 0, 0)
        stats = PartitionStats(Ledger(), token_count, stage._NO_HISTOGRAM, 0, longest, 1 << 60)
        return stats, self._histograms[document_count]

    @staticmethod
    def _divide_bytes(byte_count: int, block_count: int) -> shuffle.ShuffleCommit:
        offsets = np.arange(block_count + 1) * byte_count // block_count
        return shuffle.ShuffleCommit(f"{os.urandom(16).hex()}.arrows", offsets.tolist())

    def _shuffle(self, context: Any, task: Any) -> shuffle.ShuffleCommit:
        token_count = sum(ref.chunk.token_count for ref in task[0].chunk_refs)
        return self._divide_bytes(2 * token_count, min(context[2].shard_count, context[2].fan_out))

    def _repartition(self, partitioner: Any, blocks: Any) -> shuffle.ShuffleCommit:
        block_count = min(len(blocks.shard_range), partitioner.fan_out)
        return self._divide_bytes(int(np.diff(blocks.byte_ranges).sum()), block_count)

    def _write_shard(self, destination: Any, task: Any) -> shards.ShardCommit:
        spec, shard_index = task[0], task[1].shard_range.start
        remaining_count = spec.partitioner.shard_count - shard_index
        token_count = self._unpacked_token_count // remaining_count
        document_count = self._unpacked_document_count // remaining_count
        self._unpacked_token_count -= token_count
        self._unpacked_document_count -= document_count
        row_count = ceil_div(token_count, self._seq_len)
        counts = row_count, document_count, token_count
        path, checksum = spec.get_shard_path(shard_index), os.urandom(16).hex()
        shard = ShardInfo(path, 2 * token_count, checksum, spec.split, *counts)
        stats = PackingStats(document_count, document_count, row_count, token_count, self._seq_len)
        histograms = [[1000] * HISTOGRAM_BIN_COUNT for _ in range(2)]
        return shards.ShardCommit(
            shard, stats, document_count, {0: token_count}, *histograms, destination.job_key
        )


def measure_driver(tokenizer: str, token_count: int, file_count: int, seq_len: int) -> None:
    runner = SyntheticRunner(seq_len)
    with (
        tempfile.TemporaryDirectory() as root,
        patch.object(job, "open_runner", lambda _: runner),
        patch.object(storage, "get_free_bytes", lambda _: None),
        patch.object(pages, "read_display_rows", lambda *_: []),
    ):
        create_inputs(
            Path(root, "in"), file_count, int(token_count * _BYTES_PER_TOKEN / file_count)
        )
        start_time = time.process_time()
        result = distpack.pack(f"{root}/in", f"{root}/out", tokenizer=tokenizer, seq_len=seq_len)
        seconds = time.process_time() - start_time - runner.seconds
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{result.ledger.packed_tokens:,} tokens, tasks: {dict(runner.task_counts)}")
    print(f"driver: {peak_bytes / 1e9:.2f} GB at peak, {seconds:.0f} s of CPU time")


def measure_ray_scheduling(shard_count: int) -> None:
    """Schedule shards that each have 600 blocks, as at 10 trillion tokens, and write none."""
    file_names = np.array([f"{os.urandom(16).hex()}.arrows" for _ in range(600)], object)
    offsets = np.zeros((600, 2), np.int64)
    items = [
        shuffle.ShuffleBlocks(range(1), file_names, offsets.copy()) for _ in range(shard_count)
    ]
    with (
        Cluster(0, 2) as cluster,
        patch.dict(os.environ, cluster.environment),
        connect_to_ray(None) as runner,
    ):
        for batch in (items[:8], items):  # the first one starts Ray Data
            start_time = time.process_time()
            list(runner.map_batches(lambda _, item: 0, None, batch))
        milliseconds = (time.process_time() - start_time) * 1000 / shard_count
    print(f"Ray Data: {milliseconds:.2f} ms of driver CPU time for each of {shard_count:,} shards")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=float, default=1e13)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--seq-len", type=int, default=8192)
    parser.add_argument("--ray-shards", type=int)
    options = parser.parse_args()
    if options.ray_shards:
        with use_loopback_environment():
            measure_ray_scheduling(options.ray_shards)
    else:
        measure_driver(options.tokenizer, int(options.tokens), options.files, options.seq_len)
