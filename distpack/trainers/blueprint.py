"""Determines every component of a new tokenizer except its vocabulary, before any text is read."""

from dataclasses import dataclass

import msgspec
from tokenizers import AddedToken, pre_tokenizers

from distpack import storage
from distpack.config import TrainingConfig, format_flag
from distpack.errors import DistpackError
from distpack.tokenizer.files import Json, TokenizerFiles, get_unknown_token, load_tokenizer
from distpack.tokenizer.metadata import ADDED_TOKEN_FLAGS
from distpack.tokenizer.models.bpe import find_safe_split
from distpack.tokenizer.pre_tokenization.pipeline import (
    build_partial_tokenizer,
    flatten_component,
    is_byte_level,
)
from distpack.trainers.default_pipeline import build_default_pipeline
from distpack.trainers.errors import SpecialTokenCollisionError, VocabSizeError
from distpack.trainers.options import (
    ModelContext,
    Options,
    build_options,
    decode_trainer_json,
    get_trainer_name,
)
from distpack.trainers.special_tokens import find_unknown_token, infer_roles, list_reserved_tokens

_TRAINER_NAMES = {
    "bpe": "BpeTrainer",
    "wordpiece": "WordPieceTrainer",
    "wordlevel": "WordLevelTrainer",
    "unigram": "UnigramTrainer",
}
_DEFAULT_SPECIAL_TOKENS = {
    "bpe": ["<|endoftext|>"],
    "wordpiece": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    "wordlevel": ["[UNK]", "[EOS]"],
    "unigram": ["<unk>", "<s>", "</s>"],
}
_DEFAULT_EOS_TOKENS = {
    "bpe": "<|endoftext|>",
    "wordpiece": "[SEP]",
    "wordlevel": "[EOS]",
    "unigram": "</s>",
}
_COMPONENT_NAMES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class TokenizerBlueprint:
    """A tokenizer without its vocabulary.

    `spec` is a `tokenizer.json` whose model has only its type and the settings to inherit. Job
    fingerprints include the names and the order of these fields, and the keys of `pipeline`.
    """

    spec: Json
    config: Json
    options: Options
    context: ModelContext
    safe_split: str | None = None

    @property
    def pipeline(self) -> Json:
        """The settings on which word counts depend."""
        added_tokens = [{**token, "id": 0} for token in self.spec["added_tokens"]]
        return {
            "normalizer": self.spec["normalizer"],
            "pre_tokenizer": self.spec["pre_tokenizer"],
            "added_tokens": [] if all(token["special"] for token in added_tokens) else added_tokens,
            # Only BPE reads a byte-level pipeline's words as raw bytes.
            "model": {"type": "BPE" if self.context.byte_level else None},
            "safe_split": self.safe_split,
        }

    def build_tokenizer(self, model: Json) -> TokenizerFiles:
        """Return the tokenizer for `model`, with the post-processor's token ids updated."""
        spec = {**self.spec, "model": {**model, **self.spec["model"]}}
        tokenizer = build_partial_tokenizer(**{**spec, "post_processor": None})
        post_processor = msgspec.json.decode(msgspec.json.encode(spec["post_processor"]))
        for processor in flatten_component(post_processor):
            for role in {"cls", "sep"} & processor.keys():
                processor[role][1] = tokenizer.token_to_id(processor[role][0])
            for entry in processor.get("special_tokens", {}).values():
                entry["ids"] = list(map(tokenizer.token_to_id, entry["tokens"]))
        if post_processor:
            partial_tokenizer = build_partial_tokenizer(post_processor=post_processor)
            tokenizer.post_processor = partial_tokenizer.post_processor
        return TokenizerFiles.from_backend(tokenizer, self.config)

    def validate_boundary_tokens(self, eos: str | None, bos: str | None = None) -> None:
        """Raise before training if the tokenizer would have no token to terminate a document."""
        tokens = [token.content for token in self.options.special_tokens]
        placeholder_model = {
            "type": "WordLevel",
            "vocab": dict(zip(tokens, range(len(tokens)))),
            "unk_token": "",
        }
        blueprint = TokenizerBlueprint(
            {**self.spec, "model": {}}, self.config, self.options, self.context
        )
        tokenizer = blueprint.build_tokenizer(self.context.base_model or placeholder_model)
        tokenizer.get_boundary_tokens(eos, bos)


def _build_token_entry(token: str) -> Json:
    """Return the `added_tokens` entry of a special token, without its id."""
    added_token = AddedToken(token, special=True, normalized=False)
    return {"content": token, **{flag: getattr(added_token, flag) for flag in ADDED_TOKEN_FLAGS}}


