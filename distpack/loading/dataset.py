"""Random access to the rows of a finished output."""

import operator
import os
from bisect import bisect_right
from collections import UserDict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from distpack import storage
from distpack.errors import DistpackError
from distpack.formats.field_types import FieldTypes
from distpack.formats.manifest import compute_shard_fingerprint
from distpack.formats.padding_mask import MASK_COLUMN, build_token_mask
from distpack.formats.row_index import RowCounts, RowIndex
from distpack.formats.shard_reader import (
    build_corrupt_shard_error,
    iter_shard_batches,
    read_verified_manifest,
)
from distpack.kernels.ragged import lengths_to_offsets
from distpack.loading.arguments import check_type
from distpack.loading.fields import Column, convert_column
from distpack.tokenizer.files import TokenizerFiles, load_tokenizer

Row = dict[str, np.ndarray]

# A memory-mapped shard costs only address space; any other open shard is a copy in memory.
_MAX_MAPPED_SHARDS = 4096
_MAX_COPIED_SHARDS = 3
_MAX_INDEXED_ROWS = 1 << 22  # in the open row indexes, at about 80 bytes each


class _OpenShard(NamedTuple):
    batch_offsets: list[int]  # the first row of each record batch, then the row count
    batches: list[dict[str, Column]]


def _convert_batch(batch: pa.RecordBatch, field_types: FieldTypes) -> dict[str, Column]:
    names = (name for name in batch.schema.names if name != MASK_COLUMN)
    return {name: convert_column(name, batch[name], field_types) for name in names}


def _select_row(columns: dict[str, Column], index: int) -> Row:
    row = {name: column.get_list(index) for name, column in columns.items()}
    if "seq_padding" in row and "labels" not in row:
        row[MASK_COLUMN] = build_token_mask(row["seq_lengths"], row["seq_padding"])
    return row


class IndexedRow(UserDict[str, np.ndarray]):
    """A row as torch's `DataLoader` receives it, with the dataset and index that it came from.

    It is deliberately not a `dict`: `transformers.Trainer` removes from a `dict` every column that
    the model's `forward` does not name, including `seq_lengths`.
    """

    dataset: PackedDataset | None = None
    row_index: int = 0


