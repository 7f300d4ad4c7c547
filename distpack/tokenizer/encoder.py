"""Encodes batches of text, with kernels where they are exact and with `tokenizers` otherwise.

No boundary tokens are added, and no text is encoded as a special token but the unknown token.
An encoder raises `InvalidRecordError` for a batch that has a text which it cannot encode whole.
"""

import json
import re
import threading
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import xxhash
from tokenizers import Tokenizer

from distpack.errors import DistpackError
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import BUFFER_PADDING, BufferPool, Ragged, ensure_capacity
from distpack.kernels.spans import copy_with_overrun
from distpack.tokenizer.dropped_characters import TextChecker, WordChecker, can_drop_characters
from distpack.tokenizer.files import Json, get_id_dtype, hide_special_tokens
from distpack.tokenizer.id_cache import IdCache
from distpack.tokenizer.limits import check_fallback_text_size, check_word_size
from distpack.tokenizer.models.bpe import BpeModel, find_safe_split
from distpack.tokenizer.models.superwords import build_superword_encoder
from distpack.tokenizer.models.unigram import UnigramModel
from distpack.tokenizer.models.wordpiece import WordLevelModel, WordPieceModel
from distpack.tokenizer.pre_tokenization.characters import words_to_code_points
from distpack.tokenizer.pre_tokenization.patterns import UnsupportedPipelineError
from distpack.tokenizer.pre_tokenization.pipeline import Pipeline, is_byte_level
from distpack.tokenizer.pre_tokenization.text_batch import (
    CONTROL_TOKEN,
    DOCUMENT_END,
    FIRST_SEPARATOR,
    Spans,
    TextBatch,
)
from distpack.tokenizer.pre_tokenization.word_table import SEPARATOR_COUNT, WordTable

# Threads share a model, so calling one must not modify it.
_MODEL_CLASSES: dict[str, Any] = {
    "BPE": BpeModel,
    "WordPiece": WordPieceModel,
    "WordLevel": WordLevelModel,
    "Unigram": UnigramModel,
}
_MAX_EXPECTED_MISSES = 1 << 14  # the misses of a cold cache repeat often


@kernel
def _splice_missed_ids(
    hit_ids: np.ndarray,
    positions: np.ndarray,
    word_ids: np.ndarray,
    new_ids: Ragged,
    out: np.ndarray,
    separator_entries: np.ndarray,
) -> tuple[int, int]:
    """Write `hit_ids` to `out`, with the ids of miss `i` inserted at `positions[i]`.

    `word_ids` are the misses in a `WordTable`, whose words have the ids `new_ids`. Reserve one
    position for each added token, and write `position << 8 | separator` to `separator_entries` for
    each separator. Return the id count, or -1 if `out` is too small, and the entry count.
    """
    spare_count = len(out) - len(hit_ids) - len(word_ids) - BUFFER_PADDING
    if spare_count < 0:
        return -1, 0
    hit_count = id_count = entry_count = 0
    for i in range(len(word_ids)):
        copy_with_overrun(hit_ids, hit_count, out, id_count, positions[i] - hit_count)
        id_count += positions[i] - hit_count
        hit_count = positions[i]
        if word_ids[i] < SEPARATOR_COUNT:
            separator_entries[entry_count] = id_count << 8 | word_ids[i] + FIRST_SEPARATOR
            entry_count += 1
            id_count += word_ids[i] != DOCUMENT_END - FIRST_SEPARATOR
            continue
        start = new_ids.offsets[ix(word_ids[i] - SEPARATOR_COUNT)]
        length = new_ids.offsets[ix(word_ids[i] - SEPARATOR_COUNT + 1)] - start
        spare_count -= length
        if spare_count < 0:
            return -1, 0
        copy_with_overrun(new_ids.values, start, out, id_count, length)
        id_count += length
    copy_with_overrun(hit_ids, hit_count, out, id_count, len(hit_ids) - hit_count)
    return id_count + len(hit_ids) - hit_count, entry_count


class _CachedModel:
    """A model and the ids that it has computed. Both are safe to use from several threads."""

    def __init__(self, spec: Json) -> None:
        self.model = _MODEL_CLASSES[spec["model"]["type"]](hide_special_tokens(spec))
        self.id_cache = IdCache(get_id_dtype(spec))


_shared_models = WeakValueDictionary[bytes, _CachedModel]()
_shared_models_lock = threading.Lock()


def _get_shared_model(spec: Json) -> _CachedModel:
    """Return the model that this process's encoders for `spec` share while one of them exists."""
    key = xxhash.xxh3_128_digest(msgspec.json.encode(spec))
    with _shared_models_lock:
        return _shared_models.get(key) or _shared_models.setdefault(key, _CachedModel(spec))


