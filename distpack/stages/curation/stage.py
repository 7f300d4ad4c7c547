"""Runs the curation stages of a job: scan the input, find duplicates, and record the decisions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from distpack import storage
from distpack.config import EncodingConfig, JobConfig
from distpack.corpus.files import Corpus
from distpack.corpus.input_splits import InputFile, InputSplit, Removals
from distpack.corpus.kept_splits import KeptSplit
from distpack.corpus.read_totals import RejectedRecords, check_not_empty
from distpack.corpus.removals import with_removals
from distpack.errors import DistpackError
from distpack.formats.curation import (
    CAUSES,
    CurationReport,
    DocumentExcerpt,
    DuplicateExample,
    SourceRemovals,
)
from distpack.runtime import commits
from distpack.runtime.progress import Progress, ProgressCallback, format_count
from distpack.runtime.runner import Runner
from distpack.stages.curation import decisions, duplicates, report, shuffle
from distpack.stages.curation.contents import ContentSettings
from distpack.stages.curation.record_ids import RecordIds
from distpack.stages.curation.references import References
from distpack.stages.curation.removed_table import iter_removed_table_bytes
from distpack.stages.curation.scan import ScannedTables, ScanSettings, scan_input_splits
from distpack.tokenizer.files import TokenizerFiles

_MAX_FREQUENT_MATCHES = 10


def needs_curation(job: JobConfig) -> bool:
    has_filter = job.input.filter or any(source.filter for source in job.sources)
    return bool(job.input.dedup or job.input.decontaminate or has_filter)


def iter_curation_notes(job: JobConfig, reference_files: list[InputFile]) -> Iterator[str]:
    """Yield the lines that qualify the estimates of a dry run."""
    if job.input.dedup:
        yield "The estimates include duplicates, which a sample cannot measure."
    if reference_files:
        files = format_count(len(reference_files), "reference file")
        yield f"The estimates include contaminated documents. --decontaminate has {files}."


def _check_sources_not_empty(job: JobConfig, summaries: list[SourceRemovals]) -> None:
    has_documents = any(summary.kept for summary in summaries)
    for source, summary in zip(job.sources, summaries):
        duplicate_count = summary.exact_duplicate + summary.near_duplicate
        needs_documents = source.weight or not has_documents
        if needs_documents and not summary.kept and duplicate_count + summary.contaminated:
            causes = {
                f"--decontaminate removes {summary.contaminated:,}. Check that the reference "
                "files do not include this source.": summary.contaminated,
                f"--dedup removes {duplicate_count:,} as copies of earlier sources. Remove the "
                "source, or list it earlier.": duplicate_count,
            }
            details = " ".join(cause for cause, count in causes.items() if count)
            raise DistpackError(f"Source {source.name!r} has no document left: {details}")


@dataclass
class _Curation:
    """The steps that follow the scan. Their results are cached under one fingerprint."""

    corpus: Corpus
    input_splits: list[InputSplit]
    settings: ScanSettings
    references: References | None
    scanned: list[ScannedTables]
    runner: Runner
    cache_directory: str
    scratch_directory: str

    def __post_init__(self) -> None:
        self._record_ids = record_ids = RecordIds(self.input_splits, self.scanned)
        self._scan_commits, config = self.scanned[0].task_commits, self.corpus.job.input
        fingerprint = storage.compute_fingerprint(
            [(tables.directory.rpartition("/")[2], tables.keys) for tables in self.scanned],
            record_ids.split_sources.tolist(),
            (config.dedup, config.dedup_threshold),
            (record_ids.range_bits, shuffle.FAN_OUT_BITS, shuffle.PARTITION_BYTES),
        )
        self._directory = storage.join_location(self.cache_directory, "removals-1", fingerprint)
        self._shuffle_directory = storage.join_location(
            self.scratch_directory, f"dedup-{fingerprint}"
        )
        self._context = decisions.DecisionContext(
            self._get_directory("decisions"), record_ids.split_offsets, record_ids.split_sources
        )

    def _get_directory(self, name: str) -> str:
        return storage.join_location(self._directory, name)

    def _run_tasks[Commit: commits.TaskCommit](
        self,
        name: str,
        function: Callable[..., Commit],
        commit_type: type[Commit],
        context: Any,
        items: Sequence[Any],
    ) -> list[Commit]:
        tasks = function, context, range(len(items)), items.__getitem__
        return shuffle.run_indexed_tasks(
            self.runner, *tasks, self._get_directory(name), commit_type, lambda _: None
        )

    def _count_rows(self, table: str) -> int:
        return sum(commit.count_rows(table) for commit in self._scan_commits)

    def _link_duplicates(self, on_progress: ProgressCallback) -> list[shuffle.ShuffledRows]:
        config = self.corpus.job.input
        steps = shuffle.StepRunner(self._shuffle_directory, self.runner, on_progress)
        finder = duplicates.DuplicateFinder(self._record_ids, steps)
        links = [finder.link_exact_duplicates(self._count_rows("documents"))]
        if config.dedup == "near":
            sketch_count = self._count_rows("sketches")
            links.append(
                finder.link_near_duplicates(links[0], sketch_count, config.dedup_threshold)
            )
        return links

    def classify_records(self, progress: Progress) -> list[decisions.DecisionCommit]:
        indices, directory = self._record_ids.range_indices, self._context.directory
        dedup, links = self.corpus.job.input.dedup, []
        cached_commits = commits.load_commits(directory, decisions.DecisionCommit)
        if dedup and len(cached_commits) < len(indices):
            with progress.track_stage("dedup", duplicates.STEP_COUNTS[dedup], "step") as advance:
                links = self._link_duplicates(advance)

        def get_item(index: int) -> tuple[Any, ...]:
            return self._record_ids.get_range(index), [rows.get_partition(index) for rows in links]

        with progress.track_stage("remove", len(indices), "task") as advance:
            tasks = decisions.classify_id_range, self._context, indices, get_item
            decision_commits = shuffle.run_indexed_tasks(
                self.runner, *tasks, directory, decisions.DecisionCommit, advance
            )
        storage.delete_directory(self._shuffle_directory)
        return decision_commits

    def attach_removals(self, decision_commits: list[decisions.DecisionCommit]) -> list[InputSplit]:
        """An input split without removals keeps its key, and so its cached counts and tokens."""
        record_counts = [commit.read_stats.record_counts for commit in self._scan_commits]
        directory, input_splits = self._get_directory("splits"), self.input_splits.copy()
        for commit in self._run_tasks(
            "splits",
            decisions.write_split_removals,
            decisions.RemovalsCommit,
            (self._context, directory),
            decisions.plan_removals_tasks(decision_commits, record_counts),
        ):
            for index, name in commit.file_names.items():
                input_splits[index] = with_removals(input_splits[index], Removals(directory, name))
        return input_splits

    def estimate_kept_sizes(self, decision_commits: list[decisions.DecisionCommit]) -> list[int]:
        """Divide each source's stored bytes among its input splits, by the content they keep."""
        sources, scan_commits = self._record_ids.split_sources, self._scan_commits
        content_bytes = np.array([commit.content_bytes for commit in scan_commits])
        kept_bytes = content_bytes.copy()
        for commit in decision_commits:
            for index, byte_count in commit.removed_bytes.items():
                kept_bytes[index] -= byte_count
        stored_bytes, total_bytes, record_counts, filtered_counts = (
            np.bincount(sources, values)
            for values in (
                [input_split.size for input_split in self.input_splits],
                content_bytes,
                np.diff(self._record_ids.split_offsets),
                [commit.count_rows("filtered") for commit in scan_commits],
            )
        )
        stored_bytes = stored_bytes * (1 - filtered_counts / np.maximum(record_counts, 1))
        ratios = stored_bytes / np.maximum(total_bytes, 1)
        return np.ceil(kept_bytes * ratios[sources]).astype(np.int64).tolist()

    def _read_examples(self, pairs: list[report.ExamplePair]) -> list[DuplicateExample]:
        ids_by_split = defaultdict[int, list[int]](list)
        for record_id in sorted({record_id for pair in pairs for record_id in pair[1:]}):
            ids_by_split[int(self._context.find_splits(np.array(record_id)))].append(record_id)
        items = [
            (self.input_splits[index], int(self._context.split_offsets[index]), ids)
            for index, ids in ids_by_split.items()
        ]
        texts: dict[int, str] = {}
        for commit in self._run_tasks(
            "examples", report.read_example_texts, report.TextsCommit, self.settings, items
        ):
            texts |= commit.texts

        def build_excerpt(record_id: int, text: str) -> DocumentExcerpt:
            file_index, record_index = map(
                int, self._record_ids.locate_records(np.array(record_id))
            )
            source = self.corpus.job.sources[self.corpus.file_source_indices[file_index]]
            return DocumentExcerpt(
                source.name, self.corpus.files[file_index].name, record_index, text
            )

        return [
            DuplicateExample(
                CAUSES[cause_index],
                *map(build_excerpt, ids, report.extract_excerpts([texts[item] for item in ids])),
            )
            for cause_index, *ids in pairs
        ]

    def build_report(self, decision_commits: list[decisions.DecisionCommit]) -> CurationReport:
        sources = self.corpus.job.sources
        groups = [group for commit in decision_commits for group in commit.groups]
        summaries = report.summarize_sources(sources, self.input_splits, self._scan_commits, groups)
        _check_sources_not_empty(self.corpus.job, summaries)
        examples = self._read_examples(report.select_examples(groups))
        result = CurationReport(summaries, report.list_overlaps(sources, groups), examples, [], [])
        if self.references:
            hit_counts, entry_counts = Counter[int](), Counter[int]()
            for scan_commit in self.scanned[1].task_commits:
                hit_counts.update(scan_commit.hit_counts)
            for commit in decision_commits:
                entry_counts.update(commit.entry_counts)
            result.reference_fingerprint = self.references.fingerprint
            result.references = [
                msgspec.structs.replace(summary, hits=hit_counts[index])
                for index, summary in enumerate(self.references.summaries)
            ]
            ranked_entries = sorted(entry_counts.items(), key=lambda item: (-item[1], item[0]))
            result.frequent_matches = [
                self.references.describe_match(*item)
                for item in ranked_entries[:_MAX_FREQUENT_MATCHES]
            ]
        return result

    def iter_table_bytes(self, decision_commits: list[decisions.DecisionCommit]) -> Iterator[bytes]:
        arrays = (
            decisions.read_decisions(self._context.directory, commit.file_name)
            for commit in decision_commits
        )
        return iter_removed_table_bytes(arrays, self.corpus, self._record_ids, self.references)


