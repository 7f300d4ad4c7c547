"""Loads each worker's hash partitions of the spills: summed, weighted, limited to `max_words`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distpack.errors import DistpackError
from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.local_runner import LocalRunner
from distpack.runtime.progress import format_count
from distpack.runtime.resources import get_local_memory_bytes
from distpack.runtime.worker_group import WorkerGroup, WorkerRank, start_worker_group
from distpack.tokenizer.pre_tokenization.text_batch import Spans
from distpack.tokenizer.pre_tokenization.word_table import SEPARATOR_COUNT
from distpack.trainers.long_words import MAX_BPE_WORD_BYTES, MAX_UNIGRAM_WORD_BYTES
from distpack.trainers.pair_index import MAX_SYMBOLS
from distpack.trainers.top_k import find_top_k_threshold, select_top_k
from distpack.trainers.word_counts import (
    PARTITION_COUNT,
    Spill,
    WordCounter,
    WordCounts,
    read_spill,
)
from distpack.trainers.word_partition import (
    LanguagePartitions,
    TopKThreshold,
    WordPartition,
    get_top_k_mask,
)
from distpack.trainers.word_sample import (
    MAX_SAMPLE_WORDS,
    SampledPartition,
    WordSampler,
    sample_words,
    weight_sampled_words,
)

# A merge round is much faster than a remote call, so BPE adds a worker only for its memory.
WORDS_PER_WORKER = 4_000_000
# A call to a thread is cheap, but holds the GIL, so only a few threads speed up a round.
WORDS_PER_THREAD = 400_000
_MAX_THREAD_COUNT = 8
UNIGRAM_WORDS_PER_WORKER = 200_000
_UNIGRAM_BYTES_PER_WORKER = 16 << 20  # the limit that applies when words are long
_WORDS_PER_BATCH = 3_000_000
_BYTES_PER_BATCH = 192 << 20
_PHRASE_BYTES_PER_BATCH = 16 << 20
PHRASE_BYTES_PER_WORKER = 16 << 20
# Conservative estimates of peak memory.
_WORKER_BYTES_PER_SYMBOL = 40
_DRIVER_BYTES_PER_WORD = 250
_BYTES_PER_PHRASE_BYTE = 10


class SourceSpills(NamedTuple):
    """One source's spills, and the factor by which to multiply their counts."""

    directory: str
    spills: list[Spill]
    scale: float


def _count_spilled_words(sources: list[SourceSpills]) -> int:
    """Return the total row count of the spills. A word counts once for each spill that has it."""
    return sum(spill.word_count for source in sources for spill in source.spills)


def _count_spilled_bytes(sources: list[SourceSpills]) -> int:
    return sum(spill.offsets[-1] for source in sources for spill in source.spills)


def _sum_word_counts(batches: Iterator[WordCounts], expected_word_count: int) -> WordCounter:
    counter = WordCounter(expected_word_count)
    for batch in batches:
        counter.add(Spans.from_ragged(batch.words), batch.counts)
    return counter


