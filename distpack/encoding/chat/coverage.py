"""Finds the content that a template drops.

A copy of the chat is rendered with a numbered sentinel at both ends of every text. Content is
dropped if one of its sentinels is absent. The copy keeps the original text, so that a template
that drops content only when it contains a certain tag is detected too.
"""

import re
from typing import Any, NamedTuple

from distpack.config import DroppedKind
from distpack.encoding.chat.messages import REASONING_KEYS
from distpack.encoding.chat.templates import TemplateMessage

# Sentinels are ASCII without letters, so JSON escaping and case conversion preserve them.
_SENTINEL_PATTERN = re.compile(r"~#(\d+)#~")
_TEXT_KEYS = ("text", "output", "thinking")
_THINK_TAG_PATTERN = re.compile(r"(</?think>)")


class Content(NamedTuple):
    kind: DroppedKind
    message_index: int  # -1 for tools and documents
    description: str


class CoverageProbe:
    """`messages` and `variables` are the copy of a chat that has sentinels."""

    def __init__(self, messages: list[TemplateMessage], variables: dict[str, Any]) -> None:
        self._contents: list[Content] = []  # indexed by sentinel number
        self._sentinel_ranges: list[range] = []  # of each message
        self.variables = dict(variables)
        for name, add_sentinels in (("tools", self._mark_tool), ("documents", self._mark_document)):
            if isinstance(items := variables.get(name), list):
                self.variables[name] = [
                    add_sentinels(item) if isinstance(item, dict) else item for item in items
                ]
        self.messages = []
        for index, message in enumerate(messages):
            start = len(self._contents)
            self.messages.append(self._mark_message(message, index))
            self._sentinel_ranges.append(range(start, len(self._contents)))

    def _create_sentinel(self, content: Content) -> str:
        self._contents.append(content)
        return f"~#{len(self._contents) - 1}#~"

    def _mark_text(self, text: Any, content: Content) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        return self._create_sentinel(content) + text + self._create_sentinel(content)

    def _mark_value(self, value: Any, content: Content) -> Any:
        if isinstance(value, dict) and value:
            key = next((key for key in _TEXT_KEYS if key in value), next(iter(value)))
            if isinstance(value[key], str | dict | list) and value[key]:
                return {**value, key: self._mark_value(value[key], content)}
            return {**value, key: self._create_sentinel(content)}
        if isinstance(value, list):
            return [self._mark_value(item, content) for item in value]
        return self._mark_text(value, content)

    def _mark_function(self, item: dict[str, Any], content: Content) -> dict[str, Any]:
        if isinstance(item.get("function"), dict):
            return {**item, "function": self._mark_function(item["function"], content)}
        return {
            key: self._mark_value(value, content) if key in ("name", "arguments") else value
            for key, value in item.items()
        }

    def _mark_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return self._mark_function(tool, Content("tools", -1, "the tools"))

    def _mark_document(self, document: dict[str, Any]) -> dict[str, Any]:
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        if not texts:
            return document
        key = "text" if "text" in texts else max(texts, key=lambda key: len(texts[key]))
        content = Content("documents", -1, "the documents")
        return {**document, key: self._mark_text(texts[key], content)}

    def _mark_message(self, message: TemplateMessage, index: int) -> TemplateMessage:
        name = f"message {index + 1} ({message['role']})"
        marked, text = dict(message), message.get("content")
        content = Content("messages", index, name)
        if calls := message.get("tool_calls"):
            content = Content("text", index, f"the text beside the tool calls of {name}")
            marked["tool_calls"] = [
                self._mark_function(call, Content("calls", index, f"the tool calls of {name}"))
                for call in calls
            ]
        field = Content("reasoning", index, f"the reasoning_content of {name}")
        if reasoning := message.get(REASONING_KEYS[0]):
            marked |= dict.fromkeys(REASONING_KEYS, self._mark_text(reasoning, field))
        if isinstance(text, str) and "</think>" in text:
            block = Content("reasoning", index, f"the reasoning before </think> in {name}")
            *pieces, answer = _THINK_TAG_PATTERN.split(text)
            pieces[::2] = [self._mark_text(piece, block) for piece in pieces[::2]]
            marked["content"] = "".join(pieces) + self._mark_text(answer, content)
        elif isinstance(text, list) and message["role"] == "assistant":
            marked["content"] = [
                self._mark_value(part, field if "thinking" in part else content) for part in text
            ]
        elif text:
            marked["content"] = self._mark_value(text, content)
        return marked

    def find_dropped(self, text: str, message_index: int | None = None) -> list[Content]:
        """Return the content, of one message or of the whole chat, that `text` lacks."""
        rendered_numbers = set(map(int, _SENTINEL_PATTERN.findall(text)))
        numbers = range(len(self._contents))
        if message_index is not None:
            numbers = self._sentinel_ranges[message_index]
        dropped = (self._contents[number] for number in numbers if number not in rendered_numbers)
        return list(dict.fromkeys(dropped))
