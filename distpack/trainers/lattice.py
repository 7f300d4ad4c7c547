"""The worker side of Unigram training: the segmentation lattice and expected piece counts.

The lattice is built once, and loses edges as pieces are pruned. Expected counts are rounded to
fixed point for each word, so their sum does not depend on how words are partitioned. The E-step
only adds, multiplies and divides, which every CPU rounds alike.

Kernels run one flat loop over the edges of a word. A loop for each position would end after an
unpredictable number of edges, and that mispredicted branch costs more than the arithmetic.
"""

from typing import NamedTuple

import numpy as np

from distpack.kernels.int_map import get_home_bucket
from distpack.kernels.intrinsics import ix, prefetch
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged
from distpack.kernels.trie import build_trie, follow_edge

_BLOCK_SIZE = 128
_PREFETCH_EDGES = 96
_MAX_PIECE_LENGTH = 255
_RESCALE_FACTOR = 2.0**400
_MAX_NODE_VALUE = 2.0**900  # keeps a sum finite; such a path outweighs every recent one


class _LatticeArrays(NamedTuple):
    """An edge is `piece_id << 8 | length`. The other arrays have one element for each word.

    `edges` is in order of start position, then of length. Every character is a piece, so the edges
    of length 1 mark where each position starts.
    """

    edges: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray
    edge_counts: np.ndarray


@inlined
def _unpack_edge(edges: np.ndarray, index: int) -> tuple[np.uint64, int]:
    edge = np.int64(edges[ix(index)])
    return ix(edge >> 8), edge & 0xFF  # type: ignore[return-value]


@inlined
def _find_block_edges(
    characters: np.ndarray,
    trie: np.ndarray,
    block_start: int,
    cursors: np.ndarray,
    block_edges: np.ndarray,
) -> None:
    """Traverse the trie from many positions in lockstep, so that their cache misses overlap.

    A cursor is (offset in the block, trie node, end of its word). `block_edges[block_offset]`
    receives the edge count, followed by the edges.
    """
    active_count, length = len(cursors), 0
    while active_count:
        for i in range(active_count):
            prefetch(
                trie,
                get_home_bucket(
                    trie, cursors[i, 1] << 21 | characters[block_start + cursors[i, 0] + length]
                ),
            )
        previous_count, active_count, length = active_count, 0, length + 1
        for i in range(previous_count):
            block_offset, end = cursors[i, 0], cursors[i, 2]
            node, piece_id = follow_edge(
                trie, cursors[i, 1], characters[block_start + block_offset + length - 1]
            )
            block_edges[block_offset, block_edges[block_offset, 0] + 1] = piece_id << 8 | length
            block_edges[block_offset, 0] += piece_id >= 0
            cursors[active_count, 0] = block_offset
            cursors[active_count, 1] = node
            cursors[active_count, 2] = end
            active_count += (node != 0) & (block_start + block_offset + length < end)


@kernel
def _build_edges(
    words: Ragged,
    trie: np.ndarray,
    lattice: _LatticeArrays,
    cursors: np.ndarray,
    block_edges: np.ndarray,
) -> None:
    write_index = next_word_id = word_id = 0
    for block_start in range(0, words.offsets[-1], len(cursors)):
        block_size = min(len(cursors), words.offsets[-1] - block_start)
        for block_offset in range(block_size):
            while words.offsets[next_word_id] <= block_start + block_offset:
                next_word_id += 1
            cursors[block_offset, 0] = block_offset
            cursors[block_offset, 1] = 0
            cursors[block_offset, 2] = words.offsets[next_word_id]
            block_edges[block_offset, 0] = 0
        _find_block_edges(words.values, trie, block_start, cursors[:block_size], block_edges)
        for block_offset in range(block_size):
            while words.offsets[word_id + 1] <= block_start + block_offset:
                word_id += 1
            lattice.edge_counts[word_id] += block_edges[block_offset, 0]
            for edge_index in range(block_edges[block_offset, 0]):
                lattice.edges[ix(write_index + edge_index)] = block_edges[
                    block_offset, edge_index + 1
                ]
            write_index += block_edges[block_offset, 0]


