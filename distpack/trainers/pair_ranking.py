"""The driver side of BPE training: the count of every pair, and the top-ranked pairs.

Pairs rank by descending count, then by ascending (left id, right id). Given the characters of the
tokens as `texts`, ties rank by descending (left text, right text) instead.

A binary heap of (count, pair) rows holds the pairs whose count is at least `min_count`. A row is
added whenever a count increases, and is corrected only when it reaches the root, so each such pair
has a row with at least its count. When the heap is empty, a scan of the table refills it with a
lower `min_count`.
"""

import numpy as np

from distpack.kernels.int_map import (
    create_map,
    find_or_insert,
    get_capacity,
    get_home_bucket,
    get_value,
    resize_map,
)
from distpack.kernels.intrinsics import ix, prefetch
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged, ensure_capacity

_MIN_COUNT_DIVISOR = 256  # the ratio of the maximum count to `min_count` after a scan


@inlined
def _get_row(heap: np.ndarray, index: int) -> tuple[int, int]:
    return heap[ix(2 * index)], heap[ix(2 * index + 1)]


@inlined
def _set_row(heap: np.ndarray, index: int, row: tuple[int, int]) -> None:
    heap[ix(2 * index)], heap[ix(2 * index + 1)] = row


@inlined
def _has_greater_text(texts: Ragged, pair: int, other_pair: int) -> bool:
    shift = 32 if pair >> 32 != other_pair >> 32 else 0
    token_id, other_id = pair >> shift & 0xFFFFFFFF, other_pair >> shift & 0xFFFFFFFF
    start, other_start = texts.offsets[ix(token_id)], texts.offsets[ix(other_id)]
    length = texts.offsets[ix(token_id + 1)] - start
    other_length = texts.offsets[ix(other_id + 1)] - other_start
    for i in range(min(length, other_length)):
        if texts.values[ix(start + i)] != texts.values[ix(other_start + i)]:
            return texts.values[ix(start + i)] > texts.values[ix(other_start + i)]
    return length > other_length


@inlined
def _ranks_above(row: tuple[int, int], other: tuple[int, int], texts: Ragged | None) -> bool:
    if texts is None:  # numba removes the other branch
        return (row[0] > other[0]) | ((row[0] == other[0]) & (row[1] < other[1]))
    return row[0] > other[0] or (row[0] == other[0] and _has_greater_text(texts, row[1], other[1]))


@inlined
def _sift_up(heap: np.ndarray, index: int, row: tuple[int, int], texts: Ragged | None) -> None:
    """Write `row` at the free leaf `index`, and restore the heap order."""
    while index and _ranks_above(row, _get_row(heap, (index - 1) >> 1), texts):
        _set_row(heap, index, _get_row(heap, (index - 1) >> 1))
        index = (index - 1) >> 1
    _set_row(heap, index, row)


@inlined
def _remove_root(heap: np.ndarray, last_index: int, texts: Ragged | None) -> None:
    index = np.int64(0)
    while 2 * index + 2 <= last_index:
        child = 2 * index + 1
        child += _ranks_above(_get_row(heap, child + 1), _get_row(heap, child), texts)
        _set_row(heap, index, _get_row(heap, child))
        index = child
    _sift_up(heap, index, _get_row(heap, last_index), texts)


@kernel
def _apply_deltas(
    pair_counts: np.ndarray,
    deltas: np.ndarray,
    min_count: int,
    heap: np.ndarray,
    heap_size: int,
    texts: Ragged | None,
) -> tuple[int, int]:
    """Return the number of new keys, and the new `heap_size`."""
    new_key_count = 0
    for i in range(0, len(deltas), 2):
        prefetch(
            pair_counts, get_home_bucket(pair_counts, deltas[ix(min(i + 48, len(deltas) - 2))])
        )
        pair, delta = deltas[i], deltas[i + 1]
        value_index = ix(find_or_insert(pair_counts, pair))
        new_key_count += pair_counts[value_index] == 0
        pair_counts[value_index] += delta
        if (delta > 0) & (pair_counts[value_index] >= min_count):
            _sift_up(heap, heap_size, (pair_counts[value_index], pair), texts)
            heap_size += 1
    return new_key_count, heap_size


