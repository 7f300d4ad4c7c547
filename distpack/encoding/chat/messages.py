"""The typed `Message`, and its conversion from the message schemas of common trainers."""

import json
from typing import Any

from msgspec import Struct

from distpack.errors import InvalidRecordError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOOL_ROLES = ("tool", "ipython")
_PLAIN_ROLES = frozenset(("system", "user", "assistant"))
KNOWN_ROLES = _PLAIN_ROLES | {*TOOL_ROLES, "developer"}
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # their content is the JSON of the calls
_WEIGHT_KEYS = ("train", "training", "weight", "loss_weight", "loss", "loss_mask", "step_loss_mask")
# Exporters set the other keys on every message, and trainers read them on assistant messages only.
_ANY_ROLE_WEIGHT_KEYS = ("train", "training", "loss_weight")
_PARTIAL_MASK_KEYS = ("train_detail", "training_detail", "training_details")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_PART_TYPES = ("reasoning", "thinking")
_PART_VALUE_KEYS = ("text", "value", "content", "refusal", "thinking", "reasoning")


class ToolCall(Struct):
    name: str
    arguments: Any  # an object, or None if `arguments_text` is not a JSON object
    arguments_text: str | None  # if the record stores the arguments as text
    extra_fields: dict[str, Any]  # such as the id


class Message(Struct):
    """`is_trained` is None if the message has no flag. `parts` is set if `content` was a list."""

    role: str
    content: Any = None  # text, or any JSON value for a tool result
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    parts: tuple[str, ...] = ()
    is_trained: bool | None = None
    extra_fields: dict[str, Any] | None = None


def parse_json_field(name: str, value: Any, *expected_types: type) -> Any:
    """Return `value` as one of `expected_types`. Tables and exporters may store it as JSON text."""
    remedy = f"Make it a {expected_types[0].__name__}"
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError, RecursionError:
            raise InvalidRecordError(
                f"{name} is a string that is not valid JSON. {remedy}"
            ) from None
    if not isinstance(value, expected_types):
        raise InvalidRecordError(f"{name} has type {type(value).__name__}. {remedy}")
    return value


def parse_weight(name: str, value: Any, remedy: str = "") -> bool:
    """Return whether a flag or a weight of 0 or 1 selects its tokens for training."""
    if isinstance(value, str):  # CSV has only strings
        value = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}.get(
            value.lower(), value
        )
    if value not in (0, 1):
        raise InvalidRecordError(
            f"{name} is {value!r:.40}, but a token is either trained or not. Set it to 0 or 1"
            + remedy
        )
    return bool(value)


def _parse_training_flags(fields: dict[str, Any], role: str) -> bool | None:
    if key := next(filter(fields.get, _PARTIAL_MASK_KEYS), None):
        raise InvalidRecordError(
            f"{key} masks a part of a message, which is not supported. Remove it, or write the "
            "record as segments"
        )
    flags = {key: parse_weight(key, fields[key]) for key in _WEIGHT_KEYS if key in fields}
    if "masked" in fields:
        flags["masked"] = not parse_weight("masked", fields["masked"])
    if not all(flags.values()):
        return False
    if flags and (role == "assistant" or flags.keys() & _ANY_ROLE_WEIGHT_KEYS):
        return True
    return None


def _parse_arguments(arguments: Any) -> tuple[Any, str | None]:
    if arguments is None or arguments == "":
        return {}, None
    text = None
    while isinstance(arguments, str):  # some exporters encode the arguments twice
        text = arguments
        try:
            arguments = json.loads(text)
        except ValueError, RecursionError:
            return None, text
    return arguments, text


def _parse_tool_calls(name: str, value: Any) -> list[ToolCall]:
    raw_calls, calls = parse_json_field(name, value, list, dict), []
    for raw_call in raw_calls if isinstance(raw_calls, list) else [raw_calls]:
        call = parse_json_field("a tool call", raw_call, dict)
        function = parse_json_field("function", call.get("function") or call, dict)
        if not isinstance(function.get("name"), str):
            raise InvalidRecordError(
                'a tool call has no name. Write it as {"name": ..., "arguments": ...}'
            )
        arguments = function.get("arguments")
        arguments = function.get("parameters") if arguments is None else arguments
        extra_fields = {
            key: item
            for key, item in call.items()
            if item is not None and key not in ("function", "name", "arguments", "parameters")
        }
        calls.append(ToolCall(function["name"], *_parse_arguments(arguments), extra_fields))
    return calls


def _get_part_type(part: Any) -> Any:
    return part.get("type", "text") if isinstance(part, dict) else "text"


