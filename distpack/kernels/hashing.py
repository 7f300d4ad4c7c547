"""Integer hashes and the seeded permutation.

They determine shuffles, validation splits and the partitions of spilled word counts, so they are
part of the file formats: changing one changes users' outputs.
"""

import numpy as np

from distpack.kernels.intrinsics import folded_multiply, ix, load_uint64
from distpack.kernels.jit import inlined, kernel

HASH_KEY_1 = np.uint64(0x9E3779B97F4A7C15)
HASH_KEY_2 = np.uint64(0xD6E8FEB86659FD93)
# LOW_BYTE_MASKS[n] selects the first n bytes of a little-endian uint64.
LOW_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


@inlined
def hash_integer(value: int, seed: int) -> np.uint64:
    return folded_multiply(
        folded_multiply(ix(value) ^ HASH_KEY_1, HASH_KEY_2) ^ ix(seed), HASH_KEY_1
    )


@inlined
def hash_span(data: np.ndarray, start: int, end: int) -> np.uint64:
    """Hash `data[start:end]`. Reads up to 16 bytes past `end`."""
    state = ix(end - start) ^ HASH_KEY_2
    while end - start > 16:
        low, high = load_uint64(data, start), load_uint64(data, start + 8)
        state = folded_multiply(low ^ HASH_KEY_1, high ^ state) + (state ^ low)
        start += 16
    low = load_uint64(data, start) & LOW_BYTE_MASKS[ix(min(end - start, 8))]
    high = load_uint64(data, start + 8) & LOW_BYTE_MASKS[ix(max(end - start - 8, 0))]
    return folded_multiply(folded_multiply(low ^ HASH_KEY_1, high ^ state) ^ state, HASH_KEY_2)


@inlined
def permute_index(index: int, size: int, seed: int) -> int:
    """Return the position of `index` in a seeded permutation of `range(size)`.

    A Feistel network permutes the range of the next power of four. It is applied again until the
    result is less than `size` (cycle walking).
    """
    half_bits = 1
    while 1 << 2 * half_bits < size:
        half_bits += 1
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for i in range(6):
            left, right = right, left ^ (np.int64(hash_integer(right << 3 | i, seed)) & mask)  # type: ignore[assignment]
        index = left << half_bits | right
        if index < size:
            return index


@kernel
def _hash_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(starts)):
        out[i] = hash_span(data, starts[i], ends[i])


@kernel
def _hash_integers(values: np.ndarray, seed: int) -> None:
    for i in range(len(values)):
        values[i] = hash_integer(values[i], seed)


@kernel
def _permute_indices(indices: np.ndarray, size: int, seed: int) -> None:
    for i in range(len(indices)):
        indices[i] = permute_index(indices[i], size, seed)


def hash_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(starts), np.uint64)
    _hash_spans(data, starts, ends, hashes)
    return hashes


def hash_integers(values: np.ndarray, seed: int) -> np.ndarray:
    hashes = values.astype(np.uint64)
    _hash_integers(hashes.reshape(-1), seed)
    return hashes


def derive_seed(seed: int, *keys: int) -> int:
    for key in keys:
        seed = int(hash_integers(np.array([key]), seed)[0] >> np.uint64(1))
    return seed


def hash_to_unit_interval(values: np.ndarray, seed: int) -> np.ndarray:
    """Return a seeded hash in [0, 1) for each of `values`."""
    return (hash_integers(values, seed) >> np.uint64(11)) / float(1 << 53)


def permute_indices(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    result = indices.astype(np.int64)
    _permute_indices(result, size, seed)
    return result
