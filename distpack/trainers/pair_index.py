"""The worker side of BPE training: words as symbols, and an inverted index of adjacent pairs.

A merge takes time proportional to its occurrences, not to the length of its words, and reports
deltas of the pair counts.

`symbols` has one element per character, and -1 around each word. A token's first element is its
id. If it spans several, its second and last elements are its negated span, and all elements except
the first are less than -1.

A pair can only appear when one of its tokens is created. Its positions are therefore indexed at
that time, under that token, and never updated: stale positions are skipped when the pair is merged.
"""

from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import ix, prefetch
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged

MAX_MERGE_BATCH_SIZE = 128
MAX_SYMBOLS = (1 << 31) - 1
MIN_BLOCK_SYMBOLS = 1 << 17
_RUN_BLOCK_BITS = 10
_PREFETCH_DISTANCE = 16
# Indices into `used_sizes`.
_POSITIONS, _PAIRS, _SEGMENTS, _OCCURRENCES, _TOUCHED, _DELTAS = range(6)


class _IndexArrays(NamedTuple):
    symbols: np.ndarray
    run_ends: np.ndarray  # the end position of each run of words with equal counts
    run_counts: np.ndarray
    block_runs: np.ndarray  # the run that contains position `i << _RUN_BLOCK_BITS`
    token_lengths: np.ndarray  # per token, in characters
    max_token_length: int
    # Pair i is `pairs[i]`, and occurs at `positions[pair_starts[i]:pair_starts[i + 1]]`.
    positions: np.ndarray
    pairs: np.ndarray
    pair_starts: np.ndarray
    # A segment is a range of pairs indexed under one token: (first pair, end pair, offset of the
    # token's previous segment). `last_segment` heads each token's linked list, and 0 ends it.
    segments: np.ndarray
    last_segment: np.ndarray
    first_segment: np.ndarray  # per token; no earlier segment has a pair that contains the token
    # Buffers for one merge. A neighbor key is `neighbor_id << 1`, plus 1 for a right neighbor.
    neighbor_stats: np.ndarray  # (weight, occurrence count) per neighbor key
    touched_keys: np.ndarray
    occurrences: np.ndarray  # `neighbor_key << 32 | position`
    deltas: np.ndarray  # (pair, count delta)
    used_sizes: np.ndarray


@inlined
def _get_weight(index: _IndexArrays, position: int) -> int:
    """Return the count of the word that contains `position`."""
    run_index = np.int64(index.block_runs[ix(position >> _RUN_BLOCK_BITS)])
    while index.run_ends[ix(run_index)] <= position:
        run_index += 1
    return index.run_counts[ix(run_index)]


@inlined
def _record_occurrence(
    index: _IndexArrays,
    neighbor_key: int,
    position: int,
    weight: int,
    occurrence_count: int,
    touched_count: int,
) -> int:
    """Write `occurrences[occurrence_count]`, and return the new `touched_count`."""
    index.occurrences[ix(occurrence_count)] = neighbor_key << 32 | position
    index.touched_keys[ix(touched_count)] = neighbor_key
    touched_count += index.neighbor_stats[ix(2 * neighbor_key + 1)] == 0
    index.neighbor_stats[ix(2 * neighbor_key)] += weight
    index.neighbor_stats[ix(2 * neighbor_key + 1)] += 1
    return touched_count


@inlined
def _append_delta(index: _IndexArrays, left: int, right: int, delta: int) -> None:
    offset = index.used_sizes[_DELTAS]
    index.deltas[offset], index.deltas[offset + 1] = left << 32 | right, delta
    index.used_sizes[_DELTAS] = offset + 2


