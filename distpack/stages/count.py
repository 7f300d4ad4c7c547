"""The count stage: actors count the words of input splits, and spill full tables to storage.

The boundaries between spills depend on timing and memory. The sum of the spills does not.
"""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from msgspec import Struct, field

from distpack import storage
from distpack.corpus import cache_keys
from distpack.corpus.files import Corpus, InputSplit
from distpack.corpus.reader import InputSplitReader, ReadStats, RecordBatch, build_text_parser
from distpack.corpus.thread_budget import ThreadBudget
from distpack.errors import InvalidRecordError
from distpack.kernels.text_array import TextArray
from distpack.runtime.actor_pool import ActorPool
from distpack.runtime.commits import load_commits, write_commit
from distpack.runtime.progress import Progress, format_count
from distpack.runtime.task_threads import map_in_order
from distpack.stages.record_check import locate_oversized_text
from distpack.stages.training_sample import (
    DocumentSampler,
    SourceSample,
    is_sampled,
    plan_source_samples,
)
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.pre_tokenizer import PreTokenizer, build_pre_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import DOCUMENT_END, TextBatch
from distpack.trainers.word_counts import Spill, WordCounter, write_spill

logger = logging.getLogger(__name__)

SPILL_WORDS = 3_800_000
_SPILL_BYTES = 128 << 20
_MAX_UNCOMMITTED_BYTES = 4 << 30  # bounds the input to recount after losing an actor or the driver
# A commit is reusable only as a whole. For a cache, each therefore covers one file or one group of
# small files, unless the source has so many input splits that the spills would burden the driver.
_MAX_ISOLATED_INPUT_SPLIT_COUNT = 4096


class InputSplitCountStats(Struct):
    """The statistics of one input split. Only release 0.1.0 stored `evaluation_texts`."""

    read_stats: ReadStats = field(name="tally")
    document_count: int = field(name="documents")
    text_bytes: int
    evaluation_texts: list[str] = field(name="sample")


class CountCommit(Struct):
    """`spills` contain the words of exactly the input splits in `input_split_stats`."""

    source_index: int = field(name="source")
    spills: list[Spill]
    input_split_stats: dict[str, InputSplitCountStats] = field(name="slices")

    def get_file_sizes(self) -> dict[str, int | None]:
        rejects_files = (stats.read_stats.rejects_file for stats in self.input_split_stats.values())
        spill_sizes = {spill.name: spill.offsets[-1] for spill in self.spills}
        return {**dict.fromkeys(filter(None, rejects_files)), **spill_sizes}


class SourceCounts(NamedTuple):
    directory: str
    spills: list[Spill]
    input_splits: list[InputSplit]
    input_split_stats: list[InputSplitCountStats]
    sample: SourceSample

    @property
    def text_bytes(self) -> int:
        return sum(stats.text_bytes for stats in self.input_split_stats)


class _CountTask(NamedTuple):
    input_split: InputSplit
    sampler: DocumentSampler | None  # None counts every document
    directory: str
    commit_group: tuple[int, ...]  # tasks share a commit only if this is equal


class CountContext(NamedTuple):
    pipeline: Json
    skip_bad: bool
    thread_budget: ThreadBudget


class _SpillingCounter:
    """One thread's counts for one source, since its last spill. It adds its spills to `commit`."""

    def __init__(self, task: _CountTask, commit: CountCommit, pre_tokenize: PreTokenizer) -> None:
        self.commit = commit
        self.commit_group = task.commit_group
        self.input_bytes = 0
        self._directory = task.directory
        self._pre_tokenize = pre_tokenize
        self._word_counter = WordCounter()

    def add_texts(self, texts: TextArray) -> None:
        self._word_counter.add(self._pre_tokenize(TextBatch(*texts.join_texts(DOCUMENT_END))))
        if (
            self._word_counter.table.size > SPILL_WORDS
            or self._word_counter.table.stored_bytes > _SPILL_BYTES
        ):
            self.spill_counts()

    def spill_counts(self) -> None:
        word_counts, self._word_counter = self._word_counter.get_counts(), WordCounter()
        if len(word_counts.counts):
            self.commit.spills.append(write_spill(word_counts, self._directory))


