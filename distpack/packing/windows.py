"""First-fit and next-fit packing, applied independently to windows of `WINDOW_SIZE` sequences."""

import numpy as np

from distpack.kernels.hashing import permute_indices
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel

WINDOW_SIZE = 1 << 16


@kernel
def _pack_window(
    lengths: np.ndarray,
    max_sequences: int,
    use_first_fit: bool,
    free_tokens: np.ndarray,
    sequence_counts: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Assign rows by first fit, or by next fit if `use_first_fit` is false.

    `free_tokens` is a segment tree: each leaf is the free space of one row, and each internal node
    is the maximum of its children.
    """
    leaf_count, last_row = len(sequence_counts), 0
    for i in range(len(lengths)):
        node = 1
        while use_first_fit and node < leaf_count:
            node = 2 * node + (free_tokens[ix(2 * node)] < lengths[i])
        if not use_first_fit:
            last_row += free_tokens[leaf_count + last_row] < lengths[i]
            node = leaf_count + last_row
        row_indices[i] = node - leaf_count
        sequence_counts[ix(node - leaf_count)] += 1
        free_tokens[ix(node)] = (
            free_tokens[ix(node)] - lengths[i]
            if sequence_counts[ix(node - leaf_count)] < max_sequences
            else 0
        )
        while use_first_fit and node > 1:
            node >>= 1
            free_tokens[ix(node)] = max(free_tokens[ix(2 * node)], free_tokens[ix(2 * node + 1)])


def assign_rows_in_windows(
    lengths: np.ndarray, seq_len: int, strategy: str, max_sequences: int | None, seed: int
) -> np.ndarray:
    """Return the row index of each sequence. The indices are consecutive from 0."""
    row_indices, row_count = np.empty(len(lengths), np.int64), 0
    max_sequences, use_first_fit = max_sequences or seq_len, strategy != "similar-length"
    for start in range(0, len(lengths), WINDOW_SIZE):
        window = lengths[start : start + WINDOW_SIZE].astype(np.int64)
        order = np.arange(len(window))
        if strategy == "random":
            order = permute_indices(order, len(window), seed ^ start)
        elif strategy == "similar-length":
            order = np.argsort(-window, kind="stable")
        sequence_counts = np.zeros(1 << (len(window) - 1).bit_length(), np.int64)
        free_tokens = np.full(2 * len(sequence_counts), seq_len)
        window_rows = np.empty(len(window), np.int64)
        _pack_window(
            window[order], max_sequences, use_first_fit, free_tokens, sequence_counts, window_rows
        )
        row_indices[start + order] = row_count + window_rows
        row_count += int(window_rows.max()) + 1
    return row_indices
