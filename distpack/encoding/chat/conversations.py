"""Converts every supported schema of chat and preference records to `Conversation`."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from distpack.config import MESSAGE_FIELD_NAMES, RECORD_FIELD_NAMES, EncodingConfig
from distpack.corpus.blocks import ALL_FIELDS, MISSING
from distpack.corpus.reader import MissingFieldError
from distpack.encoding.chat.messages import Message, parse_json_field, parse_message, parse_weight
from distpack.encoding.chat.record_fields import RecordFields, read_variables
from distpack.errors import InvalidRecordError
from distpack.runtime.progress import format_count

MAX_ANSWERS = 1000
# The fields that are read for a name, in order of precedence. Any other name is its own field.
_FIELD_ALIASES = {
    "messages": ("messages", "conversations", "conversation", "input.messages"),
    "prompt": ("prompt", "question"),
    "completion": ("completion", "output", "response", "answer"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "input.tools"),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "media": ("images", "videos", "audios", "image", "video", "audio"),
}
_NAMES_EXCLUDED_BY_TASK = {
    "chat": ("chosen", "rejected", "answers"),
    "preference": ("segments", "label"),
}


class Conversation(NamedTuple):
    """Messages after the first `prompt_length` are trained, subject to their roles and flags.

    `kind` selects the rendering. A `chat` needs a template. A `completion` is a prompt and an
    answer as plain strings, which use the template if there is one. A `text` is a completion that
    never uses it, and `segments` are concatenated with no tokens added.
    """

    messages: list[Message]
    prompt_length: int = 0
    kind: str = "chat"


class ParsedRecord(NamedTuple):
    conversations: list[Conversation]  # one for a chat, and one for each answer of a preference
    variables: dict[str, Any]  # for the template
    unread_fields: list[str]
    answer_order: Sequence[int]  # the index in the record of each conversation's answer
    is_undesirable: bool


def _transpose_columns(value: Any) -> Any:
    """Return the rows of a dict of lists, as which `datasets` stores a `Sequence` of dicts."""
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(type(item) is list and len(item) == len(columns[0]) for item in columns):
        return [dict(zip(value, row)) for row in zip(*columns)]
    return value


def _sort_by_rank(record: RecordFields, answers: list[Any]) -> list[Any]:
    """Return the texts of answers of the form `{"answer": ..., "rank": ...}`, best first."""
    if not all(isinstance(item, dict) and "answer" in item for item in answers):
        return answers
    if not all(isinstance(item.get("rank"), int | float) for item in answers):
        raise InvalidRecordError("an answer has no numeric rank. Add one, with 1 for the best")
    record.answer_order = sorted(range(len(answers)), key=lambda index: answers[index]["rank"])
    return [answers[index]["answer"] for index in record.answer_order]


def _split_common_prefix(texts: list[str]) -> list[Conversation]:
    """Return the completions of texts that each start with the same implicit prompt."""
    prefix = commonprefix(texts)
    # As in a prompt that was written separately, a space belongs to the answer's first word.
    prompt = prefix[: max(*map(prefix.rfind, " \n"), 0)] or prefix
    if not prompt:
        raise InvalidRecordError("the answers have no prompt. Add the field prompt")
    return [
        Conversation(
            [Message("user", prompt), Message("assistant", text[len(prompt) :])], 1, "text"
        )
        for text in texts
    ]


class ConversationParser:
    """Parses the values of `fields`, which the reader extracts from each record."""

    def __init__(self, config: EncodingConfig, text_field: str) -> None:
        field_map = dict(config.field_map)
        if text_field != "text":
            field_map.setdefault("messages", text_field)
        self._message_keys = {
            field_map[name]: name for name in MESSAGE_FIELD_NAMES if name in field_map
        }
        self._mapped_names = [name for name in RECORD_FIELD_NAMES if name in field_map]
        self._aliases = {}
        for name in RECORD_FIELD_NAMES:
            fields = _FIELD_ALIASES.get(name, (name,))
            fields = tuple(field for field in fields if field not in field_map.values())
            if name in field_map:
                fields = (field_map[name],) if field_map[name] else ()
            self._aliases[name] = () if name in _NAMES_EXCLUDED_BY_TASK[config.task] else fields
        all_fields = (field for fields in self._aliases.values() for field in fields)
        self.fields = (*dict.fromkeys(all_fields), ALL_FIELDS)
        self._kept_fields = config.keep_fields
        self._parse_task = self._parse_chat if config.task == "chat" else self._parse_preference

    def _parse_messages(self, name: str, value: Any, role: str | None = None) -> list[Message]:
        """Return the messages in `value`. With `role`, a string is one message of that role."""
        if type(value) is not list:
            if isinstance(value, str | int) and role and not isinstance(value, bool):
                return [Message(role, str(value))]
            if role and not isinstance(value, dict):
                raise InvalidRecordError(
                    f"{name} has type {type(value).__name__}. Make it a string or messages"
                )
            value = _transpose_columns(value)
        items = [value] if isinstance(value, dict) and role else parse_json_field(name, value, list)
        if keys := self._message_keys:
            items = [
                {keys.get(key, key): field for key, field in item.items()}
                if isinstance(item, dict)
                else item
                for item in items
            ]
        return list(map(parse_message, items))

    def _read_prompt(self, record: RecordFields) -> tuple[list[Message], str]:
        """Return the messages that precede the answer, and the kind of the conversation."""
        name = "instruction"
        if (prompt := record.read_value(name)) is None:
            prompt = record.read_value(name := "prompt")
        if prompt is None or isinstance(prompt, str):
            texts = [text for text in (prompt, record.read_value("input")) if text is not None]
            if not all(isinstance(text, str) for text in texts):
                raise InvalidRecordError(
                    "input is not a string. Convert it, or ignore it with --field-map input="
                )
            prompt = "\n".join(texts) or []
        messages = []
        for pair in parse_json_field("history", record.read_value("history") or [], list):
            if isinstance(pair, dict):
                messages += self._parse_messages("history", [pair])
            elif isinstance(pair, list) and list(map(type, pair)) == [str, str]:
                messages += [Message("user", pair[0]), Message("assistant", pair[1])]
            else:
                raise InvalidRecordError("history must be a list of [prompt, answer] pairs. Fix it")
        is_completion = isinstance(prompt, str) and name == "prompt" and not messages
        messages += self._parse_messages("prompt", prompt, "user")
        return messages, "completion" if is_completion else "chat"

    def _parse_chat(self, record: RecordFields) -> list[Conversation]:
        if (raw_messages := record.read_value("messages")) is not None:
            messages = self._parse_messages("messages", raw_messages)
            is_prompt = messages and messages[-1].role == "user"
            if is_prompt and (completion := record.read_value("completion")) is not None:
                answer = self._parse_messages("completion", completion, "assistant")
                return [_join_answer(messages, answer)]
            return [Conversation(messages)] if messages else []
        if (segments := record.read_value("segments")) is not None:
            return _parse_segments(segments)
        prompt, kind = self._read_prompt(record)
        completion = record.read_answer("completion")
        if completion is not None and (prompt or isinstance(completion, list)):
            answer = self._parse_messages("completion", completion, "assistant")
            if prompt or (answer and answer[0].role != "assistant"):
                messages, prompt_length, _ = _join_answer(prompt, answer)
                # Alpaca trainers also train on the answers in `history`.
                prompt_length = 0 if record.read_value("history") else prompt_length
                kind = kind if isinstance(completion, str | int) else "chat"
                return [Conversation(messages, prompt_length, kind)]
        has_pair = record.has_field("completion") and any(
            map(record.has_field, ("prompt", "instruction", "input"))
        )
        if not (has_pair or record.has_field("messages") or record.has_field("segments")):
            raise MissingFieldError(
                record.find_missing_field(self._mapped_names) or "messages",
                "A chat requires messages, conversations, prompt and completion, or instruction "
                "and output. Name other fields with --field-map, such as prompt=FIELD "
                "completion=FIELD. For chosen and rejected answers, pass --task preference",
            )
        if prompt or completion:
            raise InvalidRecordError(
                "the record has only one of prompt and completion. Provide both"
            )
        return []

    def _read_answers(self, record: RecordFields) -> list[Any]:
        if (answers := record.read_value("answers")) is not None:
            return _sort_by_rank(record, parse_json_field("answers", answers, list))
        for name in ("chosen", "rejected"):
            if not record.has_field(name):
                answers = record.read_value("completion")
                if isinstance(answers, list) and all(isinstance(item, str) for item in answers):
                    return answers
                raise MissingFieldError(
                    record.find_missing_field(self._mapped_names) or name,
                    "A preference record requires chosen and rejected, or a list of answers. "
                    "Name other fields with --field-map chosen=FIELD rejected=FIELD",
                )
        answers = map(record.read_answer, ("chosen", "rejected"))
        return [answer for answer in answers if answer is not None]

    def _parse_preference(self, record: RecordFields) -> list[Conversation]:
        answers = self._read_answers(record)
        if not answers and not record.read_value("prompt"):
            return []
        if not 2 <= len(answers) <= MAX_ANSWERS:
            raise InvalidRecordError(
                f"the record has {format_count(len(answers), 'answer')}. "
                f"Provide 2 to {MAX_ANSWERS:,}"
            )
        branches = [self._parse_messages("an answer", answer, "assistant") for answer in answers]
        if not all(branches):
            raise InvalidRecordError("an answer has no message. Add one")
        if all(branch[0].role == "assistant" for branch in branches):
            are_strings = all(isinstance(answer, str) for answer in answers)
            if (raw_messages := record.read_value("messages")) is not None:
                prompt, kind = self._parse_messages("messages", raw_messages), "chat"
            else:
                prompt, kind = self._read_prompt(record)
            if not prompt:
                return _split_common_prefix(answers if are_strings else [""])
            kind = kind if are_strings else "chat"
            return [Conversation(prompt + branch, len(prompt), kind) for branch in branches]
        # Each answer is a complete conversation, and the prompt is their common prefix.
        prompt_length, max_prompt_length = 0, min(map(len, branches)) - 1
        while prompt_length < max_prompt_length and all(
            branch[prompt_length] == branches[0][prompt_length] for branch in branches
        ):
            prompt_length += 1
        if not prompt_length:
            raise InvalidRecordError(
                "the answers start with different prompts. Use the same prompt"
            )
        return [Conversation(branch, prompt_length) for branch in branches]

    def parse_record(self, values: tuple[Any, ...]) -> ParsedRecord | None:
        """Return None for an empty record."""
        present = {
            field: value for field, value in zip(self.fields, values) if value is not MISSING
        }
        all_fields = present.pop(ALL_FIELDS, None)
        record = RecordFields(present, self._aliases)
        if not (conversations := self._parse_task(record)):
            return None
        variables = {}
        if len(present) > len(record.read_fields):
            conversations = [
                _apply_record_fields(record, item, self._kept_fields) for item in conversations
            ]
            variables = read_variables(record)
        all_fields = all_fields if isinstance(all_fields, dict) else present
        unread_fields = [
            field
            for field, value in all_fields.items()
            if field not in record.read_fields
            and present.get(field, value) not in (None, "", [])
            and field not in self._kept_fields
            and not any(
                name.startswith(f"{field}.") for name in (*record.read_fields, *self._kept_fields)
            )
        ]
        answer_order = record.answer_order or range(len(conversations))
        return ParsedRecord(
            conversations, variables, unread_fields, answer_order, record.is_undesirable
        )


def _join_answer(prompt: list[Message], answer: list[Message]) -> Conversation:
    """`answer` can be the whole conversation, which starts with `prompt`."""
    is_whole = answer[: len(prompt)] == prompt
    return Conversation(answer if is_whole else prompt + answer, len(prompt))


def _parse_segments(value: Any) -> list[Conversation]:
    messages = []
    for segment in parse_json_field("segments", value, list):
        if not isinstance(segment, dict) or not isinstance(segment.get("text"), str):
            raise InvalidRecordError(
                'a segment has no text. Write it as {"text": ..., "label": ...}'
            )
        is_trained = parse_weight("the label of a segment", segment.get("label"))
        messages.append(Message("assistant" if is_trained else "user", segment["text"]))
    return [Conversation(messages, 0, "segments")] if messages else []


def _apply_record_fields(
    record: RecordFields, conversation: Conversation, kept_fields: tuple[str, ...]
) -> Conversation:
    """Apply the record's system prompt and weight, and reject the values that cannot be trained."""
    messages, prompt_length, kind = conversation
    if record.read_value("media"):
        raise InvalidRecordError(
            "the record has an image, video or audio field, and only text is supported. Remove "
            "it, or ignore it with --field-map media="
        )
    if str(label := record.read_value("label")).lower() in ("false", "0", "0.0", "-1"):
        record.is_undesirable = True
        if (field := record.find_read_field("label")) not in kept_fields:
            raise InvalidRecordError(
                f"label is {label!r}, which marks an undesirable answer in KTO data, but --task "
                f"chat would train on it. For a KTO loss, pass --keep-fields {field}. Otherwise "
                "remove such records, or ignore the field with --field-map label="
            )
    weight = record.read_value("weight")
    remedy = ", or ignore the field with --field-map weight="
    if weight is not None and not parse_weight("weight", weight, remedy):
        for message in messages:
            message.is_trained = False
    if messages[0].role == "system" or (system := record.read_value("system")) is None:
        return conversation
    system_messages = [parse_message({"role": "system", "content": system})]
    kind = "chat" if kind == "completion" else kind
    return Conversation(system_messages + messages, prompt_length + 1, kind)
