"""Finds the top k words of all workers, by count and then by bytes, without gathering all words."""

from collections import Counter

import numpy as np

from distpack.runtime.worker_group import WorkerGroup
from distpack.trainers.word_counts import WordCounts
from distpack.trainers.word_partition import TopKThreshold, WordPartition


def select_top_k(counts: WordCounts, k: int) -> WordCounts:
    if len(counts.counts) <= k:
        return counts
    min_count = np.partition(counts.counts, -k)[-k]
    return counts.take(np.flatnonzero(counts.counts >= min_count)).sort_by_rank().take(np.arange(k))


def find_top_k_threshold(workers: WorkerGroup[WordPartition], k: int) -> TopKThreshold | None:
    """Return the threshold that keeps `k` words, or None if there are fewer."""
    histogram: Counter[int] = Counter()
    for worker_histogram in workers.query_all(WordPartition.get_frequency_histogram):
        histogram.update(worker_histogram)
    if histogram.total() < k:
        return None
    for frequency in sorted(histogram, reverse=True):
        if histogram[frequency] >= k:
            break
        k -= histogram[frequency]
    # A binary search over the workers' sorted ties, always halving the widest range.
    upper_bounds = np.array(workers.update_all(WordPartition.sort_tied_words, frequency))
    lower_bounds = np.zeros_like(upper_bounds)
    while True:
        widest_rank = int(np.argmax(upper_bounds - lower_bounds))
        midpoints = ((lower_bounds + upper_bounds) // 2).tolist()
        word = workers.query_all(WordPartition.get_tied_word, midpoints)[widest_rank]
        preceding_counts = np.array(workers.query_all(WordPartition.count_tied_words_before, word))
        if preceding_counts.sum() == k - 1:
            return TopKThreshold(frequency, word)
        if preceding_counts.sum() < k:
            lower_bounds = preceding_counts
            lower_bounds[widest_rank] += 1
        else:
            upper_bounds = preceding_counts


def gather_top_k(workers: WorkerGroup[WordPartition], k: int) -> WordCounts:
    """Return the top `k` words, in rank order, on the driver."""
    threshold = find_top_k_threshold(workers, k)
    return WordCounts.concatenate(
        workers.query_all(WordPartition.get_top_words, threshold)
    ).sort_by_rank()
