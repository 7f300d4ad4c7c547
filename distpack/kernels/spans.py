"""Batched copies of spans of a flat array."""

import numpy as np

from distpack.kernels.intrinsics import copy_32_bytes, copy_items
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import BUFFER_PADDING, Ragged, lengths_to_offsets


@inlined
def copy_with_overrun(
    source: np.ndarray, start: int, target: np.ndarray, target_start: int, size: int
) -> None:
    """Copy a span that is usually short. May also copy up to 32 bytes that follow it."""
    copy_32_bytes(source, start, target, target_start)
    if size * source.itemsize > 32:
        copy_items(source, start, target, target_start, size)


@kernel
def _copy_spans(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
    item_size: int,
) -> None:
    for i in range(len(starts)):
        copy_items(
            source,
            starts[i] * item_size,
            target,
            target_starts[i] * item_size,
            lengths[i] * item_size,
        )


def copy_spans(
    source: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
) -> None:
    """Copy `lengths[i]` items from `source[starts[i]]` to `target[target_starts[i]]`."""
    if source.dtype != target.dtype:
        raise TypeError(
            f"source and target must have the same dtype, got {source.dtype} and {target.dtype}."
        )
    # Convert each argument to a fixed numba type, so that the kernel is compiled once.
    source_bytes = source.view(np.uint8)
    source_bytes.flags.writeable = False
    starts, lengths, target_starts = (
        np.require(array, np.int64, ["C", "W"]) for array in (starts, lengths, target_starts)
    )
    _copy_spans(
        source_bytes, starts, lengths, target.view(np.uint8), target_starts, source.itemsize
    )


def gather_spans(source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    offsets = lengths_to_offsets(lengths)
    values = np.empty(offsets[-1] + BUFFER_PADDING, source.dtype)
    copy_spans(source, starts, lengths, values, offsets)
    return Ragged(values, offsets)


def take_lists(lists: Ragged, indices: np.ndarray) -> Ragged:
    starts = lists.offsets[indices]
    return gather_spans(lists.values, starts, lists.offsets[indices + 1] - starts)
