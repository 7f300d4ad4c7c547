"""Finds the byte span of each assistant turn in a rendered chat, for any template.

A turn starts at the end of its generation prompt, and ends at the end of the chat prefix that has
it as the last turn. If the full chat starts with the text of that prefix, it contains the turn
unchanged. Otherwise the template has rewritten the turn, and the prefix becomes a separate sample.

Rendering every prefix takes quadratic time. So in a long chat a turn is first rendered in a
window that omits the messages before the previous turn. If the text that it adds to the window
follows that previous turn in the full chat, its span is known. Otherwise the prefix is rendered.
"""

import re
from contextlib import suppress
from itertools import accumulate, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from distpack.encoding.chat.control_tokens import (
    ControlTokens,
    Sample,
    Span,
    encode_with_surrogates,
)
from distpack.encoding.chat.delimiters import TurnDelimiters
from distpack.encoding.chat.templates import GENERATION_DELIMITER, ChatTemplate, TemplateMessage
from distpack.errors import InvalidRecordError

_INCOMPLETE_TAG_PATTERN = re.compile(rb"<[^<>\s]*\Z")
_MIN_WINDOW_INDEX = 8  # before this message, a prefix is no longer than a window
_MAX_CONTROL_TOKEN_BYTES = 256
_MAX_EXTRA_SAMPLE_BYTES = 256 << 20


class Chat(NamedTuple):
    messages: list[TemplateMessage]
    variables: dict[str, Any]


