"""Kernels that find the lines of JSON Lines, and unescape strings that msgspec has validated."""

from collections.abc import Buffer

import numpy as np

from distpack.kernels.intrinsics import copy_32_bytes, count_trailing_zeros, ix, match_64_bytes
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import BUFFER_PADDING
from distpack.kernels.text_array import TextArray, view_bytes

_QUOTE, _BACKSLASH, _LINE_FEED, _CARRIAGE_RETURN = b'"\\\n\r'
_OPENING_BRACE, _CLOSING_BRACE, _LETTER_N, _LETTER_U = b"{}nu"
# By the byte after a backslash. The value is 0 for `u` and for invalid escapes.
_UNESCAPED_BYTES = np.zeros(256, np.uint8)
_UNESCAPED_BYTES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')


@inlined
def _is_object_boundary(data: np.ndarray, line_feed_offset: int) -> bool:
    """Return whether `}` ends the line, and `{` or the end of `data` follows it."""
    last_offset = line_feed_offset - 1
    if last_offset > 0 and data[ix(last_offset)] == _CARRIAGE_RETURN:
        last_offset -= 1
    if last_offset < 0 or data[ix(last_offset)] != _CLOSING_BRACE:
        return False
    return line_feed_offset + 1 == len(data) or data[ix(line_feed_offset + 1)] == _OPENING_BRACE


@kernel
def _count_object_lines(data: np.ndarray) -> int:
    line_count, vector_end = 0, len(data) // 64 * 64
    for block_start in range(0, vector_end, 64):
        mask = match_64_bytes(data, block_start, 0xFF, _LINE_FEED)
        while mask:
            if not _is_object_boundary(data, block_start + count_trailing_zeros(mask)):
                return 0
            line_count += 1
            mask &= mask - ix(1)
    for offset in range(vector_end, len(data)):
        if data[offset] == _LINE_FEED:
            if not _is_object_boundary(data, offset):
                return 0
            line_count += 1
    return line_count


def count_object_lines(data: bytes) -> int:
    """Return the line count, or 0 unless every line break is between `}` and `{` or the end.

    In valid JSON, such a line break cannot be inside a value, so no object spans two lines.
    """
    if not data.endswith(b"\n"):
        data += b"\n"
    return _count_object_lines(view_bytes(data))


@inlined
def _parse_code_unit(data: np.ndarray, offset: int) -> int:
    """Return the value of the four hexadecimal digits at `offset`."""
    value = 0
    for i in range(4):
        digit = np.int64(data[ix(offset + i)])
        value = value << 4 | (digit & 15) + 9 * (digit >> 6)  # type: ignore[assignment]
    return value


@inlined
def _write_utf8(code_point: int, out: np.ndarray, offset: int) -> int:
    """Write `code_point` at `offset`, and return its byte count."""
    if code_point < 0x80:
        out[ix(offset)] = code_point
        return 1
    size = 2 + (code_point >= 0x800) + (code_point >= 0x10000)
    out[ix(offset)] = 0xF00 >> size & 0xFF | code_point >> 6 * (size - 1)
    for i in range(1, size):
        out[ix(offset + i)] = 0x80 | code_point >> 6 * (size - 1 - i) & 63
    return size


@kernel
def _unescape_strings(data: np.ndarray, out: np.ndarray, offsets: np.ndarray) -> bool:
    """Unescape consecutive JSON values. Return False at another type or a lone surrogate."""
    read_offset = write_offset = 0
    for i in range(1, len(offsets)):
        if data[ix(read_offset)] == _LETTER_N:
            read_offset += 4  # null
            offsets[i] = write_offset
            continue
        if data[ix(read_offset)] != _QUOTE:
            return False
        read_offset += 1
        while True:
            mask = match_64_bytes(data, read_offset, 0xFF, _QUOTE)
            mask |= match_64_bytes(data, read_offset, 0xFF, _BACKSLASH)
            copy_32_bytes(data, read_offset, out, write_offset)
            copy_32_bytes(data, read_offset + 32, out, write_offset + 32)
            literal_length = count_trailing_zeros(mask)
            read_offset += literal_length
            write_offset += literal_length
            if not mask:
                continue
            if data[ix(read_offset)] == _QUOTE:
                break
            unescaped_byte = _UNESCAPED_BYTES[data[ix(read_offset + 1)]]
            if unescaped_byte:
                out[ix(write_offset)] = unescaped_byte
                read_offset += 2
                write_offset += 1
                continue
            while data[ix(read_offset)] == _BACKSLASH and data[ix(read_offset + 1)] == _LETTER_U:
                code_point = _parse_code_unit(data, read_offset + 2)
                read_offset += 6
                if code_point & 0xF800 == 0xD800:
                    low_bits = _parse_code_unit(data, read_offset + 2) - 0xDC00
                    if (
                        code_point >= 0xDC00
                        or data[ix(read_offset)] != _BACKSLASH
                        or data[ix(read_offset + 1)] != _LETTER_U
                        or low_bits >> 10 != 0
                    ):
                        return False
                    code_point = 0x10000 + (code_point - 0xD800 << 10 | low_bits)
                    read_offset += 6
                write_offset += _write_utf8(code_point, out, write_offset)
        read_offset += 1
        offsets[i] = write_offset
    return True


def unescape_strings(values: list[Buffer]) -> TextArray | None:
    """Return the texts of syntactically valid JSON values, with an empty text for null.

    Return None if a value has another type, or a lone surrogate.
    """
    data = view_bytes(b"".join([*values, bytes(BUFFER_PADDING)]))
    out, offsets = np.empty(len(data), np.uint8), np.zeros(len(values) + 1, np.int64)
    if not _unescape_strings(data, out, offsets):
        return None
    return TextArray(out, offsets[:-1], offsets[1:])
