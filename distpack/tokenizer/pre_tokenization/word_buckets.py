"""The keys and the linear probing of the hash tables whose keys are words.

A bucket is four uint64: two for the key, and two for the table's value. The key of a word of up to
15 bytes is the word, with its length in the top byte. The key of a longer word is its hash and its
tagged length, so the table must verify a match against the word's bytes. The second half of a key
is never 0, which marks an empty bucket.

Tables grow by reinserting their words in order of first occurrence. Frequent words occur early,
so they stay in their home buckets and need no second probe.
"""

import numpy as np

from distpack.kernels.hashing import HASH_KEY_1, HASH_KEY_2, LOW_BYTE_MASKS, hash_span
from distpack.kernels.intrinsics import folded_multiply, ix, load_acquire, load_uint64, prefetch
from distpack.kernels.jit import inlined
from distpack.tokenizer.pre_tokenization.text_batch import Spans

BLOCK_WORDS = 256  # words whose buckets are prefetched together
LONG_WORD_TAG = np.uint64(0xFF << 56)
_LOW_MASKS = LOW_BYTE_MASKS[np.minimum(np.arange(16), 8)]
_HIGH_MASKS = LOW_BYTE_MASKS[np.maximum(np.arange(16) - 8, 0)]


def allocate_buckets(word_count: int) -> np.ndarray:
    """Return empty buckets for at least `word_count` words. No bucket spans two cache lines."""
    bucket_count = 1 << (3 * word_count // 2 + 1).bit_length()
    memory = np.zeros(4 * bucket_count + 8, np.uint64)
    alignment_offset = -memory.ctypes.data % 64 // 8
    return memory[alignment_offset : alignment_offset + 4 * bucket_count]


def get_word_capacity(buckets: np.ndarray) -> int:
    return len(buckets) // 6  # a maximum load factor of 2/3


def get_grown_word_count(word_count: int) -> int:
    """Return the number of words to allocate for when `word_count` words no longer fit."""
    if word_count >= 1 << 19:
        return word_count + 2 * BLOCK_WORDS
    # While memory is no concern, large steps save reinsertions and keep collisions rare.
    return max(3 * word_count, 1 << 19 if word_count >= 1 << 15 else 0)


def allocate_keys() -> np.ndarray:
    return np.empty(3 * BLOCK_WORDS, np.uint64)


@inlined
def get_home_bucket(buckets: np.ndarray, low: np.uint64, high: np.uint64) -> np.uint64:
    """Return the first bucket of a cache line, so that the second probe reads the same line."""
    return folded_multiply(low ^ HASH_KEY_1, high ^ HASH_KEY_2) & ix(len(buckets) - 8)


@inlined
def get_next_bucket(buckets: np.ndarray, bucket: np.uint64) -> np.uint64:
    return (bucket + ix(4)) & ix(len(buckets) - 4)


@inlined
def compute_block_keys(
    buckets: np.ndarray, words: Spans, block_start: int, keys: np.ndarray
) -> int:
    """Write the key and home bucket of each word of a block to `keys`. Return the word count."""
    block_size = min(BLOCK_WORDS, len(words.starts) - block_start)
    for i in range(block_size):
        start = words.starts[ix(block_start + i)]
        length = words.ends[ix(block_start + i)] - start
        if length < 16:
            low = load_uint64(words.data, start) & _LOW_MASKS[ix(length)]
            high = load_uint64(words.data, start + 8) & _HIGH_MASKS[ix(length)] | ix(length << 56)
        else:
            low, high = hash_span(words.data, start, start + length), LONG_WORD_TAG | ix(length)
        bucket = get_home_bucket(buckets, low, high)
        prefetch(buckets, bucket)
        keys[ix(3 * i)], keys[ix(3 * i + 1)], keys[ix(3 * i + 2)] = low, high, bucket
    return block_size


@inlined
def get_block_key(keys: np.ndarray, index: int) -> tuple[np.uint64, np.uint64, np.uint64]:
    return keys[ix(3 * index)], keys[ix(3 * index + 1)], keys[ix(3 * index + 2)]


@inlined
def find_bucket(
    buckets: np.ndarray, low: np.uint64, high: np.uint64, bucket: np.uint64
) -> tuple[np.uint64, bool]:
    """Probe from `bucket`. Return the key's bucket and True, or an empty bucket and False."""
    while True:
        stored_high = load_acquire(buckets, bucket + ix(1))
        if stored_high == high and buckets[bucket] == low:
            return bucket, True
        if stored_high == 0:
            return bucket, False
        bucket = get_next_bucket(buckets, bucket)


@inlined
def is_long_word_equal(words: Spans, word_index: int, data: np.ndarray, offset: int) -> bool:
    """Return whether the bytes at `data[offset]` are those of a word of at least 8 bytes."""
    start = words.starts[ix(word_index)]
    last = words.ends[ix(word_index)] - start - 8
    diff = load_uint64(words.data, start + last) ^ load_uint64(data, offset + last)
    i = 0
    while i < last and not diff:
        diff = load_uint64(words.data, start + i) ^ load_uint64(data, offset + i)
        i += 8
    return not diff
