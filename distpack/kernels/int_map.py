"""A hash map from non-negative int64 keys to int64 values, with linear probing.

The map is one flat array of (key + 1, value) cells, so zeroed memory is an empty map and the value
of an absent key is 0. The caller must resize the map before it exceeds `get_capacity` entries.
"""

import numpy as np

from distpack.kernels.hashing import HASH_KEY_1
from distpack.kernels.intrinsics import folded_multiply, ix
from distpack.kernels.jit import inlined, kernel


def create_map(key_count: int) -> np.ndarray:
    """Return an empty map with a capacity of at least `key_count` entries."""
    return np.zeros(2 << max(key_count + key_count // 2, 8).bit_length(), np.int64)


def get_capacity(cells: np.ndarray) -> int:
    return len(cells) // 3


@inlined
def get_home_bucket(cells: np.ndarray, key: int) -> int:
    return np.int64(folded_multiply(key, HASH_KEY_1) & ix(len(cells) - 2))  # type: ignore[return-value]


@inlined
def find_value_index(cells: np.ndarray, key: int) -> int:
    index = get_home_bucket(cells, key)
    while cells[ix(index)] != key + 1 and cells[ix(index)] != 0:
        index = (index + 2) & (len(cells) - 2)
    return index + 1


@inlined
def get_value(cells: np.ndarray, key: int) -> int:
    return cells[ix(find_value_index(cells, key))]


@inlined
def find_or_insert(cells: np.ndarray, key: int) -> int:
    """Return the index in `cells` of the value of `key`, inserting `key` if it is absent."""
    index = find_value_index(cells, key)
    cells[ix(index - 1)] = key + 1
    return index


@kernel
def _copy_entries(source: np.ndarray, target: np.ndarray) -> int:
    entry_count = 0
    for index in range(0, len(source), 2):
        if source[index + 1] != 0:
            target[find_or_insert(target, source[index] - 1)] = source[index + 1]
            entry_count += 1
    return entry_count


def resize_map(cells: np.ndarray, key_count: int) -> tuple[np.ndarray, int]:
    """Return a copy with a capacity of at least `key_count` entries, and its entry count.

    Entries whose value is 0 are not copied.
    """
    resized = create_map(key_count)
    return resized, _copy_entries(cells, resized)
