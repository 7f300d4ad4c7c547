"""One class for each family of packing strategies.

A job packs each epoch in three steps: `count_partition_rows` runs on every partition, `plan_epoch`
runs once on their totals, and `pack_partition` runs on every partition again. `pack_sequences`
packs data that fits in memory in one step.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, override

import numpy as np

from distpack.errors import DistpackError
from distpack.kernels.ragged import lengths_to_offsets
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.plan import (
    Plan,
    RowLowerBound,
    assign_planned_rows,
    build_plan,
    compute_lower_bound,
    compute_token_bound,
)
from distpack.packing.segmentation import PackingPolicy, Sequences, concatenate_sequences
from distpack.packing.windows import assign_rows_in_windows


class PartitionOffsets(NamedTuple):
    """The totals that precede a partition."""

    row_count: int  # in its split
    token_count: int  # in its epoch
    histogram: LengthHistogram  # in its epoch, for the lengths that occur in the partition


class PackingSeeds(NamedTuple):
    partition_seed: int
    epoch_seed: int | None  # None if rows are not shuffled


@dataclass(frozen=True)
class PackingStrategy(ABC):
    policy: PackingPolicy
    needs_histogram: ClassVar[bool] = True

    def count_partition_rows(self, lengths: np.ndarray, partition_seed: int) -> int:
        """Return the row count of a partition, or 0 if rows can span partitions."""
        return 0

    @abstractmethod
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        """Plan one epoch. `row_count` is the sum of `count_partition_rows` over the epoch."""

    @abstractmethod
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        """Return the final sequences and their row indices, relative to `offsets.row_count`."""

    @abstractmethod
    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        """Return the row index of each sequence of a complete dataset."""

    def pack_sequences(self, sequences: Sequences) -> tuple[Sequences, np.ndarray]:
        """Return the final sequences of a complete dataset and their row indices."""
        return sequences, self.assign_rows(sequences.length)

    def estimate_efficiency(self, lengths: np.ndarray) -> float:
        """Estimate the fraction of non-padding tokens by running best fit on a sample."""
        policy = self.policy
        histogram = LengthHistogram.from_lengths(policy.pad_lengths(lengths))
        plan = build_plan(histogram, policy.seq_len, "best-fit", policy.max_sequences)
        return int(lengths.sum()) / (plan.row_count * policy.seq_len)


class HistogramStrategy(PackingStrategy):
    """`auto`, `optimal` and `best-fit`: plan a whole epoch from its length histogram."""

    def _build_plan(self, histogram: LengthHistogram) -> Plan:
        policy = self.policy
        return build_plan(histogram, policy.seq_len, policy.strategy, policy.max_sequences)

    @override
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        return self._build_plan(histogram)

    @override
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        lengths = self.policy.pad_lengths(sequences.length)
        return sequences, assign_planned_rows(plan, lengths, offsets.histogram, seeds.epoch_seed)

    @override
    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        return assign_planned_rows(self._build_plan(LengthHistogram.from_lengths(lengths)), lengths)


class WindowStrategy(PackingStrategy):
    """`first-fit`, `similar-length` and `random`: pack each partition independently."""

    def _assign_seeded_rows(self, lengths: np.ndarray, seed: int) -> np.ndarray:
        policy = self.policy
        return assign_rows_in_windows(
            policy.pad_lengths(lengths), policy.seq_len, policy.strategy, policy.max_sequences, seed
        )

    @override
    def count_partition_rows(self, lengths: np.ndarray, partition_seed: int) -> int:
        return int(self._assign_seeded_rows(lengths, partition_seed).max(initial=-1)) + 1

    @override
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        lower_bound = compute_lower_bound(histogram, self.policy.seq_len, self.policy.max_sequences)
        return Plan(row_count, lower_bound, self.policy.strategy)

    @override
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        return sequences, self._assign_seeded_rows(sequences.length, seeds.partition_seed)

    @override
    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        return self._assign_seeded_rows(lengths, self.policy.seed)


class ConcatStrategy(PackingStrategy):
    """`concat`: concatenate the sequences of an epoch, and segment them at row boundaries."""

    needs_histogram = False

    @override
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        lower_bound = compute_token_bound(token_count, self.policy.seq_len)
        return Plan(lower_bound.row_count, lower_bound, self.policy.strategy)

    @override
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        return concatenate_sequences(sequences, offsets.token_count, self.policy.seq_len)

    @override
    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        raise DistpackError(
            "With strategy='concat', a sequence can span several rows, so it has no single row "
            "index. Use SequencePacker."
        )

    @override
    def pack_sequences(self, sequences: Sequences) -> tuple[Sequences, np.ndarray]:
        return concatenate_sequences(sequences, 0, self.policy.seq_len)

    @override
    def estimate_efficiency(self, lengths: np.ndarray) -> float:
        return 1.0


class ShuffledDocumentStrategy(PackingStrategy):
    """For flat files, which have no rows: each document is shuffled as a row of its own."""

    needs_histogram = False

    @override
    def count_partition_rows(self, lengths: np.ndarray, partition_seed: int) -> int:
        return len(lengths)

    @override
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        return Plan(row_count, RowLowerBound(row_count, "documents"), self.policy.strategy)

    @override
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        return self.pack_sequences(sequences)

    @override
    def assign_rows(self, lengths: np.ndarray) -> np.ndarray:
        return np.arange(len(lengths))


class OrderedDocumentStrategy(ShuffledDocumentStrategy):
    """For unshuffled flat files: a document's row index is the offset of its first token.

    Equal ranges of rows then have similar sizes, even where the input has runs of long documents.
    """

    @override
    def count_partition_rows(self, lengths: np.ndarray, partition_seed: int) -> int:
        return 0

    @override
    def plan_epoch(self, histogram: LengthHistogram, token_count: int, row_count: int) -> Plan:
        return super().plan_epoch(histogram, token_count, token_count)

    @override
    def pack_partition(
        self, sequences: Sequences, plan: Plan, offsets: PartitionOffsets, seeds: PackingSeeds
    ) -> tuple[Sequences, np.ndarray]:
        return sequences, offsets.token_count + lengths_to_offsets(sequences.length)[:-1]


_STRATEGY_CLASSES: dict[str, type[PackingStrategy]] = {
    "auto": HistogramStrategy,
    "optimal": HistogramStrategy,
    "best-fit": HistogramStrategy,
    "first-fit": WindowStrategy,
    "similar-length": WindowStrategy,
    "random": WindowStrategy,
    "concat": ConcatStrategy,
    "shuffled documents": ShuffledDocumentStrategy,
    "ordered documents": OrderedDocumentStrategy,
}


def build_strategy(policy: PackingPolicy) -> PackingStrategy:
    return _STRATEGY_CLASSES[policy.strategy](policy)
