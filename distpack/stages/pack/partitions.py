"""Assigns encoded documents to splits and epochs.

A chunk group is a run of consecutive chunks of one source that fits in memory. A document
partition is the subset of one chunk group that belongs to one epoch of one split. Any worker can
derive the sequences of a partition from its document tables.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distpack.corpus.read_totals import iter_file_range_offsets
from distpack.corpus.reader import build_record_keys
from distpack.formats.chunks import (
    COLUMN_DTYPES,
    IGNORE_INDEX,
    Chunk,
    read_columns,
    read_document_table,
    read_example_lengths,
)
from distpack.formats.field_types import FieldType
from distpack.formats.stats import Ledger
from distpack.kernels.hashing import (
    derive_seed,
    hash_integers,
    hash_to_unit_interval,
)
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.continuation import GroupUsage, LevelTotals, segment_tails
from distpack.packing.examples import group_examples
from distpack.packing.segmentation import (
    UNBOUNDED_SEQ_LEN,
    PackingPolicy,
    SegmentedDocuments,
    Sequences,
    TokenColumn,
    filter_and_segment_documents,
    gather_tokens,
    segment_documents,
)
from distpack.packing.strategies import build_strategy
from distpack.packing.token_window import is_small_quota, sample_token_window, select_within_quota
from distpack.packing.truncation import find_last_turn_end
from distpack.stages.encode import EncodedCorpus

GROUP_TOKENS = 32 << 20
_GROUP_DOCUMENTS = 1 << 20
VALIDATION_SEED = 0x5EED  # constant, so that --seed never moves a document between splits


class ChunkRef(NamedTuple):
    """A chunk, with the file and the first record of each file range of its input split."""

    chunk: Chunk
    file_indices: list[int]
    record_offsets: list[int]


class DocumentPartition(NamedTuple):
    group_index: int
    source_index: int
    chunk_refs: tuple[ChunkRef, ...]
    split: str = "train"
    epoch: int = 0
    token_quota: int | None = None  # None selects all documents
    usage: GroupUsage | None = None  # by the earlier phases
    level: int | None = None  # of its pass, as `packing/continuation.py` defines it


class SourceContext(NamedTuple):
    """The fields of `PackContext` that differ between sources."""

    chunk_directory: str
    policy: PackingPolicy
    column_names: tuple[str, ...]  # those that are read from its chunks


class PackContext(NamedTuple):
    """The arguments that are common to all partitions. Read chunks through `select_source`."""

    chunk_directory: str
    policy: PackingPolicy
    validation_fraction: float
    column_names: tuple[str, ...]
    validation_file_indices: tuple[int, ...] = ()  # files that are entirely in that split
    has_token_budget: bool = False
    sources: tuple[SourceContext, ...] = ()
    field_types: dict[str, FieldType] | None = None  # of the kept fields
    validation_hashes: np.ndarray | None = None

    def select_source(self, source_index: int) -> PackContext:
        return self._replace(**self.sources[source_index]._asdict())


class LongestDocument(NamedTuple):
    token_count: int  # including boundary tokens
    file_index: int
    record_index: int


class PartitionStats(NamedTuple):
    ledger: Ledger
    token_count: int
    histogram: LengthHistogram
    row_count: int  # 0 unless the strategy packs each partition independently
    longest_document: LongestDocument
    digest: int  # of the text and order of the chunk group's documents
    level_totals: LevelTotals | None = None  # None without earlier phases


type MeasuredPartitions = list[tuple[DocumentPartition, PartitionStats]]


def iter_chunk_groups(encoded: EncodedCorpus) -> Iterator[DocumentPartition]:
    """Yield each chunk group as its partition for the first epoch of the train split."""
    all_record_offsets = iter_file_range_offsets(
        encoded.input_splits, (commit.read_stats.record_counts for commit in encoded.task_commits)
    )
    chunk_refs: list[ChunkRef] = []
    group_index = source_index = token_count = document_count = 0
    for input_split, commit, record_offsets in zip(
        encoded.input_splits, encoded.task_commits, all_record_offsets
    ):
        file_indices = [file_range.file_index for file_range in input_split.file_ranges]
        for chunk in commit.chunks:
            token_count += chunk.token_count
            document_count += chunk.document_count
            is_full = token_count > GROUP_TOKENS or document_count > _GROUP_DOCUMENTS
            if chunk_refs and (is_full or input_split.source_index != source_index):
                yield DocumentPartition(group_index, source_index, tuple(chunk_refs))
                group_index += 1
                chunk_refs = []
                token_count, document_count = chunk.token_count, chunk.document_count
            chunk_refs.append(ChunkRef(chunk, file_indices, record_offsets))
            source_index = input_split.source_index
    if chunk_refs:
        yield DocumentPartition(group_index, source_index, tuple(chunk_refs))


def derive_labels(policy: PackingPolicy, token_ids: Ragged, sequences: Sequences) -> Ragged:
    """Return the labels of text that shares rows with labeled records: all but the separator."""
    labels = token_ids.values.astype(COLUMN_DTYPES["labels"])
    if policy.separator_id is not None:
        separator_starts = sequences.body_length + policy.boundary_token_count - 1
        _, positions, counts = sequences.intersect_range(separator_starts, 1)
        labels[(token_ids.offsets[:-1] + positions)[counts > 0]] = IGNORE_INDEX
    return Ragged(labels, token_ids.offsets)


class PartitionReader:
    """Derives the sequences of a partition, and reads their tokens on demand.

    `sequences.document_index` indexes the documents of the entire chunk group, as do `lengths`,
    `hashes`, `levels`, `tail_lengths`, `file_indices` and `record_indices`.
    """

    def __init__(self, context: PackContext, partition: DocumentPartition) -> None:
        context = context.select_source(partition.source_index)
        self.context, self.partition = context, partition
        self._tables = []
        file_indices, record_indices = [], []
        for ref in partition.chunk_refs:
            table = read_document_table(context.chunk_directory, ref.chunk)
            self._tables.append(table)
            file_ranges = table["file_range_index"]
            file_indices.append(np.array(ref.file_indices)[file_ranges])
            record_indices.append(np.array(ref.record_offsets)[file_ranges] + table["record_index"])
        self.file_indices = np.concatenate(file_indices)
        self.record_indices = np.concatenate(record_indices)
        self.lengths = self._concatenate_field("length").astype(np.int64)
        self.hashes = self._concatenate_field("hash")
        self.seed = derive_seed(context.policy.seed, partition.group_index, partition.epoch)
        self._columns: dict[str, TokenColumn] = {}
        self._examples = self._read_examples()
        self.levels = self.tail_lengths = np.zeros_like(self.lengths)
        if partition.usage:
            records = self.file_indices, self.record_indices
            self.levels, self.tail_lengths = partition.usage.compute_levels(
                *records, self.lengths, self._examples, context.policy, self._may_cut
            )
        self.sequences, self.ledger = self._build_sequences()

    @property
    def _may_cut(self) -> bool:
        """Whether a token budget may end within a document."""
        return self.context.policy.overflow == "split" and "labels" not in self.context.column_names

    def count_document_tokens(self, sequences: Sequences) -> np.ndarray:
        counts = np.bincount(sequences.document_index, sequences.length, len(self.lengths))
        return counts.astype(np.int64)

    def sum_levels(self) -> LevelTotals:
        token_counts = self.count_document_tokens(self.sequences)
        return LevelTotals.from_documents(self.levels, token_counts, self.tail_lengths)

    def _concatenate_field(self, name: str) -> np.ndarray:
        return np.concatenate([table[name] for table in self._tables])

    def _read_examples(self) -> Ragged | None:
        directory, refs = self.context.chunk_directory, self.partition.chunk_refs
        if not refs[0].chunk.examples:
            return None
        lengths = [read_example_lengths(directory, ref.chunk) for ref in refs]
        return group_examples(np.concatenate(lengths), self.lengths)

    def _build_sequences(self) -> tuple[Sequences, Ledger]:
        context, partition = self.context, self.partition
        is_validation = np.isin(self.file_indices, context.validation_file_indices)
        if context.validation_hashes is not None:
            is_validation |= np.isin(self.hashes, context.validation_hashes)
        elif fraction := context.validation_fraction:
            is_validation |= hash_to_unit_interval(self.hashes, VALIDATION_SEED) < fraction
        indices = np.flatnonzero(is_validation == (partition.split == "validation"))
        first_targets = self._concatenate_field("first_target")[indices]
        self._cut_lengths = self._compute_cut_lengths(indices)
        segmented = filter_and_segment_documents(
            indices,
            self.lengths[indices],
            first_targets,
            context.policy,
            self._cut_lengths,
            self._examples,
        )
        if partition.usage and (level := partition.level) is not None:
            if level % 2:
                indices = segmented.document_indices
                indices, quota = indices[self.levels[indices] == level], partition.token_quota
                return segment_tails(
                    indices, self.lengths, self.tail_lengths, quota, context.policy, self._examples
                )
            is_used = self.levels[segmented.document_indices] > level
            segmented = self._exclude_documents(segmented, is_used, "earlier")
        if partition.token_quota is not None:
            segmented = self._sample_documents(segmented, partition.token_quota)
        ledger = segmented.filter_ledger
        if partition.epoch:  # the first epoch already counts the excluded documents
            lengths = self.lengths[segmented.document_indices]
            ledger = Ledger(repeated_documents=len(lengths), repeated_tokens=int(lengths.sum()))
        return segmented.sequences, ledger + segmented.segmentation_ledger

    def _compute_cut_lengths(self, indices: np.ndarray) -> np.ndarray | None:
        """Return each document's length after cutting the long chats at the end of a turn."""
        policy = self.context.policy
        if policy.overflow != "truncate" or policy.stop_token_ids is None:
            return None
        cut_lengths = self.lengths.copy()
        max_length = policy.seq_len - policy.boundary_token_count
        for index in indices[self.lengths[indices] > max_length].tolist():
            self._columns = self._columns or self._load_columns()
            arrays, array_indices, starts = self._columns["labels"]
            labels = arrays[array_indices[index]][starts[index] :][: self.lengths[index]]
            cut_lengths[index] = find_last_turn_end(labels, max_length, policy.stop_token_ids)
        return cut_lengths

    def _sample_documents(
        self, segmented: SegmentedDocuments, token_quota: int
    ) -> SegmentedDocuments:
        """Return a sample of the documents whose sequences total at most `token_quota` tokens."""
        token_counts = self.count_document_tokens(segmented.sequences)
        if self.context.has_token_budget and is_small_quota(token_counts, token_quota):
            return sample_token_window(
                segmented,
                self.lengths,
                token_counts,
                token_quota,
                self.seed,
                self.context.policy,
                self._may_cut,
                self._cut_lengths,
                self._examples,
            )
        token_counts = token_counts[segmented.document_indices]
        is_selected = select_within_quota(token_counts, token_quota, self.seed)
        return self._exclude_documents(segmented, ~is_selected, "unsampled")

    def _exclude_documents(
        self, segmented: SegmentedDocuments, is_excluded: np.ndarray, cause: str
    ) -> SegmentedDocuments:
        """Return the other documents, and count these in the ledger fields named after `cause`."""
        lengths = self.lengths[segmented.document_indices[is_excluded]]
        counts: dict[str, Any] = {
            f"{cause}_documents": len(lengths),
            f"{cause}_tokens": int(lengths.sum()),
        }
        filter_ledger = segmented.filter_ledger + Ledger(**counts)
        indices = segmented.document_indices[~is_excluded]
        sequences, ledger = segment_documents(
            indices, self.lengths[indices], self.context.policy, self._cut_lengths, self._examples
        )
        return SegmentedDocuments(indices, sequences, filter_ledger, ledger)

    def locate_documents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each document's chunk in the group, and its start in that chunk."""
        tables = self._tables
        chunk_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        starts = np.concatenate([lengths_to_offsets(table["length"])[:-1] for table in tables])
        return chunk_indices, starts

    def _load_columns(self) -> dict[str, TokenColumn]:
        context, locations = self.context, self.locate_documents()
        chunk_columns = [
            read_columns(context.chunk_directory, ref.chunk) for ref in self.partition.chunk_refs
        ]
        return {
            name: TokenColumn([columns[name] for columns in chunk_columns], *locations)
            for name in context.column_names
        }

    def read_tokens(self, column_name: str, sequences: Sequences) -> Ragged:
        if column_name not in self.context.column_names:
            token_ids = self.read_tokens("input_ids", sequences)
            return derive_labels(self.context.policy, token_ids, sequences)
        self._columns = self._columns or self._load_columns()
        column = self._columns[column_name]
        return gather_tokens(self.context.policy, column_name, column, sequences)


def compute_partition_stats(context: PackContext, partition: DocumentPartition) -> PartitionStats:
    reader = PartitionReader(context, partition)
    policy = reader.context.policy
    strategy, lengths = build_strategy(policy), reader.sequences.length
    needs_histogram = strategy.needs_histogram and policy.seq_len != UNBOUNDED_SEQ_LEN
    planned_lengths = policy.pad_lengths(lengths if needs_histogram else lengths[:0])
    longest_index = int(reader.lengths.argmax())
    record_keys = build_record_keys(reader.file_indices, reader.record_indices)
    key_hashes = hash_integers(record_keys, VALIDATION_SEED)
    return PartitionStats(
        ledger=reader.ledger,
        token_count=int(lengths.sum()),
        histogram=LengthHistogram.from_lengths(planned_lengths),
        row_count=strategy.count_partition_rows(lengths, reader.seed),
        longest_document=LongestDocument(
            int(reader.lengths[longest_index]) + policy.boundary_token_count,
            int(reader.file_indices[longest_index]),
            int(reader.record_indices[longest_index]),
        ),
        digest=int(hash_integers(reader.hashes ^ key_hashes, VALIDATION_SEED).sum()),
        level_totals=reader.sum_levels() if partition.usage else None,
    )