@kernel
def _index_occurrences(
    index: _IndexArrays,
    token_id: int,
    left: int,
    right: int,
    occurrence_count: int,
    touched_count: int,
) -> None:
    """Index the recorded pairs that contain `token_id`, and append their count deltas.

    `left` and `right` are the tokens that were merged, or -1 for an initial token.
    """
    used_sizes, neighbor_stats = index.used_sizes, index.neighbor_stats
    first_pair = used_sizes[_PAIRS]
    for i in range(touched_count):
        neighbor_key = index.touched_keys[i]
        neighbor_id, weight = neighbor_key >> 1, neighbor_stats[2 * neighbor_key]
        new_left, new_right = (
            (token_id, neighbor_id) if neighbor_key & 1 else (neighbor_id, token_id)
        )
        if left >= 0:
            _append_delta(
                index,
                right if neighbor_key & 1 else new_left,
                new_right if neighbor_key & 1 else left,
                -weight,
            )
        if (
            left < 0
            or index.token_lengths[token_id] + index.token_lengths[neighbor_id]
            < index.max_token_length
        ):
            _append_delta(index, new_left, new_right, weight)
        index.pairs[used_sizes[_PAIRS]] = new_left << 32 | new_right
        # The weight is no longer needed, so its element becomes the write cursor in `positions`.
        neighbor_stats[2 * neighbor_key] = used_sizes[_POSITIONS]
        used_sizes[_POSITIONS] += neighbor_stats[2 * neighbor_key + 1]
        used_sizes[_PAIRS] += 1
        index.pair_starts[used_sizes[_PAIRS]] = used_sizes[_POSITIONS]
    for i in range(occurrence_count):
        cursor_index = ix(index.occurrences[i] >> 32 << 1)
        index.positions[ix(neighbor_stats[cursor_index])] = index.occurrences[i] & 0xFFFFFFFF
        neighbor_stats[cursor_index] += 1
    for i in range(touched_count):
        neighbor_stats[2 * index.touched_keys[i]] = neighbor_stats[
            2 * index.touched_keys[i] + 1
        ] = 0
    used_sizes[_SEGMENTS] += 1
    segment = 3 * used_sizes[_SEGMENTS]
    index.first_segment[token_id] = min(index.first_segment[token_id], segment)
    index.segments[segment], index.segments[segment + 1] = first_pair, used_sizes[_PAIRS]
    index.segments[segment + 2], index.last_segment[token_id] = (
        index.last_segment[token_id],
        segment,
    )


@kernel
def _write_symbols(words: Ragged, symbols: np.ndarray, first_segment: np.ndarray) -> None:
    symbols[0] = -1
    for word_id in range(len(words.offsets) - 1):
        for position in range(words.offsets[word_id], words.offsets[word_id + 1]):
            symbol = words.values[ix(position)]
            symbols[ix(position + word_id + 1)] = symbol
            first_segment[ix(max(symbol, 0))] &= -(symbol < 0)
        symbols[words.offsets[word_id + 1] + word_id + 1] = -1


@kernel
def _index_initial_pairs(index: _IndexArrays, start: int, end: int, starts: np.ndarray) -> None:
    """Index the pairs that start in `symbols[start:end]`. `starts` is zeroed scratch space."""
    symbols, positions = index.symbols, index.positions
    for position in range(start, end):
        starts[ix(symbols[ix(position)] + 3)] += 1
    starts[1] = index.used_sizes[_POSITIONS]
    for i in range(2, len(starts)):
        starts[i] += starts[i - 1]
    # A counting sort, after which the positions of `symbol` start at `starts[symbol + 1]`.
    for position in range(start, end):
        cursor_index = ix(symbols[ix(position)] + 2)
        positions[ix(starts[cursor_index])] = position
        starts[cursor_index] += 1
    # Each symbol's positions are regrouped by pair in place: writes never pass the read position.
    for symbol in range(len(starts) - 3):
        occurrence_count = touched_count = 0
        for i in range(starts[symbol + 1], starts[symbol + 2]):
            prefetch(symbols, positions[ix(i + _PREFETCH_DISTANCE)])
            position = np.int64(positions[ix(i)])  # type: ignore[assignment]
            next_symbol = np.int64(symbols[ix(position + 1)])
            if next_symbol >= 0:
                touched_count = _record_occurrence(
                    index,
                    next_symbol << 1 | 1,
                    position,
                    _get_weight(index, position),
                    occurrence_count,
                    touched_count,
                )
                occurrence_count += 1
        if occurrence_count:
            _index_occurrences(
                index, symbol, np.int64(-1), np.int64(-1), occurrence_count, touched_count
            )


