"""MinHash sketches of word 5-grams, their band keys, and the verification of candidates.

A sketch uses one-permutation hashing: each 5-gram is hashed once, into one of 256 bins, and a bin
stores 8 bits of its minimum, or 0 if it is empty. The Jaccard similarity of two documents is
estimated as the fraction of equal bins among those that either one fills. Its standard error is at
most 0.03, and less for documents with few 5-grams, nearly all of which are then compared.
"""

import math
from typing import NamedTuple

import numpy as np

from distpack.curation.components import find_root, join_components
from distpack.curation.words import (
    WINDOW_WORDS,
    CharacterTable,
    extend_hash,
    hash_ngram,
    load_character_table,
    read_words,
    retain_last_words,
)
from distpack.kernels.hashing import hash_integer, hash_integers
from distpack.kernels.intrinsics import count_bits, ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.text_array import TextArray

SHINGLE_WORDS = 5
MIN_SKETCH_WORDS = 32  # in a shorter text, one changed word can be all that distinguishes it
BIN_COUNT = 256
SKETCH_COLUMNS = BIN_COUNT // 8  # a sketch is stored as this many uint64

_EMPTY_BIN = np.uint64(2**64 - 1)
_LOW_BITS, _HIGH_BITS = np.uint64(0x7F7F7F7F7F7F7F7F), np.uint64(0x8080808080808080)
_MISS_PROBABILITY = 0.05  # that a pair exactly at the threshold shares no band
_TARGET_BAND_COUNT = 16


@kernel
def _sketch_texts(
    table: CharacterTable,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    words: np.ndarray,
    minima: np.ndarray,
    text_indices: np.ndarray,
    sketches: np.ndarray,
) -> int:
    sketch_count = 0
    for i in range(len(starts)):
        offset, count = read_words(table, data, starts[i], ends[i], words, np.int64(0))  # type: ignore[arg-type]
        if count < MIN_SKETCH_WORDS:
            continue
        for bin_index in range(BIN_COUNT):
            minima[bin_index] = _EMPTY_BIN
        while True:
            for start in range(count - SHINGLE_WORDS + 1):
                value = hash_ngram(words, start, SHINGLE_WORDS)
                minima[value >> ix(56)] = min(minima[value >> ix(56)], value)
            if offset == ends[i]:
                break
            count = retain_last_words(words, count, SHINGLE_WORDS - 1)
            offset, count = read_words(table, data, offset, ends[i], words, count)
        for bin_index in range(BIN_COUNT):
            # The low bits of a minimum are uniform, unlike its high bits.
            value = ((minima[bin_index] & ix(0xFFFF)) * ix(255) >> ix(16)) + ix(1)
            sketches[sketch_count, bin_index] = value * ix(minima[bin_index] != _EMPTY_BIN)
        text_indices[sketch_count] = i
        sketch_count += 1
    return sketch_count


def compute_sketches(texts: TextArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the texts with at least `MIN_SKETCH_WORDS`, and their sketches."""
    indices, sketches = np.empty(len(texts), np.int64), np.empty((len(texts), BIN_COUNT), np.uint8)
    buffers = np.empty(WINDOW_WORDS, np.uint64), np.empty(BIN_COUNT, np.uint64)
    count = _sketch_texts(
        load_character_table(), texts.data, texts.starts, texts.ends, *buffers, indices, sketches
    )
    return indices[:count], sketches[:count].view(np.uint64)


class Banding(NamedTuple):
    """Two sketches of similarity `s` share each band with a probability of `s ** band_size`."""

    band_count: int
    band_size: int

    @classmethod
    def from_threshold(cls, threshold: float) -> Banding:
        """Return the most selective bands that find 95% of the pairs at `threshold`."""
        min_probability = 1 - _MISS_PROBABILITY ** (1 / _TARGET_BAND_COUNT)
        sizes = (size for size in range(16, 4, -1) if threshold**size >= min_probability)
        # Smaller bands have so few bits that unrelated documents share them.
        band_size = next(sizes, 4 if threshold >= 0.45 else 3)
        miss_probability = max(1 - threshold**band_size, 1e-9)
        return cls(math.ceil(math.log(_MISS_PROBABILITY, miss_probability)), band_size)


@kernel
def _hash_bands(
    sketches: np.ndarray, bin_orders: np.ndarray, band_size: int, keys: np.ndarray
) -> None:
    for i in range(len(sketches)):
        for band_index in range(len(bin_orders)):
            key, filled_count = ix(0), 0
            for position in range(BIN_COUNT):
                bin_index = ix(bin_orders[ix(band_index), position])
                value = ix(sketches[ix(i), bin_index])
                if value:
                    key = extend_hash(key, bin_index << ix(8) | value)
                    filled_count += 1
                    if filled_count == band_size:
                        break
            keys[i, band_index] = hash_integer(key, band_index)  # type: ignore[arg-type]


def compute_band_keys(sketches: np.ndarray, banding: Banding) -> np.ndarray:
    """Return a key for each sketch and band: a hash of the band's first filled bins."""
    ranks = hash_integers(np.arange(banding.band_count * BIN_COUNT), 0).reshape(-1, BIN_COUNT)
    keys = np.empty((len(sketches), banding.band_count), np.uint64)
    bins = np.ascontiguousarray(sketches).view(np.uint8)
    _hash_bands(bins, ranks.argsort().astype(np.uint8), banding.band_size, keys)
    return keys


@inlined
def _count_nonzero_bytes(value: np.uint64) -> int:
    return count_bits(((value & _LOW_BITS) + _LOW_BITS | value) & _HIGH_BITS)


@kernel
def _connect_similar_rows(
    rows: np.ndarray, order: np.ndarray, offsets: np.ndarray, threshold: float, parents: np.ndarray
) -> None:
    first_column = rows.shape[1] - SKETCH_COLUMNS
    for group_index in range(len(offsets) - 1):
        for right in range(offsets[group_index], offsets[group_index + 1]):
            for left in range(offsets[group_index], right):
                if parents[left] == parents[right]:
                    continue
                filled_count = unequal_count = 0
                for column in range(SKETCH_COLUMNS):
                    left_bins = rows[ix(order[left]), ix(first_column + column)]
                    right_bins = rows[ix(order[right]), ix(first_column + column)]
                    filled_count += _count_nonzero_bytes(left_bins | right_bins)
                    unequal_count += _count_nonzero_bytes(left_bins ^ right_bins)
                if (filled_count - unequal_count) / filled_count >= threshold:
                    join_components(parents, left, right)
    for index in range(len(parents)):
        parents[index] = find_root(parents, index)


def connect_similar_rows(
    rows: np.ndarray, order: np.ndarray, group_offsets: np.ndarray, threshold: float
) -> np.ndarray:
    """Compare the pairs within each group of `rows[order]`, whose last columns are sketches.

    Returns:
        For each position in `order`, the first position that similar pairs connect it to.
    """
    parents = np.arange(len(order))
    _connect_similar_rows(rows, order, group_offsets, float(threshold), parents)
    return parents
