"""Byte-level BPE whose words are whole phrases, as in SuperBPE. Few such words occur twice.

The merges are divided at the transition: the first merge that joins a letter to a space. If no
later merge creates a token that an earlier one uses, all earlier merges apply first. None of them
joins across a pair of bytes that no earlier merge has at its junction, so a word is cut at every
such pair. The pieces recur as ordinary words do, and their ids are cached. Only the few later
merges then run on each word.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BufferPool, Ragged
from distpack.kernels.spans import copy_with_overrun
from distpack.tokenizer.files import Json, get_id_dtype, hide_special_tokens
from distpack.tokenizer.id_cache import Misses
from distpack.tokenizer.limits import check_word_size
from distpack.tokenizer.models.bpe import BpeModel
from distpack.tokenizer.pre_tokenization.characters import BYTE_ALPHABET, words_to_code_points
from distpack.tokenizer.pre_tokenization.pipeline import build_partial_tokenizer, is_byte_level
from distpack.tokenizer.pre_tokenization.text_batch import FIRST_SEPARATOR, WORD_BREAK, Spans
from distpack.tokenizer.pre_tokenization.word_table import WordCache

_BYTES_BY_CHARACTER = {chr(code_point): byte for byte, code_point in enumerate(BYTE_ALPHABET)}
_SPACE = chr(BYTE_ALPHABET[ord(" ")])


@kernel
def _cut_pieces(words: Spans, is_cut: np.ndarray, pieces: Spans, offsets: np.ndarray) -> None:
    """Cut at `is_cut[byte << 8 | next byte]`. Word `i` starts with piece `offsets[i]`."""
    piece_count = offsets[0] = 0
    for word_index in range(len(words.starts)):
        start, end = words.starts[word_index], words.ends[word_index]
        pieces.starts[ix(piece_count)], pair = start, np.int64(words.data[ix(start)])
        for position in range(start + 1, end):
            pair = (pair & 0xFF) << 8 | np.int64(words.data[ix(position)])
            pieces.ends[ix(piece_count)] = pieces.starts[ix(piece_count + 1)] = position
            piece_count += is_cut[ix(pair)]
        pieces.ends[ix(piece_count)] = end
        piece_count += 1
        offsets[word_index + 1] = piece_count


@kernel
def _join_pieces(piece_indices: np.ndarray, piece_ids: Ragged, out: Ragged) -> None:
    """Concatenate the ids of each word's pieces. `out.offsets` change from pieces to ids."""
    first_piece = id_count = 0
    for word_index in range(len(out.offsets) - 1):
        for piece in range(first_piece, out.offsets[word_index + 1]):
            piece_index = piece_indices[ix(piece)]
            start = piece_ids.offsets[ix(piece_index)]
            length = piece_ids.offsets[ix(piece_index + 1)] - start
            copy_with_overrun(piece_ids.values, start, out.values, id_count, length)
            id_count += length
        first_piece, out.offsets[word_index + 1] = out.offsets[word_index + 1], id_count


def has_superwords(spec: Json) -> bool:
    """Return whether `spec` is byte-level BPE whose pre-tokenizer does not split at spaces."""
    if spec["model"]["type"] != "BPE" or not is_byte_level(spec):
        return False
    pre_tokenizer = build_partial_tokenizer(pre_tokenizer=spec["pre_tokenizer"]).pre_tokenizer
    return len(pre_tokenizer.pre_tokenize_str("two words")) == 1


def _find_transition(merges: Sequence[Sequence[str]]) -> int:
    """Return the rank of the first merge that joins a letter to a space, or the merge count."""
    for rank, (left, right) in enumerate(merges):
        if right[0] == _SPACE:
            left_bytes = bytes(_BYTES_BY_CHARACTER.get(character, 0) for character in left)
            if left_bytes.decode(errors="ignore")[-1:].isalpha():
                return rank
    return len(merges)


