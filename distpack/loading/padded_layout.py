"""The `padded` layout: one sequence in each row, with a shared prompt repeated for each answer.

The layout is a function of the view alone, and its shape differs from the packed shape unless the
two layouts are identical. A loss can therefore tell from the shape of the logits which it has.
"""

from functools import cached_property

import numpy as np

from distpack.kernels.ragged import get_indices_within_lists
from distpack.loading.view import TrainingView

# Some recurrent models treat a row of one token as a decode step.
_MIN_WIDTH = 2


class PaddedLayout:
    """Maps token positions between a view and its right-padded rows. Indices are flat."""

    def __init__(self, view: TrainingView) -> None:
        segments = view.segments
        is_shared_prompt = np.append(segments.prompt_lengths[1:] > 0, False)
        is_shared_prompt &= segments.branch_ids < 0
        is_row = (segments.sequence_indices >= 0) & ~is_shared_prompt
        self._view_size = view.shape[0] * view.shape[1]
        self._starts = segments.starts[is_row]
        self._prompt_starts = segments.prompt_starts[is_row]
        self._prompt_lengths = segments.prompt_lengths[is_row]
        self._lengths = segments.lengths[is_row] + self._prompt_lengths
        row_count = max(len(self._starts), 1)
        width = int(self._lengths.max(initial=_MIN_WIDTH))
        if (row_count, width) == view.shape:
            row_count += not np.array_equal(self._starts, np.arange(len(self._starts)) * width)
        self.shape = row_count, width

    @cached_property
    def _index_map(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each token: its padded index, its view index, and whether it is a repeated one."""

        def expand_rows(values: np.ndarray) -> np.ndarray:
            return np.repeat(values, self._lengths)

        columns = get_indices_within_lists(self._lengths)
        padded_indices = columns + expand_rows(np.arange(len(self._lengths)) * self.shape[1])
        # Between a shared prompt and one of its answers lie the earlier answers.
        gaps = (self._starts - self._prompt_starts - self._prompt_lengths) * (
            self._prompt_lengths > 0
        )
        view_indices = columns + expand_rows(self._starts - self._prompt_lengths)
        if not gaps.any():
            return padded_indices, view_indices, np.zeros(len(columns), bool)
        prompt_gaps = expand_rows(gaps) * (columns < expand_rows(self._prompt_lengths))
        return padded_indices, view_indices - prompt_gaps, prompt_gaps > 0

    def pad(self, values: np.ndarray, padding_value: int, repeat: bool = True) -> np.ndarray:
        """Rearrange a per-token port. Unless `repeat`, repeated prompts get `padding_value`."""
        padded_indices, view_indices, is_repeated = self._index_map
        padded = np.full(self.shape, padding_value, values.dtype)
        padded.ravel()[padded_indices] = values.ravel()[view_indices]
        if not repeat:
            padded.ravel()[padded_indices[is_repeated]] = padding_value
        return padded

    def build_padding_mask(self) -> np.ndarray:
        """Return 1 at tokens and 0 at padding. An empty row is all 1, or its softmax is NaN."""
        lengths = np.full(self.shape[0], self.shape[1])
        lengths[: len(self._lengths)] = self._lengths
        return (np.arange(self.shape[1]) < lengths[:, None]).astype(np.int64)

    def to_padded_indices(self, view_indices: np.ndarray) -> np.ndarray:
        """Return the padded index of each token; for a shared prompt, that of its first copy."""
        all_padded_indices, all_view_indices, is_repeated = self._index_map
        lookup = np.zeros(self._view_size, np.int64)
        lookup[all_view_indices[~is_repeated]] = all_padded_indices[~is_repeated]
        return lookup[view_indices]
