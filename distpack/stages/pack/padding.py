"""Pads the sequences of rows to the lengths that the planner used, for `--sequence-multiple`."""

import numpy as np

from distpack.formats.chunks import IGNORE_INDEX
from distpack.formats.padding_mask import find_padding_indices
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.kernels.spans import copy_spans
from distpack.packing.segmentation import round_up
from distpack.stages.pack.shuffle import SequenceBatch


def pad_sequences(sequences: SequenceBatch, multiple: int, pad_id: int) -> SequenceBatch:
    """Return the sequences with their padding, and with its length in `seq_padding`."""
    input_ids = sequences.tokens["input_ids"]
    lengths = input_ids.lengths
    offsets = lengths_to_offsets(round_up(lengths, multiple))
    padding = np.diff(offsets) - lengths
    padding_indices = find_padding_indices(lengths + padding, padding)
    columns = {}
    for name, column in sequences.tokens.items():
        columns[name] = np.empty(offsets[-1], column.values.dtype)
        copy_spans(column.values, input_ids.offsets[:-1], lengths, columns[name], offsets[:-1])
        columns[name][padding_indices] = IGNORE_INDEX if name == "labels" else pad_id
    return sequences._replace(
        fields=sequences.fields | {"seq_padding": padding.astype(np.int32)},
        tokens={name: Ragged(values, offsets) for name, values in columns.items()},
    )
