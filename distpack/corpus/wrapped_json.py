"""Finds the records in a file that is one JSON object, as APIs and pandas write them."""

from collections.abc import Iterable
from typing import Any

from distpack.corpus.blocks import MISSING, get_field


def _is_record_list(value: Any, fields: Iterable[str]) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and get_field(item, field, maps_lists=False) is not MISSING
        for item in value
        for field in fields
    )


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _unwrap_path(value: dict[str, Any], field: str) -> list[Any] | None:
    """Return the items of the list that the dotted path `field` passes through, if there is one."""
    keys = field.split(".")
    for key_count in range(1, len(keys)):
        items = get_field(value, ".".join(keys[:key_count]), maps_lists=False)
        if isinstance(items, list) and not keys[key_count].isdecimal():
            for key in reversed(keys[:key_count]):
                items = [{key: item} for item in items]
            return items
    return None


def unwrap_records(value: Any, fields: tuple[str, ...]) -> list[Any] | None:
    """Return the records that `value` wraps, or None if it is itself the record."""
    if not isinstance(value, dict):
        return None
    if any(field in value for field in fields):
        if not all(map(_is_column, value.values())):
            return None
        row_keys = dict.fromkeys(key for column in value.values() for key in column)
        # pandas' default, orient="columns"
        return [{name: column.get(key) for name, column in value.items()} for key in row_keys]
    if any(get_field(value, field, maps_lists=False) is not MISSING for field in fields):
        return None
    for field in fields:
        if (records := _unwrap_path(value, field)) is not None:
            return records
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list):  # orient="split"
        return [dict(zip(map(str, names), row)) if isinstance(row, list) else row for row in rows]
    if _is_column(value):  # orient="index"
        return list(value.values())
    # Several lists may be several splits, which only the path in `--text-field` can choose from.
    lists = [item for item in value.values() if _is_record_list(item, fields)]
    return lists[0] if len(lists) == 1 else None