@kernel
def _fill_heap(
    pair_counts: np.ndarray, min_count: int, heap: np.ndarray, texts: Ragged | None
) -> int:
    heap_size = 0
    for offset in range(0, len(pair_counts), 2):
        if pair_counts[ix(offset + 1)] >= min_count:
            _sift_up(heap, heap_size, (pair_counts[offset + 1], pair_counts[offset] - 1), texts)
            heap_size += 1
    return heap_size


@kernel
def _select_top_pairs(
    pair_counts: np.ndarray,
    min_count: int,
    heap: np.ndarray,
    heap_size: int,
    top_pairs: np.ndarray,
    texts: Ragged | None,
) -> tuple[int, int]:
    """Write the top rows to `top_pairs`, leaving them in the heap. Return the sizes of both."""
    top_count = 0
    while heap_size and 2 * top_count < len(top_pairs):
        row_count, pair = _get_row(heap, 0)
        count = get_value(pair_counts, pair)
        heap_size -= 1
        _remove_root(heap, heap_size, texts)
        if min_count <= count < row_count:
            _sift_up(heap, heap_size, (count, pair), texts)
            heap_size += 1
        elif count == row_count and (not top_count or top_pairs[2 * top_count - 1] != pair):
            _set_row(top_pairs, top_count, (count, pair))
            top_count += 1
    for i in range(top_count):
        _sift_up(heap, heap_size + i, _get_row(top_pairs, i), texts)
    return heap_size + top_count, top_count


class PairRanking:
    texts: Ragged | None = None  # if set, it must have every token of the pairs

    def __init__(self, expected_pair_count: int) -> None:
        self._pair_counts, self._key_count = create_map(expected_pair_count), 0
        self._heap, self._heap_size = np.empty(0, np.int64), 0
        self._min_count = np.iinfo(np.int64).max

    def apply_deltas(self, deltas: np.ndarray) -> None:
        """Add flattened (pair, count delta) rows to the counts."""
        delta_count = len(deltas) // 2
        if self._key_count + delta_count > get_capacity(self._pair_counts):
            capacity = 3 * (self._key_count + delta_count) // 2
            self._pair_counts, self._key_count = resize_map(self._pair_counts, capacity)
        self._heap = ensure_capacity(self._heap, 2 * (self._heap_size + delta_count))
        deltas = deltas.view()
        deltas.flags.writeable = False
        new_key_count, self._heap_size = _apply_deltas(
            self._pair_counts, deltas, self._min_count, self._heap, self._heap_size, self.texts
        )
        self._key_count += new_key_count

    def remove_pair(self, left: int, right: int, count: int) -> None:
        """Stop ranking a pair whose current count is `count`."""
        self.apply_deltas(np.array([left << 32 | right, -count]))

    def get_top_pairs(self, max_count: int) -> list[tuple[int, int, int]]:
        """Return up to `max_count` pairs in rank order, as (count, left id, right id).

        The result is empty only if no pair has a positive count.
        """
        top_pairs = np.empty(2 * max_count, np.int64)
        while True:
            self._heap_size, top_count = _select_top_pairs(
                self._pair_counts,
                self._min_count,
                self._heap,
                self._heap_size,
                top_pairs,
                self.texts,
            )
            if top_count or self._min_count == 1:
                break
            self._min_count = max(int(self._pair_counts[1::2].max()) // _MIN_COUNT_DIVISOR, 1)
            self._heap = np.empty(2 * self._key_count, np.int64)
            self._heap_size = _fill_heap(self._pair_counts, self._min_count, self._heap, self.texts)
        rows = top_pairs[: 2 * top_count].reshape(-1, 2).tolist()
        return [(count, pair >> 32, pair & 0xFFFFFFFF) for count, pair in rows]
