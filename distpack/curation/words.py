"""Splits UTF-8 text into normalized words, each represented by a 64-bit hash.

A word is a run of letters, digits and marks, after compatibility decomposition, case folding and
the removal of accents. Each Han or kana character, and each pictograph, is a word by itself. In
Thai, Lao, Khmer and Myanmar every third letter of the alphabet starts a word, which gives units of
about a word's length that do not depend on where the text starts.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from distpack.kernels.cache import load_or_build_arrays
from distpack.kernels.hashing import HASH_KEY_1, HASH_KEY_2
from distpack.kernels.intrinsics import folded_multiply, ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged
from distpack.kernels.text_array import TextArray

NORMALIZATION_VERSION = f"1 {unicodedata.unidata_version}"
WINDOW_WORDS = 4096  # kernels read a document in windows, so that its size needs no memory

_CODE_POINT_COUNT = 0x40000  # later planes have only tags, selectors and private use
_IGNORED_CODE_POINT = 0xFE0F
_MULTIPLIER = 0xA0761D6478BD642F
_STARTS_WORD, _IS_WORD = 1, 2
_ZERO_WIDTH_SPACE = "\u200b"
_IGNORED_MARK_RANGES = ((0x300, 0x36F), (0x3099, 0x309A), (0xFE00, 0xFE0F))
_IDEOGRAPHIC_NAMES = ("CJK ", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "BOPOMOFO", "YI ", "TANGUT")
_UNSPACED_ALPHABET_NAMES = ("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TAI ", "JAVANESE ", "BALINESE ")


class CharacterTable(NamedTuple):
    """A character maps the hash `h` of the current word to `h * multiplier + addend`.

    Both are 0 for a separator, and a hash of 0 means that no word has started.
    """

    coefficients: np.ndarray  # the multiplier and the addend of each code point
    boundaries: np.ndarray  # `_STARTS_WORD`, `_IS_WORD` or 0


def _is_ignored(character: str) -> bool:
    if unicodedata.category(character) == "Cf":
        return character != _ZERO_WIDTH_SPACE
    return any(first <= ord(character) <= last for first, last in _IGNORED_MARK_RANGES)


def _is_word_character(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LMN" or category in ("So", "Co", "Cn")


def _get_boundary(character: str) -> int:
    name, category = unicodedata.name(character, ""), unicodedata.category(character)
    if category == "So" or name.startswith(_IDEOGRAPHIC_NAMES):
        return _IS_WORD
    is_unspaced_letter = category == "Lo" and name.startswith(_UNSPACED_ALPHABET_NAMES)
    return _STARTS_WORD if is_unspaced_letter and ord(character) % 3 == 0 else 0


def _build_table_arrays() -> dict[str, np.ndarray]:
    coefficients = np.zeros((_CODE_POINT_COUNT, 2), np.uint64)
    boundaries = np.zeros(_CODE_POINT_COUNT, np.uint8)
    for code_point in range(_CODE_POINT_COUNT):
        folded = unicodedata.normalize("NFKD", chr(code_point)).casefold()
        characters = [item for item in folded if not _is_ignored(item)]
        letters = list(filter(_is_word_character, characters))
        if characters and not letters:
            continue
        multiplier, addend = 1, 0
        for letter in letters:
            multiplier = multiplier * _MULTIPLIER % 2**64
            addend = (addend * _MULTIPLIER + xxhash.xxh3_64_intdigest(letter.encode())) % 2**64
        coefficients[code_point] = multiplier, addend
        boundaries[code_point] = _get_boundary(letters[0]) if letters else 0
    return {"coefficients": coefficients, "boundaries": boundaries}


@cache
def load_character_table() -> CharacterTable:
    key = f"word characters {NORMALIZATION_VERSION}"
    return CharacterTable(**load_or_build_arrays(key, _build_table_arrays))


@inlined
def _decode_character(data: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the code point and the byte count of the multi-byte character at `offset`."""
    lead = np.int64(data[ix(offset)])
    code_point = lead << 6 | np.int64(data[ix(offset + 1)]) & 0x3F
    if lead < 0xE0:
        return code_point & 0x7FF, 2  # type: ignore[return-value]
    code_point = code_point << 6 | np.int64(data[ix(offset + 2)]) & 0x3F
    if lead < 0xF0:
        return code_point & 0xFFFF, 3  # type: ignore[return-value]
    code_point = (code_point << 6 | np.int64(data[ix(offset + 3)]) & 0x3F) & 0x1FFFFF
    return code_point if code_point < _CODE_POINT_COUNT else _IGNORED_CODE_POINT, 4  # type: ignore[return-value]


