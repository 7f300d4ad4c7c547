"""The `.idx` file of a Megatron indexed dataset, with one sequence for each document.

All values are little-endian. The header (magic, version, dtype code, sequence count, document
offset count) is followed by the int32 length of each sequence, the int64 byte offset of each
sequence in the `.bin` file, and the int64 sequence offsets of the documents.
"""

import re
import struct
from collections.abc import Buffer

import numpy as np

from distpack import storage
from distpack.kernels.ragged import lengths_to_offsets

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_LENGTH_DTYPE = np.dtype("<i4")
_FINGERPRINT_PATTERN = re.compile(r"-[0-9a-f]{16}(?=\.(bin|idx)$)")


def add_content_fingerprint(prefix: str, checksums: list[str]) -> str:
    """Megatron caches sample indices by path prefix, so other content must have another prefix."""
    return f"{prefix}-{storage.compute_fingerprint(checksums)[:16]}"


def remove_content_fingerprint(path: str) -> str:
    return _FINGERPRINT_PATTERN.sub("", path)


def write_megatron_index(
    output: storage.OutputStream, lengths: np.ndarray, token_dtype: np.dtype, header_bytes: int = 0
) -> None:
    """`header_bytes` is the offset of the first token in the `.bin` file."""
    count = len(lengths)
    output.write(_HEADER.pack(_MAGIC, _VERSION, _DTYPE_CODES[token_dtype.name], count, count + 1))
    byte_offsets = header_bytes + lengths_to_offsets(lengths)[:-1] * token_dtype.itemsize
    for array in (lengths.astype(_LENGTH_DTYPE, copy=False), byte_offsets, np.arange(count + 1)):
        output.write(array.view(np.uint8).data)


def parse_megatron_index(data: Buffer) -> tuple[np.ndarray, np.dtype]:
    """Return the sequence lengths and the dtype of the token ids."""
    _, _, dtype_code, count, _ = _HEADER.unpack_from(data)
    token_dtype = np.dtype("<u2" if dtype_code == _DTYPE_CODES["uint16"] else "<i4")
    return np.frombuffer(data, _LENGTH_DTYPE, count, _HEADER.size), token_dtype
