"""The worker that holds one partition of the distinct words, from which every trainer starts."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distpack.kernels.ragged import Ragged, arrow_to_numpy
from distpack.trainers.word_counts import WordCounts, to_arrow_binary


class TopKThreshold(NamedTuple):
    """The last of the top k words, in order of descending count and then ascending bytes."""

    frequency: int
    word: bytes


def get_top_k_mask(counts: WordCounts, threshold: TopKThreshold | None) -> np.ndarray:
    """Return True for each word that ranks at or above `threshold`."""
    from pyarrow import compute

    if threshold is None:
        return np.ones(len(counts.counts), bool)
    wins_tie = compute.less_equal(to_arrow_binary(counts.words), threshold.word).cast("uint8")
    return counts.counts + arrow_to_numpy(wins_tie) > threshold.frequency


@dataclass
class WordPartition:
    rank: int
    world_size: int
    words: WordCounts
    distinct_word_count: int  # including the words that were excluded from `words`
    _tied_words: Ragged = field(init=False)

    def get_distinct_word_count(self) -> int:
        return self.distinct_word_count

    def get_symbol_count(self, max_word_bytes: int) -> int:
        """Return the bytes of all words, up to `max_word_bytes` each, plus a separator for each."""
        words = self.words.words
        return int(np.minimum(words.lengths, max_word_bytes).sum()) + words.size

    def remove_long_words(self, min_word_bytes: int) -> None:
        self.words = self.words.take(np.flatnonzero(self.words.words.lengths < min_word_bytes))

    def get_frequency_histogram(self) -> dict[int, int]:
        frequencies, word_counts = np.unique(self.words.counts, return_counts=True)
        return dict(zip(frequencies.tolist(), word_counts.tolist()))

    def sort_tied_words(self, frequency: int) -> int:
        """Sort the words that occur `frequency` times, and return how many there are."""
        tied = self.words.take(np.flatnonzero(self.words.counts == frequency))
        self._tied_words = tied.sort_by_rank().words
        return self._tied_words.size

    def get_tied_word(self, index_by_rank: list[int]) -> bytes:
        index = index_by_rank[self.rank]
        return self._tied_words.get_list(index).tobytes() if index < self._tied_words.size else b""

    def count_tied_words_before(self, word: bytes) -> int:
        tied_words = self._tied_words
        return bisect_left(
            range(tied_words.size), word, key=lambda index: tied_words.get_list(index).tobytes()
        )

    def get_top_words(self, threshold: TopKThreshold | None) -> WordCounts:
        return self.words.take(np.flatnonzero(get_top_k_mask(self.words, threshold)))

    def keep_top_words(self, threshold: TopKThreshold | None) -> None:
        self.words = self.get_top_words(threshold)


@dataclass
class LanguagePartitions(WordPartition):
    """One partition for each language. The inherited fields are those of the last one so far."""

    earlier_languages: list[WordPartition]

    def list_languages(self) -> list[WordPartition]:
        return [*self.earlier_languages, self]
