"""Classifies the control tokens of a template, and ends each trained span with a stop token.

A *delimiter* starts or ends a turn. A *tag*, such as `<tool_call>`, occurs inside an assistant
turn. A *stop token* is one at which generation ends.
"""

import re
from bisect import bisect_left
from os.path import commonprefix

from distpack.config import THINK_TAGS
from distpack.encoding.chat.control_tokens import ControlTokens, Sample, encode_with_surrogates
from distpack.encoding.chat.message_format import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_QUESTION,
    PROBE_RESULT,
    MessageFormat,
)
from distpack.encoding.chat.messages import Message
from distpack.encoding.chat.templates import ChatTemplate
from distpack.errors import InvalidRecordError

_MARKER_PATTERN = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<(?:start|begin|end)_of_\w+>")
_QUESTION_BYTES = PROBE_QUESTION.content.encode()
_ANSWER_BYTES = PROBE_ANSWER.content.encode()


class TurnDelimiters:
    """`trailer` is the text that the template writes after the last turn's end-of-turn token."""

    def __init__(
        self,
        template: ChatTemplate,
        message_format: MessageFormat,
        control_tokens: ControlTokens,
        stop_token_ids: frozenset[int],
    ) -> None:
        self._template, self._message_format = template, message_format
        self._control_tokens, self.stop_token_ids = control_tokens, stop_token_ids
        exchange = [PROBE_QUESTION, PROBE_ANSWER]
        exchange_text = self._render_probe(exchange)
        continued_text = self._render_probe([*exchange, PROBE_QUESTION])
        self.probe_text = self._render_probe(exchange * 2)
        last_suffix = exchange_text.partition(_ANSWER_BYTES)[2]
        inner_suffix = continued_text.partition(_ANSWER_BYTES)[2]
        self.trailer = self._find_trailer(exchange_text, last_suffix, inner_suffix)
        self._has_end_token = not exchange_text or bool(control_tokens.find_matches(last_suffix))

        call = Message("assistant", "", tool_calls=(PROBE_CALL,))
        call_text = self._render_probe([PROBE_QUESTION, call]).removesuffix(self.trailer)
        result_text = self._render_probe([PROBE_QUESTION, call, PROBE_RESULT])
        result_suffix = result_text[len(commonprefix([call_text, result_text])) :]
        answer_suffix = inner_suffix.removeprefix(last_suffix.removesuffix(self.trailer))
        self._next_role_markers = {
            False: self._find_leading_stop_token(answer_suffix),
            True: self._find_leading_stop_token(result_suffix),
        }

        system_text = self._render_probe([Message("system", "⟬system⟭"), PROBE_QUESTION])
        # The preamble can have instructions that quote a tag, as that of Hermes does.
        preamble, _, turns_text = continued_text.partition(_QUESTION_BYTES)
        system_ids = set(self._list_ids(system_text)) - set(self._list_ids(preamble))
        delimiter_ids = {*system_ids, *self._list_ids(turns_text or preamble), *stop_token_ids}
        if self._has_end_token:
            delimiter_ids.update(self._list_ids(call_text)[-1:], self._list_ids(last_suffix))
        reasoning = Message("assistant", PROBE_ANSWER.content, "⟬reasoning⟭")
        turn_texts = (call_text, self._render_probe([PROBE_QUESTION, reasoning]))
        turn_ids = self._list_ids(
            b"".join(text.partition(_QUESTION_BYTES)[2] for text in turn_texts)
        )
        tag_ids = set(turn_ids) - delimiter_ids
        self.tags = frozenset((*THINK_TAGS, *map(control_tokens.texts_by_id.__getitem__, tag_ids)))

    def _render_probe(self, messages: list[Message]) -> bytes:
        template_messages = list(map(self._message_format.format_message, messages))
        return encode_with_surrogates(self._template.render_probe(template_messages))

    def _list_ids(self, text: bytes) -> list[int]:
        return [token_id for _, _, token_id in self._control_tokens.find_matches(text)]

    def _find_trailer(self, exchange_text: bytes, last_suffix: bytes, inner_suffix: bytes) -> bytes:
        """`last_suffix` follows a final answer, and `inner_suffix` one before a question."""
        common_length = len(commonprefix([last_suffix, inner_suffix or last_suffix]))
        matches = self._control_tokens.find_matches(last_suffix)
        common_matches = [match for match in matches if match[1] <= common_length]
        question_end_ids = self._list_ids(exchange_text.partition(_QUESTION_BYTES)[2])[:1]
        candidates = [
            *(match for match in common_matches if match[2] in self.stop_token_ids),
            *(matches[-1:] if common_length == len(last_suffix) else ()),
            *(match for match in common_matches if match[2] in question_end_ids),
            *matches,
        ]
        return last_suffix[candidates[0][1] if candidates else common_length :]

    def _find_leading_stop_token(self, text: bytes) -> bytes:
        for start, end, token_id in self._control_tokens.find_matches(text)[:1]:
            if token_id in self.stop_token_ids and not text[:start].strip():
                return text[:end]
        return b""

    def find_unknown_markers(self) -> list[str]:
        """Return the texts in a plain chat that look like control tokens, but are not tokens."""
        markers = _MARKER_PATTERN.findall(self.probe_text.decode(errors="replace"))
        return sorted(set(markers) - set(self._control_tokens.texts_by_id.values()))

    def extend_to_stop_token(
        self, sample: Sample, start: int, end: int, message_index: int, has_calls: bool
    ) -> int:
        """Return the offset after the stop token of a turn, and append that token if required.

        In a template without an end-of-turn token, the marker of the next role stops generation.
        """
        text, matches = sample.text, sample.control_tokens
        next_index = bisect_left(matches, (end,))
        if next_index:
            _, token_end, token_id = matches[next_index - 1]
            token = self._control_tokens.texts_by_id[token_id]
            is_stop_token = token_id in self.stop_token_ids
            if token_end > start and not text[token_end:end].strip():
                if is_stop_token:
                    return end
                if self._has_end_token and token not in self.tags:
                    sample.undeclared_stop_token = token
                    return end
        if next_index < len(matches):
            token_start, token_end, token_id = matches[next_index]
            if token_id in self.stop_token_ids and not text[end:token_start].strip():
                return token_end
        elif (marker := self._next_role_markers[has_calls]) and not text[end:].strip():
            sample.text += marker.removeprefix(text[end:])
            sample.control_tokens = self._control_tokens.find_matches(sample.text)
            return len(sample.text)
        raise InvalidRecordError(
            f"the chat template ends message {message_index + 1} (assistant) with no stop token, "
            "so the model would not learn to stop. Pass a template that ends each answer with "
            "eos_token, with --chat-template, or add the marker of the next role to eos_token_id "
            "in generation_config.json"
        )
