"""Attention masks that keep the sequences of a view apart.

The keys that a query may attend to are two ranges of its row: one in its own segment, and one in
the shared prompt that the segment continues. A sliding window or a chunk only narrows them. These
ranges take memory linear in the row, and both the dense and the block mask derive from them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distpack.loading.view import TrainingView

BLOCK_SIZE = 128  # FlexAttention's default


class AttentionPattern(NamedTuple):
    """The limits of one layer type, in logical positions and as transformers defines them."""

    sliding_window: int | None = None
    chunk_size: int | None = None


class KeyRanges(NamedTuple):
    """Half-open column ranges for each query, as arrays or tensors of shape (rows, seq_len)."""

    segment_start: Any
    segment_end: Any
    prompt_start: Any
    prompt_end: Any

    def contains(self, row: Any, query: Any, key: Any) -> Any:
        in_segment = (key >= self.segment_start[row, query]) & (key < self.segment_end[row, query])
        in_prompt = (key >= self.prompt_start[row, query]) & (key < self.prompt_end[row, query])
        return in_segment | in_prompt


def compute_key_ranges(view: TrainingView, causal: bool, pattern: AttentionPattern) -> KeyRanges:
    segments, positions, seq_len = view.segments, view.logical_positions, view.shape[1]
    prompt_lengths = view.expand_segments(segments.prompt_lengths)
    # The range in logical positions, which count through the prompt and then the segment.
    start = np.zeros_like(positions)
    end = positions + 1 if causal else prompt_lengths + view.expand_segments(segments.lengths)
    if window := pattern.sliding_window:
        start = np.maximum(start, positions - window + causal)
        end = np.minimum(end, positions + window + 1)
    if chunk_size := pattern.chunk_size:
        chunk_start = positions - positions % chunk_size
        start, end = np.maximum(start, chunk_start), np.minimum(end, chunk_start + chunk_size)
    segment_shift = np.arange(seq_len) - positions
    prompt_shift = view.expand_segments(segments.prompt_starts % seq_len)
    bounds = (
        np.maximum(start, prompt_lengths) + segment_shift,
        end + segment_shift,
        np.minimum(start, prompt_lengths) + prompt_shift,
        prompt_lengths + prompt_shift,
    )
    return KeyRanges(*(bound.astype(np.int32) for bound in bounds))


def iter_mask_tiles(ranges: KeyRanges) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Yield (index into a 4D mask, boolean tile). Everything outside the tiles is false."""
    row_count, seq_len = ranges.segment_start.shape
    columns = np.arange(seq_len, dtype=np.int32)
    has_prompt = ranges.prompt_start < ranges.prompt_end
    first_keys = np.where(has_prompt, ranges.prompt_start, ranges.segment_start)
    for row in range(row_count):
        for start in range(0, seq_len, BLOCK_SIZE):
            queries = slice(start, start + BLOCK_SIZE)
            keys = slice(first_keys[row, queries].min(), ranges.segment_end[row, queries].max())
            tile = ranges.contains(row, columns[queries, None], columns[keys])
            yield (row, 0, queries, keys), tile


def attention_mask(view: TrainingView, causal: bool = True) -> np.ndarray:
    """Return whether each token position may attend to each other one.

    A sequence attends to itself, and an answer also to its shared prompt. Padding attends only to
    padding, so that no softmax is empty. The mask has no sliding window.

    Args:
        view: The rows to describe.
        causal: Whether a token is barred from attending to later tokens.

    Returns:
        Booleans with the shape (rows, 1, seq_len, seq_len), indexed by query and then by key.
    """
    mask = np.zeros((len(view), 1, view.shape[1], view.shape[1]), bool)
    for index, tile in iter_mask_tiles(compute_key_ranges(view, causal, AttentionPattern())):
        mask[index] = tile
    return mask


def build_additive_mask(ranges: KeyRanges, tensors: str, dtype: Any) -> Any:
    """Return a 4D mask of 0 and the minimum of `dtype`.

    Eager attention adds its mask to the scores, so a boolean mask would be silently wrong there.
    """
    row_count, seq_len = ranges.segment_start.shape
    shape = row_count, 1, seq_len, seq_len
    if tensors == "numpy":
        mask = np.full(shape, np.finfo(dtype or np.float32).min, dtype or np.float32)
        for index, tile in iter_mask_tiles(ranges):
            np.copyto(mask[index], 0, where=tile)
        return mask
    import torch

    dtype = dtype or torch.float32
    tensor = torch.full(shape, torch.finfo(dtype).min, dtype=dtype)
    for index, tile in iter_mask_tiles(ranges):
        tensor[index].masked_fill_(torch.from_numpy(tile), 0)
    return tensor
