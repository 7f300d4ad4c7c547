"""The types of the fields that `--keep-fields` stores, and the names of their shard columns."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

FIELD_COLUMN_PREFIX = "seq_field_"

type ValueType = Literal["null", "bool", "int", "float", "string"]
type FieldTypes = Mapping[str, FieldType]

# Integers are the only values that convert to another type. No other pair has a common type, so
# the result of combining several types does not depend on their order.
_COMMON_TYPES: dict[frozenset[ValueType], ValueType] = {
    frozenset({"int", "float"}): "float",
    frozenset({"int", "string"}): "string",
}


class FieldType(Struct, frozen=True, omit_defaults=True):
    """`is_per_answer` marks a list with one value for each answer of a preference record."""

    value_type: ValueType
    is_per_answer: bool = False
    has_nulls: bool = False  # whether the field is null or missing in any record

    def __str__(self) -> str:
        return f"list of {self.value_type}" if self.is_per_answer else self.value_type


NULL_TYPE = FieldType("null", has_nulls=True)


class TypeConflictError(Exception):
    """Its two `FieldType` arguments have no common type."""

    def format_cause(self, field: str) -> str:
        return (
            f"the kept field {field!r} has the type {self.args[1]}, but an earlier value has the "
            f"type {self.args[0]}. Convert them to one type, or remove it from --keep-fields"
        )


def find_common_type(left: FieldType, right: FieldType) -> FieldType:
    """Return the type that holds the values of both types, or raise `TypeConflictError`."""
    is_per_answer = left.is_per_answer or right.is_per_answer
    value_types = frozenset({left.value_type, right.value_type}) - {"null"}
    value_type = _COMMON_TYPES.get(value_types)
    if len(value_types) < 2:
        value_type = right.value_type if left.value_type == "null" else left.value_type
    if not value_type or any(
        item != NULL_TYPE and item.is_per_answer != is_per_answer for item in (left, right)
    ):
        raise TypeConflictError(left, right)
    return FieldType(value_type, is_per_answer, left.has_nulls or right.has_nulls)


def merge_field_types(left: FieldTypes, right: FieldTypes) -> dict[str, FieldType]:
    """Return the common type of each field of `right`. `left` has the same fields, or none."""
    return {field: find_common_type(left.get(field, item), item) for field, item in right.items()}
