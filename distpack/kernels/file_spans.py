"""Reads many byte ranges of a local file into one array, without a Python call for each."""

import numpy as np
from numba import types

from distpack.kernels.jit import kernel

_pread = types.ExternalFunction(
    "pread", types.int64(types.int32, types.uintp, types.uintp, types.int64)
)


@kernel
def _read_spans(
    descriptor: int, offsets: np.ndarray, sizes: np.ndarray, addresses: np.ndarray
) -> bool:
    for i in range(len(offsets)):
        if _pread(descriptor, addresses[i], sizes[i], offsets[i]) != sizes[i]:
            return False
    return True


def read_file_spans(
    descriptor: int,
    offsets: np.ndarray,
    sizes: np.ndarray,
    target: np.ndarray,
    target_offsets: np.ndarray,
) -> bool:
    """Copy `sizes[i]` bytes from `offsets[i]` to the byte `target_offsets[i]` of `target`.

    Return False if a read fails or is short.
    """
    return _read_spans(descriptor, offsets, sizes, target.ctypes.data + target_offsets)
