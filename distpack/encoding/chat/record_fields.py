"""Reads the fields of a chat or preference record by name, and its template variables."""

from collections.abc import Sequence
from typing import Any

from distpack.encoding.chat.messages import parse_json_field


class RecordFields:
    """The values of one record by name, which tracks the fields that have been read."""

    def __init__(self, values: dict[str, Any], aliases: dict[str, tuple[str, ...]]) -> None:
        self.values, self._aliases = values, aliases
        self.read_fields: set[str] = set()
        self.answer_order: Sequence[int] = ()  # the index in the record of each branch's answer
        self.is_undesirable = False  # whether its label is false, as in KTO data

    def has_field(self, name: str) -> bool:
        return any(field in self.values for field in self._aliases[name])

    def find_missing_field(self, names: list[str]) -> str | None:
        fields = (field for name in names for field in self._aliases[name])
        return next((field for field in fields if field not in self.values), None)

    def find_read_field(self, name: str) -> str:
        return next(field for field in self._aliases[name] if field in self.read_fields)

    def read_value(self, name: str) -> Any:
        """Return the first value of `name` that is neither null nor "", or else None."""
        for field in self._aliases[name]:
            if (value := self.values.get(field)) is not None and value != "":
                self.read_fields.add(field)
                return value
        return None

    def read_answer(self, name: str) -> Any:
        """Like `read_value`, but an empty string is a value."""
        value = self.read_value(name)
        is_empty = value is None and "" in map(self.values.get, self._aliases[name])
        return "" if is_empty else value


def _parse_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return `tool` with the objects that a table stores as JSON text parsed."""
    if tool.get("function"):
        return {
            **tool,
            "function": _parse_tool(parse_json_field("function", tool["function"], dict)),
        }
    if isinstance(parameters := tool.get("parameters"), str) and parameters:
        parameters = parse_json_field("parameters of a tool", parameters, dict, list)
        return {**tool, "parameters": parameters}
    return tool


def read_variables(record: RecordFields) -> dict[str, Any]:
    variables = {}
    if template_kwargs := record.read_value("chat_template_kwargs"):
        variables = dict(parse_json_field("chat_template_kwargs", template_kwargs, dict))
    for name in ("tools", "functions", "documents"):
        if not (value := record.read_value(name)):
            continue
        items = parse_json_field(name, value, list)
        if name == "documents":
            items = [{"text": item} if isinstance(item, str) else item for item in items]
        items = [parse_json_field(f"an item of {name}", item, dict) for item in items]
        if name == "functions":
            tools = [{"type": "function", "function": item} for item in items]
            name, items = "tools", [*(variables.get("tools") or ()), *tools]
        if items:
            variables[name] = list(map(_parse_tool, items)) if name == "tools" else items
    return variables
