"""The token ids of each word, stored in the word's bucket, so that a hit reads one cache line.

A bucket's value is up to 15 bytes of ids, with their byte count in the top byte. If the ids do not
fit or the word is long, the value is the offset of a record in `records`, then the byte count of
the ids, tagged with `_HAS_RECORD`. A record is the ids followed by the word.

The threads of a process share one cache. Lookups take no lock: a bucket is written once, by the
holder of the lock, and a release store of its key publishes it. To grow or clear the cache, the
writer replaces all arrays together, and a running lookup finishes on the old ones. The ids of a
word never vary, so the output does not depend on which thread inserted what.
"""

import threading
from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import (
    copy_items,
    ix,
    load_uint64,
    prefetch,
    store_release,
    store_uint64,
)
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BUFFER_PADDING, BufferPool, Ragged
from distpack.kernels.spans import copy_with_overrun
from distpack.tokenizer.pre_tokenization.text_batch import WORD_BREAK, Spans
from distpack.tokenizer.pre_tokenization.word_buckets import (
    BLOCK_WORDS,
    LONG_WORD_TAG,
    allocate_buckets,
    allocate_keys,
    compute_block_keys,
    find_bucket,
    get_block_key,
    get_grown_word_count,
    get_home_bucket,
    get_word_capacity,
    is_long_word_equal,
)

MAX_WORDS = 3_800_000
MAX_RECORD_BYTES = 192 << 20
_VALUE_BYTES = 16
_HAS_RECORD = np.uint64(0xFF << 56)


class _CacheArrays(NamedTuple):
    buckets: np.ndarray
    records: np.ndarray
    used_buckets: np.ndarray  # in order of insertion


class Misses(NamedTuple):
    """The words that are not cached. The ids of word `i` belong before `hit_ids[positions[i]]`."""

    words: Spans
    positions: np.ndarray


@kernel
def _copy_cached_ids(
    cache: _CacheArrays, words: Spans, keys: np.ndarray, out: np.ndarray, misses: Misses
) -> tuple[int, int]:
    """Write the ids of the cached words to the bytes `out`, and the other words to `misses`.

    Return the byte count, or -1 if `out` is too small, and the miss count.
    """
    buckets = cache.buckets
    spare_bytes = len(out) - _VALUE_BYTES * len(words.starts) - BUFFER_PADDING
    byte_count = miss_count = 0
    for block_start in range(0, len(words.starts), BLOCK_WORDS):
        for i in range(compute_block_keys(buckets, words, block_start, keys)):
            low, high, bucket = get_block_key(keys, i)
            bucket, is_cached = find_bucket(buckets, low, high, bucket)
            if is_cached:
                value_low, value_high = buckets[bucket + ix(2)], buckets[bucket + ix(3)]
                if value_high < _HAS_RECORD:
                    store_uint64(out, byte_count, value_low)
                    store_uint64(out, byte_count + 8, value_high)
                    byte_count += np.int64(value_high >> ix(56))  # type: ignore[assignment]
                    continue
                offset = np.int64(value_low)
                size: int = np.int64(value_high ^ _HAS_RECORD)  # type: ignore[assignment]
                if high < LONG_WORD_TAG or is_long_word_equal(
                    words, block_start + i, cache.records, offset + size
                ):
                    spare_bytes -= max(size - _VALUE_BYTES, 0)
                    if spare_bytes < 0:
                        return -1, 0
                    copy_with_overrun(cache.records, offset, out, byte_count, size)
                    byte_count += size
                    continue
            misses.words.starts[ix(miss_count)] = words.starts[ix(block_start + i)]
            misses.words.ends[ix(miss_count)] = words.ends[ix(block_start + i)]
            misses.positions[ix(miss_count)] = byte_count
            miss_count += 1
    return byte_count, miss_count


@kernel
def _insert_words(
    cache: _CacheArrays,
    word_count: int,
    record_bytes: int,
    words: Spans,
    id_bytes: Ragged,
    keys: np.ndarray,
) -> tuple[int, int]:
    """Insert the words whose keys are absent. Return the new `word_count` and `record_bytes`."""
    buckets = cache.buckets
    for block_start in range(0, len(words.starts), BLOCK_WORDS):
        for i in range(compute_block_keys(buckets, words, block_start, keys)):
            low, high, bucket = get_block_key(keys, i)
            bucket, is_cached = find_bucket(buckets, low, high, bucket)
            if is_cached:
                continue
            offset = id_bytes.offsets[ix(block_start + i)]
            size = id_bytes.offsets[ix(block_start + i + 1)] - offset
            if size < _VALUE_BYTES and high < LONG_WORD_TAG:
                value_low = load_uint64(id_bytes.values, offset)
                value_high = load_uint64(id_bytes.values, offset + 8) & ~_HAS_RECORD
                value_high |= ix(size << 56)
            else:
                value_low, value_high = ix(record_bytes), _HAS_RECORD | ix(size)
                start = words.starts[block_start + i]
                length = words.ends[block_start + i] - start
                copy_items(id_bytes.values, offset, cache.records, record_bytes, size)
                copy_items(words.data, start, cache.records, record_bytes + size, length)
                record_bytes += size + length
            buckets[bucket + ix(2)], buckets[bucket + ix(3)] = value_low, value_high
            buckets[bucket] = low
            store_release(buckets, bucket + ix(1), high)
            cache.used_buckets[ix(word_count)] = bucket
            word_count += 1
    return word_count, record_bytes


