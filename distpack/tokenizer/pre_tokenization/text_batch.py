"""A batch of documents as one buffer, and span replacement, the only edit that is applied to it.

Bytes from 0xF8 up never occur in UTF-8, so they serve as separators. No step of a pipeline matches
across a separator, and the splitter emits each one as a separate word.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import count_trailing_zeros, ix, load_uint64, match_64_bytes
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import BUFFER_PADDING, BufferPool, Ragged
from distpack.kernels.spans import copy_with_overrun

FIRST_SEPARATOR = 0xF8
DOCUMENT_END = 0xFF
WORD_BREAK = 0xFE  # inserted by an earlier split
# Each of these is a placeholder for one added token, whose id is passed separately.
RAW_TOKEN = 0xFD
NORMALIZED_TOKEN = 0xFC
CONTROL_TOKEN = 0xFB

# Steps process a larger batch one window at a time, which bounds their arrays of spans.
WINDOW_BYTES = 2 << 20


class TextBatch(NamedTuple):
    """`data[:size]` is UTF-8 with DOCUMENT_END after each document.

    At least BUFFER_PADDING more bytes follow it.
    """

    data: np.ndarray
    size: int

    @classmethod
    def from_documents(cls, documents: Sequence[bytes]) -> TextBatch:
        joined = bytearray([DOCUMENT_END]).join([*documents, bytes(BUFFER_PADDING)])
        return cls(np.frombuffer(joined, np.uint8), len(joined) - BUFFER_PADDING)

    def to_documents(self) -> list[bytes]:
        return self.data[: self.size].tobytes().split(bytes([DOCUMENT_END]))[:-1]


class Spans(NamedTuple):
    """Span `i` is `data[starts[i]:ends[i]]`. `data` has BUFFER_PADDING bytes after the last one."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_ragged(cls, words: Ragged) -> Spans:
        return cls(words.values, words.offsets[:-1], words.offsets[1:])


class Edits(NamedTuple):
    """Replaces span `i` with list `replacement_indices[i]` of `replacements`."""

    spans: Spans
    replacements: Ragged
    replacement_indices: np.ndarray


def iter_windows(batch: TextBatch, window_bytes: int) -> Iterator[tuple[int, TextBatch]]:
    """Yield each window's offset and a view of it, whose `data` continues past its `size`."""
    for offset in range(0, batch.size, window_bytes):
        yield offset, TextBatch(batch.data[offset:], min(window_bytes, batch.size - offset))


def select_buffers(batch: TextBatch, buffers: BufferPool) -> BufferPool:
    """Return a temporary pool for a large batch, so that no step retains a copy of its text."""
    return buffers if batch.size <= WINDOW_BYTES else BufferPool()


@inlined
def decode_character(data: np.ndarray, position: int) -> tuple[int, int]:
    """Return the code point and byte count of the multibyte UTF-8 sequence at `position`."""
    packed_bytes = np.int64(load_uint64(data, position))
    lead = packed_bytes & 0xFF
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    bits = (lead & 0x7F >> size) << 18 | (packed_bytes >> 8 & 63) << 12
    bits |= (packed_bytes >> 16 & 63) << 6 | packed_bytes >> 24 & 63
    return bits >> 6 * (4 - size), size  # type: ignore[return-value]


@kernel
def _find_separators(data: np.ndarray, size: int, positions: np.ndarray) -> int:
    separator_count = 0
    for block_start in range(0, size, 64):
        mask = match_64_bytes(data, block_start, FIRST_SEPARATOR, FIRST_SEPARATOR)
        while mask and block_start + count_trailing_zeros(mask) < size:
            positions[separator_count] = block_start + count_trailing_zeros(mask)
            separator_count += 1
            mask &= mask - ix(1)
    return separator_count


def iter_separator_positions(batch: TextBatch, buffers: BufferPool) -> Iterator[np.ndarray]:
    """Yield the positions of the separators of each window."""
    for offset, window in iter_windows(batch, WINDOW_BYTES):
        positions = buffers.get_buffer("separators", window.size, np.int64)
        yield positions[: _find_separators(window.data, window.size, positions)] + offset


@kernel
def _compute_size_change(edits: Edits) -> int:
    spans, replacements, replacement_indices = edits
    size_change = 0
    for i in range(len(replacement_indices)):
        size_change += (
            replacements.offsets[ix(replacement_indices[i] + 1)]
            - replacements.offsets[ix(replacement_indices[i])]
        )
        size_change -= spans.ends[i] - spans.starts[i]
    return size_change


@kernel
def _splice_spans(edits: Edits, read_offset: int, out: np.ndarray) -> None:
    """Write the edited text from `read_offset` to the end of the last span."""
    spans, replacements, replacement_indices = edits
    write_offset = 0
    for i in range(len(replacement_indices)):
        copy_with_overrun(spans.data, read_offset, out, write_offset, spans.starts[i] - read_offset)
        write_offset += spans.starts[i] - read_offset
        start = replacements.offsets[ix(replacement_indices[i])]
        length = replacements.offsets[ix(replacement_indices[i] + 1)] - start
        copy_with_overrun(replacements.values, start, out, write_offset, length)
        write_offset += length
        read_offset = spans.ends[i]


def apply_edits(batch: TextBatch, edit_windows: Iterable[Edits], buffers: BufferPool) -> TextBatch:
    """Return `batch` with the edits applied, in a buffer that the next call may reuse."""
    buffers, out = select_buffers(batch, buffers), batch.data
    read_offset = write_offset = 0
    for edits in edit_windows:
        if not len(edits.replacement_indices):
            continue
        size_change, end = _compute_size_change(edits), int(edits.spans.ends[-1])
        size = write_offset + size_change + batch.size - read_offset
        if out is batch.data or size + BUFFER_PADDING > len(out):
            previous_out = out[:write_offset]
            out = buffers.get_buffer("spliced", size + size // 2, np.uint8)
            out[:write_offset] = previous_out
            del previous_out
        _splice_spans(edits, read_offset, out[write_offset:])
        write_offset += size_change + end - read_offset
        read_offset = end
    if out is batch.data:
        return batch
    out[write_offset:size] = batch.data[read_offset : batch.size]
    return TextBatch(out, size)


def replace_spans(
    batch: TextBatch, span_windows: Iterable[Spans], replacement: bytes, buffers: BufferPool
) -> TextBatch:
    replacements = Ragged.from_bytes([replacement])
    edit_windows = (
        Edits(spans, replacements, np.zeros(len(spans.starts), np.int32)) for spans in span_windows
    )
    return apply_edits(batch, edit_windows, buffers)
