"""Ragged arrays: lists of lists as two flat arrays, used for words, token ids and rows."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

# Kernels load and store whole vectors, so they may access this many items past an array's end.
BUFFER_PADDING = 64


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def get_indices_within_lists(lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(length)` for each of `lengths`."""
    offsets = lengths_to_offsets(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


class Ragged(NamedTuple):
    """List `i` is `values[offsets[i]:offsets[i + 1]]`. Offsets are int64 and start at 0."""

    values: np.ndarray
    offsets: np.ndarray

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def flat(self) -> np.ndarray:
        return self.values[: self.offsets[-1]]

    def get_list(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def tolist(self) -> list[list[Any]]:
        flat, offsets = self.flat.tolist(), self.offsets.tolist()
        return [flat[start:end] for start, end in zip(offsets, offsets[1:])]

    def to_bytes(self) -> list[bytes]:
        flat, offsets = self.flat.tobytes(), self.offsets.tolist()
        return [flat[start:end] for start, end in zip(offsets, offsets[1:])]

    def to_arrow(self, large: bool = True) -> pa.Array:
        if large:
            return pa.LargeListArray.from_arrays(
                numpy_to_arrow(self.offsets), numpy_to_arrow(self.flat)
            )
        return pa.ListArray.from_arrays(
            numpy_to_arrow(self.offsets.astype(np.int32)), numpy_to_arrow(self.flat)
        )

    @classmethod
    def from_arrow(cls, array: pa.Array) -> Ragged:
        offsets = arrow_to_numpy(array.offsets).astype(np.int64)
        return cls(arrow_to_numpy(array.values)[offsets[0] : offsets[-1]], offsets - offsets[0])

    @classmethod
    def from_lists(cls, lists: Sequence[Any], dtype: DTypeLike) -> Ragged:
        offsets = lengths_to_offsets(np.fromiter(map(len, lists), np.int64, len(lists)))
        return cls(np.fromiter(chain.from_iterable(lists), dtype, offsets[-1]), offsets)

    @classmethod
    def from_bytes(cls, items: Sequence[bytes]) -> Ragged:
        offsets = lengths_to_offsets(np.fromiter(map(len, items), np.int64, len(items)))
        return cls(
            np.frombuffer(bytearray().join([*items, bytes(BUFFER_PADDING)]), np.uint8), offsets
        )

    @classmethod
    def from_strings(cls, items: Sequence[str]) -> Ragged:
        """Return one list of code points for each string."""
        offsets = lengths_to_offsets(np.fromiter(map(len, items), np.int64, len(items)))
        return cls(np.frombuffer(bytearray("".join(items), "utf-32-le"), np.int32), offsets)

    def to_strings(self) -> list[str]:
        flat, offsets = self.flat.tobytes().decode("utf-32-le"), self.offsets.tolist()
        return [flat[start:end] for start, end in zip(offsets, offsets[1:])]

    @classmethod
    def concatenate(cls, arrays: Sequence[Ragged]) -> Ragged:
        padding = np.zeros(BUFFER_PADDING, arrays[0].values.dtype)
        values = np.concatenate([*(array.flat for array in arrays), padding])
        return cls(values, lengths_to_offsets(np.concatenate([array.lengths for array in arrays])))


# pyarrow's NumPy conversions import pandas, which takes 0.25 seconds in every worker.
def numpy_to_arrow(values: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def arrow_to_numpy(array: pa.Array) -> np.ndarray:
    dtype = np.dtype(str(array.type))
    buffer = array.buffers()[1] or b""
    return np.frombuffer(buffer, dtype, len(array), array.offset * dtype.itemsize)


def ensure_capacity(array: np.ndarray, size: int) -> np.ndarray:
    """Return `array`, or a zero-extended copy if it has fewer than `size` items."""
    if size <= len(array):
        return array
    resized = np.zeros(max(size, 2 * len(array)), array.dtype)
    resized[: len(array)] = array
    return resized


class BufferPool:
    """Named buffers that are reused across batches, because page faults are expensive."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def get_buffer(self, name: str, size: int, dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized buffer of at least `size + BUFFER_PADDING` items."""
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size + BUFFER_PADDING:
            buffer = self._buffers[name] = np.empty(size + size // 4 + BUFFER_PADDING, dtype)
        return buffer