def curate_corpus(
    corpus: Corpus,
    reference_files: list[InputFile],
    encodings: Sequence[EncodingConfig],
    tokenizer: TokenizerFiles | None,
    cache_directory: str,
    scratch_directory: str,
    runner: Runner,
    progress: Progress,
) -> tuple[CurationReport, Iterator[bytes]]:
    """Set `corpus.kept_splits`. `encodings` has one item for each source.

    Returns:
        The report, and the content of the table of removed records.
    """
    corpus.kept_splits = []  # an earlier attempt may have set it
    config, input_splits = corpus.job.input, corpus.build_input_splits()
    references = None
    if reference_files:
        with progress.time_stage("references"):
            references = References(reference_files, config.decontaminate_ngram)
    needs_texts = config.dedup == "near" or references is not None
    contents = [
        ContentSettings(encoding, tokenizer if encoding.task == "tokens" else None, needs_texts)
        for encoding in encodings
    ]
    settings = ScanSettings(contents, config.skip_bad, config.dedup == "near")
    directories = cache_directory, scratch_directory
    scanned = scan_input_splits(input_splits, settings, references, *directories, runner, progress)
    signature_directory, _, scan_commits = scanned[0]
    read_stats = [commit.read_stats for commit in scan_commits]
    check_not_empty(
        sum(commit.count_rows("documents") for commit in scan_commits),
        RejectedRecords(input_splits, read_stats, [signature_directory] * len(read_stats)),
    )
    curation = _Curation(corpus, input_splits, settings, references, scanned, runner, *directories)
    decision_commits = curation.classify_records(progress)
    with progress.time_stage("remove"):
        kept_sizes = curation.estimate_kept_sizes(decision_commits)
        result = curation.build_report(decision_commits)
        kept_splits: list[list[KeptSplit]] = [[] for _ in corpus.job.sources]
        for input_split, size in zip(curation.attach_removals(decision_commits), kept_sizes):
            kept_splits[input_split.source_index].append(KeptSplit(input_split, size))
    corpus.kept_splits = kept_splits
    return result, curation.iter_table_bytes(decision_commits)
