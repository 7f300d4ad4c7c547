"""Converts words to code points, on which models and trainers operate."""

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged
from distpack.tokenizer.pre_tokenization.text_batch import decode_character


def _build_byte_alphabet() -> np.ndarray:
    alphabet = np.arange(256, dtype=np.int32)
    is_unprintable = (
        (alphabet <= 0x20) | ((alphabet >= 0x7F) & (alphabet <= 0xA0)) | (alphabet == 0xAD)
    )
    alphabet[is_unprintable] = 256 + np.arange(is_unprintable.sum())
    return alphabet


# The printable character that represents each byte in a byte-level vocabulary.
BYTE_ALPHABET = _build_byte_alphabet()

# Flags for a character's position in its word, which determine its subword prefix and suffix.
CONTINUES_WORD, ENDS_WORD = 1, 2


@inlined
def get_character_key(characters: np.ndarray, position: int, start: int, end: int) -> int:
    """Return `code point << 2 | position flags` in the word `characters[start:end]`."""
    return (
        characters[ix(position)] << 2
        | (position > start) * CONTINUES_WORD
        | (position == end - 1) * ENDS_WORD
    )


@kernel
def _decode_words(words: Ragged, byte_level: bool, out: Ragged) -> None:
    character_count = 0
    for word_index in range(len(words.offsets) - 1):
        position, end = words.offsets[word_index], words.offsets[word_index + 1]
        while position < end:
            character, size = np.int64(words.values[ix(position)]), 1
            if byte_level:
                character = BYTE_ALPHABET[ix(character)]
            elif character >= 0x80:
                character, size = decode_character(words.values, position)
            out.values[ix(character_count)] = character
            character_count += 1
            position += size
        out.offsets[word_index + 1] = character_count


def words_to_code_points(words: Ragged, byte_level: bool) -> Ragged:
    byte_count = words.offsets[-1] - words.offsets[0]
    out = Ragged(np.empty(byte_count, np.int32), np.zeros(words.size + 1, np.int64))
    _decode_words(words, byte_level, out)
    return out
