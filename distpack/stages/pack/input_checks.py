"""Counts the encoded input, and checks that its documents fit the rows."""

from distpack.corpus.files import Corpus
from distpack.corpus.source_settings import list_tasks
from distpack.errors import DistpackError
from distpack.formats.manifest import InputSummary
from distpack.formats.stats import Ledger
from distpack.packing.segmentation import PackingPolicy
from distpack.runtime.progress import format_count
from distpack.stages.encode import EncodedCorpus
from distpack.stages.pack.partitions import MeasuredPartitions

_OVERFLOW_CHOICES = {"chat": "drop or truncate", "preference": "drop"}


def build_input_ledger(encoded: EncodedCorpus) -> Ledger:
    task_commits = encoded.task_commits
    chunks = [chunk for commit in task_commits for chunk in commit.chunks]
    return Ledger(
        records=sum(sum(commit.read_stats.record_counts) for commit in task_commits),
        empty_records=sum(commit.read_stats.empty_count for commit in task_commits),
        rejected_records=sum(commit.read_stats.rejected_count for commit in task_commits),
        extra_samples=sum(commit.extra_sample_count for commit in task_commits),
        documents=sum(chunk.document_count for chunk in chunks),
        tokens=sum(chunk.token_count for chunk in chunks),
    )


def summarize_inputs(corpus: Corpus, encoded: EncodedCorpus) -> list[InputSummary]:
    summaries = [
        InputSummary(file.name, source_index)
        for file, source_index in zip(corpus.files, corpus.file_source_indices)
    ]
    for input_split, commit in zip(encoded.input_splits, encoded.task_commits):
        for file_range, count in zip(input_split.file_ranges, commit.read_stats.record_counts):
            summaries[file_range.file_index].records += count
    return summaries


def check_overflow(
    corpus: Corpus,
    policies: list[PackingPolicy],
    partitions: MeasuredPartitions,
    document_count: int,
) -> None:
    """Raise if a source whose overflow is `error` has a document longer than a row."""
    tasks = list_tasks(corpus.job)
    partitions = [
        (partition, stats)
        for partition, stats in partitions
        if stats.ledger.long_documents and policies[partition.source_index].overflow == "error"
    ]
    if partitions:
        long_count = sum(stats.ledger.long_documents for _, stats in partitions)
        longest, source_index = max(
            (stats.longest_document, partition.source_index) for partition, stats in partitions
        )
        choices = _OVERFLOW_CHOICES.get(tasks[source_index], "split, truncate or drop")
        remedy, source = f"pass --overflow {choices}", corpus.job.sources[source_index]
        if source.overflow or len(set(tasks)) > 1:
            remedy = f"set the overflow of source {source.name!r} to {choices}"
        raise DistpackError(
            f"--seq-len {policies[0].seq_len} is too small for {long_count:,} of "
            f"{format_count(document_count, 'document')}. The longest has "
            f"{format_count(longest.token_count, 'token')} "
            f"({corpus.files[longest.file_index].name}, record "
            f"{longest.record_index + 1}). Increase --seq-len, or {remedy}. "
            "The next run reuses the encoded tokens."
        )
