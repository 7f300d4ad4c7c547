"""Parses the conditions of `--filter`, and evaluates them on columns of Python values.

As in SQL, no condition holds for a null or missing value, except a comparison with `null`.
"""

import json
import operator
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from distpack.corpus.blocks import MISSING
from distpack.errors import DistpackError, InvalidRecordError

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MEMBERSHIP_OPERATORS = {"==": "in", "=": "in", "!=": "not in"}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_CONDITION_PATTERN = re.compile(
    rf"\s*({_QUOTED}|[^\s=!<>]+)(\s*(?:[=!<>]=|[=<>])|\s+(?:not\s+)?in\b)\s*(.*?)\s*", re.S
)
_VALUE = rf"""{_QUOTED}|[^\s,\[\]"'=<>!&|][^\s,\[\]"'=<>&|]*"""
_LIST_PATTERN = re.compile(rf"\[\s*(?:{_VALUE})(?:\s*,\s*(?:{_VALUE}))*\s*,?\s*\]")
_NUMBER_PATTERN = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_KEYWORDS = {"true": True, "false": False, "null": None}
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean"}


class Condition(NamedTuple):
    """`operator` is `in`, `not in` or an ordering. The non-null `values` have one kind."""

    field: str
    operator: str
    values: tuple[Any, ...]
    text: str  # as it was written

    def get_key(self) -> tuple[Any, ...]:
        return self.field, self.operator, self.values


def _unquote(text: str) -> str:
    return json.loads(text) if text[0] == '"' else text[1:-1] if text[0] == "'" else text


def _parse_number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _parse_value(text: str) -> Any:
    if _NUMBER_PATTERN.fullmatch(text):
        return _parse_number(text)
    return _KEYWORDS.get(text.lower(), _unquote(text))


def parse_condition(text: str) -> Condition:
    def build_error(remedy: str) -> DistpackError:
        return DistpackError(f"Invalid --filter {text!r}. {remedy}")

    if not (match := _CONDITION_PATTERN.fullmatch(text)):
        raise build_error(
            "Write FIELD OP VALUE as one quoted argument, such as 'score >= 3', where OP is one "
            "of ==, !=, <, <=, >, >=, in and not in. Name the inputs before --filter."
        )
    field, name, operand = match[1], " ".join(match[2].split()), match[3]
    if name.endswith("in") and not _LIST_PATTERN.fullmatch(operand):
        raise build_error(f"After {name}, write a list of values, such as [en, de].")
    if not name.endswith("in") and not re.fullmatch(_VALUE, operand):
        raise build_error(
            "Write one value, in quotes if it has spaces or punctuation. Give each further "
            "condition as a separate argument."
        )
    try:
        field, values = _unquote(field), tuple(map(_parse_value, re.findall(_VALUE, operand)))
    except ValueError as error:
        raise build_error(f"Correct its value: {error}.") from None
    kinds = {_KINDS[type(value)] for value in values if value is not None}
    if len(kinds) > 1:
        raise build_error(f"It mixes {' and '.join(sorted(kinds))} values. Quote them all.")
    if name in _ORDERINGS and not kinds & {"number", "string"}:
        raise build_error(f"Compare {operand} with == or !=.")
    return Condition(field, _MEMBERSHIP_OPERATORS.get(name, name), values, text)


def _parse_time(text: str) -> datetime:
    return _assume_utc(datetime.fromisoformat(text))


def _assume_utc(value: date) -> datetime:
    if not isinstance(value, datetime):
        value = datetime(value.year, value.month, value.day)
    return value if value.tzinfo else value.replace(tzinfo=UTC)


def _parse_cell(cell: str, kind: str | None) -> Any:
    """Return a CSV cell as a value of `kind` if it spells one. An empty cell is null."""
    text = cell.strip()
    if kind == "number" and text:
        try:
            return _parse_number(text)
        except ValueError:
            return cell
    if kind == "boolean" and text:
        return _KEYWORDS.get(text.lower(), cell)
    return cell if text else None


def _build_predicate(operator_name: str, values: Sequence[Any]) -> Callable[[Any], bool]:
    if compare := _ORDERINGS.get(operator_name):
        return lambda value: compare(value, values[0])
    members = frozenset(values)
    return members.__contains__ if operator_name == "in" else lambda value: value not in members


def evaluate_condition(
    condition: Condition, column: Sequence[Any], has_cells: bool = False
) -> tuple[np.ndarray, dict[int, InvalidRecordError]]:
    """Return whether `condition` holds for each value, and the errors of invalid ones by index.

    With `has_cells`, the values are the untyped cells of a CSV file.
    """
    values = [value for value in condition.values if value is not None]
    kind = _KINDS[type(values[0])] if values else None
    holds_for_null = condition.operator == "in" and None in condition.values
    predicate, errors = _build_predicate(condition.operator, values), {}
    column_kinds = set(map(_KINDS.get, set(map(type, column))))
    may_keep_nan = kind == "number" and condition.operator == "not in"
    if kind and column_kinds == {kind} and not has_cells and not may_keep_nan:
        return np.fromiter(map(predicate, column), bool, len(column)), {}

    def evaluate_value(index: int, value: Any) -> bool:
        if has_cells and isinstance(value, str):
            value = _parse_cell(value, kind)
        if isinstance(value, InvalidRecordError):
            errors[index] = value
            return False
        if value is None or value is MISSING or value != value:  # pandas writes null as NaN
            return holds_for_null
        if kind is None:
            return condition.operator == "not in"
        if isinstance(value, Decimal):
            value = float(value)
        if _KINDS.get(type(value)) == kind:
            return predicate(value)
        try:
            if isinstance(value, date) and kind == "string":
                times = list(map(_parse_time, values))
                return _build_predicate(condition.operator, times)(_assume_utc(value))
        except ValueError:
            pass
        displayed_value = value.isoformat() if isinstance(value, date) else repr(value)
        errors[index] = InvalidRecordError(
            f"--filter {condition.text!r} compares with a {kind}, but the field is the "
            f"{_KINDS.get(type(value), type(value).__name__)} {displayed_value:.60}. Write a "
            "value of that type (a string in quotes, a time as YYYY-MM-DD)"
        )
        return False

    return np.fromiter(map(evaluate_value, range(len(column)), column), bool, len(column)), errors


def evaluate_conditions(
    conditions: Sequence[Condition], columns: Sequence[Sequence[Any]], has_cells: bool = False
) -> tuple[np.ndarray, dict[int, InvalidRecordError]]:
    """Like `evaluate_condition`, for the conjunction of conditions that each have a column."""
    results = [evaluate_condition(*pair, has_cells) for pair in zip(conditions, columns)]
    errors = {index: error for _, errors in reversed(results) for index, error in errors.items()}
    return np.logical_and.reduce([holds for holds, _ in results]), errors