@kernel
def _compute_resegmentation_costs(
    lattice: _LatticeArrays,
    scores: np.ndarray,
    costs: np.ndarray,
    best_paths: np.ndarray,
    word_costs: np.ndarray,
) -> None:
    """Write the cost of each word's most probable segmentation into two or more pieces.

    `best_paths[position]` is the (score, cost) of the best path to the end of the word.
    """
    edge_end = 0
    for word_id in range(len(lattice.counts)):
        edge_start, edge_end = edge_end, edge_end + lattice.edge_counts[word_id]
        word_length = lattice.lengths[word_id]
        best_paths[word_length, 0] = best_paths[word_length, 1] = 0.0
        position, best_score, best_cost = word_length - 1, -np.inf, 0.0
        for index in range(edge_end - 1, edge_start - 1, -1):
            piece_id, length = _unpack_edge(lattice.edges, index)
            score = scores[piece_id] + best_paths[ix(position + length), 0]
            cost = costs[piece_id] + best_paths[ix(position + length), 1]
            if (length < word_length) & (score >= best_score):
                best_score, best_cost = score, cost
            best_paths[ix(position), 0], best_paths[ix(position), 1] = best_score, best_cost
            best_score = -np.inf if length == 1 else best_score
            position -= length == 1
        word_costs[word_id] = best_paths[0, 1]


@kernel
def _remap_piece_ids(
    lattice: _LatticeArrays, new_piece_ids: np.ndarray, word_mask: np.ndarray
) -> None:
    edge_end = write_index = 0
    for word_id in range(len(lattice.counts)):
        edge_start, edge_end = edge_end, edge_end + lattice.edge_counts[word_id]
        first_index = write_index
        for index in range(edge_start, edge_end if word_mask[word_id] else edge_start):
            old_piece_id, length = _unpack_edge(lattice.edges, index)
            piece_id = new_piece_ids[old_piece_id]
            lattice.edges[ix(write_index)] = piece_id << 8 | length
            write_index += piece_id >= 0
        lattice.edge_counts[word_id] = write_index - first_index


class _EStepArrays(NamedTuple):
    """The first two arrays are views of one buffer, so that a piece has one cache line."""

    probabilities: np.ndarray  # at `2 * piece_id`
    expected_counts: np.ndarray  # at `2 * piece_id + 1`
    node_values: np.ndarray
    node_totals: np.ndarray
    edge_values: np.ndarray


@inlined
def _run_backward_pass(
    edges: np.ndarray, edge_start: int, edge_count: int, word_length: int, arrays: _EStepArrays
) -> None:
    """Write `edge_values / node_totals`, the probability of each edge given its start node.

    `node_values` is the probability of the word's suffix. In a long word, the values that earlier
    nodes can reach are multiplied by a power of two before they underflow, which changes no ratio.
    """
    node_values = arrays.node_values
    node_values[word_length] = 1.0
    position, total = word_length - 1, 0.0
    for index in range(edge_count - 1, -1, -1):
        piece_id, length = _unpack_edge(edges, edge_start + index)
        value = arrays.probabilities[piece_id + piece_id] * node_values[ix(position + length)]
        arrays.edge_values[ix(index)] = value
        total += value
        node_values[ix(position)] = arrays.node_totals[ix(position)] = total
        if total < 1 / _RESCALE_FACTOR and length == 1:
            for node in range(position, min(position + _MAX_PIECE_LENGTH, word_length + 1)):
                node_values[node] = min(node_values[node] * _RESCALE_FACTOR, _MAX_NODE_VALUE)
        total *= length != 1
        position -= length == 1


