"""Combines the statistics of input splits: offsets in files, rejected records and empty input."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from distpack.corpus.input_splits import InputSplit
from distpack.corpus.reader import ReadStats, count_preceding_lines
from distpack.errors import DistpackError
from distpack.formats.intermediate_file import read_small_file


def iter_file_range_offsets(
    input_splits: Iterable[InputSplit], counts: Iterable[list[int]]
) -> Iterator[list[int]]:
    """Convert each file range's record or line count to the count that precedes it in its file."""
    offset = 0
    for input_split, range_counts in zip(input_splits, counts):
        offsets = []
        for file_range, count in zip(input_split.file_ranges, range_counts):
            offset = offset if file_range.start else 0
            offsets.append(offset)
            offset += count
        yield offsets


class RejectedRecords(NamedTuple):
    """Locates the records that a stage rejected. Each list has one item for each input split."""

    input_splits: list[InputSplit]
    read_stats: list[ReadStats]
    directories: list[str]

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """Yield the rejected records in input order, each with its line number in its file."""
        line_counts = (stats.line_counts for stats in self.read_stats)
        offset_lists = iter_file_range_offsets(self.input_splits, line_counts)
        previous_end, is_contiguous = (-1, 0), True
        for input_split, stats, directory, line_offsets in zip(*self, offset_lists):
            file_ranges = input_split.file_ranges
            first_range, last_range = file_ranges[0], file_ranges[-1]
            is_adjacent = previous_end == (first_range.file_index, first_range.start)
            is_contiguous &= first_range.start == 0 or is_adjacent
            previous_end = last_range.file_index, last_range.end
            if not stats.rejects_file:
                continue
            if not is_contiguous:
                # Sampling skipped some file ranges, so their lines have to be counted here.
                line_offsets = list(map(count_preceding_lines, file_ranges))
            for reject_line in read_small_file(directory, stats.rejects_file).splitlines():
                range_index, line_index, cause, record = json.loads(reject_line)
                yield {
                    "file": file_ranges[range_index].file.name,
                    "line": line_offsets[range_index] + line_index + 1,
                    "cause": cause,
                    "record": record,
                }


def _check_filter_keeps_records(rejects: RejectedRecords) -> None:
    filtered_counts, kept_counts = Counter[int](), Counter[int]()  # by source index
    for input_split, stats in zip(rejects.input_splits, rejects.read_stats):
        filtered_count = stats.get_removed_count("filtered_records")
        filtered_counts[input_split.source_index] += filtered_count
        kept_counts[input_split.source_index] += sum(stats.record_counts) - filtered_count
        kept_counts[input_split.source_index] -= stats.rejected_count
    for input_split in rejects.input_splits:
        index = input_split.source_index
        if filtered_counts[index] and not kept_counts[index]:
            texts = " ".join(repr(condition.text) for condition in input_split.conditions)
            raise DistpackError(
                f"--filter {texts} keeps none of the {filtered_counts[index]:,} records of the "
                f"source that has {input_split.file_ranges[0].file.name}. Relax or correct it."
            )


def check_not_empty(usable_count: int, rejects: RejectedRecords) -> None:
    _check_filter_keeps_records(rejects)
    if usable_count:
        return
    if first_reject := next(rejects.iter_records(), None):
        raise DistpackError(
            "No record could be used. The first rejected record is at {file}, line {line}: "
            "{cause}.".format(**first_reject)
        )
    raise DistpackError("The input has no text: every record is empty. Check --text-field.")