def _add_eos_token(config: Json, model_type: str, option_values: Json, eos: str | None) -> Json:
    """Return `config` with an EOS token, which is appended to `option_values` if necessary."""
    tokens = [entry["content"] for entry in option_values["special_tokens"]]
    if "eos_token" in config or eos in tokens:
        return config
    eos_token = infer_roles(tokens).get("eos_token") or _DEFAULT_EOS_TOKENS[model_type]
    if eos_token not in tokens:
        option_values["special_tokens"].append(_build_token_entry(eos_token))
    return {**config, "eos_token": eos_token}


def _build_default_components(
    model_type: str, training: TrainingConfig, option_values: Json
) -> tuple[Json, Json, ModelContext]:
    """Return the spec, config and context of a new tokenizer, and complete `option_values`."""
    tokenizer = build_default_pipeline(model_type, training, option_values)
    spec = msgspec.json.decode(tokenizer.to_str())
    if "special_tokens" in option_values:
        entries = {entry["content"]: entry for entry in option_values["special_tokens"]}
    else:
        default_tokens = _DEFAULT_SPECIAL_TOKENS[model_type]
        entries = {token: _build_token_entry(token) for token in default_tokens}
    required_tokens = ["[CLS]", "[SEP]"] if model_type == "wordpiece" else []
    unknown_token = option_values.get("unk_token") or find_unknown_token(list(entries))
    if not is_byte_level(spec):
        unknown_token = unknown_token or ("<unk>" if model_type == "unigram" else "[UNK]")
        if unknown_token not in entries:
            entries = {unknown_token: _build_token_entry(unknown_token), **entries}
    for token in required_tokens:
        entries.setdefault(token, _build_token_entry(token))
    if model_type == "unigram":
        option_values["unk_token"] = unknown_token
    else:
        normalizer = tokenizer.normalizer
        for token in filter(None, entries):
            normalized = normalizer.normalize_str(token) if normalizer else token
            words = tokenizer.pre_tokenizer.pre_tokenize_str(normalized)
            is_excludable = training.split_pattern and len(token) > 1
            if [word for word, _ in words] == [token] and not is_excludable:
                raise SpecialTokenCollisionError(token)
    option_values["special_tokens"] = list(entries.values())
    context = ModelContext(
        byte_level=is_byte_level(spec),
        byte_fallback=model_type == "unigram",
        # A user's pattern may split no special token, so training excludes the merges that
        # would produce one, as it does for inherited tokens.
        has_user_special_tokens=not training.split_pattern,
    )
    return {**spec, "model": {}}, infer_roles(list(entries)), context


def _omit_keys(mapping: Json, *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}


def _inherit_components(
    base_tokenizer: TokenizerFiles, extend: bool, option_values: Json
) -> tuple[Json, Json, ModelContext]:
    """Return the spec, config and context of `base_tokenizer`, and complete `option_values`."""
    spec = {name: base_tokenizer.spec.get(name) for name in _COMPONENT_NAMES}
    model, added_tokens = base_tokenizer.spec["model"], base_tokenizer.spec["added_tokens"]
    if extend and model["type"] != "BPE":
        raise DistpackError(f"--extend requires a BPE tokenizer, got {model['type']}.")
    entries = {token["content"]: token for token in added_tokens}
    control_tokens = [get_unknown_token(model), *base_tokenizer.special_tokens_map.values()]
    for processor in flatten_component(spec["post_processor"]):
        control_tokens += [processor[role][0] for role in ("cls", "sep") if role in processor]
        for entry in processor.get("special_tokens", {}).values():
            control_tokens += entry["tokens"]
    control_entries = map(_build_token_entry, filter(None, control_tokens))
    for entry in [*control_entries, *option_values.get("special_tokens", ())]:
        entries.setdefault(entry["content"], entry)
    option_values["special_tokens"] = [_omit_keys(entry, "id") for entry in entries.values()]
    if model["type"] == "Unigram":
        option_values["unk_token"] = get_unknown_token(model)
    for name in {"continuing_subword_prefix", "end_of_word_suffix"} & model.keys():
        option_values[name] = model[name]
    spec["model"] = _omit_keys(model, "vocab", "merges", "unk_id")
    base_model = None
    if extend:
        # An added token keeps its id only if the model's vocabulary contains it too.
        added_token_ids = {token["content"]: token["id"] for token in added_tokens}
        base_model = {**model, "vocab": {**model["vocab"], **added_token_ids}}
    context = ModelContext(
        byte_level=is_byte_level(spec) and model["type"] == "BPE",
        byte_fallback=bool(model.get("byte_fallback")),
        has_user_special_tokens=False,
        base_model=base_model,
    )
    return spec, base_tokenizer.config, context


