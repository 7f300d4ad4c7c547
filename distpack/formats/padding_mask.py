"""The column that tells other libraries where `--sequence-multiple` padded rows without labels.

A `labels` column would triple the size of text rows, whereas this one takes a bit for each token.
It follows from `seq_lengths` and `seq_padding`, so distpack derives it instead of reading it.
"""

import numpy as np
import pyarrow as pa

from distpack.kernels.ragged import Ragged, get_indices_within_lists

# TRL removes `seq_padding`, but always excludes from its loss the tokens that this column marks.
MASK_COLUMN = "assistant_masks"


def find_padding_indices(padded_lengths: np.ndarray, padding: np.ndarray) -> np.ndarray:
    """Return the index of each padding token in the concatenated sequences."""
    return np.repeat(padded_lengths.cumsum() - padding, padding) + get_indices_within_lists(padding)


def build_token_mask(padded_lengths: np.ndarray, padding: np.ndarray) -> np.ndarray:
    """Return a boolean for each token of the concatenated sequences: false for padding."""
    mask = np.ones(padded_lengths.sum(), bool)
    mask[find_padding_indices(padded_lengths, padding)] = False
    return mask


def build_mask_column(batch: pa.RecordBatch) -> pa.Array:
    lengths, padding = (Ragged.from_arrow(batch[name]) for name in ("seq_lengths", "seq_padding"))
    mask = build_token_mask(lengths.values, padding.values)
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    values = pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])
    return pa.ListArray.from_arrays(batch["input_ids"].offsets, values)