def _iter_partition_batches(
    rank: int, world_size: int, sources: list[SourceSpills], bytes_per_batch: int = _BYTES_PER_BATCH
) -> Iterator[tuple[WordCounter, list[WordCounts]]]:
    """Yield the weighted sum and the per-source counts of each batch of `rank`'s partitions."""
    assigned_partitions = range(
        PARTITION_COUNT * rank // world_size, PARTITION_COUNT * (rank + 1) // world_size
    )
    row_bytes = _count_spilled_bytes(sources) / max(_count_spilled_words(sources), 1)
    words_per_batch = min(_WORDS_PER_BATCH, int(bytes_per_batch / (row_bytes + 1)))
    batch_size = max(words_per_batch * PARTITION_COUNT // max(_count_spilled_words(sources), 1), 1)
    is_unweighted = len(sources) == 1 and sources[0].scale == 1
    for start in range(0, len(assigned_partitions), batch_size):
        partitions = assigned_partitions[start : start + batch_size]
        counters = []
        for directory, spills, _ in sources:
            max_word_count = max((spill.word_count for spill in spills), default=0)
            expected_word_count = max_word_count * len(partitions) // PARTITION_COUNT
            spill_counts = (read_spill(spill, directory, partitions) for spill in spills)
            counters.append(_sum_word_counts(spill_counts, expected_word_count))
        source_counts = [counter.get_counts() for counter in counters]
        weighted_counts = (
            WordCounts(words, counts if scale == 1 else np.rint(counts * scale).astype(np.int64))
            for (words, counts), (_, _, scale) in zip(source_counts, sources)
        )
        total_counter = counters[0] if is_unweighted else _sum_word_counts(weighted_counts, 0)
        yield total_counter, source_counts


def _load_partition(
    worker_rank: WorkerRank,
    sources: list[SourceSpills],
    max_words: int,
    sample_seed: int | None = None,
) -> WordPartition:
    sampler = None if sample_seed is None else WordSampler(sample_seed)
    if sampler:  # the job's sample can lack some of the words in this one
        max_words += MAX_SAMPLE_WORDS
    batches: list[WordCounts] = []
    distinct_word_count = 0
    for total_counter, _ in _iter_partition_batches(*worker_rank, sources):
        batches.append(total_counter.get_counts())
        distinct_word_count += len(batches[-1].counts)
        if sampler:
            sampler.add_words(batches[-1])
            batches = list(map(sampler.select_words, batches))
        if sum(len(batch.counts) for batch in batches) > max_words:
            batches = [select_top_k(WordCounts.concatenate(batches), max_words)]
    fields = *worker_rank, WordCounts.concatenate(batches), distinct_word_count
    return SampledPartition(*fields, sampler) if sampler else WordPartition(*fields)


def _count_excluded_bytes(
    partition: WordPartition, sources: list[SourceSpills], threshold: TopKThreshold | None
) -> np.ndarray:
    """Return one row per source: the bytes of its words below `threshold`, and of all its words."""
    byte_counts = np.zeros((len(sources), 2), np.int64)
    batches = _iter_partition_batches(partition.rank, partition.world_size, sources)
    for total_counter, source_counts in batches:
        is_excluded = ~get_top_k_mask(total_counter.get_counts(), threshold)
        for source_index, (words, counts) in enumerate(source_counts):
            word_bytes = counts * words.lengths
            word_indices = (
                total_counter.table.intern_words(Spans.from_ragged(words)) - SEPARATOR_COUNT
            )
            excluded_bytes = word_bytes[is_excluded[word_indices]].sum()
            byte_counts[source_index] += excluded_bytes, word_bytes.sum()
    return byte_counts


def _check_memory(
    symbol_counts: list[int], word_count: int, cluster_bytes: int, limit_count: int = 1
) -> None:
    """`limit_count` is the number of sets of words to which `max_words` applies."""
    worker_bytes = [symbol_count * _WORKER_BYTES_PER_SYMBOL for symbol_count in symbol_counts]
    requirements = (
        ("the workers", sum(worker_bytes), cluster_bytes),
        ("the driver", word_count * _DRIVER_BYTES_PER_WORD, get_local_memory_bytes()),
        ("one worker", max(worker_bytes), MAX_SYMBOLS * _WORKER_BYTES_PER_SYMBOL),
    )
    for component, required_bytes, available_bytes in requirements:
        if required_bytes > available_bytes:
            suggested_max_words = max(
                int(0.8 * word_count / limit_count * available_bytes / required_bytes), 1
            )
            raise DistpackError(
                f"Training on {format_count(word_count, 'distinct word')} requires about "
                f"{required_bytes / 1e9:.2g} GB of memory on {component}, but "
                f"{available_bytes / 1e9:.2g} GB is available. The word counts are cached: use a "
                f"larger cluster, or pass --max-words {suggested_max_words}."
            )


def _start_workers(pool: ActorPool, target_world_size: int) -> WorkerGroup[WorkerRank]:
    world_size = min(target_world_size, pool.runner.get_cpu_count(), PARTITION_COUNT)
    return start_worker_group(pool, world_size)


def _limit_words(
    workers: WorkerGroup[WordPartition], sources: list[SourceSpills], max_words: int
) -> tuple[int, list[float]]:
    """Keep the top `max_words`. Return the previous word count and the excluded fractions."""
    distinct_word_count = sum(workers.query_all(WordPartition.get_distinct_word_count))
    excluded_fractions = [0.0] * len(sources)
    if distinct_word_count > max_words:
        threshold = find_top_k_threshold(workers, max_words)
        workers.update_all(WordPartition.keep_top_words, threshold)
        byte_counts = np.sum(workers.query_all(_count_excluded_bytes, sources, threshold), axis=0)
        excluded_fractions = [
            excluded_bytes / max(total_bytes, 1)
            for excluded_bytes, total_bytes in byte_counts.tolist()
        ]
    return distinct_word_count, excluded_fractions


def distribute_word_counts(
    pool: ActorPool, sources: list[SourceSpills], max_words: int, seed: int, *, is_unigram: bool
) -> tuple[WorkerGroup[WordPartition], int, list[float], int]:
    """Return the workers, the distinct word count, excluded byte fractions and sample stride."""
    row_count = _count_spilled_words(sources)
    words_per_worker = UNIGRAM_WORDS_PER_WORKER if is_unigram else WORDS_PER_WORKER
    target_world_size = 1 + min(row_count, max(max_words, row_count // 16)) // words_per_worker
    if is_unigram:
        byte_world_size = min(
            1 + _count_spilled_bytes(sources) // _UNIGRAM_BYTES_PER_WORKER, row_count
        )
        target_world_size = max(target_world_size, byte_world_size)
    elif isinstance(pool.runner, LocalRunner):
        thread_count = min(1 + min(row_count, max_words) // WORDS_PER_THREAD, _MAX_THREAD_COUNT)
        target_world_size = max(target_world_size, thread_count)
    workers = _start_workers(pool, target_world_size).convert_all(
        _load_partition, sources, max_words, seed if is_unigram else None
    )
    stride, word_count = sample_words(workers) if is_unigram else (1, max_words)
    distinct_word_count, excluded_fractions = _limit_words(workers, sources, max_words)
    if stride > 1:
        workers.update_all(weight_sampled_words, stride)
    max_word_bytes = MAX_UNIGRAM_WORD_BYTES if is_unigram else MAX_BPE_WORD_BYTES
    _check_memory(
        workers.query_all(WordPartition.get_symbol_count, max_word_bytes),
        min(distinct_word_count, word_count, max_words),
        pool.runner.get_memory_bytes(),
    )
    return workers, distinct_word_count, excluded_fractions, stride


def _load_phrases(worker_rank: WorkerRank, sources: list[SourceSpills]) -> WordPartition:
    batches = _iter_partition_batches(*worker_rank, sources, _PHRASE_BYTES_PER_BATCH)
    phrases = WordCounts.concatenate([counter.get_counts() for counter, _ in batches])
    return WordPartition(*worker_rank, phrases, len(phrases.counts))


def distribute_phrases(pool: ActorPool, sources: list[SourceSpills]) -> WorkerGroup[WordPartition]:
    """Return workers with all words of SuperBPE's second stage. Its sample bounds their size."""
    spill_bytes = _count_spilled_bytes(sources)
    workers = _start_workers(pool, 1 + spill_bytes // PHRASE_BYTES_PER_WORKER)
    max_bytes = min(
        pool.runner.get_memory_bytes() // _BYTES_PER_PHRASE_BYTE, workers.world_size * MAX_SYMBOLS
    )
    if spill_bytes > max_bytes:
        raise DistpackError(
            f"The second stage of SuperBPE has {spill_bytes / 1e9:.2g} GB of distinct text, but "
            f"the workers have memory for {max_bytes / 1e9:.2g} GB. Use a larger cluster, or "
            "reduce --superword-sample."
        )
    return workers.convert_all(_load_phrases, sources)


def _load_language(worker: Any, source: SourceSpills, max_words: int) -> LanguagePartitions:
    """`worker` is a `WorkerRank` for the first language, and then the previous result."""
    partition = _load_partition(WorkerRank(worker.rank, worker.world_size), [source], max_words)
    earlier_languages = [] if isinstance(worker, WorkerRank) else worker.list_languages()
    return LanguagePartitions(**vars(partition), earlier_languages=earlier_languages)


def distribute_languages(
    pool: ActorPool, sources: list[SourceSpills], max_words: int
) -> tuple[WorkerGroup[LanguagePartitions], int, list[float]]:
    """Like `distribute_word_counts`, with separate words and `max_words` for each source."""
    row_count = sum(min(_count_spilled_words([source]), max_words) for source in sources)
    workers: WorkerGroup[Any] = _start_workers(pool, 1 + row_count // WORDS_PER_WORKER)
    word_counts, excluded_fractions = [], []
    symbol_counts = np.zeros(workers.world_size, np.int64)
    for source in sources:
        workers.convert_all(_load_language, source, max_words)
        word_count, fractions = _limit_words(workers, [source], max_words)
        word_counts.append(word_count)
        excluded_fractions += fractions
        symbol_counts += workers.query_all(WordPartition.get_symbol_count, MAX_BPE_WORD_BYTES)
    kept_word_count = sum(min(word_count, max_words) for word_count in word_counts)
    _check_memory(
        symbol_counts.tolist(), kept_word_count, pool.runner.get_memory_bytes(), len(sources)
    )
    return workers, sum(word_counts), excluded_fractions
