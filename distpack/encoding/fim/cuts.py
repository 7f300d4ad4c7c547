"""Chooses where texts are cut. A cut is a byte offset between two characters of a `TextArray`."""

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import lengths_to_offsets
from distpack.kernels.text_array import TextArray

MIN_BLOCK_BYTES = 16
# The kinds of cut that a tokenizer can declare safe, as bits. `reuse.py` defines a safe cut.
BEFORE_SPACE = 1  # between a character that is not white space and a space
AFTER_LETTER = 2  # between an ASCII letter and an ASCII character that is no letter or apostrophe
_SPACE, _APOSTROPHE = b" '"


@inlined
def _count_characters(data: np.ndarray, start: int, end: int) -> int:
    character_count = 0
    for offset in range(start, end):
        character_count += data[ix(offset)] & 0xC0 != 0x80
    return character_count


@kernel
def _find_cuts(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, fractions: np.ndarray, cuts: np.ndarray
) -> None:
    for i in range(len(starts)):
        character_count = _count_characters(data, starts[i], ends[i])
        for cut_index in range(fractions.shape[1]):
            offset = starts[i]
            remaining_count = int(fractions[i, cut_index] * (character_count + 1))
            # `remaining_count` bytes start at most that many characters.
            while remaining_count:
                end = offset + remaining_count
                remaining_count -= _count_characters(data, offset, end)
                offset = end
            while offset < ends[i] and data[offset] & 0xC0 == 0x80:
                offset += 1
            cuts[i, cut_index] = offset


def find_cuts(texts: TextArray, fractions: np.ndarray) -> np.ndarray:
    """Map each `fractions[i, j]` in [0, 1) uniformly to the cuts of text `i`, its ends included."""
    cuts = np.empty(fractions.shape, np.int64)
    _find_cuts(texts.data, texts.starts, texts.ends, np.ascontiguousarray(fractions), cuts)
    return cuts


@inlined
def _is_ascii_letter(byte: int) -> bool:
    return (byte | 0x20 >= 0x61) & (byte | 0x20 <= 0x7A)


@inlined
def _follows_non_space(data: np.ndarray, offset: int) -> bool:
    """The lead bytes that are excluded start the white space characters outside ASCII."""
    if data[ix(offset - 1)] < 0x80:
        return data[ix(offset - 1)] > _SPACE
    return 0xC3 <= data[ix(offset - 2)] < 0xE0 or 0xE4 <= data[ix(offset - 3)] < 0xF0


@inlined
def _find_block_end(
    data: np.ndarray, start: int, block_bytes: int, safe_kinds: int
) -> tuple[int, bool]:
    """Return a cut in the block's second half, and whether it is safe. Prefer a word's end."""
    end = start + block_bytes
    for offset in range(end, start + block_bytes // 2 - 1, -1):
        byte = data[ix(offset)]
        if byte == _SPACE and _follows_non_space(data, offset):
            return offset, safe_kinds & BEFORE_SPACE != 0
        ends_letters = _is_ascii_letter(data[ix(offset - 1)]) & (not _is_ascii_letter(byte))
        if ends_letters & (safe_kinds & AFTER_LETTER != 0) & (byte < 0x80) & (byte != _APOSTROPHE):
            return offset, True
    while data[ix(end)] & 0xC0 == 0x80:
        end -= 1
    return end, False


@kernel
def _find_block_ends(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    block_bytes: int,
    safe_kinds: int,
    block_ends: np.ndarray,
    has_safe_end: np.ndarray,
    block_counts: np.ndarray,
) -> None:
    block_index = 0
    for i in range(len(starts)):
        first_index, offset = block_index, starts[i]
        while ends[i] - offset > block_bytes:
            offset, is_safe = _find_block_end(data, offset, block_bytes, safe_kinds)
            block_ends[block_index], has_safe_end[block_index] = offset, is_safe
            block_index += 1
        block_ends[block_index] = ends[i]
        block_index += 1
        block_counts[i] = block_index - first_index


def split_into_blocks(
    texts: TextArray, block_bytes: int, safe_kinds: int
) -> tuple[TextArray, np.ndarray, np.ndarray]:
    """Return blocks of at most `block_bytes` that cover `texts`, and each text's first block index.

    The indices end with the block count. The third result marks the blocks that end at a cut of
    `safe_kinds`. `block_bytes` must be at least MIN_BLOCK_BYTES.
    """
    ends = np.empty((texts.lengths // (block_bytes // 2) + 1).sum(), np.int64)
    has_safe_end, block_counts = np.zeros(len(ends), bool), np.empty(len(texts), np.int64)
    _find_block_ends(
        texts.data,
        texts.starts,
        texts.ends,
        block_bytes,
        safe_kinds,
        ends,
        has_safe_end,
        block_counts,
    )
    block_offsets = lengths_to_offsets(block_counts)
    ends = ends[: block_offsets[-1]]
    starts = np.roll(ends, 1)
    starts[block_offsets[:-1]] = texts.starts
    return TextArray(texts.data, starts, ends), block_offsets, has_safe_end[: len(ends)]


@kernel
def _mark_segment_starts(
    token_offsets: np.ndarray,
    block_offsets: np.ndarray,
    max_tokens: int,
    margin_tokens: int,
    is_start: np.ndarray,
) -> None:
    for i in range(len(block_offsets) - 1):
        start, end = block_offsets[i], block_offsets[i + 1]
        is_start[start] = True
        if token_offsets[end] - token_offsets[start] > max_tokens:
            for index in range(start + 1, end):
                if token_offsets[index + 1] - token_offsets[start] > max_tokens - margin_tokens:
                    is_start[index], start = True, index


def group_blocks(
    token_offsets: np.ndarray, block_offsets: np.ndarray, max_tokens: int, margin_tokens: int
) -> np.ndarray:
    """Return the index of the first block of each segment, given each block's token offset.

    A text of at most `max_tokens` is one segment. Those of other texts leave `margin_tokens` free.
    """
    is_start = np.zeros(block_offsets[-1], bool)
    _mark_segment_starts(token_offsets, block_offsets, max_tokens, margin_tokens, is_start)
    return np.flatnonzero(is_start)
