"""BPE merging of a block of short words, with one merge in every word per round.

Within one word, each merge waits for the table lookups of the previous one. The merges of different
words are independent, so the CPU overlaps them, and no branch depends on the data.

Each word has a lane of 64 positions: its symbols between two sentinels that never merge. A bit mask
marks the positions at which a token starts. The entry of a position is `rank << 6 | position` for
the pair that starts there, so the minimum entry is the leftmost pair of the lowest rank.
"""

from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import (
    count_leading_zeros,
    count_trailing_zeros,
    find_min_of_64,
    ix,
    prefetch,
)
from distpack.kernels.jit import inlined
from distpack.tokenizer.models.merge_ranks import (
    NO_ID,
    NO_RANK,
    get_merge_rank,
    get_pair_key,
    prefetch_rank,
)

LANE_COUNT = 64
MAX_SHORT_WORD_SYMBOLS = 62
_NO_MERGE = NO_RANK << 6


class Lanes(NamedTuple):
    symbols: np.ndarray  # indexed by `lane << 6 | position`
    entries: np.ndarray  # likewise
    masks: np.ndarray
    pending: np.ndarray  # `minimum entry << 32 | lane` for each lane that may still have a merge
    lookups: np.ndarray  # (pair key, index in `entries`) for each pair that a round has created


def allocate_lanes() -> Lanes:
    symbols, entries = np.empty((2, LANE_COUNT << 6), np.int32)
    masks, pending = np.empty(LANE_COUNT, np.uint64), np.empty(LANE_COUNT, np.int64)
    return Lanes(symbols, entries, masks, pending, np.empty(4 * LANE_COUNT, np.uint64))


@inlined
def _write_entry(ranks: np.ndarray, lanes: Lanes, key: np.uint64, index: int) -> None:
    lanes.entries[ix(index)] = get_merge_rank(ranks, key) << 6 | np.int64(index) & 63


@inlined
def _load_lane(ranks: np.ndarray, lanes: Lanes, lane: int, word: np.ndarray) -> None:
    base = lane << 6
    for position in range(64):
        lanes.entries[ix(base + position)] = _NO_MERGE
    lanes.symbols[ix(base)] = lanes.symbols[ix(base + len(word) + 1)] = previous = NO_ID
    for position in range(len(word)):
        lanes.symbols[ix(base + position + 1)] = symbol = word[position]
        _write_entry(ranks, lanes, get_pair_key(previous, symbol), base + position)
        previous = symbol
    lanes.masks[lane] = (ix(4) << ix(len(word))) - ix(1)


@inlined
def _queue_lookup(
    ranks: np.ndarray, lanes: Lanes, lookup_index: int, key: np.uint64, index: int
) -> None:
    prefetch_rank(ranks, key)
    lanes.lookups[ix(2 * lookup_index)], lanes.lookups[ix(2 * lookup_index + 1)] = key, index


@inlined
def _apply_merge(ranks: np.ndarray, merged_ids: np.ndarray, lanes: Lanes, index: int) -> None:
    """Apply the merge `pending[index]`, and queue the lookups of its two new pairs."""
    lane, entry = lanes.pending[ix(index)] & 0xFFFFFFFF, lanes.pending[ix(index)] >> 32
    base, left, mask = lane << 6, entry & 63, lanes.masks[ix(lane)]
    later_bits = mask & ~ix(1) << ix(left)
    right = count_trailing_zeros(later_bits)
    following = base + count_trailing_zeros(later_bits & later_bits - ix(1))
    previous = base + 63 - count_leading_zeros(mask & (ix(1) << ix(left)) - ix(1))
    lanes.masks[ix(lane)] = mask ^ ix(1) << ix(right)
    lanes.symbols[ix(base + left)] = token_id = merged_ids[ix(entry >> 6)]
    lanes.entries[ix(base + right)] = _NO_MERGE
    previous_key = get_pair_key(lanes.symbols[ix(previous)], token_id)
    following_key = get_pair_key(token_id, lanes.symbols[ix(following)])
    _queue_lookup(ranks, lanes, 2 * index, previous_key, previous)
    _queue_lookup(ranks, lanes, 2 * index + 1, following_key, base + left)


@inlined
def merge_short_words(
    ranks: np.ndarray,
    merged_ids: np.ndarray,
    symbols: np.ndarray,
    offsets: np.ndarray,
    lanes: Lanes,
) -> None:
    """Encode each short word `symbols[offsets[i]:offsets[i + 1]]` in lane `i`."""
    pending, pending_count = lanes.pending, 0
    for lane in range(len(offsets) - 1):
        if offsets[lane + 1] - offsets[lane] <= MAX_SHORT_WORD_SYMBOLS:
            _load_lane(ranks, lanes, lane, symbols[offsets[lane] : offsets[lane + 1]])
            pending[ix(pending_count)] = lane
            pending_count += 1
    while pending_count:
        lane_count, pending_count = pending_count, 0
        for i in range(lane_count):
            lane = pending[i] & 0xFFFFFFFF
            entry = find_min_of_64(lanes.entries, lane << 6)
            prefetch(merged_ids, min(entry >> 6, len(merged_ids)))
            pending[ix(pending_count)] = entry << 32 | lane
            pending_count += entry < _NO_MERGE
        for i in range(pending_count):
            _apply_merge(ranks, merged_ids, lanes, i)
        for i in range(2 * pending_count):
            _write_entry(ranks, lanes, lanes.lookups[ix(2 * i)], lanes.lookups[ix(2 * i + 1)])


@inlined
def write_lane_ids(lanes: Lanes, lane: int, out: np.ndarray) -> int:
    """Write the ids between the sentinels of `lane` to `out`, and return their count."""
    mask, id_count = lanes.masks[lane] ^ ix(1), 0
    while mask & mask - ix(1):
        out[ix(id_count)] = lanes.symbols[ix(lane << 6 | count_trailing_zeros(mask))]
        mask &= mask - ix(1)
        id_count += 1
    return id_count
