"""UTF-8 validation, 64 bytes at a time."""

import numpy as np

from distpack.kernels.intrinsics import ix, match_64_bytes
from distpack.kernels.jit import inlined, kernel


@inlined
def _validate_blocks(data: np.ndarray, size: int, carry: int) -> int:
    """Validate `size` bytes, a multiple of 64, and read one more. Return -1 if they are invalid.

    Bit `i` of `carry` is set if byte `i` must be a continuation byte. Return the next carry.
    """
    for start in range(0, size, 64):
        if not match_64_bytes(data, start, 0x80, 0x80) | ix(carry):
            continue
        # The lead bytes of sequences of at least two, three and four bytes.
        leads_2 = match_64_bytes(data, start, 0xC0, 0xC0)
        leads_3 = match_64_bytes(data, start, 0xE0, 0xE0)
        leads_4 = match_64_bytes(data, start, 0xF0, 0xF0)
        continuations = leads_2 << ix(1) | leads_3 << ix(2) | leads_4 << ix(3) | ix(carry)
        errors = continuations ^ match_64_bytes(data, start, 0xC0, 0x80)
        errors |= match_64_bytes(data, start, 0xFE, 0xC0)  # overlong
        if leads_3:
            precedes_a0_to_bf = match_64_bytes(data, start + 1, 0xE0, 0xA0)
            errors |= match_64_bytes(data, start, 0xFF, 0xE0) & ~precedes_a0_to_bf  # overlong
            errors |= match_64_bytes(data, start, 0xFF, 0xED) & precedes_a0_to_bf  # surrogate
        if leads_4:
            precedes_80_to_8f = match_64_bytes(data, start + 1, 0xF0, 0x80)
            errors |= match_64_bytes(data, start, 0xFF, 0xF0) & precedes_80_to_8f  # overlong
            in_range = match_64_bytes(data, start, 0xFF, 0xF4) & precedes_80_to_8f
            errors |= leads_4 & ~(in_range | match_64_bytes(data, start, 0xFC, 0xF0))
        if errors:
            return -1
        carry = np.int64(leads_2 >> ix(63) | leads_3 >> ix(62) | leads_4 >> ix(61))  # type: ignore[assignment]
    return carry


@kernel
def _is_valid_utf8(data: np.ndarray, tail: np.ndarray) -> bool:
    body_size = max(len(data) - 1, 0) // 64 * 64
    for offset in range(body_size, len(data)):
        tail[offset - body_size] = data[offset]
    carry = _validate_blocks(data, body_size, np.int64(0))  # type: ignore[arg-type]
    return carry >= 0 and _validate_blocks(tail, 64, carry) == 0


def is_valid_utf8(data: np.ndarray) -> bool:
    """Return whether `bytes.decode` accepts the uint8 array `data`, which needs no padding."""
    return _is_valid_utf8(data, np.zeros(65, np.uint8))