class CountWorker:
    """Counts input splits, and returns commits for them when it spills or changes group."""

    def __init__(self, context: CountContext) -> None:
        self._context = context
        self._pre_tokenize, self._fallback_reason = build_pre_tokenizer(context.pipeline)
        self._counter: _SpillingCounter | None = None

    def flush(self) -> list[CountCommit]:
        counter, self._counter = self._counter, None
        if counter is None:
            return []
        counter.spill_counts()
        return [counter.commit]

    def add(self, task: _CountTask) -> list[CountCommit] | None:
        input_split = task.input_split
        is_new_group = self._counter and self._counter.commit_group != task.commit_group
        commits = self.flush() if is_new_group else []
        counter = self._counter = self._counter or _SpillingCounter(
            task, CountCommit(input_split.source_index, [], {}), self._pre_tokenize
        )
        counter.commit.input_split_stats[input_split.key] = self._count_input_split(task, counter)
        counter.input_bytes += input_split.size
        # A result must cover every task that this worker has received.
        if commits or counter.commit.spills or counter.input_bytes > _MAX_UNCOMMITTED_BYTES:
            return commits + self.flush()
        return None

    def _count_input_split(
        self, task: _CountTask, counter: _SpillingCounter
    ) -> InputSplitCountStats:
        parser = build_text_parser(task.input_split.text_field)
        reader = InputSplitReader(task.input_split, parser, self._context.skip_bad, task.directory)
        stats = InputSplitCountStats(reader.read_stats, 0, 0, [])
        extra_counters: list[_SpillingCounter] = []

        def create_counter() -> _SpillingCounter:
            pre_tokenize = build_pre_tokenizer(self._context.pipeline)[0]
            extra_counters.append(extra := _SpillingCounter(task, counter.commit, pre_tokenize))
            return extra

        def count_batch(thread_counter: _SpillingCounter, batch: RecordBatch) -> tuple[int, int]:
            texts = TextArray.from_texts(batch.items)
            if task.sampler:
                texts = texts.select_texts(task.sampler.select_documents(batch))
            try:
                thread_counter.add_texts(texts)
            except InvalidRecordError as error:
                raise locate_oversized_text(task.input_split, batch, error) from None
            return len(texts), int(texts.lengths.sum())

        thread_count = 1  # the fallback pre-tokenizer holds the GIL
        if not self._fallback_reason:
            thread_count = self._context.thread_budget.choose_thread_count(task.input_split)
        for document_count, text_bytes in map_in_order(
            count_batch, reader.iter_sized_batches(), counter, create_counter, thread_count
        ):
            stats.document_count += document_count
            stats.text_bytes += text_bytes
        if extra_counters:
            with ThreadPoolExecutor(thread_count) as pool:
                list(pool.map(_SpillingCounter.spill_counts, [counter, *extra_counters]))
        return stats


def _find_signature_keyed_directory(
    root_directory: str, pipeline: Json, sample: SourceSample
) -> str | None:
    """Return the directory in which release 0.1.0 counted this source, if it is still valid."""
    input_splits = [input_split for input_split, _ in sample.counted_splits]
    task_keys = [(input_split.key, 1.0, 0) for input_split in input_splits]
    fingerprint = storage.compute_fingerprint(pipeline, task_keys)
    directory = storage.join_location(root_directory, fingerprint)
    time_ns = min(cache_keys.list_commit_times(directory).values(), default=None)
    is_valid = time_ns is not None and all(
        cache_keys.is_unchanged_since(input_split, time_ns) for input_split in input_splits
    )
    return directory if is_valid else None


