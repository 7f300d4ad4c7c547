"""Stores the records that are to be left out of an input split, each with its cause."""

import numpy as np

from distpack import storage
from distpack.corpus.input_splits import InputSplit, Removals
from distpack.corpus.record_batches import build_record_keys
from distpack.formats.intermediate_file import read_small_file, write_small_file

REMOVAL_CAUSES = ("duplicate_documents", "contaminated_documents")  # fields of `Ledger`
_REMOVAL_DTYPE = np.dtype([("key", "<i8"), ("cause_index", "u1")])


def write_removals(
    directory: str, range_indices: np.ndarray, record_indices: np.ndarray, cause_indices: np.ndarray
) -> Removals:
    """Write distinct records, each given by its file range and its index within that."""
    table = np.empty(len(record_indices), _REMOVAL_DTYPE)
    table["key"] = build_record_keys(range_indices.astype(np.int64), record_indices)
    table["cause_index"] = cause_indices
    data = table[np.argsort(table["key"])].tobytes()
    return Removals(directory, write_small_file(directory, ".removals", data))


def read_removals(removals: Removals) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted record keys, and the index of each one's cause."""
    table = np.frombuffer(read_small_file(*removals), _REMOVAL_DTYPE)
    return table["key"].copy(), table["cause_index"]


def with_removals(input_split: InputSplit, removals: Removals) -> InputSplit:
    key = storage.compute_fingerprint(input_split.key, removals.checksum)
    return input_split._replace(key=key, removals=removals)
