"""The merge rank of each pair of ids, in a cuckoo hash table: a lookup is two loads and no branch.

An entry is `left << 43 | right << 22 | rank`.
"""

import numpy as np

from distpack.kernels.hashing import HASH_KEY_1
from distpack.kernels.intrinsics import folded_multiply, ix, prefetch
from distpack.kernels.jit import inlined, kernel

NO_RANK = 1 << 22
NO_ID = (1 << 21) - 1  # greater than every token id
_EMPTY = np.uint64(0xFFFFFFFFFFFFFFFF)


@inlined
def _get_buckets(table: np.ndarray, key: np.uint64) -> tuple[np.uint64, np.uint64]:
    key_hash, mask = folded_multiply(key, HASH_KEY_1), ix(len(table) - 1)
    return key_hash & mask, key_hash >> ix(32) & mask


@inlined
def get_pair_key(left: int, right: int) -> np.uint64:
    return ix(left) << ix(43) | ix(right) << ix(22)


@inlined
def prefetch_rank(table: np.ndarray, key: np.uint64) -> None:
    first, second = _get_buckets(table, key)
    prefetch(table, first)
    prefetch(table, second)


@inlined
def get_merge_rank(table: np.ndarray, key: np.uint64) -> int:
    """Return the rank of a pair, or a value in [NO_RANK, 2 * NO_RANK) if it has none."""
    first, second = _get_buckets(table, key)
    difference = min(table[first] ^ key, table[second] ^ key)
    # LLVM compiles `min(difference, NO_RANK)` to a branch, which is unpredictable.
    is_absent = np.int64(difference >= ix(NO_RANK))
    return np.int64(difference) & NO_RANK - 1 | is_absent << 22  # type: ignore[return-value]


@kernel
def _insert_pairs(table: np.ndarray, keys: np.ndarray) -> bool:
    """Insert `keys`, whose indices are their ranks. Return False if `table` is too full.

    A duplicate pair gets the rank of its last occurrence, as in `tokenizers`.
    """
    for rank in range(len(keys) - 1, -1, -1):
        entry, bucket = keys[rank] | ix(rank), _get_buckets(table, keys[rank])[0]
        if get_merge_rank(table, keys[rank]) < NO_RANK:
            continue
        for _ in range(500):
            entry, table[bucket] = table[bucket], entry
            if entry == _EMPTY:
                break
            first, second = _get_buckets(table, entry >> ix(22) << ix(22))
            bucket = first ^ second ^ bucket
        if entry != _EMPTY:
            return False
    return True


def build_rank_table(left_ids: np.ndarray, right_ids: np.ndarray) -> np.ndarray:
    keys = (left_ids << 43 | right_ids << 22).view(np.uint64)
    bucket_count = 1 << (len(left_ids) * 9 // 4).bit_length()
    while not _insert_pairs(table := np.full(bucket_count, _EMPTY), keys):
        bucket_count *= 2
    return table
