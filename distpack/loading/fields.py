"""Converts the columns of `--keep-fields` to NumPy, with dtypes that are fixed for an output."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distpack.formats.field_types import FIELD_COLUMN_PREFIX, FieldType, FieldTypes
from distpack.kernels.ragged import Ragged

_DTYPES: dict[str, type] = {"bool": np.bool_, "int": np.int64, "float": np.float64}


def _get_dtype(field_type: FieldType) -> type:
    """Return a dtype that can hold every value, including a null or an absent answer."""
    dtype = _DTYPES.get(field_type.value_type, np.object_)
    if field_type.is_per_answer:
        return np.object_ if dtype is np.object_ else np.float64
    return np.object_ if field_type.has_nulls and dtype is not np.float64 else dtype


def _convert_values(values: list[Any], field_type: FieldType, answer_count: int = 0) -> np.ndarray:
    """Return one item for each sequence, or for a per-answer field one row of values."""
    if not field_type.is_per_answer:
        return np.array(values, _get_dtype(field_type))
    lists = [items or [] for items in values]
    width = max([answer_count, *map(len, lists)])
    rows = [items + [None] * (width - len(items)) for items in lists]
    return np.array(rows, _get_dtype(field_type)).reshape(len(rows), width)


class _FieldColumn(NamedTuple):
    """A column of a record batch, whose rows are converted on access."""

    array: pa.ListArray
    field_type: FieldType

    def get_list(self, index: int) -> np.ndarray:
        values = _convert_values(self.array[index].values.to_pylist(), self.field_type)
        values.flags.writeable = False
        return values


type Column = Ragged | _FieldColumn


def convert_column(name: str, array: pa.ListArray, field_types: FieldTypes) -> Column:
    if name.startswith(FIELD_COLUMN_PREFIX):
        return _FieldColumn(array, field_types[name.removeprefix(FIELD_COLUMN_PREFIX)])
    return Ragged.from_arrow(array)


class _FieldArrays(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        raise KeyError(
            f"The output has no kept field {name!r} (its fields: {', '.join(self) or 'none'}). "
            f"Pack with --keep-fields {name}."
        )


def concatenate_row_fields(
    rows: Collection[Mapping[str, np.ndarray]], field_types: FieldTypes, answer_count: int
) -> dict[str, np.ndarray]:
    """Return each field's values for all sequences of `rows`."""
    arrays = _FieldArrays()
    for name, field_type in field_types.items():
        values = [value for row in rows for value in row[FIELD_COLUMN_PREFIX + name].tolist()]
        arrays[name] = _convert_values(values, field_type, answer_count)
    return arrays
