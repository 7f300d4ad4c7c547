"""Converts Arrow arrays to the Python values that the same records have in JSON Lines."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import types

from distpack.corpus.blocks import format_invalid_utf8_message
from distpack.errors import InvalidRecordError

type _Converter = Callable[[Any], Any]

# pyarrow's `take` and `binary_length` support these, but not the view types.
_OFFSET_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def iter_nested_types(data_type: pa.DataType) -> Iterator[pa.DataType]:
    """Yield `data_type` and every type inside it."""
    yield data_type
    if types.is_dictionary(data_type):
        yield from iter_nested_types(data_type.value_type)
    for index in range(data_type.num_fields):
        yield from iter_nested_types(data_type.field(index).type)


def is_binary_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_list_type(data_type: pa.DataType) -> bool:
    return data_type.num_fields == 1 and not types.is_struct(data_type)


def measure_decoded_bytes(array: pa.Array) -> int:
    """Return the size that `array` has once its dictionary indices are replaced by their values."""
    if not any(map(types.is_dictionary, iter_nested_types(array.type))):
        return array.nbytes
    if types.is_struct(array.type):
        return sum(map(measure_decoded_bytes, array.flatten()))
    if types.is_map(array.type):
        return array.nbytes
    if _is_list_type(array.type):
        return measure_decoded_bytes(array.flatten())
    value_bytes = measure_dictionary_values(array).take(array.indices.drop_null())
    return array.indices.nbytes + int(value_bytes.to_numpy().sum())


def measure_dictionary_values(array: pa.DictionaryArray) -> pa.Array:
    """Return the size in bytes of each value in the dictionary of `array`."""
    from pyarrow import compute

    values = array.dictionary
    if values.type in _OFFSET_TYPES:
        return compute.binary_length(values).fill_null(0)
    return pa.repeat(values.nbytes // max(len(values), 1), len(values))


def find_max_dictionary_value_bytes(array: pa.Array) -> int:
    if types.is_dictionary(array.type):
        return int(measure_dictionary_values(array).to_numpy().max(initial=0))
    if types.is_struct(array.type):
        return max(map(find_max_dictionary_value_bytes, array.flatten()), default=0)
    return find_max_dictionary_value_bytes(array.values) if _is_list_type(array.type) else 0


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text  # `datasets` validates only the first values that it casts to its JSON type


def _decode_binary(data: bytes) -> str:
    # An invalid byte is reported when the text is encoded, so unused binary fields are harmless.
    return data.decode(errors="surrogateescape")


def _apply_converter(convert: _Converter | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _build_converter(data_type: pa.DataType, omits_nulls: bool) -> _Converter | None:
    """Return the function that converts a non-null value, or None if it needs no conversion."""
    if isinstance(data_type, pa.JsonType):
        return _decode_json
    if is_binary_type(data_type):
        return _decode_binary
    if types.is_dictionary(data_type):
        return _build_converter(data_type.value_type, omits_nulls)
    if types.is_map(data_type):
        convert_item = _build_converter(data_type.item_type, omits_nulls)
        return lambda pairs: {str(key): _apply_converter(convert_item, item) for key, item in pairs}
    if types.is_struct(data_type):
        converters = {field.name: _build_converter(field.type, omits_nulls) for field in data_type}
        if omits_nulls or any(converters.values()):
            return lambda struct: {
                key: _apply_converter(converters[key], item)
                for key, item in struct.items()
                if item is not None or not omits_nulls
            }
    if _is_list_type(data_type) and (
        convert := _build_converter(data_type.value_type, omits_nulls)
    ):
        return lambda items: [_apply_converter(convert, item) for item in items]
    return None


def _build_column_converter(data_type: pa.DataType) -> _Converter | None:
    # All messages of a column have one struct type, so each has the keys of all the others, as
    # nulls that a chat template would render. A null inside a JSON value is data, and is kept.
    omits_nulls = any(map(_is_list_type, iter_nested_types(data_type)))
    return _build_converter(data_type, omits_nulls)


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Return `array` with its indices replaced by their values, if those are strings or bytes."""
    if types.is_dictionary(array.type) and array.type.value_type in _OFFSET_TYPES:
        return array.dictionary_decode()
    return array


def convert_to_list(array: pa.Array) -> list[Any]:
    """Return the values of `array`, with an `InvalidRecordError` for each that is not UTF-8."""
    array = decode_dictionary(array)  # much faster than converting each index to its value
    try:
        values = array.to_pylist()
    except UnicodeDecodeError as error:
        if len(array) == 1:
            return [InvalidRecordError(format_invalid_utf8_message(error))]
        middle = len(array) // 2
        return [*convert_to_list(array[:middle]), *convert_to_list(array[middle:])]
    if convert := _build_column_converter(array.type):
        return [_apply_converter(convert, value) for value in values]
    return values
