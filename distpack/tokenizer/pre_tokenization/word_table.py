"""Word interning: assigns each distinct word an id, in order of first occurrence, and counts it.

The value of a word's bucket is its id and its count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BUFFER_PADDING, BufferPool, Ragged, ensure_capacity
from distpack.kernels.spans import copy_with_overrun
from distpack.tokenizer.pre_tokenization.text_batch import FIRST_SEPARATOR, Spans
from distpack.tokenizer.pre_tokenization.word_buckets import (
    BLOCK_WORDS,
    LONG_WORD_TAG,
    allocate_buckets,
    allocate_keys,
    compute_block_keys,
    find_bucket,
    get_block_key,
    get_grown_word_count,
    get_next_bucket,
    get_word_capacity,
    is_long_word_equal,
)

# Every table starts with the separators, so their ids are `range(SEPARATOR_COUNT)`.
SEPARATOR_COUNT = 0x100 - FIRST_SEPARATOR
_SEPARATORS = Ragged.from_bytes([bytes([byte]) for byte in range(FIRST_SEPARATOR, 0x100)])
_UNIT_WEIGHT = np.ones(1, np.int64)


class _TableArrays(NamedTuple):
    """Word `i` is `data[offsets[i]:offsets[i + 1]]`."""

    buckets: np.ndarray
    data: np.ndarray
    offsets: np.ndarray
    keys: np.ndarray


@kernel
def _intern_words(
    table: _TableArrays,
    table_size: int,
    words: Spans,
    weights: np.ndarray,
    interned_count: int,
    word_ids: np.ndarray,
) -> Any:
    """Intern `words` from index `interned_count` until all are interned or the table is full.

    `weights` has one item for each word, or one for all. Return the new `table_size` and
    `interned_count`.
    """
    buckets, weight_index_mask = table.buckets, -np.int64(len(weights) > 1)
    while interned_count < len(words.starts) and table_size + BLOCK_WORDS < len(table.offsets):
        block_size = compute_block_keys(buckets, words, interned_count, table.keys)
        for i in range(block_size):
            word_index = interned_count + i
            low, high, bucket = get_block_key(table.keys, i)
            while True:
                bucket, has_key = find_bucket(buckets, low, high, bucket)
                if not has_key:
                    start, offset = words.starts[ix(word_index)], table.offsets[ix(table_size)]
                    length = words.ends[ix(word_index)] - start
                    copy_with_overrun(words.data, start, table.data, offset, length)
                    table.offsets[ix(table_size + 1)] = offset + length
                    buckets[bucket], buckets[bucket + ix(1)] = low, high
                    buckets[bucket + ix(2)] = table_size
                    table_size += 1
                    break
                if high < LONG_WORD_TAG or is_long_word_equal(
                    words, word_index, table.data, table.offsets[buckets[bucket + ix(2)]]
                ):
                    break
                bucket = get_next_bucket(buckets, bucket)
            word_ids[ix(word_index)] = buckets[bucket + ix(2)]
            buckets[bucket + ix(3)] += ix(weights[ix(word_index & weight_index_mask)])
        interned_count += block_size
    return table_size, interned_count


@kernel
def _collect_counts(buckets: np.ndarray, counts: np.ndarray) -> None:
    """Add each count to `counts[word id]`. An empty bucket adds 0, which avoids a branch."""
    for bucket in range(0, len(buckets), 4):
        counts[buckets[ix(bucket + 2)]] += np.int64(buckets[ix(bucket + 3)])


class WordTable:
    """Interns and counts non-empty words. The spans of one call must be in ascending order."""

    def __init__(self, expected_word_count: int = 0) -> None:
        self._buffers = BufferPool()
        self._rebuild(expected_word_count, _SEPARATORS, _UNIT_WEIGHT)

    def _rebuild(self, expected_word_count: int, words: Ragged, counts: np.ndarray) -> None:
        buckets = allocate_buckets(expected_word_count + 2 * BLOCK_WORDS)
        offsets = np.zeros(get_word_capacity(buckets), np.int64)
        self._table = _TableArrays(buckets, np.zeros(0, np.uint8), offsets, allocate_keys())
        self.size = 0
        self.intern_words(Spans.from_ragged(words), counts)

    @property
    def stored_bytes(self) -> int:
        return int(self._table.offsets[self.size])

    def get_words(self, first_word_id: int = SEPARATOR_COUNT) -> Ragged:
        offsets = self._table.offsets[first_word_id : self.size + 1]
        return Ragged(self._table.data[offsets[0] :], offsets - offsets[0])

    def collect_counts(self, first_word_id: int = SEPARATOR_COUNT) -> np.ndarray:
        counts = np.zeros(self.size, np.int64)
        _collect_counts(self._table.buckets, counts)
        return counts[first_word_id:]

    def intern_words(self, words: Spans, weights: np.ndarray = _UNIT_WEIGHT) -> np.ndarray:
        """Add each word's int64 weight to its count.

        Return the id of each word, in a buffer that the next call reuses.
        """
        word_count, interned_count = len(words.starts), 0
        word_ids = self._buffers.get_buffer("word_ids", word_count, np.int32)
        while interned_count < word_count:
            max_new_bytes = int(words.ends[-1] - words.starts[interned_count])
            required_bytes = self.stored_bytes + max_new_bytes + BUFFER_PADDING
            if required_bytes > len(self._table.data):
                data = ensure_capacity(self._table.data, required_bytes)
                self._table = self._table._replace(data=data)
            self.size, interned_count = _intern_words(
                self._table, self.size, words, weights, interned_count, word_ids
            )
            if interned_count < word_count:
                self._grow()
        return word_ids[:word_count]

    def _grow(self) -> None:
        words, counts = self.get_words(0), self.collect_counts(0)
        # The interrupted call still needs its buffer, and the old buckets can be freed first.
        buffers, self._buffers = self._buffers, BufferPool()
        del self._table
        self._rebuild(get_grown_word_count(self.size), words, counts)
        self._buffers = buffers


class WordCache:
    """Caches the result of a batch function for each word. The cache is cleared when full."""

    MAX_WORDS = 3_800_000
    MAX_BYTES = 96 << 20

    def __init__(self, compute_results: Callable[[Ragged], Ragged], dtype: Any) -> None:
        self._compute_results, self._dtype = compute_results, dtype
        self._clear()

    def _clear(self) -> None:
        self._table = WordTable()
        self.results = Ragged(
            np.zeros(BUFFER_PADDING, self._dtype), np.zeros(SEPARATOR_COUNT + 1, np.int64)
        )

    def look_up_words(self, words: Spans) -> np.ndarray:
        """Return the index of each word in `results`. The result of a separator is empty."""
        if self._table.size > self.MAX_WORDS or self._table.stored_bytes > self.MAX_BYTES:
            self._clear()
        cached_count = self._table.size
        word_ids = self._table.intern_words(words)
        if self._table.size > cached_count:
            try:
                new_results = self._compute_results(self._table.get_words(cached_count))
            except BaseException:
                self._clear()
                raise
            start = self.results.offsets[cached_count]
            end = start + new_results.offsets[-1]
            values = ensure_capacity(self.results.values, end + BUFFER_PADDING)
            offsets = ensure_capacity(self.results.offsets, self._table.size + 1)
            values[start:end] = new_results.flat
            offsets[cached_count : self._table.size + 1] = new_results.offsets + start
            self.results = Ragged(values, offsets)
        return word_ids
