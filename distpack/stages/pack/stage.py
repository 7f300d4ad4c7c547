"""Runs the pack stage: selects and mixes documents, shuffles sequences and writes shards."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distpack import storage
from distpack.config import PackingConfig
from distpack.corpus.files import Corpus
from distpack.corpus.source_settings import list_tasks
from distpack.errors import DistpackError
from distpack.formats.chunks import COLUMN_DTYPES
from distpack.formats.manifest import InputSummary, SplitSummary
from distpack.formats.phases import OWN_USAGE_PATH, VALIDATION_HASHES_PATH
from distpack.formats.stats import Ledger
from distpack.kernels.arithmetic import ceil_div
from distpack.output.directory import OutputDirectory
from distpack.packing import mixing
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.segmentation import PackingPolicy
from distpack.runtime import commits
from distpack.runtime.progress import Progress, format_count
from distpack.runtime.runner import Runner
from distpack.stages.encode import EncodedCorpus
from distpack.stages.pack import flat, megatron, shuffle
from distpack.stages.pack.histograms import CompressedHistogram
from distpack.stages.pack.history import History, attach_usage, compute_own_usage
from distpack.stages.pack.holdout import select_validation_hashes
from distpack.stages.pack.input_checks import build_input_ledger, check_overflow, summarize_inputs
from distpack.stages.pack.kept_fields import resolve_field_types
from distpack.stages.pack.layout import PartitionTotals, iter_partition_offsets, plan_split_layout
from distpack.stages.pack.partitions import (
    DocumentPartition,
    MeasuredPartitions,
    PackContext,
    PartitionStats,
    SourceContext,
    compute_partition_stats,
    iter_chunk_groups,
)
from distpack.stages.pack.references import choose_resolver
from distpack.stages.pack.selection import iter_mixed_partitions, sum_level_totals
from distpack.stages.pack.shards import (
    ShardCommit,
    ShardDestination,
    ShardWriteSpec,
    is_shard_reusable,
    write_shard,
)

logger = logging.getLogger(__name__)

# By default, shards grow from the minimum to the maximum size to stay within the target count.
_MIN_SHARD_TOKENS = 1 << 25
_MAX_SHARD_TOKENS = 1 << 27
_TARGET_SHARD_COUNT = 4096
_MAX_SHARD_SEQUENCES = 1 << 21

_NO_HISTOGRAM = LengthHistogram.from_lengths(np.zeros(0, np.int64))


class PackPlan(NamedTuple):
    """The documents to write."""

    splits: dict[str, MeasuredPartitions]  # only the splits that have tokens
    ledger: Ledger  # without the packed counts
    source_sizes: list[mixing.SourceSize]
    input_digest: int
    inputs: list[InputSummary]
    files: dict[str, bytes]  # what a later phase needs, by path in the output


class PackOutput(NamedTuple):
    shard_commits: list[ShardCommit]
    split_summaries: dict[str, SplitSummary]  # empty for the formats that have no rows


def _count_tokens(partitions: MeasuredPartitions) -> int:
    return sum(stats.token_count for _, stats in partitions)


def _measure_partition(
    context: PackContext, partition: DocumentPartition
) -> tuple[PartitionStats, CompressedHistogram]:
    stats = compute_partition_stats(context, partition)
    return stats._replace(histogram=_NO_HISTOGRAM), CompressedHistogram.from_histogram(
        stats.histogram
    )


def _get_partition_id(partition: DocumentPartition) -> tuple[object, ...]:
    return partition.split, partition.epoch, partition.group_index, partition.level


@dataclass
class Packer:
    """Call `plan_splits`, then `write_shards`, and pass both results to `summarize_pack`."""

    corpus: Corpus
    packing: PackingConfig
    policies: list[PackingPolicy]  # by source
    encoded: EncodedCorpus
    output_directory: OutputDirectory
    runner: Runner
    progress: Progress
    pad_id: int = 0

    def __post_init__(self) -> None:
        packing, column_names = self.packing, ["input_ids"]
        has_labels = any(commit.has_labels for commit in self.encoded.task_commits)
        if packing.uses_chat_template or has_labels:
            if not packing.has_rows:
                raise DistpackError(
                    f"The input has labels, which --format {packing.format} cannot store. "
                    "Pass --format arrow or parquet."
                )
            column_names.append("labels")
        if packing.task == "preference":
            column_names.append("branch_ids")
        self._histograms: dict[tuple[object, ...], CompressedHistogram] = {}
        output = self.output_directory
        self._destination = ShardDestination(output.write_directory, output.fence, output.key)
        tasks = list_tasks(self.corpus.job)
        self.policy = self.policies[0]  # for the row settings, which all sources share
        sources = tuple(
            SourceContext(directory, policy, tuple(column_names[: 1 if task == "text" else None]))
            for directory, policy, task in zip(self.encoded.directories, self.policies, tasks)
        )
        self._context = PackContext(
            sources[0].chunk_directory,
            self.policy,
            packing.validation if packing.validation < 1 else 0,
            tuple(column_names),
            self.corpus.validation_file_indices,
            bool(packing.token_budget),
            sources,
            field_types=resolve_field_types(self.encoded),
        )

    def _list_groups(
        self, history: History, inputs: list[InputSummary]
    ) -> tuple[list[DocumentPartition], dict[str, bytes]]:
        """Return the chunk groups and `PackPlan.files`, and complete the context's validation."""
        groups, files = list(iter_chunk_groups(self.encoded)), dict[str, bytes]()
        if history.phases:
            groups, files = attach_usage(history, self._context, groups, inputs, self.runner)
        if (token_count := int(self.packing.validation)) > 0:
            hashes = select_validation_hashes(
                token_count, self.corpus.job.sources, history, self._context, groups, self.runner
            )
            self._context = self._context._replace(validation_hashes=hashes)
            files[VALIDATION_HASHES_PATH] = hashes.astype("<u8").tobytes()
        return groups, files

    def plan_splits(self, history: History) -> PackPlan:
        """Select the documents of each split and epoch. This writes no files."""
        ledger = build_input_ledger(self.encoded)
        with self.progress.time_stage("plan"):
            inputs = summarize_inputs(self.corpus, self.encoded)
            groups, files = self._list_groups(history, inputs)
            partitions = list(groups)
            if self.packing.validation or self._context.validation_file_indices:
                partitions += [group._replace(split="validation") for group in groups]
            measured = self._measure_partitions(partitions)
            check_overflow(self.corpus, self.policies, measured, ledger.documents)
            train, validation = measured[: len(groups)], measured[len(groups) :]
            input_digest = sum(stats.digest for _, stats in train) % (1 << 64)
            train_by_source: list[MeasuredPartitions] = [[] for _ in self.corpus.job.sources]
            for partition, stats in train:
                train_by_source[partition.source_index].append((partition, stats))
            source_sizes = [sum_level_totals(item).measure_source() for item in train_by_source]
            if mixing.is_mixed(self.corpus.job.sources, self.packing):
                train = self._mix_sources(train_by_source, source_sizes)
        ledger = sum((stats.ledger for _, stats in train + validation), ledger)
        if not _count_tokens(train):
            raise DistpackError(
                f"The train split is empty. Of {format_count(ledger.documents, 'document')}: "
                f"{ledger.short_documents:,} shorter than --min-length, "
                f"{ledger.long_documents:,} longer than --seq-len, "
                f"{ledger.no_target_documents:,} without a target token, and any others "
                "selected by --validation or excluded by --token-budget."
            )
        splits = {"train": train}
        if _count_tokens(validation):
            splits["validation"] = validation
        if self.packing.format == "bin":
            partitions = [partition for partition, stats in train if stats.token_count]
            files[OWN_USAGE_PATH] = compute_own_usage(
                self._context, partitions, inputs, self.runner
            )
        return PackPlan(splits, ledger, source_sizes, input_digest, inputs, files)

    def _measure_partitions(self, partitions: list[DocumentPartition]) -> MeasuredPartitions:
        """Return the statistics without their histograms, which go to `_histograms` compressed."""
        stats_by_index = {}
        for index, (stats, histogram) in self.runner.map(
            _measure_partition, self._context, partitions
        ):
            stats_by_index[index] = stats._replace(histogram=_NO_HISTOGRAM)  # share one object
            self._histograms[_get_partition_id(partitions[index])] = histogram
        return [(partition, stats_by_index[index]) for index, partition in enumerate(partitions)]

    def _mix_sources(
        self, groups_by_source: list[MeasuredPartitions], sizes: list[mixing.SourceSize]
    ) -> MeasuredPartitions:
        targets = mixing.compute_token_targets(self.corpus.job.sources, sizes, self.packing)
        partitions = [
            partition
            for groups, token_target in zip(groups_by_source, targets)
            for partition in iter_mixed_partitions(groups, token_target)
        ]
        partitions.sort(key=lambda partition: (partition.epoch, partition.group_index))
        return self._measure_partitions(partitions)

    def write_shards(self, plan: PackPlan) -> PackOutput:
        """Write the shards of `plan`, reusing those that an earlier run committed."""
        partitions = [pair for split in plan.splits.values() for pair in split]
        chunk = partitions[0][0].chunk_refs[0].chunk
        bytes_per_token = sum(
            COLUMN_DTYPES.get(name, np.dtype(chunk.columns["input_ids"][0])).itemsize
            for name in self._context.column_names
        )
        uses_shuffle = self.packing.format != "megatron"
        shard_bytes = bytes_per_token * _count_tokens(partitions)
        self.output_directory.check_free_space(shard_bytes, uses_shuffle)
        if uses_shuffle:
            return self._write_row_shards(plan.splits)
        return PackOutput(self._write_megatron_shards(partitions), {})

    def _compute_shard_count(
        self, row_count: int, totals: list[PartitionTotals], partitions: MeasuredPartitions
    ) -> int:
        padded_token_count = row_count * self.policy.seq_len
        sequence_count = sum(partition.histogram.sequence_count for partition in totals)
        if not self.packing.has_rows:
            sizes = flat.measure_flat_split(partitions, self.packing.shuffle)
            padded_token_count, sequence_count, row_count = sizes
        if self.packing.shard_tokens:
            return min(ceil_div(padded_token_count, self.packing.shard_tokens), row_count)
        shard_tokens = padded_token_count // _TARGET_SHARD_COUNT
        shard_tokens = min(max(shard_tokens, _MIN_SHARD_TOKENS), _MAX_SHARD_TOKENS)
        shard_count = max(
            ceil_div(padded_token_count, shard_tokens),
            ceil_div(sequence_count, _MAX_SHARD_SEQUENCES),
        )
        return min(shard_count, row_count)

    def _write_row_shards(self, splits: dict[str, MeasuredPartitions]) -> PackOutput:
        output = self.output_directory
        summaries, tasks_by_path, paths = {}, {}, []
        sources = self.corpus.job.sources
        for split, partitions in splits.items():
            totals = [
                PartitionTotals(
                    partition.epoch,
                    stats.token_count,
                    stats.row_count,
                    self._histograms[_get_partition_id(partition)],
                )
                for partition, stats in partitions
            ]
            with self.progress.time_stage("plan"):
                layout = plan_split_layout(totals, self.policy, self.packing.shuffle)
            summaries[split] = SplitSummary(layout.row_count, *layout.lower_bound, layout.method)
            shard_count = self._compute_shard_count(layout.row_count, totals, partitions)
            resolver = None
            if shard_count <= shuffle.FAN_OUT:
                resolver = choose_resolver(self._context, partitions, self.runner)
            suffix = "-references" if resolver else ""
            shuffle_directory = storage.join_location(
                output.scratch_directory, f"{shuffle.STAGE_NAME}-{output.key}-{split}{suffix}"
            )
            partitioner = shuffle.RangePartitioner(
                shuffle_directory, layout.row_count, shard_count, shuffle.FAN_OUT, bool(resolver)
            )
            all_offsets = iter_partition_offsets(totals, layout, self.policy.seq_len)
            shuffle_tasks = (
                (partition, offsets)
                for (partition, stats), offsets in zip(partitions, all_offsets)
                if stats.token_count
            )
            task_count = sum(bool(stats.token_count) for _, stats in partitions)
            shuffler = shuffle.Shuffler(partitioner, self.runner, self.progress)
            blocks_by_shard = shuffler.shuffle_sequences(
                self._context, layout, shuffle_tasks, task_count
            )
            spec = ShardWriteSpec(
                self.packing.format,
                split,
                self.policy.seq_len,
                partitioner,
                resolver,
                self.policy.sequence_multiple,
                self.pad_id,
                tuple(index for index, source in enumerate(sources) if source.replay),
            )
            for shard_index, blocks in enumerate(blocks_by_shard):
                tasks_by_path[spec.get_shard_path(shard_index)] = spec, blocks
                paths += spec.get_paths(shard_index)
        output.begin_writing(paths)
        function = write_shard if self.packing.has_rows else flat.write_flat_shard
        shard_commits = self._run_write_tasks(function, self._destination, tasks_by_path)
        return PackOutput(shard_commits, summaries if self.packing.has_rows else {})

    def _write_megatron_shards(self, partitions: MeasuredPartitions) -> list[ShardCommit]:
        source_names = [source.name for source in self.corpus.job.sources]
        tokens_per_file = self.packing.shard_tokens or megatron.FILE_TOKENS
        specs = list(megatron.iter_file_specs(partitions, source_names, tokens_per_file))
        self.output_directory.begin_writing([path for spec in specs for path in spec.paths])
        context = self._destination, self._context
        tasks_by_path = {spec.prefix: spec for spec in specs}
        return self._run_write_tasks(megatron.write_megatron_files, context, tasks_by_path)

    def _run_write_tasks[Context, Task](
        self,
        function: Callable[[Context, Task], ShardCommit],
        context: Context,
        tasks_by_path: dict[str, Task],
    ) -> list[ShardCommit]:
        tasks = {path.removeprefix("data/"): task for path, task in tasks_by_path.items()}
        commit_directory = self.output_directory.shard_commit_directory
        data_directory = storage.join_location(self._destination.directory, "data")
        commits_by_key = commits.load_commits(
            commit_directory, ShardCommit, list(tasks), data_directory
        )
        kept_commits = list(commits_by_key.items())
        for index, is_reusable in self.runner.map(
            is_shard_reusable, self._destination, [commit for _, commit in kept_commits]
        ):
            if not is_reusable:
                key, commit = kept_commits[index]
                logger.warning("The kept shard %s is invalid. Rebuilding it.", commit.shard.path)
                del commits_by_key[key]
        map_tasks = self.runner.map_batches
        with self.progress.track_stage("pack", len(tasks), "shard") as advance:
            return commits.run_uncommitted_tasks(
                map_tasks, function, context, tasks, commit_directory, commits_by_key, advance
            )
