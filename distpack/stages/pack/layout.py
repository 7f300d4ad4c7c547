"""Plans the rows of a split. Each epoch is planned separately and follows the previous epoch."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from distpack.kernels.hashing import derive_seed, permute_indices
from distpack.packing.best_fit import LengthHistogram
from distpack.packing.plan import Plan, RowLowerBound
from distpack.packing.segmentation import UNBOUNDED_SEQ_LEN, PackingPolicy, Sequences
from distpack.packing.strategies import PackingSeeds, PartitionOffsets, build_strategy
from distpack.stages.pack.histograms import CompressedHistogram
from distpack.stages.pack.partitions import PartitionReader


class SplitLayout(NamedTuple):
    row_count: int
    epoch_plans: dict[int, Plan]
    is_shuffled: bool

    @property
    def lower_bound(self) -> RowLowerBound:
        bounds = [plan.lower_bound for plan in self.epoch_plans.values()]
        name = " and ".join(dict.fromkeys(bound.name for bound in bounds))
        return RowLowerBound(sum(bound.row_count for bound in bounds), name)

    @property
    def method(self) -> str:
        return " and ".join(dict.fromkeys(plan.method for plan in self.epoch_plans.values()))

    def assign_rows(
        self, policy: PackingPolicy, reader: PartitionReader, offsets: PartitionOffsets
    ) -> tuple[Sequences, np.ndarray]:
        """Return the sequences of a partition and their final row indices in the split."""
        epoch = reader.partition.epoch
        epoch_seed = derive_seed(policy.seed, epoch) if self.is_shuffled else None
        seeds = PackingSeeds(reader.seed, epoch_seed)
        sequences, row_indices = build_strategy(policy).pack_partition(
            reader.sequences, self.epoch_plans[epoch], offsets, seeds
        )
        row_indices += offsets.row_count
        if self.is_shuffled:
            row_indices = permute_indices(row_indices, self.row_count, policy.seed)
        return sequences, row_indices


class PartitionTotals(NamedTuple):
    epoch: int
    token_count: int
    row_count: int  # 0 unless the strategy packs each partition independently
    histogram: CompressedHistogram


def _allocate_length_counts(seq_len: int) -> np.ndarray:
    """Return a zero for each length. Without a `seq_len`, the histograms are empty."""
    return np.zeros(1 if seq_len == UNBOUNDED_SEQ_LEN else seq_len + 1, np.int64)


def plan_split_layout(
    partitions: list[PartitionTotals], policy: PackingPolicy, is_shuffled: bool
) -> SplitLayout:
    """Return the layout of a split. Sort `partitions` by epoch."""
    strategy, epoch_plans = build_strategy(policy), {}
    for epoch, epoch_partitions in groupby(partitions, attrgetter("epoch")):
        counts_by_length = _allocate_length_counts(policy.seq_len)
        token_count = row_count = 0
        for totals in epoch_partitions:
            lengths, counts = totals.histogram.decompress()
            counts_by_length[lengths] += counts
            row_count += totals.row_count
            token_count += totals.token_count
        histogram = LengthHistogram.from_dense_counts(counts_by_length)
        epoch_plans[epoch] = strategy.plan_epoch(histogram, token_count, row_count)
    row_count = sum(plan.row_count for plan in epoch_plans.values())
    return SplitLayout(row_count, epoch_plans, is_shuffled)


def iter_partition_offsets(
    partitions: list[PartitionTotals], layout: SplitLayout, seq_len: int
) -> Iterator[PartitionOffsets]:
    """Yield the offsets of each partition. Together, they would not fit in the driver's memory."""
    first_row = 0
    for epoch, epoch_partitions in groupby(partitions, attrgetter("epoch")):
        counts_by_length = _allocate_length_counts(seq_len)
        token_count, row_count = 0, first_row
        for totals in epoch_partitions:
            lengths, counts = totals.histogram.decompress()
            preceding_counts = counts_by_length[lengths]
            yield PartitionOffsets(
                row_count, token_count, LengthHistogram(lengths, preceding_counts)
            )
            counts_by_length[lengths] = preceding_counts + counts
            row_count += totals.row_count
            token_count += totals.token_count
        first_row += layout.epoch_plans[epoch].row_count