def _find_exact_transition(merges: Sequence[Sequence[str]]) -> int:
    """Return a transition before which no merge depends on a later one. 0 always qualifies."""
    transition = _find_transition(merges)
    late_tokens = {left + right for left, right in merges[transition:]}
    is_exact = not late_tokens or not any(
        left in late_tokens or right in late_tokens or left + right in late_tokens
        for left, right in merges[:transition]
    )
    return transition if is_exact else 0


class _TokenMerger(BpeModel):
    """A model whose input is token ids instead of characters."""

    def __init__(self, vocab: dict[str, int], merges: Sequence[Sequence[str]]) -> None:
        super().__init__({"vocab": vocab, "merges": merges})
        ids = np.arange(max(vocab.values()) + 1, dtype=np.int32)
        self._tables = self._tables._replace(character_ids=np.repeat(ids + 1, 4))


class SuperwordEncoder:
    """Encodes on one thread at a time. `model` must have a token for every byte, and no affixes."""

    def __init__(self, model: Json, dtype: DTypeLike = np.int32) -> None:
        transition = _find_exact_transition(model["merges"])
        early_merges, late_merges = model["merges"][:transition], model["merges"][transition:]
        early_model = BpeModel({"vocab": model["vocab"], "merges": early_merges})
        self._late_model = _TokenMerger(model["vocab"], late_merges) if late_merges else None
        self._cache = WordCache(
            lambda pieces: early_model(words_to_code_points(pieces, byte_level=True)), np.int32
        )
        self._is_cut = np.ones(1 << 16, np.uint8)
        for junction in {left[-1] + right[0] for left, right in early_merges}:
            left_byte, right_byte = (_BYTES_BY_CHARACTER.get(item, 0) for item in junction)
            self._is_cut[left_byte << 8 | right_byte] = 0
        self._dtype = dtype

    def encode_words(self, words: Spans, buffers: BufferPool) -> Ragged:
        """Return the int32 ids of each word, possibly in `buffers`. A separator has none."""
        lengths = words.ends - words.starts
        check_word_size(int(lengths.max(initial=0)))
        byte_count, offsets = int(lengths.sum()), np.empty(len(lengths) + 1, np.int64)
        starts, ends = (
            buffers.get_buffer(name, byte_count, np.int64)
            for name in ("piece_starts", "piece_ends")
        )
        _cut_pieces(words, self._is_cut, Spans(words.data, starts, ends), offsets)
        piece_indices = self._cache.look_up_words(
            Spans(words.data, starts[: offsets[-1]], ends[: offsets[-1]])
        )
        ids = Ragged(buffers.get_buffer("piece_ids", byte_count, np.int32), offsets)
        _join_pieces(piece_indices, self._cache.results, ids)
        return self._late_model(ids) if self._late_model else ids

    def look_up_words(self, words: Spans, buffers: BufferPool) -> tuple[np.ndarray, Misses]:
        """Like `IdCache.look_up_words`, with only separators as misses."""
        ids, first_bytes = self.encode_words(words, buffers), words.data[words.starts]
        indices = np.flatnonzero((first_bytes >= FIRST_SEPARATOR) & (first_bytes != WORD_BREAK))
        separators = Spans(words.data, words.starts[indices], words.ends[indices])
        hit_ids = buffers.get_buffer("hit_ids_by_piece", len(ids.flat), self._dtype)
        hit_ids[: len(ids.flat)] = ids.flat
        return hit_ids[: len(ids.flat)], Misses(separators, ids.offsets[indices])


def build_superword_encoder(spec: Json) -> SuperwordEncoder | None:
    """Return None if `spec` has no superwords, or if its ids depend on where a word starts."""
    if not has_superwords(spec):
        return None
    model = hide_special_tokens(spec)
    if (
        any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))
        or not model["vocab"].keys() >= _BYTES_BY_CHARACTER.keys()
    ):
        return None
    return SuperwordEncoder(model, get_id_dtype(spec))
