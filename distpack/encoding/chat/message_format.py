"""Converts typed messages to the dicts that one template expects, which probes determine."""

import json
import re
from functools import cached_property
from itertools import product
from typing import Any

from distpack.encoding.chat.messages import REASONING_KEYS, TOOL_ROLES, Message, ToolCall
from distpack.encoding.chat.templates import PROBE_FUNCTION, ChatTemplate, TemplateMessage
from distpack.errors import InvalidRecordError

_OMITTED = object()
_KEY_PATTERN = re.compile(r"""["'](?:text|thinking)["']""")  # in a part that is printed whole
PROBE_QUESTION = Message("user", "⟬question⟭")
PROBE_ANSWER = Message("assistant", "⟬answer⟭")
_PROBE_FIELDS = {"id": "probe0001", "type": "function"}  # Mistral requires ids of 9 characters
PROBE_CALL = ToolCall("probe_name", {"probe_key": "probe_value"}, None, _PROBE_FIELDS)
PROBE_RESULT = Message(
    "tool", "⟬result⟭", extra_fields={"name": "probe_name", "tool_call_id": "probe0001"}
)
_QUESTION_MESSAGE = {"role": "user", "content": PROBE_QUESTION.content}


def _serialize_json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, RecursionError) as error:
        raise InvalidRecordError(
            f"a tool call or result cannot be serialized as JSON ({error}). Convert it to text"
        ) from None


def _format_call(call: ToolCall, arguments: Any, is_nested: bool) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments}
    if is_nested:
        return {**call.extra_fields, "type": "function", "function": function}
    return {**call.extra_fields, **function}


def _build_reasoning_parts(reasoning: str, content: str | None) -> list[dict[str, str]]:
    text_parts = [{"type": "text", "text": content}] if content else []
    return [{"type": "thinking", "thinking": reasoning}, *text_parts]


class MessageFormat:
    """The forms of content, calls and tools that a template renders correctly."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        parts_text = template.render_probe(
            [{"role": "user", "content": [{"type": "text", "text": PROBE_QUESTION.content}]}]
        )
        self._accepts_parts = PROBE_QUESTION.content in parts_text and not _KEY_PATTERN.search(
            parts_text
        )
        flat_text, nested_text = (
            template.render_probe([_QUESTION_MESSAGE], tools=[tool])
            for tool in (PROBE_FUNCTION, {"type": "function", "function": PROBE_FUNCTION})
        )
        self._nests_tools = "probe_tool" in nested_text and "probe_tool" not in flat_text
        self._nests_calls, self._takes_object, self._takes_text = True, True, False
        self._empty_contents: list[Any] = [""]
        self._probe_calls()

    def _render_answer(self, *messages: TemplateMessage) -> str:
        """Return the text that follows the probe question."""
        text = self._template.render_probe([_QUESTION_MESSAGE, *messages])
        return text.partition(PROBE_QUESTION.content)[2]

    @cached_property
    def _takes_reasoning_part(self) -> bool:
        """Whether the template reads reasoning only from a content part, as Mistral's do."""
        answer = {"role": "assistant", "content": PROBE_ANSWER.content}
        field_text = self._render_answer(answer | dict.fromkeys(REASONING_KEYS, "probe_value"))
        parts = _build_reasoning_parts("probe_value", PROBE_ANSWER.content)
        parts_text = self._render_answer(answer | {"content": parts})
        is_rendered = "probe_value" in parts_text and not _KEY_PATTERN.search(parts_text)
        return is_rendered and "probe_value" not in field_text

    @cached_property
    def _takes_result_object(self) -> bool:
        """Whether the template serializes a tool result. Otherwise it may print Python's `repr`."""
        call = self.format_message(Message("assistant", "", tool_calls=(PROBE_CALL,)))
        result = self.format_message(PROBE_RESULT) | {"content": {"result_key": "result_value"}}
        text = self._render_answer(call, result)
        return "result_value" in text and "{'result_key'" not in text

    def _render_call(self, content: Any, arguments: Any, is_nested: bool) -> str:
        """Return the text of a probe call, or "" if the template does not write it correctly."""
        calls = [_format_call(PROBE_CALL, arguments, is_nested)]
        message = {"role": "assistant", "tool_calls": calls}
        if content is not _OMITTED:
            message["content"] = content
        text = self._render_answer(message)
        has_call = "probe_name" in text and "probe_value" in text
        is_malformed = any(map(text.__contains__, ("None", "{'probe_key'", '\\"probe_key')))
        return text if has_call and not is_malformed else ""

    def _probe_calls(self) -> None:
        arguments_text = json.dumps(PROBE_CALL.arguments)
        for is_nested, arguments in product((True, False), (PROBE_CALL.arguments, arguments_text)):
            contents = [
                content
                for content in (_OMITTED, "", None)
                if self._render_call(content, arguments, is_nested)
            ]
            if contents:
                self._nests_calls, self._empty_contents = is_nested, contents
                self._takes_object = arguments is not arguments_text
                self._takes_text = self._render_call(
                    contents[0], arguments_text, is_nested
                ) == self._render_call(contents[0], arguments, is_nested)
                return

    def _format_arguments(self, call: ToolCall) -> Any:
        if call.arguments_text is not None and self._takes_text:
            return call.arguments_text
        if call.arguments is None:
            raise InvalidRecordError(
                f"the arguments of the call to {call.name!r:.60} are not a JSON object. Fix them"
            )
        if self._takes_object:
            return call.arguments
        return _serialize_json_text(call.arguments)

    def format_message(self, message: Message) -> TemplateMessage:
        fields = {"role": message.role, "content": message.content}
        if message.extra_fields:
            fields |= message.extra_fields
        if message.parts and self._accepts_parts:
            fields["content"] = [{"type": "text", "text": text} for text in message.parts]
        if message.reasoning is not None:
            fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
            if message.content is None:
                fields["content"] = ""
        is_result_object = message.role in TOOL_ROLES and not isinstance(message.content, str)
        if is_result_object and not self._takes_result_object:
            fields["content"] = _serialize_json_text(message.content)
        if message.tool_calls:
            fields["tool_calls"] = [
                _format_call(call, self._format_arguments(call), self._nests_calls)
                for call in message.tool_calls
            ]
            if not message.content:
                content = _OMITTED if message.content is None else ""
                if content not in self._empty_contents:
                    content = self._empty_contents[0]
                fields["content"] = content
                if content is _OMITTED:
                    del fields["content"]
        if message.reasoning and self._takes_reasoning_part:
            fields = {key: value for key, value in fields.items() if key not in REASONING_KEYS}
            fields["content"] = _build_reasoning_parts(message.reasoning, message.content)
        return fields

    def format_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        tools = variables.get("tools")
        if not self._nests_tools or not isinstance(tools, list):
            return variables
        tools = [
            {"type": "function", "function": tool}
            if isinstance(tool, dict) and "name" in tool
            else tool
            for tool in tools
        ]
        return {**variables, "tools": tools}
