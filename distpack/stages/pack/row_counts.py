"""Counts what every rank must know about the rows of the other ranks, for the row index.

The results equal `attention_costs` and `term_counts` of a training view without masking.
"""

import numpy as np
import pyarrow as pa

from distpack.formats.chunks import IGNORE_INDEX
from distpack.formats.row_index import RowCounts
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.loading.segments import find_segments


def count_rows(batch: pa.RecordBatch, replay_source_indices: tuple[int, ...]) -> RowCounts:
    def get_values(name: str) -> np.ndarray | None:
        return Ragged.from_arrow(batch[name]).values if name in batch.schema.names else None

    lengths, padding = Ragged.from_arrow(batch["seq_lengths"]), get_values("seq_padding")
    offsets = lengths_to_offsets(lengths.values)
    # The batch is treated as a single row, so that it needs no padding.
    sequences = np.zeros(len(lengths.values), [(name, int) for name in ("row", "start", "length")])
    sequences["start"] = offsets[:-1]
    sequences["length"] = lengths.values if padding is None else lengths.values - padding
    segments = find_segments(sequences, (1, offsets[-1]), get_values("branch_ids"))
    is_token, is_first = segments.sequence_indices >= 0, segments.prompt_lengths == 0
    if (labels := get_values("labels")) is None:
        target_counts = (segments.lengths - is_first) * is_token
    else:
        is_target = labels != IGNORE_INDEX
        is_target[segments.starts[is_first]] = False
        target_counts = np.add.reduceat(is_target, segments.starts, dtype=np.int32)
    target_counts = target_counts * (segments.branch_ids <= 0)
    sources = Ragged.from_arrow(batch["seq_source"]).values
    is_replay = np.isin(sources, replay_source_indices)[segments.sequence_indices]
    costs = segments.lengths * (segments.lengths + 2 * segments.prompt_lengths) * is_token
    first_segments = np.searchsorted(segments.starts, offsets[lengths.offsets[:-1]])
    counts = costs, target_counts * ~is_replay, target_counts * is_replay, segments.branch_ids == 0
    return RowCounts(*(np.add.reduceat(count, first_segments, dtype=np.int64) for count in counts))
