"""The batches of parsed records that the reader yields."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from distpack.kernels.text_array import TextArray

_RECORD_INDEX_BITS = 40


class RecordBatch(NamedTuple):
    """Parsed items, each with its file range's index in the input split and its index in that."""

    items: Any  # a list, or a `TextArray`
    file_range_indices: np.ndarray
    record_indices: np.ndarray


def build_record_keys(file_indices: np.ndarray | int, record_indices: np.ndarray) -> np.ndarray:
    """Return one integer for each record. Seeded samples and fingerprints depend on its value."""
    return file_indices << _RECORD_INDEX_BITS | record_indices


def find_non_empty_items(items: Sequence[Any]) -> np.ndarray:
    """Return the mask of the truthy `items`."""
    if isinstance(items, TextArray):
        return items.starts != items.ends
    return np.ones(len(items), bool) if all(items) else np.fromiter(map(bool, items), bool)


def select_items(items: Sequence[Any], is_selected: np.ndarray) -> Sequence[Any]:
    if is_selected.all():
        return items
    if isinstance(items, TextArray):
        return items.select_texts(is_selected)
    return list(compress(items, is_selected.tolist()))


def remove_empty_items(items: Sequence[Any], keys: np.ndarray) -> tuple[Sequence[Any], np.ndarray]:
    """Return the truthy `items`, and their `keys`."""
    is_kept = find_non_empty_items(items)
    return (items, keys) if is_kept.all() else (select_items(items, is_kept), keys[is_kept])


def build_record_batch(
    item_lists: list[Sequence[Any]], key_arrays: list[np.ndarray]
) -> RecordBatch:
    """Concatenate the items and the record keys of consecutive blocks."""
    if len(item_lists) == 1:
        items = item_lists[0]
    elif any(isinstance(items, TextArray) for items in item_lists):
        items = TextArray.concatenate(list(map(TextArray.from_texts, item_lists)))
    else:
        items = list(chain.from_iterable(item_lists))
    return RecordBatch(items, *np.divmod(np.concatenate(key_arrays), 1 << _RECORD_INDEX_BITS))
