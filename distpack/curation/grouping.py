"""Groups the rows of a uint64 matrix by their first column, a hash. The last is a document id."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from xxhash import _xxhash  # type: ignore[attr-defined]

from distpack.kernels.hashing import hash_integers
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import get_indices_within_lists
from distpack.kernels.text_array import TextArray

# All pairs of a group are compared, so its size bounds the comparisons for one document.
MAX_GROUP_SIZE = 256
_XXH3_128_ADDRESS = ctypes.cast(ctypes.CDLL(_xxhash.__file__).XXH3_128bits, ctypes.c_void_p).value


@intrinsic
def _call_wide_hash_function(_: Any, function_address: Any, data_address: Any, size: Any) -> Any:
    """Call a C function of a pointer and a size that returns a struct of two uint64."""
    result_type = types.UniTuple(types.uint64, 2)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int64 = ir.IntType(64)
        function_type = ir.FunctionType(ir.LiteralStructType([int64, int64]), [int64, int64])
        result = builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])
        halves = [builder.extract_value(result, index) for index in range(2)]
        return context.make_tuple(builder, result_type, halves)

    return result_type(types.int64, types.int64, types.int64), generate_code


@kernel
def _hash_contents(
    function_address: int, addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(sizes)):
        out[i, 0], out[i, 1] = _call_wide_hash_function(function_address, addresses[i], sizes[i])


def hash_contents(texts: TextArray) -> np.ndarray:
    """Return the low and the high half of each text's 128-bit XXH3 hash."""
    hashes = np.empty((len(texts), 2), np.uint64)
    _hash_contents(_XXH3_128_ADDRESS, texts.starts + texts.data.ctypes.data, texts.lengths, hashes)
    return hashes


@kernel
def _mark_repeated_keys(rows: np.ndarray, bit_sets: np.ndarray, is_repeated: np.ndarray) -> None:
    """The columns of `bit_sets` have the keys that were seen at least once, and at least twice."""
    mask = ix(len(bit_sets) - 1)
    for i in range(len(rows)):
        index, bit = rows[i, 0] >> ix(6) & mask, ix(1) << (rows[i, 0] & ix(63))
        bit_sets[index, 1] |= bit_sets[index, 0] & bit
        bit_sets[index, 0] |= bit
    for i in range(len(rows)):
        index, bit = rows[i, 0] >> ix(6) & mask, ix(1) << (rows[i, 0] & ix(63))
        is_repeated[i] = bit_sets[index, 1] & bit != 0


def find_run_offsets(sorted_keys: np.ndarray) -> np.ndarray:
    """Return the offset of each run of equal rows in the matrix `sorted_keys`, and its length."""
    is_boundary = np.ones(len(sorted_keys) + 1, bool)
    is_boundary[1:-1] = (sorted_keys[1:] != sorted_keys[:-1]).any(axis=1)
    return np.flatnonzero(is_boundary)


def _sort_into_buckets(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that share their key with another, sorted, and the size of each bucket."""
    bit_sets = np.zeros((1 << (len(rows) // 4).bit_length(), 2), np.uint64)
    is_repeated = np.empty(len(rows), bool)
    _mark_repeated_keys(rows, bit_sets, is_repeated)  # so that most unique keys are never sorted
    rows = rows[is_repeated]
    rows = rows[np.lexsort(rows.T[::-1])]
    sizes = np.diff(find_run_offsets(rows[:, :-1]))
    return rows[np.repeat(sizes > 1, sizes)], sizes[sizes > 1]


def link_equal_keys(rows: np.ndarray) -> np.ndarray:
    """Return `(document, first document)` for each row whose key an earlier document has."""
    rows, sizes = _sort_into_buckets(rows)
    first_ids = np.repeat(rows[np.cumsum(sizes) - sizes, -1], sizes)
    return np.column_stack([rows[:, -1], first_ids])[rows[:, -1] != first_ids]


def build_candidate_groups(rows: np.ndarray) -> np.ndarray:
    """Return `(document, group key)` for the `(band key, document)` rows that share a bucket.

    A large bucket is divided into groups, each of which also has the bucket's first document and
    the last one of the preceding group. A group's key is a hash of its members, so the groups of
    several bands that have the same members are verified once.
    """
    rows, sizes = _sort_into_buckets(rows)
    positions = get_indices_within_lists(sizes)
    is_start = positions % MAX_GROUP_SIZE == 0
    starts, group_indices = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    continued_groups = np.flatnonzero(positions[starts])
    continued_starts = starts[continued_groups]
    linking_rows = continued_starts - positions[continued_starts], continued_starts - 1
    document_ids = np.concatenate([rows[:, 1], *(rows[indices, 1] for indices in linking_rows)])
    group_indices = np.concatenate([group_indices, continued_groups, continued_groups])
    group_keys = np.zeros(len(starts), np.uint64)
    np.add.at(group_keys, group_indices, hash_integers(document_ids, 0))
    return np.column_stack([document_ids, group_keys[group_indices]])
