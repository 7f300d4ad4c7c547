"""Arrow arrays of kept fields. They are built from buffers, because `pa.array` imports pandas."""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, repeat
from operator import is_not
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distpack.formats.field_types import (
    NULL_TYPE,
    FieldType,
    FieldTypes,
    TypeConflictError,
    ValueType,
    find_common_type,
)
from distpack.kernels.ragged import lengths_to_offsets, numpy_to_arrow

# The entry of a shuffle block that has the kept fields of its sequences, as a struct array.
KEPT_FIELDS_COLUMN = "kept_fields"

_ARROW_TYPES: dict[ValueType, pa.DataType] = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "string": pa.large_string(),
}
VALUE_TYPES: dict[type, ValueType] = {bool: "bool", int: "int", float: "float", str: "string"}
_ZERO_VALUES = {"bool": False, "int": 0, "float": 0.0, "string": ""}


class FieldTable(NamedTuple):
    """`values` has one item for each record or document, and one member for each field."""

    values: pa.StructArray
    types: dict[str, FieldType]


def _pack_bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _split_nulls(values: Sequence[Any], replacement: Any) -> tuple[pa.Buffer, list[Any]]:
    """Return the validity bitmap of `values`, and a copy with `replacement` for each None."""
    is_valid = np.fromiter(map(is_not, values, repeat(None)), bool, len(values))
    return _pack_bits(is_valid), [replacement if value is None else value for value in values]


def _build_string_buffers(texts: Sequence[str]) -> list[pa.Buffer]:
    joined_text = "".join(texts)
    sizes = map(len, texts if joined_text.isascii() else map(str.encode, texts))
    offsets = lengths_to_offsets(np.fromiter(sizes, np.int64, len(texts)))
    return [pa.py_buffer(offsets), pa.py_buffer(joined_text.encode())]


def _build_scalar_array(values: Sequence[Any], classes: set[type]) -> tuple[pa.Array, FieldType]:
    if classes <= {NoneType}:
        return pa.nulls(len(values)), NULL_TYPE
    value_types = sorted(VALUE_TYPES[item] for item in classes - {NoneType})
    value_type, validity = reduce(find_common_type, map(FieldType, value_types)).value_type, None
    if NoneType in classes:
        validity, values = _split_nulls(values, _ZERO_VALUES[value_type])
    if value_type == "string":
        buffers = _build_string_buffers(list(map(str, values)) if int in classes else values)
    elif value_type == "bool":
        buffers = [_pack_bits(np.frombuffer(bytes(values), bool))]
    else:
        dtype = np.int64 if value_type == "int" else np.float64
        buffers = [pa.py_buffer(np.fromiter(values, dtype, len(values)))]
    array = pa.Array.from_buffers(_ARROW_TYPES[value_type], len(values), [validity, *buffers])
    return array, FieldType(value_type, has_nulls=NoneType in classes)


def build_field_array(values: Sequence[Any], classes: set[type]) -> tuple[pa.Array, FieldType]:
    """Convert `values`, whose classes are `classes`: None, `list` or keys of `VALUE_TYPES`."""
    if list not in classes:
        return _build_scalar_array(values, classes)
    validity, lists = _split_nulls(values, [])
    items = list(chain.from_iterable(value for value in lists if type(value) is list))
    item_array, item_type = _build_scalar_array(items, set(map(type, items)))
    field_type = FieldType(item_type.value_type, True, NoneType in classes or item_type.has_nulls)
    if scalar_types := sorted(VALUE_TYPES[item] for item in classes - {NoneType, list}):
        raise TypeConflictError(FieldType(scalar_types[0]), field_type)
    offsets = lengths_to_offsets(np.fromiter(map(len, lists), np.int64)).astype(np.int32)
    buffers = [validity, pa.py_buffer(offsets)]
    array = pa.Array.from_buffers(
        pa.list_(item_array.type), len(lists), buffers, children=[item_array]
    )
    return array, field_type


def _cast_array(array: pa.Array, field_type: FieldType) -> pa.Array:
    arrow_type = _ARROW_TYPES[field_type.value_type]
    arrow_type = pa.list_(arrow_type) if field_type.is_per_answer else arrow_type
    return array if array.type == arrow_type else array.cast(arrow_type, safe=False)


def concatenate_fields(parts: Sequence[pa.StructArray], field_types: FieldTypes) -> pa.StructArray:
    """Concatenate struct arrays that have one member for each field, converted to `field_types`."""
    arrays = [
        pa.concat_arrays([_cast_array(part.field(name), field_type) for part in parts])
        for name, field_type in field_types.items()
    ]
    return pa.StructArray.from_arrays(arrays, list(field_types))


def take_items[Array: (np.ndarray, pa.Array)](array: Array, indices: np.ndarray) -> Array:
    return array[indices] if isinstance(array, np.ndarray) else array.take(numpy_to_arrow(indices))


def concatenate_arrays[Array: (np.ndarray, pa.Array)](arrays: list[Array]) -> Array:
    return np.concatenate(arrays) if isinstance(arrays[0], np.ndarray) else pa.concat_arrays(arrays)
