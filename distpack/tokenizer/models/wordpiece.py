"""WordPiece and WordLevel encoding of single words, by trie traversal."""

import numpy as np

from distpack.errors import DistpackError
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import Ragged
from distpack.kernels.trie import build_vocab_trie, find_word_id, follow_edge
from distpack.tokenizer.files import Json


@kernel
def _encode_longest_matches(
    trie: np.ndarray, prefix: np.ndarray, max_length: int, words: Ragged, out: Ragged
) -> None:
    """Segment each word greedily, longest match first.

    A word that is longer than `max_length`, or that cannot be segmented, is encoded as one -1.
    """
    continuation_root = 0
    for character in prefix:
        continuation_root = (
            follow_edge(trie, continuation_root, character)[0] or 1 << 40
        )  # a node with no children
    id_count = 0
    for word_index in range(len(words.offsets) - 1):
        start, end = words.offsets[word_index], words.offsets[word_index + 1]
        root, piece_id = 0, 0 if end - start <= max_length else -1
        while start < end and piece_id >= 0:
            node, piece_id = root, -1
            for position in range(start, end):
                node, token_id = follow_edge(trie, node, words.values[position])
                if node == 0:
                    break
                if token_id >= 0:
                    piece_id, start = token_id, position + 1
            out.values[id_count] = piece_id
            id_count += 1
            root = continuation_root
        if piece_id < 0:
            out.values[out.offsets[word_index]] = -1
            id_count = out.offsets[word_index] + 1
        out.offsets[word_index + 1] = id_count


@kernel
def _encode_whole_words(trie: np.ndarray, words: Ragged, out: Ragged) -> None:
    for word_index in range(len(words.offsets) - 1):
        start, end = words.offsets[word_index], words.offsets[word_index + 1]
        out.values[word_index] = find_word_id(trie, words.values, start, end)
        out.offsets[word_index + 1] = word_index + 1


def fill_unknown_ids(ids: Ragged, unknown_id: int | None) -> Ragged:
    """Replace each -1 in `ids` with `unknown_id`, in place."""
    is_unknown = ids.flat < 0
    if is_unknown.any():
        if unknown_id is None:
            raise DistpackError(
                "The text has a word that the tokenizer cannot encode, and its vocabulary has no "
                "unknown token. Use a tokenizer that has one."
            )
        ids.flat[is_unknown] = unknown_id
    return ids


def _allocate_ids(words: Ragged) -> Ragged:
    return Ragged(np.empty(words.offsets[-1], np.int32), np.zeros(words.size + 1, np.int64))


class WordPieceModel:
    def __init__(self, model: Json) -> None:
        self._trie = build_vocab_trie(model["vocab"])
        self._prefix = Ragged.from_strings([model["continuing_subword_prefix"]]).values
        self._max_word_length = model["max_input_chars_per_word"]
        self._unknown_id = model["vocab"].get(model["unk_token"])

    def __call__(self, words: Ragged) -> Ragged:
        out = _allocate_ids(words)
        _encode_longest_matches(self._trie, self._prefix, self._max_word_length, words, out)
        return fill_unknown_ids(out, self._unknown_id)


class WordLevelModel:
    def __init__(self, model: Json) -> None:
        self._trie = build_vocab_trie(model["vocab"])
        self._unknown_id = model["vocab"].get(model["unk_token"])

    def __call__(self, words: Ragged) -> Ragged:
        out = _allocate_ids(words)
        _encode_whole_words(self._trie, words, out)
        return fill_unknown_ids(out, self._unknown_id)
