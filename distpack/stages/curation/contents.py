"""Extracts what deduplication and decontamination compare from the records of each task."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec

from distpack.config import EncodingConfig
from distpack.corpus.reader import RecordBatch, RecordParser, build_text_parser
from distpack.encoding.chat.control_tokens import serialize_record
from distpack.encoding.chat.conversations import Conversation, ConversationParser
from distpack.encoding.token_ids import TokenIdsEncoder
from distpack.kernels.text_array import TextArray
from distpack.tokenizer.files import TokenizerFiles

_INSTRUCTION_ROLES = ("system", "developer")

type _RecordContent = tuple[bytes, bytes, bytes]  # in the order of `Contents`


class Contents(NamedTuple):
    """The documents of a batch. For the text task, the three fields are the same object."""

    identities: TextArray  # equal only for exact duplicates
    compared_texts: TextArray  # without a chat's instructions, which distinct chats share
    full_texts: TextArray

    @classmethod
    def from_batch(cls, batch: RecordBatch) -> Contents:
        if isinstance(batch.items, list) and isinstance(batch.items[0], tuple):
            return cls(*map(TextArray.from_texts, zip(*batch.items)))
        return cls(*[TextArray.from_texts(batch.items)] * 3)


def iter_strings(value: Any, min_key_words: int | None = None) -> Iterator[bytes]:
    """Yield the strings at any depth of a JSON value, as UTF-8.

    The key of an object is omitted unless it has at least `min_key_words` words between spaces.
    """
    pending_values = [value]
    while pending_values:
        match value := pending_values.pop():
            case str():
                yield value.encode(errors="replace")
            case bytes():
                yield value.decode(errors="replace").encode()
            case dict():
                pending_values += reversed(value.values())
                if min_key_words:
                    keys = map(str, reversed(value))
                    pending_values += (key for key in keys if len(key.split()) >= min_key_words)
            case list() | tuple():
                pending_values += reversed(value)
            case msgspec.Struct():
                pending_values.append(msgspec.structs.astuple(value))


def _describe_conversation(conversation: Conversation) -> list[Any]:
    """Return a value that is independent of the schema in which the conversation was stored."""
    return [
        (
            msgspec.structs.replace(message, parts=(), extra_fields=message.extra_fields or None),
            index < conversation.prompt_length and message.role == "assistant",
        )
        for index, message in enumerate(conversation.messages)
    ]


def _parse_dialogue(
    parser: ConversationParser, needs_texts: bool, *values: Any
) -> _RecordContent | None:
    if (record := parser.parse_record(values)) is None:
        return None
    content = list(map(_describe_conversation, record.conversations)), record.variables
    serialize_record(content)  # raises `InvalidRecordError` if that is impossible
    identity = b"\xff" + msgspec.json.encode(content, order="deterministic")  # unlike any text
    if not needs_texts:
        return identity, b"", b""
    turns: list[Any] = []
    instructions = [record.variables]
    for conversation in record.conversations:
        for message in conversation.messages:
            parts: Any = message.reasoning, message.content, message.tool_calls
            (instructions if message.role in _INSTRUCTION_ROLES else turns).append(parts)
    compared_text = b"\n".join(iter_strings(turns))
    return identity, compared_text, b"\n".join([*iter_strings(instructions), compared_text])


def _parse_token_ids(
    parser: RecordParser, backend_tokenizer: Any, *values: Any
) -> _RecordContent | None:
    if (arrays := parser.parse(*values)) is None:
        return None
    ids, labels = arrays
    text = backend_tokenizer.decode(ids.tolist()).encode() if backend_tokenizer else b""
    return b"\xfe" + ids.tobytes() + labels.tobytes(), text, text


class ContentSettings(NamedTuple):
    """How the records of one source are read. Without `needs_texts`, only identities are."""

    encoding: EncodingConfig
    tokenizer: TokenizerFiles | None  # only for the tokens task
    needs_texts: bool

    def get_cache_key(self) -> tuple[object, ...]:
        if self.tokenizer:
            return self.encoding, self.tokenizer.text
        return self.encoding.task, self.encoding.field_map, self.encoding.revision

    def build_parser(self, text_field: str) -> RecordParser:
        """Return the parser whose batches `Contents.from_batch` accepts."""
        if self.encoding.task == "text":
            return build_text_parser(text_field)
        if self.tokenizer:
            parser = TokenIdsEncoder(self.tokenizer, self.encoding).build_parser(text_field)
            backend_tokenizer = self.tokenizer.backend_tokenizer if self.needs_texts else None
            return parser._replace(parse=partial(_parse_token_ids, parser, backend_tokenizer))
        dialogue_parser = ConversationParser(self.encoding, text_field)
        return RecordParser(
            dialogue_parser.fields, partial(_parse_dialogue, dialogue_parser, self.needs_texts)
        )