class TurnLocator:
    """Renders chats with one template, and locates their trained turns."""

    def __init__(
        self, template: ChatTemplate, control_tokens: ControlTokens, delimiters: TurnDelimiters
    ) -> None:
        self._template, self._control_tokens = template, control_tokens
        self._delimiters = delimiters
        self._has_generation_prompt = "add_generation_prompt" in template.source

    def _render_bytes(
        self, messages: list[TemplateMessage], variables: dict[str, Any], **options: bool
    ) -> bytes:
        return encode_with_surrogates(
            self._template.render_messages(messages, variables, **options)
        )

    def _find_turn_start(self, chat: Chat, text: bytes) -> int:
        """Return the offset of the last turn of `chat` in its rendering, `text`."""
        preceding_messages = chat.messages[:-1]
        if self._has_generation_prompt and preceding_messages:
            prompt = self._render_bytes(
                preceding_messages, chat.variables, add_generation_prompt=True
            )
            if text.startswith(prompt):
                return len(prompt)
        # The generation prompt is not a prefix of the turn, so find where other answers diverge.
        texts = [text]
        for content in "⟬¿":
            if isinstance(chat.messages[-1].get("content"), list):
                content = [{"type": "text", "text": content}]  # type: ignore[assignment]
            answer = {"role": "assistant", "content": content}
            texts.append(self._render_bytes([*preceding_messages, answer], chat.variables))
        # Two different tags, such as `<think>` and `<tool_call>`, can start with the same text.
        return len(_INCOMPLETE_TAG_PATTERN.sub(b"", commonprefix(texts) or b""))

    def _match_prefix(self, text: bytes, offset: int, prefix: bytes) -> int | None:
        """Return the end of `prefix`, which ends with a turn, if `text` has it at `offset`."""
        prefix = prefix.removesuffix(self._delimiters.trailer)
        if text.startswith(prefix, offset):
            return offset + len(prefix)
        # Some templates end the last turn with EOS, and earlier turns with another control token.
        tail = prefix[-_MAX_CONTROL_TOKEN_BYTES:]
        matches = self._control_tokens.find_matches(tail)
        if matches and matches[-1][1] == len(tail):
            content = prefix[: matches[-1][0] - len(tail)]
            if text.startswith(content, offset):
                offset += len(content)
                following = text[offset : offset + _MAX_CONTROL_TOKEN_BYTES]
                for start, end, _ in self._control_tokens.find_matches(following)[:1]:
                    return None if start else offset + end
        return None

    def _locate_in_window(
        self, window: Chat, anchor_length: int, full_text: bytes, anchor_end: int
    ) -> Span | None:
        """Return the span in `full_text` of the last turn of `window`, or None if it is unknown.

        The first `anchor_length` messages end with the turn that ends at `anchor_end`.
        """
        with suppress(InvalidRecordError):  # the template may need an omitted message
            text = self._render_bytes(*window)
            anchor_text = self._render_bytes(window.messages[:anchor_length], window.variables)
            if (offset := self._match_prefix(text, 0, anchor_text)) is not None:
                end = self._match_prefix(full_text, anchor_end, text[offset:])
                if end is not None and (start := self._find_turn_start(window, text)) >= offset:
                    return anchor_end + start - offset, end
        return None

    def _build_sample(self, text: bytes, message_count: int) -> Sample:
        return Sample(text, self._control_tokens.find_matches(text), [], message_count)

    def render_full_sample(self, chat: Chat) -> Sample:
        return self._build_sample(self._render_bytes(*chat), len(chat.messages))

    def render_samples(self, chat: Chat, trained_indices: list[int]) -> list[Sample]:
        """Return one sample for each rewritten turn, followed by the full chat."""
        messages, variables = chat
        full_sample = self.render_full_sample(chat)
        full_text, samples, extra_bytes = full_sample.text, [], 0
        head = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        last_user_indices = list(
            accumulate(
                (index * (item["role"] == "user") for index, item in enumerate(messages)), max
            )
        )
        anchor_index = anchor_end = 0
        for index in trained_indices:
            span, sample = None, full_sample
            if anchor_index >= _MIN_WINDOW_INDEX:
                context = [*head, messages[last_user_indices[anchor_index]]]
                window = Chat(context + messages[anchor_index : index + 1], variables)
                span = self._locate_in_window(window, len(context) + 1, full_text, anchor_end)
            if span is None:
                prefix = Chat(messages[: index + 1], variables)
                text = full_text if index == len(messages) - 1 else self._render_bytes(*prefix)
                if (end := self._match_prefix(full_text, 0, text)) is None:
                    end = len(text.removesuffix(self._delimiters.trailer))
                    samples.append(sample := self._build_sample(text, index + 1))
                    if (extra_bytes := extra_bytes + len(text)) > _MAX_EXTRA_SAMPLE_BYTES:
                        raise InvalidRecordError(
                            "the chat template rewrites earlier turns, so this chat needs over "
                            f"{_MAX_EXTRA_SAMPLE_BYTES >> 20} MiB of samples. Pass --train-turns "
                            "last, or a template that keeps earlier turns with --chat-template"
                        )
                span = self._find_turn_start(prefix, text), end
            anchor_index, anchor_end = (index, span[1]) if sample is full_sample else (0, 0)
            has_calls = "tool_calls" in messages[index]
            end = self._delimiters.extend_to_stop_token(sample, *span, index, has_calls)
            sample.trained_spans.append((span[0], end))
        return [*samples, full_sample]

    def apply_generation_tags(self, chat: Chat, sample: Sample, keeps_all_blocks: bool) -> None:
        """Replace the turn spans of `sample` with the template's `{% generation %}` blocks.

        A block outside the trained turns is kept only with `keeps_all_blocks`. The last block of a
        turn is extended to the turn's stop token.
        """
        text = self._render_bytes(
            chat.messages[: sample.message_count], chat.variables, delimit_generation_blocks=True
        )
        pieces = text.split(encode_with_surrogates(GENERATION_DELIMITER))
        if len(pieces) % 2 == 0 or not sample.text.startswith(b"".join(pieces)):
            return  # the template filters a block's text, so the block has no defined offsets
        offsets = list(accumulate(map(len, pieces)))
        blocks = [block for block in zip(offsets[::2], offsets[1::2]) if block[0] < block[1]]
        spans, turns, turn_index = [], sample.trained_spans, 0
        next_starts = [*(start for start, _ in blocks[1:]), len(sample.text)]
        for (start, end), next_start in zip(blocks, next_starts):
            while turn_index < len(turns) and turns[turn_index][1] <= start:
                turn_index += 1
            if turn_index < len(turns) and turns[turn_index][0] < end:
                turn_end = turns[turn_index][1]
                spans.append((start, max(end, turn_end) if next_start >= turn_end else end))
            elif keeps_all_blocks:
                spans.append((start, end))
        if blocks:
            sample.trained_spans = spans
