"""Converts a conversation to samples: rendered text, with the spans to train on."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from distpack.config import EncodingConfig
from distpack.encoding.chat.control_tokens import (
    ControlTokens,
    Sample,
    Span,
    encode_with_surrogates,
)
from distpack.encoding.chat.conversations import Conversation
from distpack.encoding.chat.coverage import Content, CoverageProbe
from distpack.encoding.chat.delimiters import TurnDelimiters
from distpack.encoding.chat.layouts import Layout, Shape, collapse_shape, format_placeholder
from distpack.encoding.chat.message_format import PROBE_ANSWER, PROBE_QUESTION, MessageFormat
from distpack.encoding.chat.messages import KNOWN_ROLES, Message
from distpack.encoding.chat.templates import ChatTemplate
from distpack.encoding.chat.turns import Chat, TurnLocator
from distpack.errors import InvalidRecordError
from distpack.tokenizer.files import TokenizerFiles

_REASONING_VARIABLE_PATTERN = re.compile(r"\w*(?:think|reason)\w*")
_MAX_CACHED_LAYOUTS = 1024
_MAX_LAYOUT_KEY_BYTES = 256  # longer variables, such as tools, rarely recur


def _build_shape(conversation: Conversation, train_turns: str | None) -> Shape:
    """Return each message's role, and whether it is trained. None is an untrained prompt."""
    messages, prompt_length, _ = conversation
    if train_turns == "all":
        return tuple([(message.role, message.is_trained is not False) for message in messages])
    shape = [
        (message.role, message.is_trained is not False)
        if message.role == "assistant" and index >= prompt_length
        else (message.role, None)
        for index, message in enumerate(messages)
    ]
    for message in messages:
        if message.is_trained and message.role != "assistant":
            raise InvalidRecordError(
                f"a {message.role} message is marked for training, but only assistant turns are "
                "trained. Remove the flag, or pass --train-turns all"
            )
    if train_turns == "last":
        indices = [index for index, (_, is_trained) in enumerate(shape) if is_trained is not None]
        for index in indices[:-1]:
            shape[index] = "assistant", False
    return tuple(shape)


class TextRenderer:
    """Concatenates a prompt and its completion, or segments, without a template."""

    def __init__(
        self, tokenizer: TokenizerFiles, control_tokens: ControlTokens, config: EncodingConfig
    ) -> None:
        self._control_tokens, self._config = control_tokens, config
        self._eos_token = tokenizer.config.get("eos_token")
        prefix_ids = tokenizer.get_boundary_tokens(None).prefix_ids if self._eos_token else ()
        self._prefix = "".join(
            filter(None, map(tokenizer.backend_tokenizer.id_to_token, prefix_ids))
        )

    def render_sample(self, conversation: Conversation, chat: Chat) -> Sample:
        if conversation.kind == "chat" or chat.variables.keys() & {"tools", "documents"}:
            raise InvalidRecordError(
                "the tokenizer has no chat template, which this record requires. Pass one with "
                "--chat-template"
                if not self._config.template
                else "a record of plain text cannot have tools or documents. Write it as messages"
            )
        texts = [message["content"] for message in chat.messages]
        if conversation.kind != "segments":
            if not self._eos_token:
                raise InvalidRecordError(
                    "the tokenizer has no eos_token to end the completion. Set one in "
                    "tokenizer_config.json"
                )
            texts = [self._prefix + texts[0], *texts[1:-1], texts[-1] + self._eos_token]
        pieces = list(map(encode_with_surrogates, texts))
        shape = _build_shape(conversation, self._config.train_turns)
        piece_spans = pairwise(accumulate(map(len, pieces), initial=0))
        spans = [
            (start, end)
            for (start, end), (_, is_trained) in zip(piece_spans, shape)
            if is_trained and start < end
        ]
        text = b"".join(pieces)
        return Sample(text, self._control_tokens.find_matches(text), spans, len(texts))