@kernel
def _run_e_step(lattice: _LatticeArrays, scale: float, arrays: _EStepArrays) -> None:
    """Add each piece's expected count, times `scale`, by the forward-backward algorithm.

    In the forward pass, `node_values` is the weight of the paths through each node.
    """
    edges, node_values, edge_start = lattice.edges, arrays.node_values, 0
    for word_id in range(len(lattice.counts)):
        word_length, edge_count = lattice.lengths[word_id], lattice.edge_counts[word_id]
        _run_backward_pass(edges, edge_start, edge_count, word_length, arrays)
        for position in range(word_length + 1):
            node_values[position] = 0.0
        node_values[0], position = lattice.counts[word_id] * scale, -1
        for index in range(edge_count):
            prefetch(
                arrays.probabilities, edges[ix(edge_start + index + _PREFETCH_EDGES)] >> 8 << 1
            )
            piece_id, length = _unpack_edge(edges, edge_start + index)
            position += length == 1
            probability = arrays.edge_values[ix(index)] / arrays.node_totals[ix(position)]
            weight = node_values[ix(position)] * probability
            node_values[ix(position + length)] += weight
            arrays.expected_counts[piece_id + piece_id + ix(1)] += np.int64(weight + 0.5)
        edge_start += edge_count


class Lattice:
    """All segmentations of `words`. Every character of `words` must be one of the `pieces`."""

    def __init__(self, words: Ragged, counts: np.ndarray, pieces: Ragged) -> None:
        character_count = int(words.offsets[-1])
        max_piece_length = int(pieces.lengths.max(initial=1))
        # `edges` has its worst-case size. Only the pages that are written use memory.
        self._lattice = _LatticeArrays(
            np.empty(character_count * max_piece_length + _PREFETCH_EDGES, np.uint32),
            counts,
            words.lengths,
            np.zeros(words.size, np.int64),
        )
        pieces = Ragged(pieces.values.copy(), pieces.offsets.copy())
        cursors = np.empty((_BLOCK_SIZE, 3), np.int64)
        block_edges = np.empty((_BLOCK_SIZE, max_piece_length + 2), np.int64)
        trie = build_trie(pieces, np.arange(pieces.size))
        _build_edges(words, trie, self._lattice, cursors, block_edges)

    def keep_pieces(self, keep_mask: np.ndarray, word_mask: np.ndarray | None = None) -> None:
        """Remove the edges of the other pieces, and renumber the pieces consecutively.

        With `word_mask`, also remove the other words.
        """
        lattice = self._lattice
        word_mask = np.ones(len(lattice.counts), bool) if word_mask is None else word_mask
        new_piece_ids = np.where(keep_mask, np.cumsum(keep_mask) - 1, -1).astype(np.int32)
        _remap_piece_ids(lattice, new_piece_ids, word_mask)
        if not word_mask.all():
            word_arrays = (array[word_mask] for array in lattice[1:])
            self._lattice = _LatticeArrays(lattice.edges, *word_arrays)

    def compute_resegmentation_costs(self, scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return the summed `costs` of each word's best segmentation into two or more pieces.

        The result is meaningless for a word of one character.
        """
        lattice = self._lattice
        best_paths = np.zeros((lattice.lengths.max(initial=0) + 1, 2))
        word_costs = np.empty(len(lattice.counts))
        _compute_resegmentation_costs(lattice, scores, costs, best_paths, word_costs)
        return word_costs

    def compute_expected_counts(self, probabilities: np.ndarray, scale: float) -> np.ndarray:
        """Return each piece's expected count in fixed point, in units of `1 / scale`."""
        lattice, piece_values = self._lattice, np.zeros(2 * len(probabilities))
        piece_values[::2] = probabilities
        node_values, node_totals = np.empty((2, lattice.lengths.max(initial=0) + 1))
        edge_values = np.empty(lattice.edge_counts.max(initial=0))
        arrays = _EStepArrays(
            piece_values, piece_values.view(np.int64), node_values, node_totals, edge_values
        )
        _run_e_step(lattice, scale, arrays)
        return arrays.expected_counts[1::2].copy()