@inlined
def _get_span(symbols: np.ndarray, position: int) -> int:
    """Return a token's span, given the position of its second or its last element."""
    return max(-np.int64(symbols[ix(position)]), 1)  # type: ignore[return-value]


@inlined
def _merge_occurrences(
    index: _IndexArrays, pair_index: int, left: int, right: int, token_id: int
) -> int:
    """Merge at the positions of `pairs[pair_index]`, and return their total weight."""
    symbols, positions = index.symbols, index.positions
    occurrence_count, touched_count = index.used_sizes[_OCCURRENCES], index.used_sizes[_TOUCHED]
    total_weight = 0
    list_start, list_end = index.pair_starts[pair_index], index.pair_starts[pair_index + 1]
    for i in range(list_start, min(list_start + _PREFETCH_DISTANCE, list_end)):
        prefetch(symbols, positions[ix(i)])
    for i in range(list_start, list_end):
        prefetch(symbols, positions[ix(min(i + _PREFETCH_DISTANCE, list_end - 1))])
        position = np.int64(positions[ix(i)])
        if symbols[ix(position)] != left:
            continue
        right_start = position + _get_span(symbols, position + 1)
        if symbols[ix(right_start)] != right:
            continue
        if left == right:
            # In a run of equal tokens, pairs merge from left to right, so move to its start.
            while symbols[ix(position - _get_span(symbols, position - 1))] == left:
                position, right_start = position - _get_span(symbols, position - 1), position
        weight = _get_weight(index, position)
        while True:
            end = right_start + _get_span(symbols, right_start + 1)
            symbols[ix(position)] = token_id
            symbols[ix(position + 1)] = symbols[ix(right_start)] = symbols[ix(end - 1)] = (
                position - end
            )
            total_weight += weight
            previous_start = position - _get_span(symbols, position - 1)
            if symbols[ix(previous_start)] >= 0:
                neighbor_key = np.int64(symbols[ix(previous_start)]) << 1
                touched_count = _record_occurrence(
                    index, neighbor_key, previous_start, weight, occurrence_count, touched_count
                )
                occurrence_count += 1
            if symbols[ix(end)] >= 0:
                neighbor_key = np.int64(symbols[ix(end)]) << 1 | 1
                touched_count = _record_occurrence(
                    index, neighbor_key, position, weight, occurrence_count, touched_count
                )
                occurrence_count += 1
            if left != right or symbols[ix(end)] != left:
                break
            position, right_start = end, end + _get_span(symbols, end + 1)
            if symbols[ix(right_start)] != right:
                break
    index.used_sizes[_OCCURRENCES], index.used_sizes[_TOUCHED] = occurrence_count, touched_count
    return total_weight


@kernel
def _apply_merges(index: _IndexArrays, merges: np.ndarray) -> None:
    """Replace the merged id in each row of `merges` with the weight of its occurrences."""
    for row in range(len(merges)):
        left, right, token_id = merges[row, 0], merges[row, 1], merges[row, 2]
        index.token_lengths[token_id] = index.token_lengths[left] + index.token_lengths[right]
        index.used_sizes[_OCCURRENCES] = index.used_sizes[_TOUCHED] = total_weight = 0
        for column in range(1 + (left != right)):
            segment = index.last_segment[merges[row, column]]
            while segment >= max(index.first_segment[merges[row, 1 - column]], 1):
                for pair_index in range(index.segments[segment], index.segments[segment + 1]):
                    if index.pairs[ix(pair_index)] == left << 32 | right:
                        total_weight += _merge_occurrences(index, pair_index, left, right, token_id)
                segment = index.segments[segment + 2]
        merges[row, 2] = total_weight
        if total_weight:
            _append_delta(index, left, right, -total_weight)
            _index_occurrences(
                index,
                token_id,
                left,
                right,
                index.used_sizes[_OCCURRENCES],
                index.used_sizes[_TOUCHED],
            )


