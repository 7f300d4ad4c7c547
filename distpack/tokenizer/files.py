"""Loads and serializes tokenizer files, and reads their boundary tokens and special tokens."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer

from distpack.errors import DistpackError
from distpack.formats.boundary_tokens import BoundaryTokens
from distpack.tokenizer.conversion import convert_vocabulary
from distpack.tokenizer.metadata import STANDARD_ROLES, apply_metadata
from distpack.tokenizer.sources import is_vocabulary_file, resolve_source

type Json = dict[str, Any]

# The byte-fallback tokens, indexed by byte value.
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))

# The other keys of tokenizer_config.json are dropped: they may select a class that changes ids.
_RETAINED_CONFIG_KEYS = (
    *STANDARD_ROLES,
    "extra_special_tokens",
    "additional_special_tokens",
    "stop_tokens",
    "chat_template",
    "model_max_length",
    "padding_side",
    "hub_revision",
)


def get_vocab(model: Json) -> dict[str, int]:
    if model["type"] == "Unigram":
        return {piece: piece_id for piece_id, (piece, _) in enumerate(model["vocab"])}
    return model["vocab"]


def get_unknown_token(model: Json) -> str | None:
    if model["type"] == "Unigram":
        return None if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]
    return model.get("unk_token")


def get_max_token_id(spec: Json) -> int:
    max_model_id = max(get_vocab(spec["model"]).values(), default=0)
    return max([max_model_id, *(token["id"] for token in spec["added_tokens"])])


def get_id_dtype(spec: Json) -> np.dtype:
    return np.dtype(np.uint16 if get_max_token_id(spec) <= 0xFFFF else np.int32)


def hide_special_tokens(spec: Json) -> Json:
    """Return a copy of the model that emits no special token except the unknown token."""
    model = dict(spec["model"])
    special_tokens = {token["content"] for token in spec["added_tokens"] if token["special"]}
    special_tokens -= {get_unknown_token(model)}
    # Renaming preserves every id and score. No text contains a placeholder by accident.
    placeholders = {token: f"\U0010ffff\0 \n{token}\n \0\U0010ffff" for token in special_tokens}
    if model["type"] == "Unigram":
        model["vocab"] = [
            (placeholders.get(piece, piece), score) for piece, score in model["vocab"]
        ]
        return model
    model["vocab"] = vocab = dict(model["vocab"])
    for token in special_tokens & vocab.keys():
        vocab[placeholders[token]] = vocab.pop(token)
    if model["type"] == "BPE":
        prefix_length = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if left not in special_tokens
            and right not in special_tokens
            and left + right[prefix_length:] not in special_tokens
        ]
    return model


@dataclass(frozen=True)
class TokenizerFiles:
    """The contents of `tokenizer.json` (`text`) and of `tokenizer_config.json` (`config`).

    `text` is in the current format of `tokenizers`, with no truncation, padding or dropout.
    """

    text: str
    config: Json

    @cached_property
    def spec(self) -> Json:
        return msgspec.json.decode(self.text)

    @cached_property
    def backend_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerFiles, (self.text, self.config)

    @classmethod
    def from_backend(cls, tokenizer: Tokenizer, config: Json) -> TokenizerFiles:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        # `AutoTokenizer` would append a listed token that a new vocabulary lacks.
        listed_tokens = config.get("additional_special_tokens") or ()
        listed_tokens = [
            token for token in listed_tokens if tokenizer.token_to_id(token) is not None
        ]
        config = config | {"additional_special_tokens": listed_tokens or None}
        retained_config = {
            key: config[key] for key in _RETAINED_CONFIG_KEYS if config.get(key) is not None
        }
        files = cls(tokenizer.to_str(), retained_config)
        files.__dict__["backend_tokenizer"] = tokenizer
        return files

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The token of each role, as `transformers` passes them to a chat template."""
        roles = {role: self.config[role] for role in STANDARD_ROLES if role in self.config}
        return roles | self.config.get("extra_special_tokens", {})

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """Every `eos_token_id` of `generation_config.json` and `config.json`, in that order.

        `config` stores them as tokens, which remain valid when `--like` assigns new ids.
        """
        token_ids = map(self.backend_tokenizer.token_to_id, self.config.get("stop_tokens", ()))
        return tuple(token_id for token_id in token_ids if token_id is not None)

    def with_config(self, **settings: Any) -> TokenizerFiles:
        files = TokenizerFiles(self.text, {**self.config, **settings})
        files.__dict__["backend_tokenizer"] = self.backend_tokenizer
        return files

    def with_boundary_roles(self, bos: str | None, eos: str | None) -> TokenizerFiles:
        """Return the tokenizer with `--bos` and `--eos` as its `bos_token` and `eos_token`."""
        roles = {"bos_token": bos, "eos_token": eos}
        # `is_cls_token` infers the role only while the config has no `bos_token`.
        if bos and (ids := self.get_post_processor_ids()[0]) and self.is_cls_token(ids[0]):
            roles["cls_token"] = self.backend_tokenizer.id_to_token(ids[0])
        return self.with_config(**{role: token for role, token in roles.items() if token})

    @property
    def pad_id(self) -> int:
        """The id of `pad_token`, or else of `eos_token`, or else 0."""
        token = self.config.get("pad_token") or self.config.get("eos_token")
        return self.backend_tokenizer.token_to_id(token or "") or 0

    def serialize_files(self) -> dict[str, bytes]:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **self.config}
        config["clean_up_tokenization_spaces"] = False
        config_json = json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n"
        return {"tokenizer.json": self.text.encode(), "tokenizer_config.json": config_json.encode()}

    def token_to_id(self, token: str, flag: str) -> int:
        """Return the id of `token`. If it has none, raise an error that names `flag`."""
        token_id = self.backend_tokenizer.token_to_id(token)
        if token_id is None:
            added_tokens = self.backend_tokenizer.get_added_tokens_decoder().values()
            examples = ", ".join([entry.content for entry in added_tokens][:8]) or "none"
            raise DistpackError(
                f"{token!r} is not a token of this tokenizer. Pass a token in its vocabulary "
                f"to {flag} (its added tokens: {examples})."
            )
        return token_id

    def get_post_processor_ids(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ids that the post-processor adds before and after a text."""
        probe = self.backend_tokenizer.encode("", add_special_tokens=False)
        probe.pad(1, pad_id=0xFFFFFFFF)
        ids = self.backend_tokenizer.post_process(probe).ids
        probe_index = ids.index(0xFFFFFFFF)
        return tuple(ids[:probe_index]), tuple(ids[probe_index + 1 :])

    def is_cls_token(self, token_id: int) -> bool:
        """Return whether `token_id` is a CLS token, which starts every input, rather than a BOS."""
        tokenizer = self.backend_tokenizer
        token = tokenizer.id_to_token(token_id) or ""
        if "cls_token" in self.config or "bos_token" in self.config:
            return token == self.config.get("cls_token")
        # A lone tokenizer.json has no roles. RoBERTa's CLS token is `<s>`, as is Llama's BOS.
        is_masked_model = token == "<s>" and tokenizer.token_to_id("<mask>") is not None
        return is_masked_model or "cls" in token.lower()

    def get_boundary_tokens(self, eos: str | None, bos: str | None = None) -> BoundaryTokens:
        """Return the tokens that the post-processor adds before and after a document.

        The suffix is the EOS token if `eos` is given or if the post-processor adds no suffix.
        The prefix is `bos` if it is given.
        """
        prefix_ids, suffix_ids = self.get_post_processor_ids()
        wraps = bool(prefix_ids and suffix_ids) and self.is_cls_token(prefix_ids[0])
        if bos:
            prefix_ids = (self.token_to_id(bos, "--bos"),)
        if suffix_ids and eos is None:
            return BoundaryTokens(prefix_ids, suffix_ids, wraps_each_sequence=wraps)
        eos_token = eos or self.config.get("eos_token")
        if eos_token is None:
            raise DistpackError(
                "The tokenizer defines no eos_token to end each document. Specify one with --eos, "
                "such as --eos '<|endoftext|>'."
            )
        suffix_ids = (self.token_to_id(eos_token, "--eos"),)
        return BoundaryTokens(prefix_ids, suffix_ids, wraps_each_sequence=wraps)


def load_tokenizer(name: str) -> TokenizerFiles:
    """Load from a tokenizer file, a directory of them, or a Hub repository (`ID[@REVISION]`)."""
    source = resolve_source(name)
    config = source.read_config("tokenizer_config.json")
    file_name = source.selected_file_name or "tokenizer.json"
    if is_vocabulary_file(file_name) or (tokenizer_json := source.read_text(file_name)) is None:
        tokenizer = convert_vocabulary(source, config)
    else:
        try:
            tokenizer = Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # `tokenizers` raises no subclass
            if file_name == "tokenizer.json":
                raise source.build_read_error(file_name, error) from None
            raise DistpackError(
                f"{source.display_name!r} is not a tokenizer file ({error}). Pass a "
                "tokenizer.json, a directory that contains one, or the id of a Hub model."
            ) from None
    try:
        apply_metadata(tokenizer, source, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise source.build_read_error("a token entry is malformed", repr(error)) from None
    files = TokenizerFiles.from_backend(tokenizer, config)
    prefix_ids, suffix_ids = files.get_post_processor_ids()
    if prefix_ids and suffix_ids and not files.is_cls_token(prefix_ids[0]):
        # These keys also change the job fingerprint: format 1 repeated both tokens at every cut.
        return files.with_config(add_bos_token=True, add_eos_token=True)
    return files
