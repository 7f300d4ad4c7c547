"""Finds the control tokens that structure a chat, and escapes those that a message quotes.

Before the template renders a record, an escape character is inserted into each quoted control
token. It is a lone surrogate, which no valid text contains. It is removed after the control tokens
that the template wrote have been located.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec

from distpack.corpus.reader import encode_text
from distpack.errors import InvalidRecordError
from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.added_tokens import AddedTokens
from distpack.tokenizer.pre_tokenization.text_batch import CONTROL_TOKEN

type ControlTokenMatch = tuple[int, int, int]  # start and end offsets in UTF-8 text, and token id
type Span = tuple[int, int]  # start and end offsets in UTF-8 text

_CONTROL_TOKEN_BYTE = bytes([CONTROL_TOKEN])


class Sample(msgspec.Struct):
    """The rendering of the first `message_count` messages of a chat."""

    text: bytes
    control_tokens: list[ControlTokenMatch]
    trained_spans: list[Span]
    message_count: int
    undeclared_stop_token: str | None = None  # ends a turn, but is not an `eos_token_id`


def encode_with_surrogates(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def serialize_record(record: Any) -> bytes:
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError as error:
        return encode_text(error.object)  # raises an InvalidRecordError that states the cause
    except (TypeError, RecursionError) as error:
        raise InvalidRecordError(
            f"the record cannot be serialized as JSON ({error}). Simplify it"
        ) from None


def _build_alternation(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


@cache
def _compile_alternation(texts: frozenset[str], excluded_texts: frozenset[str]) -> re.Pattern[str]:
    return re.compile(_build_alternation(texts - excluded_texts))


class ControlTokens:
    """The special tokens, and the other added tokens that occur in a template's source."""

    def __init__(
        self, spec: Json, template_sources: list[str], allowed_tokens: tuple[str, ...]
    ) -> None:
        def is_control_token(token: Json) -> bool:
            text = token["content"]
            is_plain_text = len(text) == 1 or text.isspace() or text.isalnum()
            return token["special"] or (
                not is_plain_text and any(text in source for source in template_sources)
            )

        tokens = [{**token, "special": is_control_token(token)} for token in spec["added_tokens"]]
        # With this spec, the encoder never converts text to a control token.
        self.spec = {**spec, "added_tokens": tokens}
        # `AddedTokens` yields the tokens that are not special, so the flags are inverted for it.
        inverted_tokens = {
            token["content"]: {**token, "special": not token["special"], "single_word": False}
            for token in tokens
        }
        self._matcher = AddedTokens(inverted_tokens, CONTROL_TOKEN)
        self.texts_by_id = {token["id"]: token["content"] for token in tokens}
        self._texts_to_escape = texts_to_escape = frozenset(
            token["content"]
            for token in tokens
            if token["special"] and token["content"] not in allowed_tokens
        )
        json_texts = (msgspec.json.encode(text)[1:-1].decode() for text in texts_to_escape)
        self._quoted_json_pattern = re.compile(_build_alternation(json_texts).encode())
        # Without whitespace stripping or other added tokens, one expression finds every match.
        self._ids_by_bytes = {token["content"].encode(): token["id"] for token in tokens}
        self._pattern = re.compile(_build_alternation(inverted_tokens).encode())
        self._needs_matcher = any(
            token["lstrip"] or token["rstrip"] or not token["special"] for token in tokens
        )

    def find_matches(self, text: bytes) -> list[ControlTokenMatch]:
        if self._needs_matcher:
            return list(self._matcher.find_tokens(text))
        ids = self._ids_by_bytes
        return [
            (match.start(), match.end(), ids[match[0]]) for match in self._pattern.finditer(text)
        ]

    def choose_escape_character(self, serialized_record: bytes) -> str:
        """Return the record's escape character, or "" if it quotes no control token."""
        if not self._quoted_json_pattern.search(serialized_record):
            return ""
        # A template may render it as a `\u` escape, so the record must not contain that already.
        for code_point in range(0xDB80, 0xDC00):
            if b"u%x" % code_point not in serialized_record:
                return chr(code_point)
        return "\udbff"

    def escape_tokens(
        self,
        value: Any,
        escape_character: str,
        counts: Counter[str],
        retained_tokens: frozenset[str] = frozenset(),
    ) -> Any:
        """Return `value` with `escape_character` inside each control token of its strings."""
        pattern = _compile_alternation(self._texts_to_escape, retained_tokens)

        def escape_match(match: re.Match[str]) -> str:
            if len(token := match.group()) == 1:
                raise InvalidRecordError(
                    f"a message contains the control token {token!r}. Remove it"
                )
            counts[f"quoted_markers/{token}"] += 1
            return token[0] + escape_character + token[1:]

        def escape_value(value: Any) -> Any:
            if isinstance(value, str):
                while pattern.search(value):  # tokens can overlap
                    value = pattern.sub(escape_match, value)
            elif isinstance(value, list | tuple):
                value = type(value)(map(escape_value, value))
            elif isinstance(value, dict):
                value = dict(map(escape_value, value.items()))
            elif isinstance(value, msgspec.Struct):
                value = type(value)(*map(escape_value, msgspec.structs.astuple(value)))
            return value

        return escape_value(value)


def build_encoder_input(
    text: bytes, matches: list[ControlTokenMatch], escape_character: str
) -> bytes:
    """Replace each match with the `CONTROL_TOKEN` byte, and remove the escape characters."""
    segments, offset = [], 0
    for start, end, _ in matches:
        segments.append(text[offset:start])
        offset = end
    encoder_input = _CONTROL_TOKEN_BYTE.join([*segments, text[offset:]])
    if escape_character:
        encoder_input = encoder_input.replace(encode_with_surrogates(escape_character), b"")
        return encoder_input.replace(b"\\u%x" % ord(escape_character), b"")
    return encoder_input
