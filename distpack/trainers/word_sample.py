"""Samples long words, such as DNA reads, whose total size `max_words` does not bound for Unigram.

The sample has a stride `k`. A long word that occurs at least `k` times is kept. One that occurs `n`
times, for a lower `n`, is kept with probability `n / k` and then counts as `k` occurrences, so no
expected count changes. Equivalently, it is kept if its priority, its count divided by a seeded hash
in (0, 1], is at least `k`. Short words are all kept, because sampling them costs compression.

The stride is the lowest one whose sample fits. It is found from a histogram of characters by
priority, which is a sum over the words, so it does not depend on how they are partitioned.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distpack.kernels.hashing import hash_spans, hash_to_unit_interval
from distpack.kernels.intrinsics import ix
from distpack.kernels.jit import kernel
from distpack.kernels.ragged import Ragged
from distpack.runtime.worker_group import WorkerGroup
from distpack.trainers.long_words import MAX_UNIGRAM_WORD_BYTES
from distpack.trainers.word_counts import WordCounts
from distpack.trainers.word_partition import WordPartition

# A character needs 4 bytes, and 4 more for each of the up to 16 pieces that start at it.
MAX_SAMPLE_CHARACTERS = 24 << 20
_MIN_LONG_WORD_CHARACTERS = 64
MAX_SAMPLE_WORDS = MAX_SAMPLE_CHARACTERS // _MIN_LONG_WORD_CHARACTERS
# Every integer up to 32, then 16 steps for each power of two.
_STRIDES = np.unique([step << shift >> 4 for shift in range(62) for step in range(16, 32)])


@kernel
def _count_characters(words: Ragged, character_counts: np.ndarray) -> None:
    for word_id in range(len(character_counts)):
        character_count = 0
        for offset in range(words.offsets[word_id], words.offsets[word_id + 1]):
            character_count += words.values[ix(offset)] & 0xC0 != 0x80
        character_counts[word_id] = min(character_count, MAX_UNIGRAM_WORD_BYTES)


def _find_long_words(words: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the long words, and the characters that each is trained on."""
    character_counts = np.empty(words.size, np.int64)
    _count_characters(words, character_counts)
    indices = np.flatnonzero(character_counts >= _MIN_LONG_WORD_CHARACTERS)
    return indices, character_counts[indices]


def _compute_stride_indices(word_counts: WordCounts, indices: np.ndarray, seed: int) -> np.ndarray:
    """Return the index of the highest stride at which each word of `indices` is in the sample."""
    (values, offsets), counts = word_counts
    hashes = hash_spans(values, offsets[indices], offsets[indices + 1])
    priorities = counts[indices] / (1 - hash_to_unit_interval(hashes, seed))
    return np.searchsorted(_STRIDES[1:], priorities, "right")


@dataclass
class WordSampler:
    """`histogram` has the characters of the long words seen so far, by their highest stride."""

    seed: int
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(len(_STRIDES), np.int64))

    def add_words(self, word_counts: WordCounts) -> None:
        indices, character_counts = _find_long_words(word_counts.words)
        stride_indices = _compute_stride_indices(word_counts, indices, self.seed)
        np.add.at(self.histogram, stride_indices, character_counts)

    def _find_stride_index(self) -> int:
        sample_sizes = np.cumsum(self.histogram[::-1])[::-1]
        return int((sample_sizes[:-1] > MAX_SAMPLE_CHARACTERS).sum())

    @property
    def stride(self) -> int:
        """It is 1 if all words fit, and never decreases as words are added."""
        return int(_STRIDES[self._find_stride_index()])

    def select_words(self, word_counts: WordCounts) -> WordCounts:
        """Return the words that are in the sample, with their original counts."""
        if not (stride_index := self._find_stride_index()):
            return word_counts
        indices, _ = _find_long_words(word_counts.words)
        indices = indices[_compute_stride_indices(word_counts, indices, self.seed) < stride_index]
        return word_counts.take(np.delete(np.arange(len(word_counts.counts)), indices))


@dataclass
class SampledPartition(WordPartition):
    """`words` is the sample of this partition alone, which contains its part of the job's."""

    sampler: WordSampler

    def get_sampler(self) -> WordSampler:
        return self.sampler

    def keep_sampled_words(self, sampler: WordSampler) -> int:
        self.words = sampler.select_words(self.words)
        return len(self.words.counts)


def sample_words(workers: WorkerGroup[Any]) -> tuple[int, int]:
    """Reduce each `SampledPartition` to the job's sample. Return its stride and its word count."""
    samplers = workers.query_all(SampledPartition.get_sampler)
    sampler = WordSampler(samplers[0].seed, np.sum([item.histogram for item in samplers], axis=0))
    return sampler.stride, sum(workers.update_all(SampledPartition.keep_sampled_words, sampler))


def weight_sampled_words(partition: WordPartition, stride: int) -> None:
    (words, counts), (indices, _) = partition.words, _find_long_words(partition.words.words)
    counts = counts.copy()
    counts[indices] = np.maximum(counts[indices], stride)
    partition.words = WordCounts(words, counts)


def format_sample_note(stride: int) -> str:
    return (
        f"The distinct words of {_MIN_LONG_WORD_CHARACTERS} or more characters exceed Unigram's "
        f"limit of {MAX_SAMPLE_CHARACTERS:,} characters, so it trained on a sample of 1 in "
        f"{stride:,} of them, chosen by --seed. A repeated word is more likely to be in it."
    )
