"""Many texts in one buffer, which kernels join and hash without a Python object for each."""

import ctypes
from collections.abc import Buffer, Iterator, Sequence
from itertools import pairwise
from typing import Any, override

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from xxhash import _xxhash  # type: ignore[attr-defined]

from distpack.kernels.intrinsics import copy_items
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BUFFER_PADDING, lengths_to_offsets

# The C function behind `xxhash.xxh3_64_intdigest`. Kernels receive its address as an argument,
# because the address differs between the processes that share their cached code.
_XXH3_ADDRESS = ctypes.cast(ctypes.CDLL(_xxhash.__file__).XXH3_64bits, ctypes.c_void_p).value


@intrinsic
def _call_hash_function(_: Any, function_address: Any, data_address: Any, size: Any) -> Any:
    """Call the C function `uint64_t (const void *, size_t)` at `function_address`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int64, pointer = ir.IntType(64), ir.IntType(8).as_pointer()
        function = builder.inttoptr(args[0], ir.FunctionType(int64, [pointer, int64]).as_pointer())
        return builder.call(function, [builder.inttoptr(args[1], pointer), args[2]])

    return types.uint64(types.int64, types.int64, types.int64), generate_code


@kernel
def _hash_texts(
    function_address: int, data_address: int, starts: np.ndarray, ends: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(starts)):
        size = ends[i] - starts[i]
        out[i] = _call_hash_function(function_address, data_address + starts[i], size)


@kernel
def _join_texts(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, terminator: int, out: np.ndarray
) -> None:
    write_offset = 0
    for i in range(len(starts)):
        copy_items(data, starts[i], out, write_offset, ends[i] - starts[i])
        write_offset += ends[i] - starts[i] + 1
        out[write_offset - 1] = terminator


def view_bytes(buffer: Buffer | np.ndarray) -> np.ndarray:
    """Return a read-only uint8 view, so that a kernel has one signature for every buffer."""
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)  # type: ignore[arg-type]


def hash_byte_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the 64-bit XXH3 hash of each byte range of the contiguous array `data`."""
    hashes = np.empty(len(starts), np.uint64)
    _hash_texts(_XXH3_ADDRESS, data.ctypes.data, starts, ends, hashes)
    return hashes


class TextArray(Sequence[bytes]):
    """Text `i` is the valid UTF-8 `data[starts[i]:ends[i]]`. `data` needs no padding."""

    def __init__(self, data: Buffer | np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self.data, self.starts, self.ends = view_bytes(data), starts, ends

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> TextArray:
        """Return `texts` as a `TextArray`. A single text, which may be large, is not copied."""
        if isinstance(texts, TextArray):
            return texts
        offsets = lengths_to_offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
        return cls(texts[0] if len(texts) == 1 else b"".join(texts), offsets[:-1], offsets[1:])

    @classmethod
    def concatenate(cls, arrays: Sequence[TextArray]) -> TextArray:
        offsets = lengths_to_offsets(np.concatenate([array.lengths for array in arrays]) + 1)
        data = np.empty(offsets[-1], np.uint8)
        first_indices = lengths_to_offsets(np.fromiter(map(len, arrays), np.int64))
        for array, (start, end) in zip(arrays, pairwise(offsets[first_indices])):
            _join_texts(array.data, array.starts, array.ends, 0, data[start:end])
        return cls(data, offsets[:-1], offsets[1:] - 1)

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.starts

    @override
    def __len__(self) -> int:
        return len(self.starts)

    @override
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.select_texts(index)
        return self.data[self.starts[index] : self.ends[index]].tobytes()

    @override
    def __iter__(self) -> Iterator[bytes]:
        slices = map(slice, self.starts.tolist(), self.ends.tolist())
        return map(bytes, map(self.data.data.__getitem__, slices))

    def select_texts(self, selection: np.ndarray | slice) -> TextArray:
        """Return the texts that a mask, indices or a slice selects, without copying `data`."""
        return TextArray(self.data, self.starts[selection].copy(), self.ends[selection].copy())

    def join_texts(self, terminator: int) -> tuple[np.ndarray, int]:
        """Return a padded buffer with the byte `terminator` after each text, and its used size."""
        size = int(self.lengths.sum()) + len(self)
        joined = np.empty(size + BUFFER_PADDING, np.uint8)
        joined[size:] = 0
        _join_texts(self.data, self.starts, self.ends, terminator, joined)
        return joined, size

    def hash_texts(self) -> np.ndarray:
        """Return the 64-bit XXH3 hash of each text."""
        return hash_byte_spans(self.data, self.starts, self.ends)
