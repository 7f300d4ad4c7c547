"""Samples a token quota: in whole documents, or, if it is small, without a length bias.

Filling a quota with whole documents favors short ones, which fit where a long one does not. For a
small quota, the documents are concatenated in seeded order into a ring, and the sample is a window
of the ring at a seeded offset, so every token is equally likely to be in it.
"""

from dataclasses import replace

import numpy as np

from distpack.kernels.hashing import hash_to_unit_interval, permute_indices
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.packing.segmentation import (
    PackingPolicy,
    SegmentedDocuments,
    Sequences,
    count_segmented_tokens,
    segment_documents,
)

# With whole documents, the bias is at most the longest document's part of the quota.
_MAX_DOCUMENT_FRACTION = 0.01


def is_small_quota(token_counts: np.ndarray, token_quota: int) -> bool:
    return bool(token_counts.max(initial=0) > token_quota * _MAX_DOCUMENT_FRACTION)


def select_within_quota(token_counts: np.ndarray, token_quota: int, seed: int) -> np.ndarray:
    """Return a mask that selects documents in seeded order, skipping any that exceed the quota."""
    order = permute_indices(np.arange(len(token_counts)), len(token_counts), seed)
    is_selected = np.zeros(len(token_counts), bool)
    while len(order := order[token_counts[order] <= token_quota]):
        count = np.searchsorted(np.cumsum(token_counts[order]), token_quota, "right")
        is_selected[order[:count]] = True
        token_quota -= int(token_counts[order[:count]].sum())
        order = order[count:]
    return is_selected


def _count_window_tokens(token_counts: np.ndarray, token_quota: int, seed: int) -> np.ndarray:
    """Return the number of tokens that each document has in the window."""
    order = permute_indices(np.arange(len(token_counts)), len(token_counts), seed)
    offsets = lengths_to_offsets(token_counts[order])
    start = int(hash_to_unit_interval(offsets[-1:], seed)[0] * offsets[-1])
    window_counts = np.zeros_like(token_counts)
    for window_start in (start, start - offsets[-1]):
        window_counts[order] += np.diff(offsets.clip(window_start, window_start + token_quota))
    return window_counts


def _count_preceding_tokens(sequences: Sequences) -> np.ndarray:
    """Return the total length of the earlier sequences of each sequence's document."""
    starts = lengths_to_offsets(sequences.length)[:-1]
    return starts - np.maximum.accumulate(np.where(sequences.offset == 0, starts, 0))


def _round_to_sequences(
    limits: np.ndarray, sequences: Sequences, thresholds: np.ndarray
) -> np.ndarray:
    """Round each document's token limit up if its fraction of a sequence exceeds the threshold."""
    indices = sequences.document_index
    remaining_counts = limits[indices] - _count_preceding_tokens(sequences)
    is_kept = remaining_counts > thresholds[indices] * sequences.length
    return np.bincount(indices, sequences.length * is_kept, len(limits)).astype(np.int64)


def sample_token_window(
    segmented: SegmentedDocuments,
    lengths: np.ndarray,
    token_counts: np.ndarray,
    token_quota: int,
    seed: int,
    policy: PackingPolicy,
    may_truncate: bool,
    cut_lengths: np.ndarray | None = None,
    examples: Ragged | None = None,
) -> SegmentedDocuments:
    """Return a sample of `token_quota` tokens. `lengths` and `token_counts` are by document index.

    The at most two documents at the ends of the window are truncated to their token count in it.
    If that is not allowed, each is taken whole with the probability of its fraction in the window.
    With `examples`, that rule applies to the sequence in which the document would be truncated.
    """
    indices = segmented.document_indices
    limits = np.zeros_like(token_counts)
    limits[indices] = _count_window_tokens(token_counts[indices], token_quota, seed)
    if not may_truncate or examples:
        thresholds = hash_to_unit_interval(np.arange(len(limits)), seed + 1)
        if may_truncate:
            limits = _round_to_sequences(limits, segmented.sequences, thresholds)
        else:
            limits = np.where(limits > thresholds * token_counts, token_counts, 0)
    selected_indices = indices[limits[indices] > 0]
    sequences, ledger = segment_documents(
        selected_indices, lengths[selected_indices], policy, cut_lengths, examples
    )
    is_truncated = limits[selected_indices] < token_counts[selected_indices]
    if is_truncated.any():
        remaining_counts = limits[sequences.document_index] - _count_preceding_tokens(sequences)
        if policy.boundary_tokens.wraps_each_sequence:  # it keeps its boundary tokens
            boundary_count = policy.boundary_token_count
            remaining_counts -= boundary_count
            body_lengths = sequences.body_length.clip(max=remaining_counts)
            sequences = sequences._replace(
                body_length=body_lengths, length=body_lengths + boundary_count
            )
        else:
            sequences = sequences._replace(length=sequences.length.clip(max=remaining_counts))
        sequences = sequences.take(np.flatnonzero(remaining_counts > 0))
        is_truncated &= np.isin(selected_indices, sequences.document_index)
        selected_indices = np.unique(sequences.document_index)
        ledger = count_segmented_tokens(
            sequences, lengths[selected_indices], int(is_truncated.sum()), policy
        )
    filter_ledger = replace(
        segmented.filter_ledger,
        unsampled_documents=len(indices) - len(selected_indices),
        unsampled_tokens=int(lengths[indices].sum() - lengths[selected_indices].sum()),
    )
    return SegmentedDocuments(selected_indices, sequences, filter_ledger, ledger)
