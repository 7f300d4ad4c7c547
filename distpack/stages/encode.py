"""The encode stage: converts each input split to chunks of token ids, which are cached."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType, field

from distpack import storage
from distpack.config import EncodingConfig
from distpack.corpus.files import InputSplit
from distpack.corpus.kept_fields import FieldCollector
from distpack.corpus.reader import InputSplitReader, ReadStats, RecordBatch, RecordParser
from distpack.corpus.thread_budget import ThreadBudget
from distpack.encoding.record_encoders import RecordEncoder, build_record_encoder
from distpack.errors import InvalidRecordError
from distpack.formats.chunks import Chunk, DocumentBatch, write_chunks
from distpack.formats.health import limit_counts
from distpack.runtime import commits
from distpack.runtime.progress import Progress
from distpack.runtime.runner import Runner
from distpack.runtime.task_threads import map_in_order
from distpack.stages import PACK_MODULE_NAME
from distpack.stages.record_check import build_checking_parser
from distpack.tokenizer.dropped_characters import get_check_key
from distpack.tokenizer.files import TokenizerFiles


class EncodeCommit(Struct):
    read_stats: ReadStats = field(name="tally")
    chunks: list[Chunk] = []
    text_bytes: int = 0
    # The number of documents in excess of one for each record.
    extra_sample_count: int = field(default=0, name="extra_samples")
    has_labels: bool = False  # whether any label differs from its token id
    fallback_reason: str | None = field(default=None, name="slow_reason")
    dropped_character_count: int | UnsetType = field(default=UNSET, name="dropped_characters")
    counts: dict[str, int] | UnsetType = UNSET  # the sum of the encoder's counts

    def get_file_sizes(self) -> dict[str, int | None]:
        rejects_sizes = dict.fromkeys(filter(None, [self.read_stats.rejects_file]))
        return {**rejects_sizes, **{chunk.name: chunk.size for chunk in self.chunks}}


class EncodedCorpus(NamedTuple):
    directories: list[str]  # by source
    input_splits: list[InputSplit]
    task_commits: list[EncodeCommit]


class EncodeContext(NamedTuple):
    directory: str
    tokenizer: TokenizerFiles
    encoding: EncodingConfig
    skip_bad: bool
    thread_budget: ThreadBudget


class _EncodedBatch(NamedTuple):
    documents: DocumentBatch
    record_count: int
    text_bytes: int
    dropped_character_count: int
    counts: Counter[str]


class _EncoderCache(threading.local):
    """Caches one encoder, with its word cache and buffers, between the tasks of one thread."""

    _directory: str | None = None
    _encoder: RecordEncoder

    def get_encoder(self, context: EncodeContext) -> RecordEncoder:
        if context.directory != self._directory:
            self._encoder = build_record_encoder(context.tokenizer, context.encoding)
            self._directory = context.directory
        return self._encoder


_encoder_cache = _EncoderCache()


def _encode_input_split(contexts: list[EncodeContext], input_split: InputSplit) -> EncodeCommit:
    context = contexts[input_split.source_index]
    encoder = _encoder_cache.get_encoder(context)
    parser = encoder.build_parser(input_split.text_field)
    # The other encoders hold the GIL, so threads would not speed them up.
    releases_gil = context.encoding.task == "text" and not encoder.fallback_reason
    thread_count = context.thread_budget.choose_thread_count(input_split) if releases_gil else 1
    try:
        return _encode_records(context, input_split, encoder, parser, thread_count)
    except InvalidRecordError:
        parser = build_checking_parser(parser, encoder)
    return _encode_records(context, input_split, encoder, parser, thread_count=1)


def _encode_batch(encoder: RecordEncoder, batch: RecordBatch, copies_ids: bool) -> _EncodedBatch:
    """With `copies_ids`, the result stays valid while `encoder` encodes the next batch."""
    documents, text_bytes = encoder.encode(batch)
    if copies_ids:
        documents.columns["input_ids"] = documents.columns["input_ids"].copy()
    counts = encoder.counts.copy()
    record_count = len(batch.items) - counts["identical_answer_records"]
    return _EncodedBatch(
        documents, record_count, text_bytes, encoder.dropped_character_count, counts
    )


def _encode_records(
    context: EncodeContext,
    input_split: InputSplit,
    encoder: RecordEncoder,
    parser: RecordParser,
    thread_count: int,
) -> EncodeCommit:
    get_fields = None
    if fields := context.encoding.keep_fields:
        has_answers = context.encoding.task == "preference"
        collector = FieldCollector(fields, attrgetter("answer_order") if has_answers else None)
        parser, get_fields = parser._replace(collector=collector), collector.pop_fields
    reader = InputSplitReader(input_split, parser, context.skip_bad, context.directory)
    commit = EncodeCommit(reader.read_stats, fallback_reason=encoder.fallback_reason)
    empty_document_count, counts = 0, Counter[str]()
    encoded_batches = map_in_order(
        partial(_encode_batch, copies_ids=thread_count > 1),
        reader.iter_sized_batches(),
        encoder,
        partial(build_record_encoder, context.tokenizer, context.encoding),
        thread_count,
    )

    def iter_document_batches() -> Iterator[DocumentBatch]:
        nonlocal empty_document_count
        for batch in encoded_batches:
            table, columns = batch.documents
            commit.text_bytes += batch.text_bytes
            if dropped_count := batch.dropped_character_count:
                commit.dropped_character_count = (
                    commit.dropped_character_count or 0
                ) + dropped_count
            counts.update(batch.counts)
            commit.extra_sample_count += len(table) - batch.record_count
            if "labels" in columns and not commit.has_labels:
                commit.has_labels = not np.array_equal(columns["labels"], columns["input_ids"])
            # A normalizer can remove every character of a text.
            non_empty_table = table if table["length"].all() else table[table["length"] > 0]
            empty_document_count += len(table) - len(non_empty_table)
            if len(non_empty_table):
                yield DocumentBatch(non_empty_table, columns)

    with closing(encoded_batches):
        commit.chunks = write_chunks(context.directory, iter_document_batches(), get_fields)
    commit.read_stats.empty_count += empty_document_count
    commit.counts = limit_counts(counts) or UNSET
    return commit


def encode_input_splits(
    input_splits: list[InputSplit],
    tokenizer: TokenizerFiles,
    encodings: Sequence[EncodingConfig],
    skip_bad: bool,
    cache_directory: str,
    runner: Runner,
    progress: Progress,
) -> EncodedCorpus:
    """Encode each input split with its source's item of `encodings`, unless it is cached."""
    root_directory = storage.join_location(cache_directory, "tokens-1")
    check_key = get_check_key(tokenizer)
    names = [storage.compute_fingerprint(tokenizer.text, item, *check_key) for item in encodings]
    directories = [storage.join_location(root_directory, name) for name in names]
    tasks = {f"{names[task.source_index]}/{task.key}": task for task in input_splits}
    with progress.track_stage("encode", len(input_splits), "input split") as advance:
        remaining_count = len(input_splits)

        def on_progress(completed_count: int) -> None:
            nonlocal remaining_count
            advance(completed_count)
            remaining_count -= completed_count
            # CPUs become idle during the last tasks, so Ray Data can start on them.
            if remaining_count <= 2 * runner.get_cpu_count():
                runner.prepare_map_batches(PACK_MODULE_NAME)

        keys = [input_split.key for input_split in input_splits]
        commits_by_key = {
            f"{name}/{key}": commit
            for name, directory in dict(zip(names, directories)).items()
            for key, commit in commits.iter_commits(directory, EncodeCommit, keys)
        }
        pending_bytes = sum(task.size for key, task in tasks.items() if key not in commits_by_key)
        thread_budget = ThreadBudget(runner.get_cpu_count(), pending_bytes)
        contexts = [
            EncodeContext(directory, tokenizer, encoding, skip_bad, thread_budget)
            for directory, encoding in zip(directories, encodings)
        ]
        task_commits = commits.run_uncommitted_tasks(
            runner.map,
            _encode_input_split,
            contexts,
            tasks,
            root_directory,
            commits_by_key,
            on_progress,
        )
    return EncodedCorpus(directories, input_splits, task_commits)