def _get_part_value(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return next((part[key] for key in _PART_VALUE_KEYS if part.get(key) is not None), None)


def _is_text_part(part: Any) -> bool:
    return _get_part_type(part) in _TEXT_PART_TYPES and isinstance(_get_part_value(part), str)


def _is_part_trained(part: Any, role: str) -> bool:
    fields = _drop_null_values(part) if isinstance(part, dict) else {}
    return _parse_training_flags(fields, role) is not False


def _merge_content_parts(message: Message, parts: list[Any], part_flags: set[bool]) -> None:
    texts = []
    for part in parts:
        part_type, value = _get_part_type(part), _get_part_value(part)
        if part_type in _REASONING_PART_TYPES:
            value = _join_text_parts(value, part_flags)
        if _is_text_part(part):
            texts.append(value)
        elif part_type in _REASONING_PART_TYPES and isinstance(value, str):
            message.reasoning = (message.reasoning or "") + value
        elif part_type in ("tool_call", "tool_calls"):
            message.tool_calls += tuple(_parse_tool_calls(part_type, value or part.get(part_type)))
        else:
            raise InvalidRecordError(
                f"a {message.role} message has non-text content of type {part_type!r:.40}. "
                "Convert it to text"
            )
        part_flags.add(_is_part_trained(part, message.role))
    message.content, message.parts = "".join(texts), tuple(texts)


def _drop_null_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _join_text_parts(value: Any, part_flags: set[bool]) -> Any:
    """Join a list of text parts, and add whether each is trained to `part_flags`."""
    if not isinstance(value, list) or not all(map(_is_text_part, value)):
        return value
    part_flags.update(_is_part_trained(part, "assistant") for part in value)
    return "".join(map(_get_part_value, value))


def _parse_reasoning(fields: dict[str, Any], part_flags: set[bool]) -> str | None:
    values = [
        _join_text_parts(fields.pop(key), part_flags) for key in REASONING_KEYS if key in fields
    ]
    if not all(isinstance(value, str) for value in values) or len(set(values) - {""}) > 1:
        raise InvalidRecordError(
            "reasoning_content, thinking and reasoning are aliases for one string. Provide one"
        )
    return max(values, default=None)


def parse_message(raw_message: Any) -> Message:
    if type(raw_message) is dict and len(raw_message) == 2:
        role, content = raw_message.get("role"), raw_message.get("content")
        if type(content) is type(role) is str and role in _PLAIN_ROLES:
            return Message(role, content)
    fields = _drop_null_values(raw_message) if isinstance(raw_message, dict) else {}
    role = fields.pop("role" if "role" in fields else "from", None)
    if not isinstance(role, str):
        raise InvalidRecordError(
            'a message has no role. Write it as {"role": ..., "content": ...}, or name its keys '
            "with --field-map role=KEY content=KEY"
        )
    role = _ROLE_ALIASES.get(role.lower(), role.lower())
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = []
    if role in _CALL_ROLES:
        role, content, calls = "assistant", "", _parse_tool_calls(role, content)
    for key in ("tool_calls", "function_call"):
        if raw_calls := fields.pop(key, None):
            calls += _parse_tool_calls(key, raw_calls)
    if content is None:
        content = fields.pop("refusal", None)
    part_flags: set[bool] = set()
    message = Message(role, content, _parse_reasoning(fields, part_flags), tuple(calls))
    if part_flags and (calls or (content and isinstance(content, str))):
        part_flags.add(_parse_training_flags(fields, role) is not False)
    message.is_trained = _parse_training_flags(fields, role)
    for key in (*_WEIGHT_KEYS, *_PARTIAL_MASK_KEYS, "masked"):
        fields.pop(key, None)
    message.extra_fields = fields or None
    if role in TOOL_ROLES:
        if isinstance(content, list) and all(
            isinstance(part, dict) and "type" in part and _is_text_part(part) for part in content
        ):
            message.content = "".join(map(_get_part_value, content)) if content else content
    elif isinstance(content, list):
        _merge_content_parts(message, content, part_flags)
    elif content is not None and not isinstance(content, str):
        raise InvalidRecordError(f"a {role} message has non-text content. Convert it to text")
    if False in part_flags:
        if True in part_flags and role == "assistant":
            raise InvalidRecordError(
                "only some content parts of a message are marked for training. Mark all or none, "
                "or write the record as segments"
            )
        message.is_trained = False
    if content is None and not calls and not message.reasoning:
        raise InvalidRecordError(
            f"a {role} message has no content. Add it, or name its key with --field-map content=KEY"
        )
    return message
