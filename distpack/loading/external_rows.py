"""Builds a training view from rows that another library's data loader has fetched."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distpack.errors import DistpackError
from distpack.formats.field_types import FIELD_COLUMN_PREFIX
from distpack.loading.dataset import IndexedRow, InMemoryRows, PackedDataset, Row
from distpack.loading.objectives import Masking, Objective, resolve_objective
from distpack.loading.view import GlobalBatch, TrainingView

# A list of rows (torch, `datasets`), or a batch of columns (Ray Data, a slice of a `Dataset`).
type ExternalRows = Sequence[Mapping[str, Any]] | Mapping[str, Any] | pa.Table

_ORIGIN_COLUMNS = "seq_source", "seq_file", "seq_record", "seq_offset"


def to_row_list(rows: ExternalRows) -> Sequence[Mapping[str, Any]]:
    if isinstance(rows, pa.Table):
        rows = rows.to_pylist()
    elif isinstance(rows, Mapping):
        # A row's values of a kept field can be lists of different lengths, which have no `ndim`.
        columns = (rows[name] for name in rows if not name.startswith(FIELD_COLUMN_PREFIX))
        if not all(np.ndim(column[0]) for column in columns if len(column)):
            rows = [rows]  # one row rather than a batch of columns
        else:
            rows = [dict(zip(rows, values)) for values in zip(*rows.values())]
    if not (isinstance(rows, Sequence) and rows and all(isinstance(r, Mapping) for r in rows)):
        raise DistpackError(
            f"Expected a TrainingView or a non-empty list of rows, got {rows!r:.80}."
        )
    return rows


def is_preference_row(row: Mapping[str, Any]) -> bool:
    """Also true after a trainer has removed `branch_ids`.

    The dataset card of a preference output declares `labels` as floating-point, so that no
    cross-entropy accepts them as class indices.
    """
    return "branch_ids" in row or np.asarray(row.get("labels", 0)).dtype.kind == "f"


def _convert_row(row: Mapping[str, Any]) -> Row:
    required = ["input_ids", "seq_lengths", *["branch_ids"] * is_preference_row(row)]
    if missing := [name for name in required if name not in row]:
        raise DistpackError(
            f"The rows have no {' or '.join(missing)} column (their columns: {', '.join(row)}), so "
            "their sequences cannot be separated. Trainer removes columns by default: set "
            "remove_unused_columns=False in its arguments, or use distpack.PackedDataset."
        )
    names = [name for name in (*required, "labels", "seq_padding", *_ORIGIN_COLUMNS) if name in row]
    arrays = {name: np.asarray(row[name]).astype(np.int64, copy=False) for name in names}
    lengths = arrays["seq_lengths"]
    if not len(lengths) or lengths.min() < 1:
        raise DistpackError(f"seq_lengths must be positive, got {lengths.tolist()}.")
    for name in ("input_ids", "labels", "branch_ids"):
        if name in arrays and len(arrays[name]) != lengths.sum():
            raise DistpackError(
                f"A row has {len(arrays[name]):,} {name}, but its seq_lengths add up to "
                f"{lengths.sum():,}. Do not truncate or pad packed rows; in TRL, set "
                "max_length=None."
            )
    return dict.fromkeys(_ORIGIN_COLUMNS, np.zeros_like(lengths)) | arrays


def _find_dataset(rows: Sequence[Mapping[str, Any]]) -> PackedDataset | None:
    """Return the dataset that every row was fetched from, if there is one."""
    datasets = {row.dataset if isinstance(row, IndexedRow) else None for row in rows}
    return datasets.pop() if len(datasets) == 1 else None


def build_view(
    rows: Sequence[Mapping[str, Any]],
    objective: Objective | None = None,
    masking: Masking | None = None,
    seed: int = 0,
) -> TrainingView:
    """Return a view whose global batch is exactly `rows`.

    Only `objective` and `masking` need the manifest. Without them the view holds the values of
    `rows`, so that a transform applied after fetching is respected.
    """
    dataset: PackedDataset | InMemoryRows | None = _find_dataset(rows)
    if dataset is not None and (objective or masking):
        row_indices = np.array([row.row_index for row in rows if isinstance(row, IndexedRow)])
    elif masking or (objective and objective.retention is not None):
        raise DistpackError(
            "masking and Objective(retention=...) need the output's tokenizer and manifest. Pass "
            "the rows as distpack.PackedDataset(OUT)."
        )
    else:
        dataset, row_indices = InMemoryRows(list(map(_convert_row, rows))), np.arange(len(rows))
    objective = resolve_objective(objective, dataset.task, masking)
    batch = GlobalBatch(dataset, row_indices, objective, masking, seed=seed)
    return TrainingView(batch, row_indices)
