"""Best-fit decreasing on a length histogram.

Consecutive rows with identical contents are updated together as one range, so the cost depends on
the number of distinct lengths and not on the number of sequences.
"""

from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np


class LengthHistogram(NamedTuple):
    """The distinct sequence lengths in ascending order, and the number of sequences of each."""

    lengths: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_lengths(cls, lengths: np.ndarray) -> LengthHistogram:
        return cls.from_dense_counts(np.bincount(lengths))

    @classmethod
    def from_dense_counts(cls, counts_by_length: np.ndarray) -> LengthHistogram:
        lengths = np.flatnonzero(counts_by_length)
        return cls(lengths, counts_by_length[lengths])

    @property
    def token_count(self) -> int:
        return int(self.lengths @ self.counts)


# Rows with identical contents: (free tokens per row, first row, row count, sequences per row).
type RowRange = tuple[int, int, int, int]
# (length, first row, row count, copies): each row receives `copies` sequences of this length.
type PlacementRun = tuple[int, int, int, int]


def pack_best_fit(
    histogram: LengthHistogram,
    seq_len: int,
    max_sequences: int,
    open_ranges: list[RowRange],
    row_count: int,
) -> tuple[list[PlacementRun], int]:
    """Fill `open_ranges`, then new rows from index `row_count` on.

    Return the placement runs and the total number of rows.
    """
    runs: list[PlacementRun] = []
    # Heaps of the ranges that fit the current length (least free space first), and of those that
    # do not (most free space first).
    candidates: list[RowRange] = []
    deferred = [
        (-free_tokens, first_row, range_size, sequence_count)
        for free_tokens, first_row, range_size, sequence_count in open_ranges
        if sequence_count < max_sequences
    ]
    heapify(deferred)
    for length, remaining in zip(histogram.lengths[::-1].tolist(), histogram.counts[::-1].tolist()):
        while deferred and -deferred[0][0] >= length:
            negated_free_tokens, first_row, range_size, sequence_count = heappop(deferred)
            heappush(candidates, (-negated_free_tokens, first_row, range_size, sequence_count))
        while remaining:
            is_new_range = not candidates
            free_tokens, first_row, range_size, sequence_count = (
                (seq_len, row_count, remaining, 0) if is_new_range else heappop(candidates)
            )
            copies = min(free_tokens // length, max_sequences - sequence_count, remaining)
            used_rows = min(range_size, remaining // copies)
            runs.append((length, first_row, used_rows, copies))
            remaining -= used_rows * copies
            if is_new_range:
                row_count += used_rows
            elif used_rows < range_size:
                heappush(
                    candidates,
                    (free_tokens, first_row + used_rows, range_size - used_rows, sequence_count),
                )
            free_tokens -= copies * length
            sequence_count += copies
            if sequence_count < max_sequences and free_tokens >= length:
                heappush(candidates, (free_tokens, first_row, used_rows, sequence_count))
            elif sequence_count < max_sequences and free_tokens:
                heappush(deferred, (-free_tokens, first_row, used_rows, sequence_count))
    return runs, row_count
