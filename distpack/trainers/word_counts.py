"""Distinct words with 64-bit counts: counting, ranking, and the spill file format.

A spill file is a sequence of Arrow IPC streams, one per hash partition, with the columns `word`
(UTF-8 bytes) and `count`. Its commit has their offsets, so a reader fetches only its partitions.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct, field

from distpack import storage
from distpack.formats import partitioned_file
from distpack.kernels.hashing import hash_spans
from distpack.kernels.ragged import (
    Ragged,
    arrow_to_numpy,
    lengths_to_offsets,
    numpy_to_arrow,
)
from distpack.kernels.spans import take_lists
from distpack.tokenizer.pre_tokenization.text_batch import Spans
from distpack.tokenizer.pre_tokenization.word_table import WordTable

PARTITION_COUNT = 256


class WordCounts(NamedTuple):
    words: Ragged
    counts: np.ndarray

    def take(self, indices: np.ndarray) -> WordCounts:
        return WordCounts(take_lists(self.words, indices), self.counts[indices])

    @classmethod
    def concatenate(cls, batches: Sequence[WordCounts]) -> WordCounts:
        if len(batches) == 1:
            return batches[0]
        batches = batches or [cls(Ragged.from_bytes([]), np.zeros(0, np.int64))]
        words = Ragged.concatenate([batch.words for batch in batches])
        return cls(words, np.concatenate([batch.counts for batch in batches]))

    def sort_by_rank(self) -> WordCounts:
        """Return the words in order of descending count and then ascending bytes."""
        return self.take(argsort_by_rank(self.counts, self.words))


def to_arrow_binary(words: Ragged) -> pa.Array:
    buffers = [None, pa.py_buffer(words.offsets), pa.py_buffer(words.values)]
    return pa.Array.from_buffers(pa.large_binary(), words.size, buffers)


def argsort_by_rank(scores: np.ndarray, words: Ragged) -> np.ndarray:
    """Return the indices that sort by descending score and then ascending bytes."""
    from pyarrow import compute

    batch = pa.record_batch([numpy_to_arrow(scores), to_arrow_binary(words)], ["score", "word"])
    order = compute.sort_indices(batch, [("score", "descending"), ("word", "ascending")])
    return arrow_to_numpy(order).astype(np.int64)


class WordCounter:
    def __init__(self, expected_word_count: int = 0) -> None:
        self.table = WordTable(expected_word_count)

    def add(self, words: Spans | Iterator[Spans], counts: np.ndarray | None = None) -> None:
        """Count each word once, or `counts` times. Separators are excluded from the result.

        An iterator yields the windows of one batch, and excludes `counts`.
        """
        for window in [words] if isinstance(words, Spans) else words:
            if counts is None:
                self.table.intern_words(window)
            else:
                self.table.intern_words(window, np.require(counts, np.int64, ["C", "W"]))

    def get_counts(self) -> WordCounts:
        return WordCounts(self.table.get_words(), self.table.collect_counts())


class Spill(Struct, frozen=True):
    """A file of word counts. Partition `p` is the byte range [`offsets[p]`, `offsets[p + 1]`)."""

    name: str
    offsets: list[int]
    word_count: int = field(name="words")


@storage.retry_transient_errors
def write_spill(counts: WordCounts, directory: str) -> Spill:
    hashes = hash_spans(*Spans.from_ragged(counts.words))
    partition_indices = (hashes >> np.uint64(56)).astype(np.uint8)
    order = np.argsort(partition_indices, kind="stable")
    row_offsets = lengths_to_offsets(np.bincount(partition_indices, minlength=PARTITION_COUNT))
    sorted_counts = counts.take(order)
    batch = pa.record_batch(
        [sorted_counts.words.to_arrow(), numpy_to_arrow(sorted_counts.counts)], ["word", "count"]
    )
    batches = (batch.slice(start, end - start) for start, end in zip(row_offsets, row_offsets[1:]))
    return Spill(*partitioned_file.write_partitions(directory, batches), len(order))


def read_spill(spill: Spill, directory: str, partitions: range) -> WordCounts:
    record_batches = partitioned_file.read_partitions(
        directory, spill.name, spill.offsets[partitions.start : partitions.stop + 1]
    )
    batches = [
        WordCounts(Ragged.from_arrow(batch[0]), arrow_to_numpy(batch[1]))
        for batch in record_batches
    ]
    # The extra, empty batch forces a copy into a padded buffer, which kernels may overrun.
    return WordCounts.concatenate([*batches, WordCounts.concatenate([])] if batches else [])
