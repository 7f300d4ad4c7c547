"""The scan stage: reads each input split once, and caches what later steps need to know about it.

The result is uint64 tables whose first column numbers the records within the input split:

- `documents`: the two halves of the content's hash, and its size in bytes;
- `sketches`: the MinHash sketch, for the documents that are long enough to have one;
- `filtered`: no other column, for the records that the filter removes;
- `matches`: the first reference entry that the document contains, if any.

The first three are the signatures. Matches are cached apart, because they depend on the references.
"""

from collections import Counter
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from distpack import storage
from distpack.corpus import cache_keys
from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import InputSplitReader, ReadStats, RecordBatch
from distpack.corpus.thread_budget import ThreadBudget
from distpack.curation.grouping import hash_contents
from distpack.curation.minhash import SKETCH_COLUMNS, compute_sketches
from distpack.curation.ngram_index import NO_MATCH, match_texts
from distpack.curation.words import NORMALIZATION_VERSION
from distpack.formats.intermediate_file import write_small_file
from distpack.kernels.ragged import lengths_to_offsets
from distpack.runtime import commits
from distpack.runtime.progress import Progress
from distpack.runtime.runner import Runner
from distpack.runtime.task_threads import map_in_order
from distpack.stages.curation.contents import Contents, ContentSettings
from distpack.stages.curation.references import References, StoredReferences, load_ngram_index

COLUMN_COUNTS = {"documents": 4, "sketches": 1 + SKETCH_COLUMNS, "filtered": 1, "matches": 2}
_FILE_BYTES = 8 << 20


class TableFile(Struct, array_like=True):
    table: str
    name: str
    row_count: int
    first_number: int
    last_number: int


class ScanCommit(Struct):
    read_stats: ReadStats
    files: list[TableFile] = []
    content_bytes: int = 0
    hit_counts: dict[int, int] = {}  # of documents, by reference file

    def count_rows(self, table: str) -> int:
        return sum(file.row_count for file in self.files if file.table == table)

    def get_file_sizes(self) -> dict[str, int | None]:
        sizes = {file.name: 8 * file.row_count * COLUMN_COUNTS[file.table] for file in self.files}
        return {**dict.fromkeys(filter(None, [self.read_stats.rejects_file])), **sizes}


class ScannedTables(NamedTuple):
    """A cache directory, with the key and the commit of each input split."""

    directory: str
    keys: list[str]
    task_commits: list[ScanCommit]


class ScanSettings(NamedTuple):
    contents: list[ContentSettings]  # for each source
    skip_bad: bool
    computes_sketches: bool


class _ScanContext(NamedTuple):
    settings: ScanSettings
    references: StoredReferences | None
    thread_budget: ThreadBudget


class _ScanTask(NamedTuple):
    """A directory is None if that part of the result is cached or is not needed."""

    input_split: InputSplit
    signature_directory: str | None
    match_directory: str | None


class _TableWriter:
    def __init__(self, directory: str) -> None:
        self.directory, self.commit = directory, ScanCommit(ReadStats())
        self._arrays: dict[str, list[np.ndarray]] = {table: [] for table in COLUMN_COUNTS}
        self._byte_counts = Counter[str]()

    def add_rows(self, table: str, numbers: np.ndarray, *columns: np.ndarray) -> None:
        if len(numbers):
            rows = np.column_stack([column.view(np.uint64) for column in (numbers, *columns)])
            self._arrays[table].append(rows)
            self._byte_counts[table] += rows.nbytes
        if self._byte_counts[table] >= _FILE_BYTES:
            self._flush_table(table)

    def _flush_table(self, table: str) -> None:
        if self._byte_counts.pop(table, 0):
            rows, self._arrays[table] = np.concatenate(self._arrays[table]), []
            name = write_small_file(self.directory, f".{table}", rows.tobytes())
            self.commit.files.append(TableFile(table, name, len(rows), *rows[[0, -1], 0].tolist()))

    def write_commit(self, key: str) -> ScanCommit:
        for table in COLUMN_COUNTS:
            self._flush_table(table)
        commits.write_commit(self.directory, key, self.commit)
        return self.commit


class _ScannedBatch(NamedTuple):
    batch: RecordBatch
    sizes: np.ndarray
    hashes: np.ndarray
    sketches: tuple[np.ndarray, np.ndarray] | None
    matches: tuple[np.ndarray, np.ndarray] | None


def _scan_batch(task: _ScanTask, context: _ScanContext, batch: RecordBatch) -> _ScannedBatch:
    contents, sketches, matches = Contents.from_batch(batch), None, None
    if task.signature_directory and context.settings.computes_sketches:
        sketches = compute_sketches(contents.compared_texts)
    if task.match_directory and context.references:
        index = load_ngram_index(context.references)
        matches = match_texts(index, contents.full_texts, context.references.file_count)
    sizes, hashes = contents.identities.lengths, hash_contents(contents.identities)
    return _ScannedBatch(batch._replace(items=None), sizes, hashes, sketches, matches)