def _plan_tasks(
    corpus: Corpus, samples: list[SourceSample], pipeline: Json, root_directory: str
) -> list[list[_CountTask]]:
    """Return the tasks of each source. The key of a task's input split is its cache key."""
    job = corpus.job
    input_splits = (input_split for sample in samples for input_split, _ in sample.counted_splits)
    keyed_splits = iter(cache_keys.assign_content_keys(input_splits, job.input.skip_bad))
    shared_directory = storage.join_location(root_directory, storage.compute_fingerprint(pipeline))
    tasks_by_source: list[list[_CountTask]] = [[] for _ in samples]
    for source_index, sample in enumerate(samples):
        old_directory = None
        if not is_sampled(corpus) and not sample.unsampled_splits:
            old_directory = _find_signature_keyed_directory(root_directory, pipeline, sample)
        isolates_files = (
            job.execution.cache and len(sample.counted_splits) <= _MAX_ISOLATED_INPUT_SPLIT_COUNT
        )
        for (input_split, fraction), keyed_split in zip(sample.counted_splits, keyed_splits):
            key, sampler = input_split.key if old_directory else keyed_split.key, None
            if fraction < 1:
                sampler = DocumentSampler(input_split, fraction, job.input.seed)
                key = storage.compute_fingerprint(key, sampler.compute_key_parts())
            file_indices = [file_range.file_index for file_range in input_split.file_ranges]
            task = _CountTask(
                input_split._replace(key=key),
                sampler,
                old_directory or shared_directory,
                (file_indices[0], file_indices[-1]) if isolates_files else (source_index,),
            )
            tasks_by_source[source_index].append(task)
    return tasks_by_source


def _select_cached_counts(
    commits: Iterable[CountCommit], tasks: list[_CountTask]
) -> tuple[list[Spill], dict[str, InputSplitCountStats]]:
    """Return the spills of the commits that `tasks` can reuse, and their statistics by key."""
    spills: list[Spill] = []
    stats_by_key: dict[str, InputSplitCountStats] = {}
    uncounted_keys = {task.input_split.key for task in tasks}
    reused_commit_count = 0
    for commit in commits:
        # Jobs that use one cache may have grouped the same input splits into different commits.
        if uncounted_keys.issuperset(commit.input_split_stats):
            uncounted_keys.difference_update(commit.input_split_stats)
            stats_by_key.update(commit.input_split_stats)
            spills.extend(commit.spills)
            reused_commit_count += 1
    if reused_commit_count:
        logger.info(
            "Count cache hit in %s: reusing %s for %d of %s.",
            storage.redact_uri(tasks[0].directory),
            format_count(reused_commit_count, "commit"),
            len(stats_by_key),
            format_count(len(tasks), "input split"),
        )
    return spills, stats_by_key


def count_words(
    corpus: Corpus,
    pipeline: Json,
    cache_directory: str,
    pool: ActorPool,
    progress: Progress,
    max_sample_bytes: int | None = None,
) -> list[SourceCounts]:
    """Return each source's word counts, counting only the input splits that are not cached."""
    samples = plan_source_samples(corpus, max_sample_bytes)
    root_directory = storage.join_location(cache_directory, "counts-1")
    tasks_by_source = _plan_tasks(corpus, samples, pipeline, root_directory)
    commits_by_directory = {
        directory: load_commits(directory, CountCommit).values()
        for directory in {tasks[0].directory for tasks in tasks_by_source}
    }
    source_counts: list[SourceCounts] = []
    stats_by_source: list[dict[str, InputSplitCountStats]] = []
    pending_tasks: list[_CountTask] = []
    for tasks, sample in zip(tasks_by_source, samples):
        directory, input_splits = tasks[0].directory, [task.input_split for task in tasks]
        spills, stats_by_key = _select_cached_counts(commits_by_directory[directory], tasks)
        source_counts.append(SourceCounts(directory, spills, input_splits, [], sample))
        stats_by_source.append(stats_by_key)
        pending_tasks += [task for task in tasks if task.input_split.key not in stats_by_key]

    pending_bytes = sum(task.input_split.size for task in pending_tasks)
    thread_budget = ThreadBudget(pool.runner.get_cpu_count(), pending_bytes)
    context = CountContext(pipeline, corpus.job.input.skip_bad, thread_budget)
    create_worker = partial(CountWorker, context)
    task_count = sum(map(len, tasks_by_source))
    with progress.track_stage("count", task_count, "input split") as on_progress:
        on_progress(sum(map(len, stats_by_source)))
        for commits in pool.map_with_flush(create_worker, pending_tasks, on_progress):
            for commit in commits:
                counts = source_counts[commit.source_index]
                write_commit(counts.directory, storage.generate_unique_name(), commit)
                stats_by_source[commit.source_index].update(commit.input_split_stats)
                counts.spills.extend(commit.spills)
    for counts, stats_by_key in zip(source_counts, stats_by_source):
        counts.input_split_stats.extend(
            stats_by_key[input_split.key] for input_split in counts.input_splits
        )
    return source_counts
