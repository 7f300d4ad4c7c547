"""FlexAttention block masks, built from key ranges without a dense mask.

`create_block_mask` evaluates every query and key pair unless it is compiled. Here each block of
queries is reduced to its extreme bounds, so the work is one comparison for each pair of blocks.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from distpack.loading.attention_masks import BLOCK_SIZE, KeyRanges


def _is_key_allowed(row: Any, head: Any, query: Any, key: Any, *, ranges: KeyRanges) -> Any:
    return ranges.contains(row, query, key)


def _list_blocks(is_listed: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the count and the indices of each query block's key blocks, for one shared head."""
    counts = is_listed.sum(axis=-1, dtype=np.int32)
    indices = np.argsort(~is_listed, axis=-1, kind="stable").astype(np.int32)
    return torch.from_numpy(counts).unsqueeze(1), torch.from_numpy(indices).unsqueeze(1)


def build_block_mask(ranges: KeyRanges) -> BlockMask:
    row_count, seq_len = ranges.segment_start.shape
    # Kernels evaluate whole blocks, so queries past the end of the row get empty ranges.
    ranges = KeyRanges(*(np.pad(bound, ((0, 0), (0, -seq_len % BLOCK_SIZE))) for bound in ranges))
    block_starts = np.arange(0, seq_len, BLOCK_SIZE)
    block_ends = block_starts + BLOCK_SIZE
    is_used, is_full = np.zeros((2, row_count, len(block_starts), len(block_starts)), bool)
    for bounds in (ranges[:2], ranges[2:]):
        starts, ends = (bound.reshape(row_count, -1, BLOCK_SIZE) for bound in bounds)
        is_nonempty = starts < ends
        min_starts = starts.min(-1, keepdims=True, where=is_nonempty, initial=seq_len)
        max_ends = ends.max(-1, keepdims=True, where=is_nonempty, initial=0)
        is_used |= (min_starts < block_ends) & (block_starts < max_ends)
        max_starts, min_ends = starts.max(-1, keepdims=True), ends.min(-1, keepdims=True)
        is_full |= (max_starts <= block_starts) & (block_ends <= min_ends)
    return BlockMask.from_kv_blocks(
        *_list_blocks(is_used & ~is_full),
        *_list_blocks(is_full),
        BLOCK_SIZE=BLOCK_SIZE,
        # Unlike a closure, a partial can be pickled and exposes its tensors to `move_block_mask`.
        mask_mod=partial(_is_key_allowed, ranges=KeyRanges(*map(torch.from_numpy, ranges))),
        seq_lengths=(seq_len, seq_len),
    )


def move_block_mask(mask: BlockMask, device: Any) -> BlockMask:
    """Like `BlockMask.to`, which leaves the tensors of `mask_mod` on their old device."""
    moved = mask.to(device)
    ranges = KeyRanges(*(bound.to(device) for bound in mask.mask_mod.keywords["ranges"]))
    moved.mask_mod = partial(_is_key_allowed, ranges=ranges)
    return moved
