"""Converts a chat or preference record to the samples to encode."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash
from msgspec.structs import replace

from distpack.config import THINK_TAGS, EncodingConfig
from distpack.encoding.chat.control_tokens import ControlTokens, Sample, serialize_record
from distpack.encoding.chat.conversations import ConversationParser
from distpack.encoding.chat.messages import Message
from distpack.encoding.chat.renderers import TemplateRenderer, TextRenderer
from distpack.encoding.chat.turns import Chat
from distpack.errors import DistpackError, InvalidRecordError
from distpack.tokenizer.files import TokenizerFiles


class RenderedRecord(NamedTuple):
    samples: list[Sample]  # empty if the answers of a preference record are identical
    escape_character: str
    content_hash: int
    counts: Counter[str]
    answer_order: Sequence[int]  # the index in the record of each sample's answer


class _RecordCounts(Counter[str]):
    __init__ = dict.__init__  # type: ignore[assignment]  # that of `Counter` is 10 times slower


class RecordRenderer:
    def __init__(self, tokenizer: TokenizerFiles, config: EncodingConfig) -> None:
        sources = config.template or {}
        sources = sources if isinstance(sources, dict) else {"default": sources}
        if sources and "default" not in sources:
            raise DistpackError(
                f"The tokenizer has no default template, only {sorted(sources)}. "
                "Pass --chat-template."
            )
        self._config = config
        self.control_tokens = ControlTokens(
            tokenizer.spec, list(sources.values()), config.allowed_markers
        )
        stop_token_ids = frozenset(config.stop_token_ids)
        self.template_renderers = {
            name: TemplateRenderer(sources[name], self.control_tokens, stop_token_ids, config)
            for name in ("default", "tool_use")
            if name in sources
        }
        self._text_renderer = TextRenderer(tokenizer, self.control_tokens, config)

    def _select_renderer(self, kind: str, variables: dict[str, Any]) -> TemplateRenderer | None:
        if kind in ("text", "segments"):
            return None
        has_tools = variables.get("tools") or self._config.variables.get("tools")
        if has_tools and "tool_use" in self.template_renderers:
            return self.template_renderers["tool_use"]
        return self.template_renderers.get("default")

    def _escape_message(
        self, message: Message, escape_character: str, tags: frozenset[str], counts: Counter[str]
    ) -> Message:
        escape_tokens = self.control_tokens.escape_tokens
        retained_tokens = tags if message.role == "assistant" else frozenset()
        content, reasoning = escape_tokens(
            [message.content, message.reasoning], escape_character, counts, retained_tokens
        )
        other_fields = replace(message, content=None, reasoning=None, parts=())
        # A control token can span two parts, so the parts of an escaped content are joined.
        parts = message.parts if content == message.content or not message.parts else (content,)
        escaped_fields = escape_tokens(other_fields, escape_character, counts)
        return replace(escaped_fields, content=content, reasoning=reasoning, parts=parts)

    def _build_chat(
        self, renderer: TemplateRenderer | None, messages: list[Message], variables: dict[str, Any]
    ) -> Chat:
        if renderer is None:
            return Chat(
                [{"role": item.role, "content": item.content} for item in messages], variables
            )
        message_format = renderer.message_format
        return Chat(
            list(map(message_format.format_message, messages)),
            message_format.format_variables(variables),
        )

    def render_record(self, parser: ConversationParser, *values: Any) -> RenderedRecord | None:
        if (record := parser.parse_record(values)) is None:
            return None
        conversations, variables, unread_fields, answer_order, is_undesirable = record
        kind, counts = conversations[0].kind, _RecordCounts()
        renderer = self._select_renderer(kind, variables)
        if renderer:
            for conversation in conversations:
                renderer.count_unknown_names(conversation.messages, counts)
        if is_undesirable:
            counts["undesirable_records"] = 1
        for field in unread_fields:
            counts[f"unread_fields/{field:.60}"] = 1
        chats = [self._build_chat(renderer, item.messages, variables) for item in conversations]
        serialized = serialize_record([[chat.messages for chat in chats], variables])
        content_hash = self._hash_record(serialized, chats[0], conversations[0].prompt_length)
        # A control token can span two content parts.
        for conversation in conversations:
            if contents := [item.content for item in conversation.messages if len(item.parts) > 1]:
                serialized += serialize_record(contents)
        escape_character = self.control_tokens.choose_escape_character(serialized)
        # Segments are written with their control tokens, because no template adds any.
        if escape_character and kind != "segments":
            tags = renderer.delimiters.tags if renderer else frozenset(THINK_TAGS)
            variables = self.control_tokens.escape_tokens(variables, escape_character, counts)
            for index, conversation in enumerate(conversations):
                messages = [
                    self._escape_message(message, escape_character, tags, counts)
                    for message in conversation.messages
                ]
                chats[index] = self._build_chat(renderer, messages, variables)
        samples = []
        for conversation, chat in zip(conversations, chats):
            if renderer:
                samples += renderer.render_samples(conversation, chat, counts)
            else:
                samples.append(self._text_renderer.render_sample(conversation, chat))
        for sample in samples:
            if sample.undeclared_stop_token:
                counts[f"undeclared_stop_tokens/{sample.undeclared_stop_token}"] = 1
        if self._config.task == "preference":
            if len(samples) > len(conversations):
                raise InvalidRecordError(
                    "the template rewrites turns within an answer. Make it one turn"
                )
            if not all(sample.trained_spans for sample in samples):
                raise InvalidRecordError("an answer has no assistant turn to score. Add one")
            if all(sample.text == samples[0].text for sample in samples[1:]):
                return RenderedRecord([], "", 0, Counter(identical_answer_records=1), answer_order)
        return RenderedRecord(samples, escape_character, content_hash, counts, answer_order)

    def _hash_record(self, serialized: bytes, chat: Chat, prompt_length: int) -> int:
        """Return the hash that selects the record's split. Changing it moves records."""
        if self._config.task == "preference":
            # Hash only the prompt, so that all records with that prompt are in the same split.
            messages = chat.messages
            indices = range(prompt_length, len(messages))
            answer_indices = (index for index in indices if messages[index]["role"] == "assistant")
            serialized = serialize_record(messages[: next(answer_indices, None)])
        return xxhash.xxh3_64_intdigest(serialized)