class TemplateRenderer:
    """Renders conversations with one template, and checks that their content is rendered."""

    def __init__(
        self,
        source: str,
        control_tokens: ControlTokens,
        stop_token_ids: frozenset[int],
        config: EncodingConfig,
    ) -> None:
        self._control_tokens, self._config = control_tokens, config
        self.template = ChatTemplate(source, config.variables, config.date or "")
        self.message_format = MessageFormat(self.template)
        self.delimiters = TurnDelimiters(
            self.template, self.message_format, control_tokens, stop_token_ids
        )
        self._locator = TurnLocator(self.template, control_tokens, self.delimiters)
        self._get_layout = lru_cache(_MAX_CACHED_LAYOUTS)(self._build_layout)

    def _iter_trained_regions(self, sample: Sample, shape: Shape) -> Iterator[Span]:
        """Yield the spans for `--train-turns all`, given those of all assistant turns."""
        turn_spans, offset, is_context_trained = iter(sample.trained_spans), 0, True
        for role, is_trained in shape:
            if role != "assistant":
                is_context_trained &= bool(is_trained)
                continue
            start, end = next(turn_spans)
            if is_context_trained:
                yield offset, start
            if is_trained:
                yield start, end
            offset, is_context_trained = end, True
        if is_context_trained:
            yield offset, len(sample.text)

    def _render_all_turns(self, chat: Chat, shape: Shape) -> Sample:
        indices = [index for index, (role, _) in enumerate(shape) if role == "assistant"]
        if all(is_trained for _, is_trained in shape):
            sample = self._locator.render_samples(chat, indices[-1:])[-1]
            sample.trained_spans = [(0, len(sample.text))]
            return sample
        *rewritten_samples, sample = self._locator.render_samples(chat, indices)
        if rewritten_samples:
            raise InvalidRecordError(
                "the chat template rewrites earlier turns, so --train-turns all cannot mask a "
                "message. Pass --train-turns assistant, or another template with --chat-template"
            )
        regions = self._iter_trained_regions(sample, shape)
        sample.trained_spans = [(start, end) for start, end in regions if start < end]
        return sample

    def _locate_turns(self, chat: Chat, shape: Shape) -> list[Sample]:
        if self._config.train_turns == "all":
            return [self._render_all_turns(chat, shape)]
        indices = [index for index, (_, is_trained) in enumerate(shape) if is_trained]
        samples = self._locator.render_samples(chat, indices)
        if self.template.has_generation_tags:
            turn_count = sum(role == "assistant" for role, _ in shape)
            for sample in samples:
                keeps_all_blocks = 0 < len(sample.trained_spans) == turn_count
                self._locator.apply_generation_tags(chat, sample, keeps_all_blocks)
        return samples

    def _build_layout(self, shape: Shape, variables_json: str) -> Layout | None:
        messages = [
            {"role": role, "content": format_placeholder(index)}
            for index, (role, _) in enumerate(shape)
        ]
        chat = Chat(messages, json.loads(variables_json))
        try:
            samples = self._locate_turns(chat, shape)
            if len(samples) > 1 or self._find_dropped_content(chat, samples):
                return None
        except InvalidRecordError:
            return None
        rendered_size = len(encode_with_surrogates(self.template.render_messages(*chat)))
        return Layout.from_sample(samples[0], rendered_size)

    def _render_with_layout(self, chat: Chat, shape: Shape) -> Sample | None:
        texts = [message.get("content") for message in chat.messages if len(message) == 2]
        # A template may treat an empty content or a think block differently in the last turn.
        if len(texts) < len(shape) or not all(
            type(text) is str and text and "</think>" not in text for text in texts
        ):
            return None
        variables_json = json.dumps(chat.variables, default=str) if chat.variables else "{}"
        if len(variables_json) > _MAX_LAYOUT_KEY_BYTES:
            return None
        collapsed_shape, exchange_count = collapse_shape(shape)
        if (layout := self._get_layout(collapsed_shape, variables_json)) is None:
            return None
        if exchange_count:
            layout = layout.repeat_exchange(exchange_count)
        text = encode_with_surrogates(self.template.render_messages(*chat)) + layout.stop_marker
        for stripped_roles in ((), ("system", "user", "assistant"), ("assistant",)):
            contents = [
                (content.strip() if role in stripped_roles else content).encode(  # type: ignore[union-attr]
                    "utf-8", "surrogatepass"
                )
                for content, (role, _) in zip(texts, shape)
            ]
            if (spans := layout.locate_spans(text, contents)) is not None:
                matches = self._control_tokens.find_matches(text)
                return Sample(text, matches, spans, len(shape), layout.undeclared_stop_token)
        return None

    def _find_dropped_content(self, chat: Chat, samples: list[Sample]) -> list[Content]:
        """Check each rewritten turn in its own sample, and all other content in the full chat."""
        global_variables = {name: self.template.variables[name] for name in ("tools", "documents")}
        probe = CoverageProbe(chat.messages, global_variables | chat.variables)
        rewritten_indices = [sample.message_count - 1 for sample in samples[:-1]]
        dropped = probe.find_dropped(self.template.render_messages(probe.messages, probe.variables))
        affected_indices = {content.message_index for content in dropped} & set(rewritten_indices)
        dropped = [content for content in dropped if content.message_index not in affected_indices]
        for index in sorted(affected_indices):
            text = self.template.render_messages(probe.messages[: index + 1], probe.variables)
            dropped += probe.find_dropped(text, index)
        return dropped

    @cached_property
    def _reasoning_remedy(self) -> str:
        """The `--template-args` with which the template renders reasoning, or "" if none does."""
        answer = Message("assistant", PROBE_ANSWER.content, "⟬reasoning⟭")
        messages = list(map(self.message_format.format_message, (PROBE_QUESTION, answer)))
        if "⟬reasoning⟭" not in self.template.render_probe(messages):
            for name in sorted(set(_REASONING_VARIABLE_PATTERN.findall(self.template.source))):
                if "⟬reasoning⟭" in self.template.render_probe(messages, **{name: True}):
                    return f"or pass --template-args '{json.dumps({name: True})}', "
        return ""

    def _check_coverage(self, dropped: list[Content], shape: Shape, counts: Counter[str]) -> None:
        descriptions: dict[str, str] = {}
        for kind, index, description in dropped:
            counts[f"template_dropped_{kind}"] += 1
            # A template omits the reasoning of earlier turns by design, as it does in inference.
            is_context = kind == "reasoning" and not shape[index][1]
            if kind not in self._config.allow_dropped and not is_context:
                descriptions.setdefault(kind, description)
        if descriptions:
            remedy = self._reasoning_remedy if "reasoning" in descriptions else ""
            raise InvalidRecordError(
                f"the chat template drops {' and '.join(descriptions.values())}. Pass a template "
                f"that renders it with --chat-template, {remedy}or accept the loss with "
                f"--allow-dropped {' '.join(descriptions)}"
            )

    def render_samples(
        self, conversation: Conversation, chat: Chat, counts: Counter[str]
    ) -> list[Sample]:
        """Return one sample for each rewritten turn, followed by the full chat.

        The full chat is omitted if the other samples contain all of its trained turns.
        """
        shape = _build_shape(conversation, self._config.train_turns)
        if sample := self._render_with_layout(chat, shape):
            return [sample]
        try:
            samples = self._locate_turns(chat, shape)
        except InvalidRecordError:
            # A turn cannot be located if the template drops its message, so report that cause.
            dropped = self._find_dropped_content(chat, [])
            self._check_coverage(
                [item for item in dropped if item.kind == "messages"], shape, counts
            )
            raise
        self._check_coverage(self._find_dropped_content(chat, samples), shape, counts)
        return samples[:-1] if len(samples) > 1 and not samples[-1].trained_spans else samples

    def count_unknown_names(self, messages: list[Message], counts: Counter[str]) -> None:
        """Count the message keys and the roles that neither distpack nor the template names."""
        source = self.template.source
        for message in messages:
            if message.role not in KNOWN_ROLES and message.role not in source:
                counts[f"unknown_roles/{message.role:.60}"] = 1
            for key in message.extra_fields or ():
                if key not in source:
                    counts[f"unread_fields/messages.{key:.51}"] = 1