class KernelEncoder:
    """Encodes on one thread at a time."""

    fallback_reason = None
    dropped_character_count = 0

    def __init__(self, spec: Json, allow_dropped: bool) -> None:
        self._byte_level = byte_level = is_byte_level(spec)
        self._pipeline = Pipeline(
            spec, lambda: None if byte_level else find_safe_split(spec["model"])
        )
        can_drop = can_drop_characters(spec)
        # The checker sees only this encoder's misses, so no shared word may drop a character.
        self._cached_model = (
            _CachedModel(spec) if can_drop and allow_dropped else _get_shared_model(spec)
        )
        self._checker = (
            WordChecker(self._cached_model.model, byte_level, allow_dropped) if can_drop else None
        )
        self._id_source = build_superword_encoder(spec) or self._cached_model.id_cache
        self._ids = np.empty(1 << 20, get_id_dtype(spec))
        self._buffers = BufferPool()

    def _encode_new_words(self, words: Ragged) -> Ragged:
        """Run the model on `words`, and cache and return their ids."""
        if not words.size:
            return Ragged(self._ids[:0], words.offsets)
        check_word_size(int(words.lengths.max()))
        symbols = words_to_code_points(words, self._byte_level)
        if self._checker:
            self._checker.check_new_words(words, symbols)
        ids = self._cached_model.model(symbols)
        padded_ids = Ragged(np.empty(len(ids.flat) + BUFFER_PADDING, self._ids.dtype), ids.offsets)
        padded_ids.flat[:] = ids.flat
        self._cached_model.id_cache.insert_words(words, padded_ids)
        return padded_ids

    def _append_ids(self, words: Spans, id_offset: int) -> tuple[int, np.ndarray]:
        """Write ids from `id_offset`. Return their end offset and their separator entries."""
        hit_ids, misses = self._id_source.look_up_words(words, self._buffers)
        missed_words = WordTable(min(len(misses.positions), _MAX_EXPECTED_MISSES))
        word_ids = missed_words.intern_words(misses.words)
        new_ids = self._encode_new_words(missed_words.get_words())
        separator_entries = self._buffers.get_buffer("separator_entries", len(word_ids), np.int64)
        while True:
            id_count, entry_count = _splice_missed_ids(
                hit_ids,
                misses.positions,
                word_ids,
                new_ids,
                self._ids[id_offset:],
                separator_entries,
            )
            if id_count >= 0:
                return id_offset + id_count, separator_entries[:entry_count] + (id_offset << 8)
            self._ids = ensure_capacity(self._ids[:id_offset], 2 * len(self._ids))

    def encode(self, batch: TextBatch, control_ids: Any = ()) -> Ragged:
        """Return the ids of each document, in a buffer that the next call reuses.

        `control_ids` has one id for each CONTROL_TOKEN separator in `batch`. This call sets
        `control_token_positions` to their positions in the flat ids, and
        `dropped_character_count` to the number of characters that `allow_dropped` let it skip.
        """
        word_windows, added_token_ids = self._pipeline.split_words(batch)
        id_count = self.dropped_character_count = 0
        entry_arrays = [np.zeros(0, np.int64)]
        for words in word_windows:
            id_count, entries = self._append_ids(words, id_count)
            entry_arrays.append(entries)
            if self._checker:
                self.dropped_character_count += self._checker.count_dropped_characters(words)
        separator_entries = np.concatenate(entry_arrays)
        positions, separators = separator_entries >> 8, separator_entries & 0xFF
        for separator, ids in {**added_token_ids, CONTROL_TOKEN: control_ids}.items():
            if len(ids):
                self._ids[positions[separators == separator]] = ids
        self.control_token_positions = positions[separators == CONTROL_TOKEN]
        return Ragged(self._ids, np.concatenate([[0], positions[separators == DOCUMENT_END]]))


class FallbackEncoder:
    """Encodes with `tokenizers`, which supports any pipeline but is slower than the kernels."""

    dropped_character_count = 0

    def __init__(self, spec: Json, allow_dropped: bool, fallback_reason: str) -> None:
        self.fallback_reason = fallback_reason
        self._dtype = get_id_dtype(spec)
        hidden_spec = {**spec, "model": hide_special_tokens(spec)}
        self._checker = (
            TextChecker(hidden_spec, allow_dropped) if can_drop_characters(spec) else None
        )
        spec_json = json.dumps(hidden_spec)
        self._tokenizer = self._continuation_tokenizer = Tokenizer.from_str(spec_json)
        # Text after a control token is not the start of its document.
        continuation_json = re.sub(
            r'(?<!\\)"prepend_scheme": "first"', '"prepend_scheme": "never"', spec_json
        )
        if continuation_json != spec_json:
            self._continuation_tokenizer = Tokenizer.from_str(continuation_json)
        self._tokenizer.encode_special_tokens = True
        self._continuation_tokenizer.encode_special_tokens = True
        # `tokenizers` assigns added tokens their ids on loading, and `hide_special_tokens`
        # shifts those ids.
        self._original_ids = {
            self._tokenizer.token_to_id(token["content"]): token["id"]
            for token in spec["added_tokens"]
        }

    def encode(self, batch: TextBatch, control_ids: Any = ()) -> Ragged:
        remaining_control_ids = iter(control_ids)
        documents, positions, document_offset = [], [], 0
        self.dropped_character_count = 0
        for document in batch.to_documents():
            check_fallback_text_size(len(document), f"a tokenizer with {self.fallback_reason}")
            ids: list[int] = []
            for segment_index, segment in enumerate(document.split(bytes([CONTROL_TOKEN]))):
                if segment_index:
                    positions.append(document_offset + len(ids))
                    ids.append(next(remaining_control_ids))
                tokenizer = self._continuation_tokenizer if segment_index else self._tokenizer
                text = segment.decode()
                if self._checker:
                    self.dropped_character_count += self._checker.count_dropped_characters(text)
                try:
                    segment_ids = tokenizer.encode(text, add_special_tokens=False).ids
                except Exception as error:  # `tokenizers` raises no subclass
                    raise DistpackError(f"The tokenizer cannot encode the text: {error}") from None
                ids += map(self._original_ids.get, segment_ids, segment_ids)
            documents.append(ids)
            document_offset += len(ids)
        self.control_token_positions = np.array(positions, np.int64)
        return Ragged.from_lists(documents, self._dtype)


type Encoder = KernelEncoder | FallbackEncoder


def build_encoder(spec: Json, allow_dropped: bool = False) -> Encoder:
    """Return an encoder, which skips the characters that have no token if `allow_dropped`."""
    try:
        return KernelEncoder(spec, allow_dropped)
    except UnsupportedPipelineError as error:
        return FallbackEncoder(spec, allow_dropped, str(error))
