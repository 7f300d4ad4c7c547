"""Finds the word n-grams and the short references that a document shares with reference texts.

Every entry of the index has at least `min_length` words. A bit set of the entries' first
`min_length` words rejects nearly every position of a document with one lookup. The other positions
probe a hash table once for each length, and a match is confirmed word by word.
"""

from typing import NamedTuple

import numpy as np

from distpack.curation.words import (
    WINDOW_WORDS,
    CharacterTable,
    extend_hash,
    hash_ngram,
    load_character_table,
    read_words,
    retain_last_words,
)
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged, get_indices_within_lists
from distpack.kernels.text_array import TextArray

MIN_REFERENCE_WORDS = 8
NO_MATCH = -1


class NgramIndex(NamedTuple):
    """An entry is a position in `words`. Equal entries are stored once for each reference file."""

    words: np.ndarray  # of all reference texts
    entry_lengths: np.ndarray  # for each position; 0 if no entry starts there
    file_indices: np.ndarray  # for each position
    slots: np.ndarray  # open addressing: an entry plus 1, or 0 if the slot is empty
    prefix_bits: np.ndarray
    min_length: int
    max_length: int


@inlined
def _get_first_slot(index: NgramIndex, ngram_hash: np.uint64) -> np.uint64:
    return (ngram_hash >> ix(32)) * ix(len(index.slots)) >> ix(32)


@inlined
def _get_next_slot(index: NgramIndex, slot: np.uint64) -> np.uint64:
    return slot + ix(1) if slot + ix(1) < ix(len(index.slots)) else ix(0)


@inlined
def _locate_prefix(index: NgramIndex, prefix_hash: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return an index into `prefix_bits`, and the two bits there that stand for the prefix."""
    bits = ix(1) << (prefix_hash >> ix(20) & ix(63)) | ix(1) << (prefix_hash >> ix(26) & ix(63))
    return (prefix_hash >> ix(32)) * ix(len(index.prefix_bits)) >> ix(32), bits


@inlined
def _is_match(index: NgramIndex, entry: int, words: np.ndarray, start: int, length: int) -> bool:
    if index.entry_lengths[ix(entry)] != length:
        return False
    offset = 0
    while offset < length and index.words[ix(entry + offset)] == words[ix(start + offset)]:
        offset += 1
    return offset == length


@kernel
def _insert_entries(index: NgramIndex) -> None:
    for entry in range(len(index.words)):
        length = np.int64(index.entry_lengths[entry])
        if not length:
            continue
        word_index, bits = _locate_prefix(index, hash_ngram(index.words, entry, index.min_length))
        index.prefix_bits[word_index] |= bits
        slot = _get_first_slot(index, hash_ngram(index.words, entry, length))
        while index.slots[slot]:
            other = np.int64(index.slots[slot]) - 1
            is_same_file = index.file_indices[other] == index.file_indices[entry]
            if is_same_file and _is_match(index, other, index.words, entry, length):
                break
            slot = _get_next_slot(index, slot)
        if not index.slots[slot]:
            index.slots[slot] = entry + 1


def get_min_length(ngram_length: int) -> int:
    """Return the number of words below which a reference text is too short to use."""
    return min(ngram_length, MIN_REFERENCE_WORDS)


def build_ngram_index(words: Ragged, file_indices: np.ndarray, ngram_length: int) -> NgramIndex:
    """Index the texts whose word hashes are `words`. `file_indices` has one item for each text."""
    lengths, min_length = words.lengths, get_min_length(ngram_length)
    remaining_counts = np.repeat(lengths, lengths) - get_indices_within_lists(lengths)
    entry_lengths = (remaining_counts >= ngram_length) * np.uint8(ngram_length)
    is_short = (min_length <= lengths) & (lengths < ngram_length)
    entry_lengths[words.offsets[:-1][is_short]] = lengths[is_short]
    entry_count = np.count_nonzero(entry_lengths)
    index = NgramIndex(
        words.flat,
        entry_lengths,
        np.repeat(file_indices.astype(np.int32), lengths),
        np.zeros(2 * entry_count + 1, np.uint32),
        np.zeros(entry_count // 2 + 64, np.uint64),
        min_length,
        ngram_length,
    )
    _insert_entries(index)
    return index


@inlined
def _match_position(
    index: NgramIndex, words: np.ndarray, start: int, end: int, text_index: int, hits: np.ndarray
) -> int:
    """Return the first entry that `words[start:end]` starts with, and count the files that hit.

    A row of `hits` has a reference file's count of texts, and the last text that it counted.
    """
    first_entry = NO_MATCH
    ngram_hash = hash_ngram(words, start, index.min_length - 1)
    for length in range(index.min_length, min(index.max_length, end - start) + 1):
        ngram_hash = extend_hash(ngram_hash, words[ix(start + length - 1)])
        slot = _get_first_slot(index, ngram_hash)
        while index.slots[slot]:
            entry = np.int64(index.slots[slot]) - 1
            file_index = index.file_indices[entry]
            is_counted = hits[file_index, 1] == text_index
            if not is_counted and _is_match(index, entry, words, start, length):
                hits[file_index, 0] += 1
                hits[file_index, 1] = text_index
                first_entry = entry if first_entry == NO_MATCH else first_entry  # type: ignore[assignment]
            slot = _get_next_slot(index, slot)
    return first_entry


@kernel
def _match_texts(
    table: CharacterTable,
    index: NgramIndex,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    words: np.ndarray,
    hits: np.ndarray,
    entries: np.ndarray,
) -> None:
    first_word_factor = ix(1)
    for _ in range(index.min_length):
        first_word_factor = extend_hash(first_word_factor, ix(0))
    for i in range(len(starts)):
        offset, count = starts[i], np.int64(0)
        while offset < ends[i]:
            if count:
                count = retain_last_words(words, count, index.max_length)
            offset, count = read_words(table, data, offset, ends[i], words, count)
            prefix_hash = hash_ngram(words, 0, min(index.min_length - 1, count))
            last_start = count - (index.min_length if offset == ends[i] else index.max_length)
            for start in range(last_start + 1):
                prefix_hash = extend_hash(prefix_hash, words[ix(start + index.min_length - 1)])
                word_index, bits = _locate_prefix(index, prefix_hash)
                if index.prefix_bits[word_index] & bits == bits:
                    entry = _match_position(index, words, start, count, i, hits)
                    entries[i] = entry if entries[i] == NO_MATCH else entries[i]
                prefix_hash -= words[ix(start)] * first_word_factor


def match_texts(
    index: NgramIndex, texts: TextArray, file_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each text's first matching entry or `NO_MATCH`, and each file's count of texts."""
    entries, hits = np.full(len(texts), NO_MATCH), np.tile([0, -1], (file_count, 1))
    words = np.empty(WINDOW_WORDS, np.uint64)
    _match_texts(
        load_character_table(), index, texts.data, texts.starts, texts.ends, words, hits, entries
    )
    return entries, hits[:, 0]
