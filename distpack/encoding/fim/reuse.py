"""Encodes texts from the ids of blocks that lie inside them, so that little is encoded twice.

A cut is safe if no word spans it, wherever the text around it starts and ends. The ids of a text
are then the ids of its two sides, so a block between two safe cuts has the same ids in any text.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distpack.kernels.ragged import Ragged, get_indices_within_lists, lengths_to_offsets
from distpack.kernels.spans import gather_spans
from distpack.kernels.text_array import TextArray


class EncodedBlocks(NamedTuple):
    """Disjoint byte ranges between safe cuts, in ascending order, and their ranges in `ids`."""

    starts: np.ndarray
    ends: np.ndarray
    id_starts: np.ndarray
    id_counts: np.ndarray
    ids: np.ndarray

    @classmethod
    def select(
        cls, blocks: TextArray, block_ids: Ragged, has_safe_end: np.ndarray
    ) -> EncodedBlocks:
        """`has_safe_end` must be False for the last block of each text."""
        indices = np.flatnonzero(has_safe_end[:-1] & has_safe_end[1:]) + 1
        # Equal texts can share their bytes, so omit a block that does not follow all earlier ones.
        previous_ends = np.maximum.accumulate(np.append(0, blocks.ends[indices]))[:-1]
        indices = indices[blocks.starts[indices] >= previous_ends]
        id_ranges = block_ids.offsets[indices], block_ids.lengths[indices]
        return cls(blocks.starts[indices], blocks.ends[indices], *id_ranges, block_ids.flat.copy())

    def encode_texts(self, texts: TextArray, encode: Callable[[TextArray], Ragged]) -> Ragged:
        """Return `encode(texts)`, but call it only on the gaps around the blocks of each text."""
        first_indices = np.searchsorted(self.starts, texts.starts)
        counts = np.maximum(np.searchsorted(self.ends, texts.ends, "right") - first_indices, 0)
        indices = np.repeat(first_indices, counts) + get_indices_within_lists(counts)
        # A text has one gap before each of its blocks, and one after the last. Most are empty.
        block_offsets = lengths_to_offsets(counts)
        gap_starts = np.insert(self.ends[indices], block_offsets[:-1], texts.starts)
        gap_ends = np.insert(self.starts[indices], block_offsets[1:], texts.ends)
        gaps = np.flatnonzero(gap_starts < gap_ends)
        gap_ids = encode(TextArray(texts.data, gap_starts[gaps], gap_ends[gaps]))
        id_starts, id_counts = np.zeros((2, len(gap_starts), 2), np.int64)  # by gap, then block
        id_starts[gaps, 0] = gap_ids.offsets[:-1] + len(self.ids)
        id_counts[gaps, 0] = gap_ids.lengths
        id_starts[:, 1] = np.insert(self.id_starts[indices], block_offsets[1:], 0)
        id_counts[:, 1] = np.insert(self.id_counts[indices], block_offsets[1:], 0)
        ids = gather_spans(np.append(self.ids, gap_ids.flat), id_starts.ravel(), id_counts.ravel())
        return Ragged(ids.values, ids.offsets[2 * lengths_to_offsets(counts + 1)])