class PackedDataset:
    """The rows of one split. `dataset[i]` is a dict of read-only NumPy arrays, without padding.

    Local Arrow shards are memory-mapped. A Parquet or remote shard is read whole on first access,
    except by `read_rows`.

    Args:
        output: The directory or URI of a finished output.
        split: `"train"` or `"validation"`.

    Raises:
        DistpackError: If the output is unfinished or has no rows in `split`.
    """

    def __init__(self, output: str | os.PathLike[str], split: str = "train") -> None:
        check_type("output", output, str | os.PathLike, "the directory or URI of a packed output")
        self.location, self.split = storage.normalize_location(output), split
        self.manifest = read_verified_manifest(self.location)
        if split not in self.manifest.splits:
            remedy = "Pack with --validation" if split == "validation" else "Pass one as split="
            if not self.manifest.splits:
                remedy = "A .bin file holds whole documents. Pack with --format arrow or parquet"
            raise DistpackError(
                f"{storage.redact_uri(self.location)} has no {split!r} rows (its splits: "
                f"{', '.join(self.manifest.splits) or 'none'}). {remedy}."
            )
        settings = self.manifest.settings
        self.task: str = settings["task"]
        self.seq_len = self.manifest.packing_stats.seq_len
        self.has_shared_prompts = self.task == "preference" and settings["layout"] == "shared"
        self.is_replay_source = np.array([source.replay for source in self.manifest.sources])
        self.field_types: FieldTypes = self.manifest.kept_fields or {}
        self.shards = [shard for shard in self.manifest.shards if shard.split == split]
        self.shard_row_counts = np.array([shard.rows for shard in self.shards])
        self.fingerprint = compute_shard_fingerprint(self.shards)
        self._shard_offsets = lengths_to_offsets(self.shard_row_counts).tolist()
        is_mapped = storage.is_local(self.location) and settings["format"] == "arrow"
        self._open_shards: LRUCache[int, _OpenShard] = LRUCache(
            _MAX_MAPPED_SHARDS if is_mapped else _MAX_COPIED_SHARDS
        )
        self.has_row_indexes = all(shard.row_index for shard in self.shards)
        max_row_count = int(self.shard_row_counts.max(initial=1))
        self._row_indexes: LRUCache[int, RowIndex] = LRUCache(
            max(_MAX_INDEXED_ROWS // max_row_count, 2)
        )

    def __getstate__(self) -> dict[str, Any]:
        names = "_open_shards", "_row_indexes"
        return self.__dict__ | {name: LRUCache(getattr(self, name).maxsize) for name in names}

    def __len__(self) -> int:
        return self._shard_offsets[-1]

    @cached_property
    def tokenizer(self) -> TokenizerFiles:
        return load_tokenizer(self.location)

    @cached_property
    def pad_id(self) -> int:
        pad_id = self.manifest.pad_id
        return pad_id if isinstance(pad_id, int) else self.tokenizer.pad_id

    @cached_property
    def non_special_token_mask(self) -> np.ndarray:
        """A boolean for each token id: true if it is in the vocabulary and is not special."""
        backend_tokenizer = self.tokenizer.backend_tokenizer
        token_ids = list(backend_tokenizer.get_vocab().values())
        added_tokens = backend_tokenizer.get_added_tokens_decoder()
        mask = np.zeros(max(token_ids) + 1, bool)
        mask[token_ids] = True
        mask[[token_id for token_id, token in added_tokens.items() if token.special]] = False
        return mask

    @cached_property
    def validation_dataset(self) -> PackedDataset | None:
        """The validation split of the same output, or `None` if it has none."""
        if "validation" not in self.manifest.splits:
            return None
        return PackedDataset(self.location, "validation")

    def _read_shard(self, shard_index: int) -> _OpenShard:
        shard = self.shards[shard_index]
        batches = list(iter_shard_batches(self.location, shard))
        offsets = lengths_to_offsets(np.array(list(map(len, batches)), np.int64)).tolist()
        if offsets[-1] != shard.rows:
            raise build_corrupt_shard_error(
                self.location, shard, f"{offsets[-1]:,} of {shard.rows:,} rows"
            )
        return _OpenShard(offsets, [_convert_batch(batch, self.field_types) for batch in batches])

    def __getitem__(self, row_index: int) -> Row:
        row_index = range(len(self))[operator.index(row_index)]
        shard_index = bisect_right(self._shard_offsets, row_index) - 1
        try:
            shard = self._open_shards[shard_index]
        except KeyError:
            shard = self._open_shards[shard_index] = self._read_shard(shard_index)
        index_in_shard = row_index - self._shard_offsets[shard_index]
        batch_index = bisect_right(shard.batch_offsets, index_in_shard) - 1
        index_in_batch = index_in_shard - shard.batch_offsets[batch_index]
        return _select_row(shard.batches[batch_index], index_in_batch)

    def _group_by_shard(
        self, row_indices: np.ndarray
    ) -> Iterator[tuple[RowIndex, np.ndarray, np.ndarray]]:
        """Yield each shard's row index, which of `row_indices` it has, and their indices in it."""
        shard_indices = np.searchsorted(self._shard_offsets, row_indices, "right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            if (index := self._row_indexes.get(shard_index)) is None:
                index = RowIndex(self.location, self.shards[shard_index])
                self._row_indexes[shard_index] = index
            is_selected = shard_indices == shard_index
            yield index, is_selected, row_indices[is_selected] - self._shard_offsets[shard_index]

    def read_row_counts(self, row_indices: np.ndarray) -> RowCounts:
        """Return the counts of rows without reading them. This requires `has_row_indexes`."""
        counts = np.empty((len(RowCounts._fields), len(row_indices)), np.int64)
        for index, is_selected, indices in self._group_by_shard(row_indices):
            counts[:, is_selected] = [values[indices] for values in index.counts]
        return RowCounts(*counts)

    def count_sequences(self, row_indices: np.ndarray) -> int:
        """Return the number of sequences in the rows, from the row indexes if there are any."""
        if not self.has_row_indexes:
            return sum(len(self[row_index]["seq_lengths"]) for row_index in row_indices)
        groups = self._group_by_shard(row_indices)
        return sum(int(index.sequence_counts[indices].sum()) for index, _, indices in groups)

    def read_rows(self, row_indices: np.ndarray) -> dict[int, Row]:
        """Read and verify only these rows of their shards. This requires `has_row_indexes`."""
        rows = {}
        for index, is_selected, indices in self._group_by_shard(row_indices):
            columns = _convert_batch(index.read_rows(indices), self.field_types)
            for index_in_batch, row_index in enumerate(row_indices[is_selected].tolist()):
                rows[row_index] = _select_row(columns, index_in_batch)
        return rows

    def __getitems__(self, row_indices: Sequence[int]) -> list[IndexedRow]:
        """Fetch a batch for torch's `DataLoader`, which prefers this method to `__getitem__`."""
        row_indices = [range(len(self))[row_index] for row_index in row_indices]
        source: PackedDataset | dict[int, Row] = self
        if self.has_row_indexes and not storage.is_local(self.location):
            # A sampler shuffles over all shards, so each row would download another one.
            source = self.read_rows(np.array(row_indices, np.int64))
        rows = [IndexedRow(source[row_index]) for row_index in row_indices]
        for row, row_index in zip(rows, row_indices):
            row.dataset, row.row_index = self, row_index
        return rows


class InMemoryRows:
    """Rows without a manifest, with the attributes of `PackedDataset` that a view reads."""

    pad_id = 0
    validation_dataset = None

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self.field_types: FieldTypes = {}
        self.seq_len = max(len(row["input_ids"]) for row in rows)
        self.task = "preference" if "branch_ids" in rows[0] else "text"
        self.has_shared_prompts = self.task == "preference" and any(
            (row["branch_ids"] < 0).any() for row in rows
        )
        self.is_replay_source = np.zeros(max(row["seq_source"].max() for row in rows) + 1, bool)

    def __getitem__(self, row_index: int) -> Row:
        return self._rows[row_index]
