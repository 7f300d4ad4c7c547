"""A trie over code points, stored in an integer map.

The key of an edge is `node << 21 | code point`. Its value is `child << 32 | id + 1`, where `id`
is that of the string that ends at the child, or -1 if none does. The root is node 0.
"""

import numpy as np

from distpack.kernels.int_map import create_map, find_or_insert, get_capacity, get_value, resize_map
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged


@inlined
def follow_edge(trie: np.ndarray, node: int, character: int) -> tuple[int, int]:
    """Return the child node, or 0 if there is none, and its id."""
    edge = get_value(trie, node << 21 | character)
    return edge >> 32, (edge & 0xFFFFFFFF) - 1


@inlined
def find_word_id(trie: np.ndarray, characters: np.ndarray, start: int, end: int) -> int:
    """Return the id of `characters[start:end]`, or -1 if the trie does not contain it."""
    node, token_id = 0, -1
    for position in range(start, end):
        node, token_id = follow_edge(trie, node, characters[position])
        if node == 0:
            break
    return token_id


@kernel
def _insert_strings(
    trie: np.ndarray, capacity: int, node_count: int, strings: Ragged, start: int, ids: np.ndarray
) -> tuple[int, int]:
    """Insert from index `start` until one may not fit. Return the node count and the next index."""
    for string_index in range(start, len(ids)):
        node, end = 0, strings.offsets[string_index + 1]
        if node_count + end - strings.offsets[string_index] > capacity:
            return node_count, string_index
        for position in range(strings.offsets[string_index], end):
            edge = find_or_insert(trie, node << 21 | strings.values[position])
            if trie[edge] == 0:
                node_count += 1
                trie[edge] = node_count << 32
            node = trie[edge] >> 32
            if position == end - 1:
                trie[edge] = node << 32 | ids[string_index] + 1
    return node_count, len(ids)


def build_trie(strings: Ragged, ids: np.ndarray) -> np.ndarray:
    # Strings share prefixes, so a map with one entry for each character would be mostly empty.
    trie, ids = create_map(2 * strings.size), ids.astype(np.int64)
    node_count = inserted_count = 0
    while True:
        node_count, inserted_count = _insert_strings(
            trie, get_capacity(trie), node_count, strings, inserted_count, ids
        )
        if inserted_count == len(ids):
            return resize_map(trie, node_count + node_count // 2)[0]
        trie = resize_map(trie, get_capacity(trie) + 1)[0]


def build_vocab_trie(vocab: dict[str, int]) -> np.ndarray:
    ids = np.fromiter(vocab.values(), np.int64, len(vocab))
    return build_trie(Ragged.from_strings(list(vocab)), ids)
