"""Divides documents at the boundaries of their fill-in-the-middle examples."""

import numpy as np

from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.kernels.spans import take_lists


def group_examples(example_lengths: np.ndarray, document_lengths: np.ndarray) -> Ragged:
    """Return the example lengths of each document. Both arrays divide the same tokens."""
    offsets = np.searchsorted(
        lengths_to_offsets(example_lengths), lengths_to_offsets(document_lengths)
    )
    return Ragged(example_lengths.astype(np.int64), offsets)


def list_examples(
    examples: Ragged, document_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the document index, the start in the document and the length of each example."""
    selected = take_lists(examples, document_indices)
    starts = lengths_to_offsets(selected.flat)
    starts = starts[:-1] - np.repeat(starts[selected.offsets[:-1]], selected.lengths)
    return np.repeat(document_indices, selected.lengths), starts, selected.flat
