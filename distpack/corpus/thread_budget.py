"""Gives an input split that cannot be divided a share of the CPUs that matches its size.

A compressed file or a Parquet row group is read by one task, however large it is.
"""

from typing import NamedTuple

from distpack.corpus import tables
from distpack.corpus.blocks import READ_ERRORS
from distpack.corpus.input_splits import FileRange, InputSplit
from distpack.runtime.resources import get_local_cpu_count

_MIN_STORED_BYTES_PER_THREAD = 8 << 20  # less does not repay building a thread's tokenizer
_MAX_THREAD_COUNT = 8  # the one reading thread cannot supply more


def _measure_indivisible_bytes(file_range: FileRange) -> int:
    """Return the stored size of the largest unit that one task must read, or 0 for lines."""
    file = file_range.file
    if file.format != "parquet":
        return 0 if file.format == "json" and not file.compression else file_range.size
    try:
        groups = tables.read_row_groups(file)
    except (*READ_ERRORS, MemoryError):  # the reader reports it
        return 0
    start, end = file_range.start, file_range.end
    return max((g.end - g.start for g in groups if start <= g.midpoint < end), default=0)


class ThreadBudget(NamedTuple):
    """The runner's CPU count, and the stored size of the input splits that a stage has to read."""

    cpu_count: int = 1
    total_bytes: int = 0

    def _get_thread_share(self, stored_bytes: int) -> int:
        return min(
            round(self.cpu_count * stored_bytes / max(self.total_bytes, stored_bytes, 1)),
            stored_bytes // _MIN_STORED_BYTES_PER_THREAD,
            _MAX_THREAD_COUNT,
        )

    def choose_thread_count(self, input_split: InputSplit) -> int:
        """Return the number of threads for `input_split`. Call this on the node that reads it."""
        thread_counts = [
            self._get_thread_share(_measure_indivisible_bytes(file_range))
            for file_range in input_split.file_ranges
            if self._get_thread_share(file_range.file.size) > 1  # spares most files a footer read
        ]
        return get_local_cpu_count(max([1, *thread_counts]))
