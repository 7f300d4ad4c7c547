"""Applies the files beside a `tokenizer.json` as `AutoTokenizer` does, without importing it.

They hold chat templates, stop tokens, further added tokens, and the token of each role. A role is
a name such as `pad_token` or `image_token`.
"""

import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

from tokenizers import AddedToken, Tokenizer

from distpack.tokenizer.sources import TEMPLATE_DIRECTORY, TokenizerSource

STANDARD_ROLES = tuple(
    f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA_TOKEN_KEYS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)


def _read_chat_template(source: TokenizerSource, config: dict[str, Any]) -> Any:
    """Return one template, a list of `{"name", "template"}` entries, or None."""
    file_names = {"default": "chat_template.jinja"} | {
        file_name.removesuffix(".jinja"): f"{TEMPLATE_DIRECTORY}/{file_name}"
        for file_name in source.list_file_names(TEMPLATE_DIRECTORY)
        if file_name.endswith(".jinja")
    }
    templates = (
        {name: text for name, path in file_names.items() if (text := source.read_text(path))}
        or config.get("chat_template")
        # Multimodal models may store the template only for their processor.
        or source.read_config("chat_template.json").get("chat_template")
        or source.read_config("processor_config.json").get("chat_template")
    )
    if not isinstance(templates, dict):
        return templates
    if templates.keys() == {"default"}:
        return templates["default"]
    return [{"name": name, "template": template} for name, template in templates.items()]


def _get_class_defaults(config: dict[str, Any], model_config: dict[str, Any]) -> dict[str, str]:
    """Return the default roles of the class that `AutoTokenizer` selects."""
    table = json.loads(resources.files(__package__).joinpath("class_defaults.json").read_bytes())
    model_type = model_config.get("model_type")
    class_name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not class_name or model_type in table["overriding_model_types"]:
        class_name = table["classes_by_model_type"].get(model_type, "")
    return table["roles_by_class"].get(class_name.removesuffix("Fast"), {})


def _parse_token(entry: str | dict[str, Any], **overrides: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **overrides)
    flags = {flag: entry[flag] for flag in ADDED_TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags | overrides)


def _parse_special_tokens(config: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Return the token of each role, and the special tokens that have no role."""
    entries = dict.fromkeys(STANDARD_ROLES) | {
        key: value for key, value in config.items() if key.endswith("_token")
    }
    unnamed_entries: list[Any] = []
    for key in _EXTRA_TOKEN_KEYS:
        if isinstance(config.get(key), dict):
            entries |= config[key]
        else:
            unnamed_entries += config.get(key) or []
    roles = {
        role: _parse_token(entry, special=True)
        for role, entry in entries.items()
        if entry and isinstance(entry, str | dict)  # excludes flags such as add_bos_token
    }
    return roles, [_parse_token(entry, special=True) for entry in unnamed_entries]


def _add_declared_tokens(
    tokenizer: Tokenizer,
    source: TokenizerSource,
    config: dict[str, Any],
    special_tokens: list[AddedToken],
) -> None:
    """Add the tokens that only the configuration declares, in the order that assigns their ids."""
    existing = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    special_contents = {token.content for token in special_tokens}
    if "added_tokens_decoder" in config:
        entries = {int(key): entry for key, entry in config["added_tokens_decoder"].items()}
    else:
        entries = {
            token_id: content
            for content, token_id in source.read_config("added_tokens.json").items()
            if content not in existing
        }
    tokens = {}
    for _, entry in sorted(entries.items()):
        token = _parse_token(entry)
        if token.content in special_contents:
            token = _parse_token(entry, special=True)
        tokens[token.content] = token
    for token in special_tokens:
        # Text never encodes to a special token, so a role such as pad_token="!" would remove a
        # character from the vocabulary.
        is_character = len(token.content) == 1 and tokenizer.token_to_id(token.content) is not None
        if token.content not in existing and not is_character:
            tokens.setdefault(token.content, token)
    tokenizer.add_tokens(
        [token for content, token in tokens.items() if repr(token) != repr(existing.get(content))]
    )


def _iter_eos_tokens(tokenizer: Tokenizer, *model_configs: dict[str, Any]) -> Iterator[str]:
    for model_config in model_configs:
        token_ids: Any = model_config.get("eos_token_id")
        for token_id in token_ids if isinstance(token_ids, list) else [token_ids]:
            is_valid = isinstance(token_id, int) and 0 <= token_id < 1 << 32
            if is_valid and (token := tokenizer.id_to_token(token_id)):
                yield token


def apply_metadata(tokenizer: Tokenizer, source: TokenizerSource, config: dict[str, Any]) -> None:
    """Add the declared tokens to `tokenizer`, and complete `config`, its `tokenizer_config.json`.

    Afterwards each standard role is a string or None, `extra_special_tokens` has the other roles,
    and `additional_special_tokens` lists the special tokens that have none.
    """
    legacy_roles = source.read_config("special_tokens_map.json")
    if "added_tokens_decoder" not in config:
        config |= legacy_roles
    model_config = source.read_config("config.json")
    for role, content in _get_class_defaults(config, model_config).items():
        if tokenizer.token_to_id(content) is not None:
            config.setdefault(role, content)
    if tokenizer.padding:
        config.setdefault("pad_token", tokenizer.padding["pad_token"])
    config["eos_token"] = config.get("eos_token") or legacy_roles.get("eos_token")
    roles, unnamed_tokens = _parse_special_tokens(config)
    _add_declared_tokens(tokenizer, source, config, [*roles.values(), *unnamed_tokens])
    contents = {role: token.content for role, token in roles.items()}
    config |= {role: contents.pop(role, None) for role in STANDARD_ROLES}
    config["extra_special_tokens"] = contents or None
    config["additional_special_tokens"] = [token.content for token in unnamed_tokens]

    model_configs = model_config, model_config.get("text_config") or {}
    generation_config = source.read_config("generation_config.json")
    stop_tokens = [
        *_iter_eos_tokens(tokenizer, generation_config, *model_configs),
        *(config.get("stop_tokens") or ()),
    ]
    config["stop_tokens"] = list(dict.fromkeys(stop_tokens)) or None
    # Older Hub models define their EOS token only in config.json.
    if not config["eos_token"]:
        config["eos_token"] = next(_iter_eos_tokens(tokenizer, *model_configs), None)
    config["chat_template"] = _read_chat_template(source, config)
    config["hub_revision"] = source.hub_revision or config.get("hub_revision")
