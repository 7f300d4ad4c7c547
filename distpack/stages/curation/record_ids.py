"""Gives every record of a job an id, in the order of sources, files and records.

The copy of a document that is kept is the one with the smallest id. The ids are divided into ranges
of equal size, whatever the sizes of the input splits, and a task works on one range.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distpack.corpus.input_splits import InputSplit
from distpack.corpus.read_totals import iter_file_range_offsets
from distpack.formats.intermediate_file import read_small_file
from distpack.kernels.ragged import lengths_to_offsets
from distpack.stages.curation.scan import COLUMN_COUNTS, ScannedTables
from distpack.stages.curation.shuffle import Partitioning

ID_RANGE_BITS = 19


class _FileReference(NamedTuple):
    table: str
    directory: str
    name: str
    first_id: int  # of its input split


class IdRange(NamedTuple):
    """Consecutive record ids, with the files of the scan stage that have their rows."""

    ids: range
    files: list[_FileReference]

    def iter_rows(self, table: str) -> Iterator[np.ndarray]:
        """Yield the rows of `table` in order, with record ids in their first column."""
        for file in self.files:
            if file.table == table:
                values = np.frombuffer(read_small_file(file.directory, file.name), np.uint64)
                rows = values.reshape(-1, COLUMN_COUNTS[table])
                ids = rows[:, 0].astype(np.int64) + file.first_id
                start, end = np.searchsorted(ids, [self.ids.start, self.ids.stop])
                rows = rows[start:end].copy()
                rows[:, 0] = ids[start:end]
                if len(rows):
                    yield rows

    def read_rows(self, table: str) -> np.ndarray:
        no_rows = np.empty((0, COLUMN_COUNTS[table]), np.uint64)
        return np.concatenate([no_rows, *self.iter_rows(table)])

    def get_offsets(self, ids: np.ndarray) -> np.ndarray:
        return ids.astype(np.int64) - self.ids.start

    def build_mask(self, *id_arrays: np.ndarray) -> np.ndarray:
        """Return, for each id of this range, whether one of `id_arrays` has it."""
        mask = np.zeros(len(self.ids), bool)
        mask[self.get_offsets(np.concatenate(id_arrays))] = True
        return mask


class RecordIds:
    """Maps ids to records, with memory for each file range and none for each record.

    Attributes:
        split_offsets: The first id of each input split, and then the number of records.
        split_sources: The source index of each input split.
    """

    def __init__(self, input_splits: list[InputSplit], scanned: list[ScannedTables]) -> None:
        record_counts = [commit.read_stats.record_counts for commit in scanned[0].task_commits]
        self.split_offsets = lengths_to_offsets(np.array(list(map(sum, record_counts))))
        self.split_sources = np.array([input_split.source_index for input_split in input_splits])
        self._file_range_offsets = lengths_to_offsets(np.concatenate(record_counts))
        self._first_record_indices = np.concatenate(
            list(iter_file_range_offsets(input_splits, record_counts))
        )
        self._file_indices = np.array(
            [item.file_index for input_split in input_splits for item in input_split.file_ranges]
        )
        self.range_bits = ID_RANGE_BITS
        self.range_indices = range((int(self.split_offsets[-1]) - 1 >> self.range_bits) + 1)
        self._files_by_range = defaultdict[int, list[_FileReference]](list)
        for directory, _, task_commits in scanned:
            for first_id, commit in zip(self.split_offsets.tolist(), task_commits):
                for file in commit.files:
                    reference = _FileReference(file.table, directory, file.name, first_id)
                    first, last = first_id + file.first_number, first_id + file.last_number
                    for index in range(first >> self.range_bits, (last >> self.range_bits) + 1):
                        self._files_by_range[index].append(reference)

    def get_range(self, range_index: int) -> IdRange:
        start, end = range_index << self.range_bits, range_index + 1 << self.range_bits
        ids = range(start, min(end, int(self.split_offsets[-1])))
        return IdRange(ids, self._files_by_range[range_index])

    def get_partitioning(self, column_count: int) -> Partitioning:
        """Return the partitioning that sends a row to the range of the id in its first column."""
        return Partitioning(self.range_bits, self.range_indices[-1].bit_length(), column_count)

    def locate_records(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each record's file in the corpus, and its index in that file."""
        indices = np.searchsorted(self._file_range_offsets, ids, "right") - 1
        offsets = ids - self._file_range_offsets[indices]
        return self._file_indices[indices], self._first_record_indices[indices] + offsets
