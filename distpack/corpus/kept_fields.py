"""Collects the values of `--keep-fields` while an input split is read, until they are written."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import reduce
from itertools import repeat
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distpack.corpus.blocks import MISSING
from distpack.corpus.input_splits import InputFile
from distpack.corpus.record_batches import build_record_keys, find_non_empty_items, select_items
from distpack.errors import InvalidRecordError
from distpack.formats.field_arrays import (
    VALUE_TYPES,
    FieldTable,
    build_field_array,
    concatenate_fields,
    take_items,
)
from distpack.formats.field_types import (
    NULL_TYPE,
    FieldType,
    TypeConflictError,
    find_common_type,
    merge_field_types,
)

type Columns = Sequence[Sequence[Any]]
# For a parsed preference record, the index in the input of each answer, in the order of branches.
type AnswerOrderGetter = Callable[[Any], Sequence[int]]

_SCALAR_CLASSES = {NoneType, *VALUE_TYPES}


class _CollectedBlock(NamedTuple):
    keys: np.ndarray
    table: FieldTable


class MixedTypesError(Exception):
    """Record `index` of a block has a value of another type than earlier records.

    It cannot be skipped as invalid, because either of the two types may be the intended one.
    """

    def __init__(self, cause: str, index: int) -> None:
        self.cause, self.index = cause, index


def _convert_scalar(field: str, value: Any) -> Any:
    match value:
        case None | bool() | float():
            return value
        case int():  # such as an unsigned 64-bit hash
            return value if -(1 << 63) <= value < 1 << 63 else str(value)
        case str():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise InvalidRecordError(
                    f"the kept field {field!r} is not valid UTF-8. Save it as valid UTF-8"
                ) from None
            return value
        case InvalidRecordError():
            raise value
        case dict():
            raise InvalidRecordError(
                f"the kept field {field!r} is an object, not a scalar. Name one of its members in "
                f"--keep-fields, such as {field}.{next(iter(value), 'NAME'):.60}"
            )
        case list():
            raise InvalidRecordError(
                f"the kept field {field!r} has a list, where only a preference record can have one "
                f"scalar for each answer. Name one item in --keep-fields, such as {field}.0"
            )
        case date() | time():
            return value.isoformat()
        case Decimal():
            return float(value)
    return None if value is MISSING else str(value)


def _convert_value(field: str, value: Any, answer_order: Sequence[int]) -> Any:
    if type(value) is not list or not answer_order:
        return _convert_scalar(field, value)
    if len(value) != len(answer_order):
        raise InvalidRecordError(
            f"the kept field {field!r} has length {len(value):,}, but the record has "
            f"{len(answer_order):,} answers. Provide one value for each answer"
        )
    return [_convert_scalar(field, value[index]) for index in answer_order]


def _build_scalar_array(values: Sequence[Any]) -> tuple[pa.Array, FieldType]:
    """Convert typical values without a Python call for each, and raise for any others."""
    if type(MISSING) in (classes := set(map(type, values))):
        values = [None if value is MISSING else value for value in values]
        classes = classes - {type(MISSING)} | {NoneType}
    if not classes <= _SCALAR_CLASSES:
        raise TypeError(classes)
    return build_field_array(values, classes)


class FieldCollector:
    """The reader adds each block's records, and the chunk writer pops those of its documents."""

    def __init__(
        self, fields: tuple[str, ...], get_answer_order: AnswerOrderGetter | None = None
    ) -> None:
        self.fields, self._get_answer_order = fields, get_answer_order
        self._blocks: deque[_CollectedBlock] = deque()
        self._types = dict.fromkeys(fields, NULL_TYPE)  # of all records so far

    def _convert_columns(
        self, items: Sequence[Any], columns: Columns, indices: np.ndarray
    ) -> tuple[list[list[Any]], dict[int, InvalidRecordError]]:
        """Return the values of the valid records among `indices`, and the errors of the others."""
        rows, errors = [], {}
        for index in indices.tolist():
            order = self._get_answer_order(items[index]) if self._get_answer_order else ()
            values = (column[index] for column in columns)
            try:
                rows.append(list(map(_convert_value, self.fields, values, repeat(order))))
            except InvalidRecordError as error:
                errors[index] = error
        return list(map(list, zip(*rows))), errors

    def _add_block(self, keys: np.ndarray, results: list[tuple[pa.Array, FieldType]]) -> None:
        arrays, types = zip(*results)
        field_types = dict(zip(self.fields, types))
        self._types = merge_field_types(self._types, field_types)
        values = pa.StructArray.from_arrays(arrays, self.fields)
        self._blocks.append(_CollectedBlock(keys, FieldTable(values, field_types)))

    def _raise_first_conflict(self, columns: Columns, indices: np.ndarray) -> None:
        field_types = dict(self._types)
        for index, *values in zip(indices.tolist(), *columns):
            for field, value in zip(self.fields, values):
                try:
                    _, field_type = build_field_array([value], {type(value)})
                    field_types[field] = find_common_type(field_types[field], field_type)
                except TypeConflictError as error:
                    raise MixedTypesError(error.format_cause(field), index) from None

    def add_records(
        self, keys: np.ndarray, items: Sequence[Any], columns: Columns, file: InputFile
    ) -> dict[int, InvalidRecordError]:
        """Store the values of the valid records with a truthy item. Return the errors by index."""
        if file.format == "text":  # its reader returns the text for any field
            columns = [[None] * len(keys)] * len(columns)
        is_selected = find_non_empty_items(items)
        if not is_selected.any():
            return {}
        with suppress(UnicodeEncodeError, OverflowError, TypeError, TypeConflictError):
            results = [_build_scalar_array(select_items(values, is_selected)) for values in columns]
            self._add_block(keys[is_selected], results)
            return {}
        columns, errors = self._convert_columns(items, columns, np.flatnonzero(is_selected))
        is_selected[list(errors)] = False
        try:
            if results := [build_field_array(values, set(map(type, values))) for values in columns]:
                self._add_block(keys[is_selected], results)
        except TypeConflictError:
            self._raise_first_conflict(columns, np.flatnonzero(is_selected))
            raise
        return errors

    def pop_fields(self, document_table: np.ndarray) -> FieldTable:
        """Return the values of each document. Calls must follow the order of the input."""
        keys = build_record_keys(
            document_table["file_range_index"].astype(np.int64), document_table["record_index"]
        )
        blocks = []
        while self._blocks and self._blocks[0].keys[0] <= keys[-1]:
            blocks.append(self._blocks.popleft())
        if blocks[-1].keys[-1] > keys[-1]:
            self._blocks.appendleft(blocks[-1])
        field_types = reduce(merge_field_types, (block.table.types for block in blocks))
        values = concatenate_fields([block.table.values for block in blocks], field_types)
        all_keys = np.concatenate([block.keys for block in blocks])
        if not np.array_equal(keys, all_keys):  # a record can have no document, or several
            values = take_items(values, np.searchsorted(all_keys, keys))
        return FieldTable(values, field_types)