@inlined
def read_words(
    table: CharacterTable, data: np.ndarray, offset: int, end: int, words: np.ndarray, count: int
) -> tuple[int, int]:
    """Fill `words[count:]` from `data[offset:end]`. Return the next offset and the new count."""
    coefficients, boundaries = table
    first_index, state = count, ix(0)
    while offset < end and count < len(words):
        code_point, size, boundary = np.int64(data[ix(offset)]), 1, 0
        words[ix(count)] = state
        if code_point >= 0x80:
            code_point, size = _decode_character(data, offset)
            boundary = boundaries[ix(code_point)]
            if boundary and state:
                count, state = count + 1, ix(0)
                continue
            if boundary == _IS_WORD:
                words[ix(count)] = coefficients[ix(code_point), 1]
                count, offset = count + 1, offset + size
                continue
        multiplier = coefficients[ix(code_point), 0]
        count += (multiplier == 0) & (state != 0)  # a branch here would be unpredictable
        state = state * multiplier + coefficients[ix(code_point), 1]
        offset += size
    if state:
        words[ix(count)] = state
        count += 1
    for index in range(first_index, count):
        words[ix(index)] = folded_multiply(words[ix(index)], HASH_KEY_2)
    return offset, count


@inlined
def extend_hash(ngram_hash: np.uint64, word: np.uint64) -> np.uint64:
    """Return the hash of an n-gram with `word` appended. That of no words is 0."""
    return (ngram_hash + word) * HASH_KEY_1


@inlined
def hash_ngram(words: np.ndarray, start: int, length: int) -> np.uint64:
    ngram_hash = ix(0)
    for index in range(length):
        ngram_hash = extend_hash(ngram_hash, words[ix(start + index)])
    return ngram_hash


@inlined
def retain_last_words(words: np.ndarray, count: int, retained_count: int) -> int:
    """Move the end of a full window to its start, for the n-grams that span two windows."""
    for index in range(retained_count):
        words[index] = words[count - retained_count + index]
    return retained_count


@kernel
def _split_texts(
    table: CharacterTable,
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    words: np.ndarray,
    offsets: np.ndarray,
) -> int:
    offset = 0
    for i in range(len(starts)):
        offset, offsets[i + 1] = read_words(table, data, starts[i], ends[i], words, offsets[i])
    return offset


def split_words(texts: TextArray) -> Ragged:
    """Return the word hashes of each text."""
    words = np.empty((int(texts.lengths.sum()) + len(texts)) * 2 // 3 + 2, np.uint64)
    offsets = np.zeros(len(texts) + 1, np.int64)
    _split_texts(load_character_table(), texts.data, texts.starts, texts.ends, words, offsets)
    return Ragged(words[: offsets[-1]], offsets)


def extract_words(text: bytes, first_index: int, count: int) -> str:
    """Return the part of `text` that has `count` words, starting with word `first_index`."""
    texts = TextArray.from_texts([text])
    arguments = load_character_table(), texts.data, texts.starts, texts.ends
    start, end = (
        _split_texts(*arguments, np.empty(word_count, np.uint64), np.zeros(2, np.int64))
        for word_count in (first_index, first_index + count)
    )
    return " ".join(text[start:end].decode().split())
