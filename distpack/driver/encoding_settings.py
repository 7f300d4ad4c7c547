"""Resolves the packing settings and the tokenizer to the `EncodingConfig` of each source."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches

from msgspec.structs import replace

from distpack import storage
from distpack.config import EncodingConfig, JobConfig, PackingConfig, parse_field_map
from distpack.corpus.source_settings import list_source_packings
from distpack.errors import DistpackError
from distpack.tokenizer.files import TokenizerFiles

# Increase it when a fix changes what chat, preference or tokenized records encode to.
_RECORD_ENCODER_REVISION = 2
# The templates of Zephyr, TinyLlama and Tulu write these as text, and their models expect that.
_PLAIN_TEXT_ROLE_MARKERS = ("<|system|>", "<|user|>", "<|assistant|>")


def get_stop_token_ids(tokenizer: TokenizerFiles) -> tuple[int, ...]:
    """Return the id of `eos_token`, and every `eos_token_id` of the model's configuration."""
    eos_id = tokenizer.backend_tokenizer.token_to_id(tokenizer.config.get("eos_token") or "")
    return tuple(sorted({*tokenizer.stop_token_ids, *([] if eos_id is None else [eos_id])}))


def _read_template_file(location: str) -> str | list[dict[str, str]]:
    """Return a Jinja file's text, or the `chat_template` of a JSON file."""
    try:
        text = storage.read_bytes(storage.normalize_location(location)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DistpackError(
            f"--chat-template {storage.redact_uri(location)} is not valid UTF-8. Save it as UTF-8."
        ) from None
    with suppress(ValueError, TypeError, KeyError):
        return json.loads(text)["chat_template"]
    return text


def _validate_template_args(names: Iterable[str], sources: Iterable[str]) -> None:
    identifiers = set(re.findall(r"\w+", " ".join(sources)))
    for name in names:
        if name not in identifiers:
            matches = get_close_matches(name, identifiers, 1)
            raise DistpackError(
                f"--template-args sets {name!r}, which the chat template does not read. "
                + (f"Did you mean {matches[0]!r}?" if matches else "Omit it.")
            )


def _build_chat_config(
    tokenizer: TokenizerFiles, packing: PackingConfig, config: EncodingConfig
) -> EncodingConfig:
    from distpack.encoding.chat.dialogues import DialogueEncoder
    from distpack.tokenizer.models.superwords import has_superwords

    template = tokenizer.config.get("chat_template") or None
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    sources = template.values() if isinstance(template, dict) else [template or ""]
    _validate_template_args(packing.template_args, sources)
    config = replace(
        config,
        template=template,
        variables={**tokenizer.special_tokens_map, **packing.template_args},
        date=packing.template_date.isoformat(),
        layout=packing.layout if packing.task == "preference" else None,
        field_map=tuple(sorted(parse_field_map(packing.field_map).items())),
        train_turns=None if packing.train_turns == "assistant" else packing.train_turns,
        stop_token_ids=get_stop_token_ids(tokenizer),
        breaks_at_spans=has_superwords(tokenizer.spec),
    )
    role_markers = () if packing.chat_template else _PLAIN_TEXT_ROLE_MARKERS
    DialogueEncoder(tokenizer, config).validate_template((*packing.allow_markers, *role_markers))
    return config


def _validate_markers(tokenizer: TokenizerFiles, config: EncodingConfig) -> None:
    tokens = [token["content"] for token in tokenizer.spec["added_tokens"]]
    for marker in config.allowed_markers:
        # A chat template can write a marker as text, in one piece or several.
        is_template_text = config.template and marker.endswith(">")
        if marker not in tokens and not is_template_text:
            raise DistpackError(
                f"--allow-markers {marker!r} is not an added token of this tokenizer. Its added "
                f"tokens start with: {', '.join(tokens[:8]) or 'none'}."
            )


def resolve_encoding(
    tokenizer: TokenizerFiles | None, packing: PackingConfig
) -> tuple[TokenizerFiles | None, EncodingConfig]:
    """Return the tokenizer with the job's template, and the validated encoding settings.

    `tokenizer` is None if the job trains it.
    """
    config = EncodingConfig(
        packing.task,
        allowed_markers=tuple(sorted(set(packing.allow_markers))),
        allow_dropped=tuple(sorted(set(packing.allow_dropped))),
        keep_fields=tuple(dict.fromkeys(packing.keep_fields)),
        revision=0 if packing.task == "text" else _RECORD_ENCODER_REVISION,
    )
    if tokenizer is None:
        return None, config
    if packing.uses_chat_template:
        if packing.chat_template:
            source = _read_template_file(packing.chat_template)
            tokenizer = tokenizer.with_config(chat_template=source)
        config = _build_chat_config(tokenizer, packing, config)
    elif packing.task == "tokens" and not packing.has_rows:
        eos_ids = tokenizer.get_boundary_tokens(packing.eos).suffix_ids[-1:]
        config = replace(config, stop_token_ids=eos_ids)
    if packing.task == "tokens" and packing.bos:
        config = replace(config, start_token_ids=(tokenizer.token_to_id(packing.bos, "--bos"),))
    if config.allowed_markers:
        _validate_markers(tokenizer, config)
    return tokenizer, config


def resolve_source_encodings(
    tokenizer: TokenizerFiles | None, job: JobConfig
) -> tuple[TokenizerFiles | None, tuple[EncodingConfig, ...]]:
    """Like `resolve_encoding`, but return the settings of each source of `job`."""
    packings = list_source_packings(job)
    if not packings:
        return tokenizer, (EncodingConfig("text"),) * len(job.sources)
    has_chats = any(packing.uses_chat_template for packing in packings)
    encodings: list[EncodingConfig] = []
    for index, packing in enumerate(packings):
        if (first_index := packings.index(packing)) < index:  # validating a template is slow
            encodings.append(encodings[first_index])
            continue
        if tokenizer and has_chats and not packing.uses_chat_template:
            # The other markers are text of the template, which the chat sources validate.
            tokens = {token["content"] for token in tokenizer.spec["added_tokens"]}
            markers = tuple(marker for marker in packing.allow_markers if marker in tokens)
            packing = replace(packing, allow_markers=markers)
        tokenizer, encoding = resolve_encoding(tokenizer, packing)
        encodings.append(encoding)
    return tokenizer, tuple(encodings)
