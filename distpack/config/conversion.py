"""Converts users' values to configuration objects, and those to the values that are stored."""

import os
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from distpack.config import (
    CONFIG_CLASSES,
    THINK_TAGS,
    ComparisonConfig,
    PackingConfig,
    Source,
    format_flag,
)
from distpack.errors import DistpackError

# Any other setting is omitted at its default, so that a job that does not use it keeps its
# fingerprint, and with it its finished output and resumable state.
_FIRST_RELEASE_SETTINGS = {
    *("text_field", "input_format", "skip_bad", "seed"),
    *("model", "vocab_size", "split", "like", "extend", "trainer", "special_tokens"),
    *("min_frequency", "max_token_length", "max_words", "train_sample", "tokenizer", "seq_len"),
    *("eos", "task", "format", "strategy", "overflow", "max_sequences", "min_length", "separator"),
    *("shuffle", "shard_tokens", "validation", "token_budget", "max_epochs", "chat_template"),
    *("template_args", "template_date", "allow_markers", "layout"),
}
_BYTE_SETTINGS = ("sample_bytes", "train_sample", "superword_sample")
_FIRST_RELEASE_SOURCE_KEYS = {"name", "path", "weight", "text_field", "replay"}
_QUANTITY_SETTINGS = (*_BYTE_SETTINGS, "token_budget", "shard_tokens", "max_words")
_QUANTITY_PATTERN = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d\d?)?) *([kmgt]?)(b?)", re.I)


def serialize_config(config: Struct) -> dict[str, Any]:
    """Return `config` as JSON values in field order, for the manifest and for fingerprints."""
    values = msgspec.to_builtins(config)
    is_source = isinstance(config, Source)
    retained_names = _FIRST_RELEASE_SOURCE_KEYS if is_source else _FIRST_RELEASE_SETTINGS
    for field in msgspec.structs.fields(config):
        is_default = getattr(config, field.name) == field.default
        if is_default and field.name not in retained_names:
            del values[field.name]
    if isinstance(config, PackingConfig) and not config.allow_markers:
        values["allow_markers"] = THINK_TAGS  # the first release's default, which fingerprints hash
    return values


def _is_list_type(info: msgspec.inspect.Type) -> bool:
    if isinstance(info, msgspec.inspect.Metadata):
        return _is_list_type(info.type)
    members = getattr(info, "types", ())
    return isinstance(info, msgspec.inspect.VarTupleType) or any(map(_is_list_type, members))


_LIST_SETTINGS = {"inputs"} | {
    field.name
    for config_class in (Source, ComparisonConfig, *CONFIG_CLASSES["run"])
    for field in msgspec.inspect.type_info(config_class).fields  # type: ignore[attr-defined]
    if _is_list_type(field.type)
}


def _normalize_value(name: str, value: Any) -> Any:
    """Accept path objects, one item for a list, and quantities such as 10GB or 1.5B."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "field_map" and isinstance(value, Mapping):
        return [f"{key}={field or ''}" for key, field in value.items()]
    if isinstance(value, list | tuple):
        return [_normalize_value("", item) for item in value]
    if not isinstance(value, str):
        return value
    if name in _LIST_SETTINGS:
        return [value]
    is_quantity = name in _QUANTITY_SETTINGS or (name == "validation" and value[-1:].isalpha())
    if is_quantity and (match := _QUANTITY_PATTERN.fullmatch(value)):
        number, prefix, b_suffix = match.groups()
        # A lone B means bytes for a size in bytes, and billions otherwise.
        prefix = prefix.lower() or ("g" if b_suffix and name not in _BYTE_SETTINGS else " ")
        return round(float(number) * 1000 ** " kmgt".index(prefix))
    return value


def convert_settings[Config: Struct](
    values: Mapping[str, Any], config_class: type[Config], origin: str = ""
) -> Config:
    """Validate `values` as a `config_class`. `origin` locates settings that have no flag."""
    normalized_values = {name: _normalize_value(name, value) for name, value in values.items()}
    try:
        return msgspec.convert(normalized_values, config_class, strict=False)
    except msgspec.ValidationError as error:
        cause, _, field_path = str(error).partition(" - at `$.")
        name = re.split(r"\W", field_path)[0]
        command = "compare" if config_class is ComparisonConfig else "run"
        setting = f"{name}={values[name]!r}" if name else "settings"
        raise DistpackError(
            f"Invalid {setting} ({origin or format_flag(name)}): {cause}. "
            f"See distpack {command} --help for the valid values."
        ) from None
