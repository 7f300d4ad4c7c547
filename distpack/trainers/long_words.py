"""Limits on what one very long word, such as a genome, can cost a trainer.

No limit depends on how the words are partitioned among the workers.
"""

from collections import Counter

import numpy as np

from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.ragged import Ragged
from distpack.trainers.word_counts import WordCounts

# Without a limit, BPE doubles a repeated character until one token holds most of the run.
DEFAULT_MAX_TOKEN_LENGTH = 4096
# Longer words are sampled. BPE needs up to 40 bytes for each byte of a word, and Unigram 220.
MAX_BPE_WORD_BYTES = 8 << 20
MAX_UNIGRAM_WORD_BYTES = 1 << 20
_SEGMENT_BYTES = 4096
_MIN_LONG_WORD_BYTES = 4096
_LONG_WORD_BYTES_PER_SEED = 64
# A text has a small alphabet if this many characters make up this fraction of it.
_SMALL_ALPHABET_SIZE = 8
_SMALL_ALPHABET_FRACTION = 0.95
_SMALL_ALPHABET_SEEDS_PER_TOKEN = 4


def _find_character_start(word: np.ndarray, position: int) -> int:
    while position < len(word) and word[position] & 0xC0 == 0x80:
        position += 1
    return position


def _sample_segments(word: np.ndarray, stride: int) -> bytes:
    """Return every `stride`-th segment of the UTF-8 bytes `word`, joined."""
    segments = []
    for offset in range(0, len(word), stride * _SEGMENT_BYTES):
        start, end = (_find_character_start(word, offset + size) for size in (0, _SEGMENT_BYTES))
        segments.append(word[start:end].tobytes())
    return b"".join(segments)


def sample_long_words(word_counts: WordCounts, max_word_bytes: int) -> WordCounts:
    """Replace each word over `max_word_bytes` with a sample of it, weighted to compensate."""
    words, counts = word_counts
    is_long = words.lengths > max_word_bytes
    if not is_long.any():
        return word_counts
    word_ids = np.flatnonzero(is_long)
    strides = [ceil_div(length, max_word_bytes) for length in words.lengths[word_ids].tolist()]
    samples = list(map(_sample_segments, map(words.get_list, word_ids.tolist()), strides))
    sampled_counts = WordCounts(Ragged.from_bytes(samples), counts[word_ids] * np.array(strides))
    return WordCounts.concatenate([word_counts.take(np.flatnonzero(~is_long)), sampled_counts])


def compute_max_seed_count(words: Ragged, character_counts: Counter[str], vocab_size: int) -> int:
    """Return a limit on Unigram's seeds, for long `words` and for a small alphabet.

    With about as many seeds as characters, expectation maximization memorizes a long word, and
    pruning then removes the short pieces that other text needs. With a small alphabet, as in DNA,
    every string up to some length is frequent, so more text adds seeds that only cost time.
    """
    lengths = words.lengths
    is_long = lengths >= _MIN_LONG_WORD_BYTES
    # Words of n bytes in total have fewer than 2n candidates: the nodes of their suffix tree.
    seed_count = 2 * lengths[~is_long].sum() + lengths[is_long].sum() // _LONG_WORD_BYTES_PER_SEED
    frequent_count = sum(count for _, count in character_counts.most_common(_SMALL_ALPHABET_SIZE))
    if frequent_count >= _SMALL_ALPHABET_FRACTION * character_counts.total():
        seed_count = min(seed_count, _SMALL_ALPHABET_SEEDS_PER_TOKEN * vocab_size)
    return max(int(seed_count), 2 * vocab_size)
