"""BPE encoding of single words, in time linear in their length.

Short words are merged many at a time, by `short_words`. For the others, a tournament tree stores
`rank << 32 | position` for each adjacent pair, so its root is the next merge: the leftmost pair of
the lowest rank.

A long word is merged in windows. A token sequence is the encoding of its text exactly if each
adjacent pair is the encoding of its own text, because the first merge across a boundary would also
occur in that pair. So two encodings can be joined at a token that both have at the same position.
Each window starts at a token of the previous one; if its encoding begins with another token, the
word is restarted with larger windows.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged
from distpack.kernels.trie import build_vocab_trie, find_word_id
from distpack.tokenizer.files import BYTE_TOKENS, Json
from distpack.tokenizer.models.merge_ranks import (
    NO_ID,
    NO_RANK,
    build_rank_table,
    get_merge_rank,
    get_pair_key,
)
from distpack.tokenizer.models.short_words import (
    LANE_COUNT,
    MAX_SHORT_WORD_SYMBOLS,
    Lanes,
    allocate_lanes,
    merge_short_words,
    write_lane_ids,
)
from distpack.tokenizer.pre_tokenization.characters import (
    CONTINUES_WORD,
    ENDS_WORD,
    get_character_key,
)
from distpack.tokenizer.pre_tokenization.patterns import UnsupportedPipelineError, escape_literal

_NO_MERGE = NO_RANK << 32
WINDOW_SYMBOLS = 1 << 14


class _BpeTables(NamedTuple):
    character_ids: np.ndarray  # id + 1, indexed by `get_character_key`
    ranks: np.ndarray
    merged_ids: np.ndarray  # indexed by rank
    word_trie: np.ndarray  # empty without `ignore_merges`
    byte_ids: np.ndarray  # -1 where there is no byte fallback
    prefix: np.ndarray
    suffix: np.ndarray
    unknown_id: int
    fuse_unknown: bool


class _MergeBuffers(NamedTuple):
    """The symbol ids of a word (-1 once merged) as a doubly linked list, and the tree."""

    symbols: np.ndarray
    previous_indices: np.ndarray
    next_indices: np.ndarray
    tree: np.ndarray


def get_byte_fallback_ids(model: Json, vocab: dict[str, int]) -> np.ndarray:
    if not model.get("byte_fallback"):
        return np.full(256, -1, np.int64)
    return np.array([vocab.get(token, -1) for token in BYTE_TOKENS], np.int64)


@inlined
def write_utf8(character: int, out: np.ndarray, position: int) -> int:
    """Write the UTF-8 bytes of `character` at `out[position]`, and return their end position."""
    size = 1 + (character >= 0x80) + (character >= 0x800) + (character >= 0x10000)
    for i in range(size - 1, 0, -1):
        out[position + i] = 0x80 | character & 0x3F
        character >>= 6
    out[position] = character if size == 1 else (0xFF00 >> size & 0xFF) | character
    return position + size


@inlined
def convert_bytes_to_ids(byte_ids: np.ndarray, out: np.ndarray, start: int, end: int) -> bool:
    """Replace the bytes in `out[start:end]` with their ids. Return False if one has no id."""
    for position in range(start, end):
        out[position] = byte_ids[out[position]]
        if out[position] < 0:
            return False
    return True


@inlined
def _get_character_id(tables: _BpeTables, key: int) -> int:
    return tables.character_ids[ix(key)] - 1 if key < len(tables.character_ids) else -1


@inlined
def _write_byte_ids(tables: _BpeTables, key: int, out: np.ndarray, start: int) -> int:
    """Write the byte fallback of a character key. Return its end position, or -1 if it has none."""
    end = start
    for i in range(len(tables.prefix) if key & CONTINUES_WORD else 0):
        end = write_utf8(tables.prefix[i], out, end)
    end = write_utf8(key >> 2, out, end)
    for i in range(len(tables.suffix) if key & ENDS_WORD else 0):
        end = write_utf8(tables.suffix[i], out, end)
    return end if convert_bytes_to_ids(tables.byte_ids, out, start, end) else -1


@kernel
def _find_dropped_symbols(
    tables: _BpeTables, words: Ragged, buffer: np.ndarray, is_dropped: np.ndarray
) -> None:
    for word_index in range(len(words.offsets) - 1):
        start, end = words.offsets[word_index], words.offsets[word_index + 1]
        for position in range(start, end):
            key = get_character_key(words.values, position, start, end)
            if _get_character_id(tables, key) < 0:
                is_dropped[position] = _write_byte_ids(tables, key, buffer, np.int64(0)) < 0


@inlined
def _write_initial_symbols(
    tables: _BpeTables, characters: np.ndarray, start: int, end: int, out: np.ndarray
) -> int:
    """Write the symbols of a word before any merge to `out`, and return their count."""
    symbol_count, has_pending_unknown = 0, False
    for position in range(start, end):
        key = get_character_key(characters, position, start, end)
        token_id = _get_character_id(tables, key)
        if token_id < 0:
            bytes_end = _write_byte_ids(tables, key, out, symbol_count)
            if bytes_end >= 0:
                symbol_count = bytes_end
                continue
        if has_pending_unknown and (token_id >= 0 or not tables.fuse_unknown):
            out[symbol_count] = tables.unknown_id
            symbol_count += 1
        has_pending_unknown = token_id < 0 and tables.unknown_id >= 0
        out[ix(symbol_count)] = token_id
        symbol_count += token_id >= 0
    out[symbol_count] = tables.unknown_id
    return symbol_count + has_pending_unknown


@inlined
def _build_tree_entry(tables: _BpeTables, symbols: np.ndarray, left: int, right: int) -> int:
    key = get_pair_key(symbols[ix(left)], symbols[ix(right)])
    return get_merge_rank(tables.ranks, key) << 32 | left


@inlined
def _update_tree(tree: np.ndarray, node: int, entry: int) -> None:
    while node > 1:
        tree[ix(node)] = entry
        entry = min(entry, tree[ix(node ^ 1)])
        node >>= 1
    tree[1] = entry


@inlined
def _apply_merges(tables: _BpeTables, buffers: _MergeBuffers, length: int) -> None:
    """Merge in place. Index `length` is a sentinel for both word ends, and never merges."""
    symbols, previous_indices, next_indices, tree = buffers
    symbols[length] = NO_ID
    for position in range(length):
        previous_indices[position], next_indices[position] = position - 1, position + 1
        tree[length + position] = _build_tree_entry(tables, symbols, position, position + 1)
    previous_indices[0] = length
    for node in range(length - 1, 0, -1):
        tree[ix(node)] = min(tree[ix(2 * node)], tree[ix(2 * node + 1)])
    while tree[1] < _NO_MERGE:
        min_entry = tree[1]
        left = min_entry & 0xFFFFFFFF
        right, previous = next_indices[ix(left)], previous_indices[ix(left)]
        following = next_indices[ix(right)]
        symbols[ix(left)], symbols[ix(right)] = tables.merged_ids[ix(min_entry >> 32)], -1
        next_indices[ix(left)], previous_indices[ix(following)] = following, left
        if previous < length:
            _update_tree(
                tree, length + previous, _build_tree_entry(tables, symbols, previous, left)
            )
        _update_tree(tree, length + right, _NO_MERGE)
        _update_tree(tree, length + left, _build_tree_entry(tables, symbols, left, following))


@inlined
def _merge_windows(
    tables: _BpeTables, buffers: _MergeBuffers, window_size: int, word: np.ndarray
) -> int:
    """Replace the symbols in `word` with its ids. Return their count, or -1 if a join fails."""
    symbols = buffers.symbols
    start = id_count = 0
    shared_id = -1
    while True:
        length = min(window_size, len(word) - start)
        for position in range(length):
            symbols[position] = word[ix(start + position)]
        if length > 1:
            _apply_merges(tables, buffers, length)
        if start and symbols[0] != shared_id:
            return -1
        end = length
        if start + length < len(word):
            # The last tokens of a window are the ones that the following text can change.
            end -= length // 8 + 1
            while symbols[ix(end)] < 0:
                end -= 1
            if end < length // 2:
                return -1
            shared_id = symbols[ix(end)]
        for position in range(end):
            if symbols[position] >= 0:
                word[ix(id_count)] = symbols[position]
                id_count += 1
        start += end
        if start == len(word):
            return id_count


@kernel
def _encode_words(
    tables: _BpeTables,
    words: Ragged,
    first_word_index: int,
    buffers: _MergeBuffers,
    window_size: int,
    lanes: Lanes,
    out: Ragged,
) -> int:
    """Return the start of the first block that needs a larger window, or the word count.

    A block's initial symbols are written to `out`, where its ids then overwrite them.
    """
    word_count = len(words.offsets) - 1
    for block_start in range(first_word_index, word_count, LANE_COUNT):
        offsets = out.offsets[block_start : block_start + LANE_COUNT + 1]
        for i in range(len(offsets) - 1):
            start, end = words.offsets[block_start + i], words.offsets[block_start + i + 1]
            ids, symbol_count = out.values[offsets[i] :], 1
            ids[0] = find_word_id(tables.word_trie, words.values, start, end)
            if ids[0] < 0:
                symbol_count = _write_initial_symbols(tables, words.values, start, end, ids)
            offsets[i + 1] = offsets[i] + symbol_count
        merge_short_words(tables.ranks, tables.merged_ids, out.values, offsets, lanes)
        start = offsets[0]
        for i in range(len(offsets) - 1):
            symbols, ids = out.values[start : offsets[i + 1]], out.values[offsets[i] :]
            if len(symbols) <= MAX_SHORT_WORD_SYMBOLS:
                id_count = write_lane_ids(lanes, i, ids)
            else:
                id_count = _merge_windows(tables, buffers, window_size, symbols)
                if id_count < 0:
                    return block_start
                for position in range(id_count):
                    ids[position] = symbols[position]
            start, offsets[i + 1] = offsets[i + 1], offsets[i] + id_count
    return word_count


def build_character_ids(vocab: dict[str, int], prefix: str, suffix: str) -> np.ndarray:
    """Return id + 1 of each single-character token, indexed by `get_character_key`."""
    keys, ids = [0], [-1]
    for position_flags in range(4):
        token_prefix = prefix if position_flags & CONTINUES_WORD else ""
        token_suffix = suffix if position_flags & ENDS_WORD else ""
        token_length = len(token_prefix) + 1 + len(token_suffix)
        for token in [token for token in vocab if len(token) == token_length]:
            if token.startswith(token_prefix) and token.endswith(token_suffix):
                keys.append(ord(token[len(token_prefix)]) << 2 | position_flags)
                ids.append(vocab[token])
    character_ids = np.zeros(max(keys) + 1, np.int32)
    character_ids[keys] = np.array(ids) + 1
    return character_ids


def find_safe_split(model: Json, replacement: str = "▁") -> str | None:
    """Return a pattern that splits a SentencePiece-style model's text before `replacement` runs.

    Return None if a token could span such a boundary.
    """
    if model["type"] != "BPE" or replacement not in model["vocab"]:
        return None
    if any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))):
        return None
    if not model.get("byte_fallback") and model.get("unk_token") is None:
        return None
    if any(
        right.startswith(replacement) and not left.endswith(replacement)
        for left, right in model["merges"]
    ):
        return None
    return f"{escape_literal(replacement)}+[^{escape_literal(replacement)}]*"


class BpeModel:
    def __init__(self, model: Json) -> None:
        vocab, merges = model["vocab"], model["merges"]
        if len(merges) >= NO_RANK or max(vocab.values(), default=0) >= NO_ID:
            raise UnsupportedPipelineError("a vocabulary of more than two million tokens")
        prefix = model.get("continuing_subword_prefix") or ""
        suffix = model.get("end_of_word_suffix") or ""

        def get_ids(tokens: Iterable[str]) -> np.ndarray:
            return np.fromiter(map(vocab.get, tokens, repeat(-1)), np.int64, len(merges))

        self._tables = _BpeTables(
            build_character_ids(vocab, prefix, suffix),
            build_rank_table(
                get_ids(pair[0] for pair in merges), get_ids(pair[1] for pair in merges)
            ),
            get_ids(left + right[len(prefix) :] for left, right in merges).astype(np.int32),
            build_vocab_trie(vocab if model.get("ignore_merges") else {}),
            get_byte_fallback_ids(model, vocab),
            Ragged.from_strings([prefix]).values,
            Ragged.from_strings([suffix]).values,
            vocab.get(model.get("unk_token"), -1),
            bool(model.get("fuse_unk")),
        )
        self._max_symbol_bytes = 4 * (1 + len(prefix + suffix))
        self._has_byte_fallback = bool(model.get("byte_fallback"))

    def find_dropped_symbols(self, words: Ragged) -> np.ndarray:
        """Return True for each item of `words.flat` that has neither a token nor byte tokens."""
        is_dropped = np.zeros(words.offsets[-1], bool)
        buffer = np.empty(self._max_symbol_bytes, np.int32)
        _find_dropped_symbols(self._tables, words, buffer, is_dropped)
        return is_dropped

    def __call__(self, words: Ragged) -> Ragged:
        max_symbols_per_character = self._max_symbol_bytes if self._has_byte_fallback else 1
        max_id_count = int(words.offsets[-1]) * max_symbols_per_character + self._max_symbol_bytes
        out = Ragged(np.empty(max_id_count + 1, np.int32), np.zeros(words.size + 1, np.int64))
        word_index, window_size = 0, WINDOW_SYMBOLS
        while word_index < words.size:
            symbols, previous_indices, next_indices = np.empty((3, window_size + 1), np.int32)
            tree = np.empty(2 * window_size + 2, np.int64)
            buffers = _MergeBuffers(symbols, previous_indices, next_indices, tree)
            word_index = _encode_words(
                self._tables, words, word_index, buffers, window_size, allocate_lanes(), out
            )
            window_size *= 4
        return out
