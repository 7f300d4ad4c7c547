"""Counts the characters of the workers' words. BPE and Unigram both start from these counts."""

from collections import Counter

import numpy as np

from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import Ragged
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.pre_tokenization.characters import get_character_key, words_to_code_points
from distpack.trainers.long_words import sample_long_words
from distpack.trainers.word_partition import WordPartition


@kernel
def _count_character_keys(words: Ragged, counts: np.ndarray, key_counts: np.ndarray) -> None:
    for word_id in range(len(counts)):
        start, end = words.offsets[word_id], words.offsets[word_id + 1]
        for position in range(start, end):
            key_counts[ix(get_character_key(words.values, position, start, end))] += counts[word_id]


class CharacterPartition:
    """A worker's words as code points, in order of ascending `counts`."""

    def __init__(self, partition: WordPartition, byte_level: bool, max_word_bytes: int) -> None:
        words = sample_long_words(partition.words, max_word_bytes)
        # In order of count, a position's weight can be looked up in a short table of runs.
        words = words.take(np.argsort(words.counts, kind="stable"))
        self.words, self.counts = words_to_code_points(words.words, byte_level), words.counts

    def count_character_keys(self) -> dict[int, int]:
        key_counts = np.zeros(4 * (int(self.words.flat.max(initial=0)) + 1), np.int64)
        _count_character_keys(self.words, self.counts, key_counts)
        keys = np.flatnonzero(key_counts)
        return dict(zip(keys.tolist(), key_counts[keys].tolist()))


def count_characters(workers: WorkerGroup[CharacterPartition]) -> tuple[list[int], Counter[str]]:
    """Return the sorted character keys that occur, and each character's count."""
    keys: set[int] = set()
    character_counts: Counter[str] = Counter()
    for key_counts in workers.query_all(CharacterPartition.count_character_keys):
        keys.update(key_counts)
        for key, count in key_counts.items():
            character_counts[chr(key >> 2)] += count
    return sorted(keys), character_counts