class RecordNumbering:
    """Numbers the records of an input split while it is read, from the counts in `read_stats`."""

    def __init__(self, input_split: InputSplit) -> None:
        self._offsets, self._known_count = np.zeros(len(input_split.file_ranges) + 1, np.int64), 0

    def get_offsets(self, read_stats: ReadStats) -> np.ndarray:
        """Return the first number of each file range. It is valid once the range has begun."""
        if new_counts := read_stats.record_counts[self._known_count :]:
            offsets = self._offsets[self._known_count :][: len(new_counts) + 1]
            offsets[:] = offsets[0] + lengths_to_offsets(np.array(new_counts))
            self._known_count += len(new_counts)
        return self._offsets


@storage.retry_transient_errors
def _scan_input_split(context: _ScanContext, task: _ScanTask) -> list[ScanCommit | None]:
    input_split, settings = task.input_split, context.settings
    signatures, matches = (_TableWriter(directory) if directory else None for directory in task[1:])
    numbering, hit_counts = RecordNumbering(input_split), Counter[int]()

    def add_filtered_records(range_index: int, record_indices: np.ndarray) -> None:
        if signatures:
            offset = numbering.get_offsets(reader.read_stats)[range_index]
            signatures.add_rows("filtered", offset + record_indices)

    parser = settings.contents[input_split.source_index].build_parser(input_split.text_field)
    reader = InputSplitReader(
        input_split, parser, settings.skip_bad, task.signature_directory, add_filtered_records
    )
    thread_count = context.thread_budget.choose_thread_count(input_split) if parser.is_text else 1
    scanned_batches = map_in_order(
        partial(_scan_batch, task),
        reader.iter_sized_batches(),
        context,
        lambda: context,
        thread_count,
    )
    with closing(scanned_batches):
        for scanned in scanned_batches:
            offsets = numbering.get_offsets(reader.read_stats)
            numbers = offsets[scanned.batch.file_range_indices] + scanned.batch.record_indices
            if signatures:
                signatures.add_rows("documents", numbers, scanned.hashes, scanned.sizes)
                signatures.commit.content_bytes += int(scanned.sizes.sum())
            if signatures and scanned.sketches:
                indices, sketches = scanned.sketches
                signatures.add_rows("sketches", numbers[indices], sketches)
            if matches and scanned.matches:
                entries, counts = scanned.matches
                matches.add_rows("matches", *(a[entries != NO_MATCH] for a in (numbers, entries)))
                hit_counts.update({int(i): int(counts[i]) for i in np.flatnonzero(counts)})
    if signatures:
        signatures.commit.read_stats = reader.read_stats
    if matches:
        matches.commit.hit_counts = dict(hit_counts)
    return [item.write_commit(input_split.key) if item else None for item in (signatures, matches)]


def scan_input_splits(
    input_splits: list[InputSplit],
    settings: ScanSettings,
    references: References | None,
    cache_directory: str,
    scratch_directory: str,
    runner: Runner,
    progress: Progress,
) -> list[ScannedTables]:
    """Return the signatures and, if there are `references`, the matches."""
    source_keys = [storage.compute_fingerprint(item.get_cache_key()) for item in settings.contents]
    keys = [
        storage.compute_fingerprint(input_split.key, source_keys[input_split.source_index])
        for input_split in cache_keys.assign_content_keys(input_splits, settings.skip_bad)
    ]
    variants = {"signatures-1": settings.computes_sketches and NORMALIZATION_VERSION}
    if references:
        variants["matches-1"] = f"{NORMALIZATION_VERSION} {references.fingerprint}"
    directories = [
        storage.join_location(cache_directory, name, storage.compute_fingerprint(variant))
        for name, variant in variants.items()
    ]
    commit_maps = [commits.load_commits(directory, ScanCommit, keys) for directory in directories]
    tasks = []
    for input_split, key in zip(input_splits, keys):
        pending: list[str | None] = [None, None]
        for index, (directory, commits_by_key) in enumerate(zip(directories, commit_maps)):
            pending[index] = None if key in commits_by_key else directory
        if any(pending):
            tasks.append(_ScanTask(input_split._replace(key=key), *pending))
    pending_bytes = sum(task.input_split.size for task in tasks)
    context = _ScanContext(
        settings,
        references.write_words(scratch_directory) if references and tasks else None,
        ThreadBudget(runner.get_cpu_count(), pending_bytes),
    )
    with progress.track_stage("scan", len(keys), "input split") as on_progress:
        on_progress(len(keys) - len(tasks))
        for task_index, new_commits in runner.map(_scan_input_split, context, tasks):
            for commits_by_key, commit in zip(commit_maps, new_commits):
                if commit:
                    commits_by_key[tasks[task_index].input_split.key] = commit
            on_progress(1)
    load_ngram_index.cache_clear()
    return [
        ScannedTables(directory, keys, [commits_by_key[key] for key in keys])
        for directory, commits_by_key in zip(directories, commit_maps)
    ]
