"""The header of a flat token file, as llm.c defines it.

It is 256 little-endian int32 values: a magic number, a version, the token count and zeros. The
token ids follow. The magic number and the version select their dtype.
"""

import struct
from collections.abc import Buffer

import numpy as np

from distpack.errors import DistpackError

_HEADER = struct.Struct("<iii1012x")
HEADER_BYTES = _HEADER.size
_SIGNATURES_BY_ITEM_SIZE = {2: (20240520, 1), 4: (20240801, 7)}


def get_flat_dtype_name(id_dtype: np.dtype) -> str:
    """Ids are never negative, so int32 ids are valid as llm.c's uint32."""
    return f"uint{8 * id_dtype.itemsize}"


def build_flat_header(token_count: int, id_dtype: np.dtype) -> bytes:
    if token_count >= 1 << 31:
        raise DistpackError(
            f"A file of --format bin holds fewer than 2**31 tokens, but one would have "
            f"{token_count:,}. Lower --shard-tokens, or divide the longest documents."
        )
    return _HEADER.pack(*_SIGNATURES_BY_ITEM_SIZE[id_dtype.itemsize], token_count)


def parse_flat_tokens(data: Buffer, id_dtype: np.dtype) -> np.ndarray:
    """Return the token ids of a file. Raise `ValueError` unless its header describes them."""
    token_ids = np.frombuffer(data, id_dtype, offset=HEADER_BYTES)
    if bytes(memoryview(data)[:HEADER_BYTES]) != build_flat_header(len(token_ids), id_dtype):
        raise ValueError(f"its header does not describe {len(token_ids):,} tokens")
    return token_ids
