"""Unigram encoding of single words: the Viterbi path, with ties broken as in `tokenizers`."""

from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import BUFFER_PADDING, Ragged
from distpack.kernels.trie import build_vocab_trie, find_word_id, follow_edge
from distpack.tokenizer.files import Json, get_vocab
from distpack.tokenizer.models.bpe import convert_bytes_to_ids, get_byte_fallback_ids, write_utf8
from distpack.tokenizer.models.wordpiece import fill_unknown_ids

_UNKNOWN_PENALTY = 10.0
_UNREACHED = -2


class _UnigramTables(NamedTuple):
    trie: np.ndarray
    scores: np.ndarray
    lengths: np.ndarray  # of each piece, followed by 1 for piece id -1
    byte_ids: np.ndarray
    unknown_id: int  # -1 if the model has no unknown token
    unknown_score: float


class _BestPaths(NamedTuple):
    """For each position in a word: the best path's score and its last piece.

    `scores` is a ring buffer, whose size is a power of two that exceeds the longest piece.
    """

    scores: np.ndarray
    piece_ids: np.ndarray


@inlined
def _relax_edge(paths: _BestPaths, start: int, end: int, piece_id: int, score: float) -> None:
    mask = len(paths.scores) - 1
    score += paths.scores[ix(start & mask)]
    if paths.piece_ids[ix(end)] == _UNREACHED or score > paths.scores[ix(end & mask)]:
        paths.scores[ix(end & mask)], paths.piece_ids[ix(end)] = score, piece_id


@inlined
def _run_viterbi(
    trie: np.ndarray,
    scores: np.ndarray,
    unknown_score: float,
    word: np.ndarray,
    paths: _BestPaths,
) -> None:
    """Fill `paths` for `word`. A character that is not a piece gets piece id -1."""
    paths.scores[0] = 0.0
    for end in range(len(word) + 1):
        paths.piece_ids[end] = _UNREACHED
    for start in range(len(word)):
        node, has_single_character_piece = 0, False
        for position in range(start, len(word)):
            node, piece_id = follow_edge(trie, node, word[ix(position)])
            if node == 0:
                break
            if piece_id >= 0:
                _relax_edge(paths, start, position + 1, piece_id, scores[ix(piece_id)])
                has_single_character_piece |= position == start
        if not has_single_character_piece:
            _relax_edge(paths, start, start + 1, -1, unknown_score)


@inlined
def _encode_unknown_run(
    tables: _UnigramTables, run: np.ndarray, out: np.ndarray, id_count: int
) -> int:
    out[id_count] = find_word_id(tables.trie, run, 0, len(run))
    if out[id_count] >= 0:
        return id_count + 1
    end = id_count
    for character in run:
        end = write_utf8(character, out, end)
    if convert_bytes_to_ids(tables.byte_ids, out, id_count, end):
        return end
    out[id_count] = -1
    return id_count + 1


@inlined
def _reverse_span(values: np.ndarray, start: int, end: int) -> None:
    for i in range((end - start) // 2):
        values[start + i], values[end - 1 - i] = values[end - 1 - i], values[start + i]


@kernel
def _encode_words(tables: _UnigramTables, words: Ragged, paths: _BestPaths, out: Ragged) -> None:
    id_count = 0
    for word_index in range(len(words.offsets) - 1):
        word = words.values[words.offsets[word_index] : words.offsets[word_index + 1]]
        _run_viterbi(tables.trie, tables.scores, tables.unknown_score, word, paths)
        end = len(word)
        while end > 0:
            start = end
            while start > 0 and (
                paths.piece_ids[start] < 0 or paths.piece_ids[start] == tables.unknown_id
            ):
                start -= tables.lengths[paths.piece_ids[start]]
            if start < end:
                run_start, id_count = (
                    id_count,
                    _encode_unknown_run(tables, word[start:end], out[0], id_count),
                )
                _reverse_span(out.values, run_start, id_count)
            else:
                out.values[id_count] = paths.piece_ids[end]
                start = end - tables.lengths[paths.piece_ids[end]]
                id_count += 1
            end = start
        _reverse_span(out.values, out.offsets[word_index], id_count)
        out.offsets[word_index + 1] = id_count


class UnigramModel:
    def __init__(self, model: Json) -> None:
        vocab = get_vocab(model)
        scores = np.array([score for _, score in model["vocab"]], np.float64)
        self._unknown_id = model.get("unk_id")
        self._tables = _UnigramTables(
            build_vocab_trie(vocab),
            scores,
            np.array([*(len(piece) for piece, _ in model["vocab"]), 1], np.int32),
            get_byte_fallback_ids(model, vocab),
            -1 if self._unknown_id is None else self._unknown_id,
            float(scores.min()) - _UNKNOWN_PENALTY,
        )
        self._score_ring_size = 1 << int(self._tables.lengths.max()).bit_length()

    def __call__(self, words: Ragged) -> Ragged:
        ids = np.empty(4 * int(words.offsets[-1]) + BUFFER_PADDING, np.int32)
        out = Ragged(ids, np.zeros(words.size + 1, np.int64))
        piece_ids = np.empty(words.lengths.max(initial=0) + 1, np.int32)
        paths = _BestPaths(np.empty(self._score_ring_size), piece_ids)
        _encode_words(self._tables, words, paths, out)
        return fill_unknown_ids(out, self._unknown_id)
