"""Divides a batch of rows into segments, from which masks, positions and counts are derived."""

from typing import NamedTuple

import numpy as np


class Segments(NamedTuple):
    """Spans that tile the flattened batch: sequences, shared prompts, branches and padding."""

    starts: np.ndarray
    lengths: np.ndarray
    sequence_indices: np.ndarray  # into `roster_rows`; -1 for padding
    branch_ids: np.ndarray  # -1 unless the segment is an answer
    prompt_starts: np.ndarray  # where the shared prompt that the segment continues starts
    prompt_lengths: np.ndarray  # 0 if it continues none

    @property
    def answer_count(self) -> int:
        """The number of columns of an array that has one value for each answer of each sequence."""
        return max(int(self.branch_ids.max()) + 1, 1)


def find_segments(
    sequence_table: np.ndarray, shape: tuple[int, int], token_branch_ids: np.ndarray | None
) -> Segments:
    """Cut the batch at every row, sequence and branch boundary."""
    row_count, seq_len = shape
    sequence_starts = sequence_table["row"] * seq_len + sequence_table["start"]
    sequence_ends = sequence_starts + sequence_table["length"]
    boundaries = [sequence_starts, sequence_ends, np.arange(row_count + 1) * seq_len]
    if token_branch_ids is not None:
        boundaries.append(np.flatnonzero(np.diff(token_branch_ids.ravel())) + 1)
    offsets = np.unique(np.concatenate(boundaries))
    starts, lengths = offsets[:-1], np.diff(offsets)
    sequences = np.searchsorted(sequence_starts, starts, "right") - 1
    sequences[starts >= np.append(sequence_ends, 0)[sequences]] = -1
    branch_ids = np.full(len(starts), -1)
    if token_branch_ids is not None:
        branch_ids = token_branch_ids.ravel()[starts]
    is_branch = branch_ids >= 0
    prompt_lengths = np.zeros(len(sequence_table) + 1, np.int64)  # the last is for padding
    prompt_lengths[sequences[~is_branch]] = lengths[~is_branch]
    prompt_starts = np.append(sequence_starts, 0)[sequences]
    prompt_lengths = prompt_lengths[sequences] * is_branch
    return Segments(starts, lengths, sequences, branch_ids, prompt_starts, prompt_lengths)
