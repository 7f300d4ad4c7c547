"""Extracts the text field of a whole block of JSON Lines or of an Arrow column as a `TextArray`.

Each function returns None for a block with any irregular record. The reader then parses that block
one record at a time, which accepts more input and is the only source of error messages.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from distpack.corpus.arrow_values import decode_dictionary
from distpack.corpus.json_kernels import count_object_lines, unescape_strings
from distpack.kernels.text_array import TextArray, view_bytes
from distpack.kernels.utf8 import is_valid_utf8

_OFFSET_DTYPES = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}


def extract_json_columns(
    data: bytes, decoder: msgspec.json.Decoder, getters: list[Callable[[Any], Any]]
) -> list[Any] | None:
    """Return a column for each getter, if each line of `data` is an object that `decoder` accepts.

    The first getter returns raw JSON, which must be a string or null. Its column is a `TextArray`,
    in which a null is an empty text.
    """
    line_count = count_object_lines(data)
    if not line_count or not is_valid_utf8(view_bytes(data)):
        return None
    try:
        records = decoder.decode_lines(data)
    except ValueError, RecursionError:
        return None
    # `decode_lines` also accepts several objects on one line.
    if len(records) != line_count:
        return None
    raw_texts, *columns = (list(map(getter, records)) for getter in getters)
    texts = unescape_strings(raw_texts)
    return [texts, *columns] if texts else None


def extract_arrow_texts(array: pa.Array) -> TextArray | None:
    """Return a view of a string or binary column, in which a null is an empty text."""
    array = decode_dictionary(array)
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_binary())
    if array.type not in _OFFSET_DTYPES:
        return None
    validity_buffer, offset_buffer, data = array.buffers()
    start, end = array.offset, array.offset + len(array)
    offsets = np.frombuffer(offset_buffer, _OFFSET_DTYPES[array.type], end + 1)[start:]
    offsets, data = offsets.astype(np.int64), view_bytes(data or b"")
    starts, ends = offsets[:-1], offsets[1:]
    splits_character = (data[starts[starts < ends]] & 0xC0 == 0x80).any()
    if splits_character or not is_valid_utf8(data[offsets[0] : offsets[-1]]):
        return None
    if array.null_count:  # the range of a null need not be empty
        validity_bytes = np.frombuffer(validity_buffer, np.uint8)[start // 8 : end // 8 + 1]
        is_valid = np.unpackbits(validity_bytes, bitorder="little")[start % 8 :][: len(array)]
        ends = np.where(is_valid, ends, starts)
    return TextArray(data, starts, ends)