@kernel
def _copy_buckets(source: _CacheArrays, word_count: int, target: _CacheArrays) -> None:
    old, new = source.buckets, target.buckets
    for i in range(word_count):
        prefetch(old, source.used_buckets[ix(min(i + 32, word_count - 1))])
        upcoming = ix(source.used_buckets[ix(min(i + 16, word_count - 1))])
        prefetch(new, get_home_bucket(new, old[upcoming], old[upcoming + ix(1)]))
        old_bucket = ix(source.used_buckets[i])
        low, high = old[old_bucket], old[old_bucket + ix(1)]
        bucket = find_bucket(new, low, high, get_home_bucket(new, low, high))[0]
        target.used_buckets[i] = bucket
        for field_index in range(4):
            new[bucket + ix(field_index)] = old[old_bucket + ix(field_index)]


def _allocate_arrays(word_count: int, record_bytes: int) -> _CacheArrays:
    buckets = allocate_buckets(word_count)
    # Only the pages that are written use memory, so a large reserve makes growth rare.
    records = np.empty(max(2 * record_bytes, buckets.nbytes) + BUFFER_PADDING, np.uint8)
    return _CacheArrays(buckets, records, np.empty(get_word_capacity(buckets), np.uint32))


class IdCache:
    """A thread-safe map from words to ids, which is cleared when full.

    WORD_BREAK is cached, with no ids. The other separators are always misses.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._lock = np.dtype(dtype), threading.Lock()
        self._clear()

    def _clear(self) -> None:
        arrays = _allocate_arrays(4, 0)
        word_break = Spans.from_ragged(Ragged.from_bytes([bytes([WORD_BREAK])]))
        self._word_count, self._record_bytes = _insert_words(
            arrays, 0, 0, word_break, Ragged.from_bytes([b""]), allocate_keys()
        )
        self._arrays = arrays

    def look_up_words(self, words: Spans, buffers: BufferPool) -> tuple[np.ndarray, Misses]:
        """Return the concatenated ids of the cached words, and the misses, both in `buffers`."""
        word_count, item_size = len(words.starts), self._dtype.itemsize
        starts, ends, positions = (
            buffers.get_buffer(name, word_count, np.int64)
            for name in ("miss_starts", "miss_ends", "miss_positions")
        )
        misses, capacity = (
            Misses(Spans(words.data, starts, ends), positions),
            _VALUE_BYTES * word_count,
        )
        while True:
            out = buffers.get_buffer("hit_ids", capacity, np.uint8)
            byte_count, miss_count = _copy_cached_ids(
                self._arrays, words, allocate_keys(), out, misses
            )
            if byte_count >= 0:
                miss_words = Spans(words.data, starts[:miss_count], ends[:miss_count])
                hit_ids = out[:byte_count].view(self._dtype)
                return hit_ids, Misses(miss_words, positions[:miss_count] // item_size)
            capacity = 2 * len(out)

    def insert_words(self, words: Ragged, ids: Ragged) -> None:
        """Cache `ids`, whose values have the cache's dtype and BUFFER_PADDING."""
        id_bytes = Ragged(ids.values.view(np.uint8), ids.offsets * self._dtype.itemsize)
        with self._lock:
            if self._word_count > MAX_WORDS or self._record_bytes > MAX_RECORD_BYTES:
                self._clear()
            self._reserve(
                self._word_count + words.size,
                self._record_bytes + int(words.offsets[-1] + id_bytes.offsets[-1]),
            )
            self._word_count, self._record_bytes = _insert_words(
                self._arrays,
                self._word_count,
                self._record_bytes,
                Spans.from_ragged(words),
                id_bytes,
                allocate_keys(),
            )

    def _reserve(self, word_count: int, record_bytes: int) -> None:
        old = self._arrays
        if word_count > len(old.used_buckets):
            word_count = get_grown_word_count(word_count)
        elif record_bytes + BUFFER_PADDING <= len(old.records):
            return
        new = _allocate_arrays(word_count, record_bytes)
        new.records[: self._record_bytes] = old.records[: self._record_bytes]
        _copy_buckets(old, self._word_count, new)
        self._arrays = new