def _read_trainer_file(location: str) -> Options:
    content = storage.read_bytes(storage.normalize_location(location))
    options, word_counts = decode_trainer_json(content, storage.redact_uri(location))
    if word_counts:
        raise DistpackError(
            f'--trainer {storage.redact_uri(location)} has entries in "words", but a job counts '
            'the words of its input. Set "words" to {}.'
        )
    return options


def _validate_vocab_size(options: Options, context: ModelContext) -> None:
    if context.base_model:
        base_vocab = context.base_model["vocab"]
        new_token_count = sum(token.content not in base_vocab for token in options.special_tokens)
        min_vocab_size = len(base_vocab) + max(new_token_count, 1)
    else:
        required_tokens = {*getattr(options, "initial_alphabet", ()), *context.byte_tokens}
        required_tokens |= {token.content for token in options.special_tokens}
        min_vocab_size = len(required_tokens)
    if options.vocab_size < min_vocab_size:
        raise VocabSizeError(options.vocab_size, min_vocab_size)


def _validate_pipeline_settings(training: TrainingConfig) -> None:
    for name, conflicting_names in (
        ("split_pattern", ("split", "like", "extend")),
        ("max_digits", ("like", "extend")),
    ):
        for conflicting_name in conflicting_names:
            if getattr(training, name) and getattr(training, conflicting_name):
                raise DistpackError(
                    f"{format_flag(name)} and {format_flag(conflicting_name)} each set the "
                    "pipeline. Give only one."
                )


def build_blueprint(training: TrainingConfig, eos: str | None = None) -> TokenizerBlueprint:
    """Return the blueprint for `training`. `eos` is the job's `--eos`, if it also packs."""
    _validate_pipeline_settings(training)
    option_values: Json = {}
    settings_by_trainer = {_TRAINER_NAMES[training.model]: "--model"} if training.model else {}
    if training.trainer:
        file_options = _read_trainer_file(training.trainer)
        settings_by_trainer[get_trainer_name(file_options)] = "--trainer"
        option_values = {
            name: value
            for name, value in msgspec.to_builtins(file_options).items()
            if value not in ((), [])
        }
    base_tokenizer = None
    if base_location := training.like or training.extend:
        base_tokenizer = load_tokenizer(base_location)
        base_model_type = base_tokenizer.spec["model"]["type"].lower()
        settings_by_trainer[_TRAINER_NAMES[base_model_type]] = storage.redact_uri(base_location)
    if len(settings_by_trainer) > 1:
        conflict = " and ".join(
            f"{setting} implies {name}" for name, setting in settings_by_trainer.items()
        )
        raise DistpackError(f"The settings disagree on the model: {conflict}. Omit one of them.")
    trainer_name = next(iter(settings_by_trainer), "BpeTrainer")
    model_type = next(key for key, name in _TRAINER_NAMES.items() if name == trainer_name)
    for option_name in ("vocab_size", "min_frequency", "max_token_length"):
        if (value := getattr(training, option_name)) is not None:
            if not hasattr(build_options(trainer_name, {}), option_name):
                raise DistpackError(
                    f"{format_flag(option_name)} does not apply to {model_type}, got {value}. "
                    "Omit it."
                )
            option_values[option_name] = value
    if training.special_tokens is not None:
        option_values["special_tokens"] = list(map(_build_token_entry, training.special_tokens))

    spec, config, context = (
        _inherit_components(base_tokenizer, bool(training.extend), option_values)
        if base_tokenizer
        else _build_default_components(model_type, training, option_values)
    )
    if training.special_tokens is not None:
        config = _add_eos_token(config, model_type, option_values, eos)
    existing_tokens = {entry["content"] for entry in option_values["special_tokens"]}
    reserved_tokens = list_reserved_tokens(training.reserved_tokens, existing_tokens)
    option_values["special_tokens"] += map(_build_token_entry, reserved_tokens)
    if is_byte_level(spec) and model_type != "wordlevel":
        option_values["initial_alphabet"] = [
            *option_values.get("initial_alphabet", ()),
            *pre_tokenizers.ByteLevel.alphabet(),
        ]
    options = build_options(trainer_name, option_values)
    _validate_vocab_size(options, context)
    spec["added_tokens"] = [
        {"id": 0, **msgspec.to_builtins(token)} for token in options.special_tokens
    ]
    safe_split = None
    if base_tokenizer and not is_byte_level(spec):
        safe_split = find_safe_split(base_tokenizer.spec["model"])
    return TokenizerBlueprint(spec, config, options, context, safe_split)