@kernel
def _count_tokens(index: _IndexArrays, counts: np.ndarray) -> None:
    """Add each token's weighted count at `id + 1`. The elements that are not ids go to 0."""
    start = 0
    for run_index in range(len(index.run_ends)):
        for position in range(start, index.run_ends[run_index]):
            counts[ix(max(index.symbols[ix(position)] + 1, 0))] += index.run_counts[run_index]
        start = index.run_ends[run_index]


class PairIndex:
    """`words` contains token ids, or -1 for a symbol that never merges. `counts` has few runs."""

    def __init__(
        self, words: Ragged, counts: np.ndarray, token_lengths: np.ndarray, max_token_length: int
    ) -> None:
        symbol_count, vocab_size = int(words.offsets[-1]) + words.size + 1, len(token_lengths)
        run_last_word_ids = np.flatnonzero(np.diff(counts, append=-1))
        run_ends = words.offsets[run_last_word_ids + 1] + run_last_word_ids + 1
        block_starts = np.arange(0, symbol_count, 1 << _RUN_BLOCK_BITS)
        # These sizes are worst cases. Only the pages that are written use memory.
        self._index = _IndexArrays(
            symbols=np.empty(symbol_count, np.int32),
            run_ends=run_ends,
            block_runs=np.searchsorted(run_ends, block_starts, "right").astype(np.int32),
            run_counts=counts[run_last_word_ids],
            token_lengths=token_lengths.astype(np.int64),
            max_token_length=max_token_length,
            positions=np.empty(3 * symbol_count + 4 * _PREFETCH_DISTANCE, np.int32),
            pairs=np.empty(3 * symbol_count, np.int64),
            pair_starts=np.zeros(3 * symbol_count + 1, np.int64),
            segments=np.empty(3 * (2 * symbol_count + 1), np.int64),
            last_segment=np.zeros(vocab_size, np.int64),
            first_segment=np.full(vocab_size, np.iinfo(np.int64).max),
            neighbor_stats=np.zeros(4 * vocab_size, np.int64),
            touched_keys=np.empty(2 * vocab_size + 1, np.int64),
            occurrences=np.empty(symbol_count + 1, np.int64),
            deltas=np.empty(8 * symbol_count + 2 * MAX_MERGE_BATCH_SIZE, np.int64),
            used_sizes=np.zeros(6, np.int64),
        )
        _write_symbols(words, self._index.symbols, self._index.first_segment)
        initial_ids = np.flatnonzero(self._index.first_segment == 0)
        # A block fits in the CPU cache, unless its distinct pairs would be a large part of it.
        block_size = max(MIN_BLOCK_SYMBOLS, 8 * len(initial_ids) ** 2)
        for start in range(0, symbol_count, block_size):
            starts = np.zeros(initial_ids.max(initial=0) + 4, np.int64)
            _index_initial_pairs(self._index, start, min(start + block_size, symbol_count), starts)

    def apply_merges(self, merges: np.ndarray) -> np.ndarray:
        """Apply rows of (left id, right id, merged id) in order. Return how often each applied."""
        _apply_merges(self._index, merges := np.array(merges))
        return merges[:, 2]

    def count_tokens(self) -> np.ndarray:
        """Return the number of occurrences of each token id, after the merges so far."""
        counts = np.zeros(len(self._index.token_lengths) + 1, np.int64)
        _count_tokens(self._index, counts)
        return counts[1:]

    def pop_deltas(self) -> np.ndarray:
        """Return the flattened (pair, count delta) rows since the last call.

        The first call returns the initial counts. The next merge overwrites the result.
        """
        size, self._index.used_sizes[_DELTAS] = self._index.used_sizes[_DELTAS], 0
        return self._index.deltas[:size]
