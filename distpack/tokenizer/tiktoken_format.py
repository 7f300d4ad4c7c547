"""Converts a byte-level BPE tokenizer to the ranks, pattern and special tokens of tiktoken.

tiktoken stores no merges. It emits a word that is a token as that token. In any other word, it
repeatedly joins the two neighbors whose concatenation has the lowest id. That equals BPE if ids
increase with merge rank, and if the merges turn each token's own bytes into that token: the bytes
between two token boundaries are merged as they would be alone, so the only pair that can
concatenate to a token is the pair of its merge.
"""

import random
import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distpack.tokenizer.dropped_characters import can_drop_characters
from distpack.tokenizer.files import Json, TokenizerFiles, hide_special_tokens
from distpack.tokenizer.pre_tokenization.character_sets import build_membership_mask
from distpack.tokenizer.pre_tokenization.patterns import (
    SPLIT_PATTERNS,
    UnsupportedPipelineError,
    can_match_empty,
    escape_literal,
    is_named_pattern,
    replace_atoms,
)
from distpack.tokenizer.pre_tokenization.pipeline import (
    build_partial_tokenizer,
    flatten_component,
    is_byte_level,
)
from distpack.tokenizer.token_bytes import BYTES_BY_CHARACTER, decode_byte_level_token

_PROBE_FRAGMENTS = (
    *"aZ09 \n\r\t'.,:/_-<|éß²½\u0301\u00a0\u0085\u2028\u3000\u200d\0\x1c\x7fяहि्中한😀",
    *("'s", "'LL", "  ", "\r\n", "12345", " the", "Word", "..."),
)
_PROBE_TOKEN_COUNT = 20_000
_PROBE_PARTS_PER_TEXT = 20


class UnsupportedTokenizerError(Exception):
    """tiktoken cannot give this tokenizer's ids. The message is a clause that says why."""


class TiktokenEncoding(NamedTuple):
    """The keyword arguments of `tiktoken.Encoding`."""

    pat_str: str
    mergeable_ranks: dict[bytes, int]
    special_tokens: dict[str, int]


def _convert_atom(atom: str) -> str:
    r"""Return `atom`, as code point ranges if it has `\w`, which the engines define differently."""
    if not {r"\w", r"\W"} & set(re.findall(r"\\.", atom, re.S)):
        return atom
    edges = np.flatnonzero(np.diff(build_membership_mask(atom), prepend=False, append=False))
    ranges = (rf"\x{{{start:x}}}-\x{{{end - 1:x}}}" for start, end in edges.reshape(-1, 2))
    return f"[{''.join(ranges)}]"


def _convert_split(split: Json) -> str:
    rule = split["behavior"], split["invert"]
    if rule[0] != "Isolated" and rule != ("Removed", True):
        raise UnsupportedTokenizerError(f"its split has the behavior {rule[0]}")
    pattern = split["pattern"].get("Regex") or escape_literal(split["pattern"].get("String", ""))
    if is_named_pattern(pattern):
        return pattern
    try:
        if can_match_empty(pattern):
            raise UnsupportedTokenizerError("its split pattern can match the empty string")
    except UnsupportedPipelineError as error:
        raise UnsupportedTokenizerError(
            f"its split pattern uses syntax that tiktoken may interpret differently ({error})"
        ) from None
    pattern = replace_atoms(pattern, _convert_atom)
    # tiktoken discards the text between matches, which an isolating split keeps as words.
    return rf"{pattern}|(?:(?!{pattern})[\s\S])+" if rule[0] == "Isolated" else pattern


def _convert_pipeline(spec: Json) -> str:
    """Return the one pattern that has the effect of the normalizer and the pre-tokenizer."""
    if normalizer := next(flatten_component(spec["normalizer"]), None):
        raise UnsupportedTokenizerError(f"it normalizes text ({normalizer['type']})")
    *steps, byte_level = flatten_component(spec["pre_tokenizer"])  # no step may follow ByteLevel
    step_count = len(steps) + byte_level.get("use_regex", True)
    if step_count > 1 or any(step["type"] != "Split" for step in steps):
        step_types = ", ".join(step["type"] for step in [*steps, byte_level])
        raise UnsupportedTokenizerError(f"its pre-tokenizer ({step_types}) is not a single pattern")
    if byte_level["add_prefix_space"]:
        raise UnsupportedTokenizerError("it adds a space before the text (add_prefix_space)")
    if steps:
        return _convert_split(steps[0])
    return SPLIT_PATTERNS["gpt2"] if step_count else r"[\s\S]+"


def _convert_added_tokens(added_tokens: list[Json]) -> dict[str, int]:
    for token in added_tokens:
        if not token["special"]:
            raise UnsupportedTokenizerError(f"its added token {token['content']!r} is not special")
        if flag := next(filter(token.get, ("lstrip", "rstrip", "single_word")), None):
            raise UnsupportedTokenizerError(f"its special token {token['content']!r} sets {flag}")
    special_tokens = {token["content"]: token["id"] for token in added_tokens}
    for prefix, text in pairwise(sorted(special_tokens)):
        if text.startswith(prefix):  # tiktoken would match either one
            raise UnsupportedTokenizerError(f"its special token {text!r} starts with {prefix!r}")
    return special_tokens


def _convert_model(spec: Json, special_tokens: dict[str, int]) -> dict[bytes, int]:
    model = hide_special_tokens(spec)
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnsupportedTokenizerError("its tokens have a prefix or a suffix")
    vocab = {
        token: token_id
        for token, token_id in spec["model"]["vocab"].items()
        if token not in special_tokens
    }
    if can_drop_characters({**spec, "model": {**model, "unk_token": None, "byte_fallback": False}}):
        raise UnsupportedTokenizerError("it has no token for some bytes")
    for earlier, later in pairwise(left + right for left, right in model["merges"]):
        if vocab[later] < vocab[earlier]:
            raise UnsupportedTokenizerError(
                f"its ids are not in merge order: {later!r} (id {vocab[later]}) is merged after "
                f"{earlier!r} (id {vocab[earlier]})"
            )
    merging_model = build_partial_tokenizer(model={**model, "ignore_merges": False}).model
    for token, token_id in vocab.items():
        part_count = len(merging_model.tokenize(token))
        # A token that is left in three parts can only match a whole word, as with ignore_merges.
        is_reachable = part_count == 1 or (part_count > 2 and model["ignore_merges"])
        if not is_reachable or not BYTES_BY_CHARACTER.keys() >= set(token):
            raise UnsupportedTokenizerError(
                f"its merges do not produce its token {token!r} (id {token_id})"
            )
    ranks = {decode_byte_level_token(token): token_id for token, token_id in vocab.items()}
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def convert_to_tiktoken(tokenizer: TokenizerFiles) -> TiktokenEncoding:
    """Return the equivalent encoding, or raise `UnsupportedTokenizerError`."""
    spec = tokenizer.spec
    if spec["model"]["type"] != "BPE":
        raise UnsupportedTokenizerError(f"its model is {spec['model']['type']}, not BPE")
    if not is_byte_level(spec):
        raise UnsupportedTokenizerError("it merges characters, not bytes")
    pattern = _convert_pipeline(spec)
    special_tokens = _convert_added_tokens(spec["added_tokens"])
    return TiktokenEncoding(pattern, _convert_model(spec, special_tokens), special_tokens)


def _build_probe_texts(encoding: TiktokenEncoding) -> list[str]:
    """Return texts that mix tokens of the vocabulary with edge cases of split patterns."""
    rng = random.Random(0)
    tokens = [token.decode(errors="ignore") for token in encoding.mergeable_ranks]
    parts = rng.choices(tokens, k=_PROBE_TOKEN_COUNT) + list(encoding.special_tokens)
    parts += rng.choices(_PROBE_FRAGMENTS, k=_PROBE_TOKEN_COUNT)
    rng.shuffle(parts)
    starts = range(0, len(parts), _PROBE_PARTS_PER_TEXT)
    return ["".join(parts[start : start + _PROBE_PARTS_PER_TEXT]) for start in starts]


def check_with_tiktoken(tokenizer: TokenizerFiles, encoding: TiktokenEncoding) -> int:
    """Raise unless tiktoken and `tokenizers` agree on generated texts. Return their count."""
    import tiktoken

    try:
        converted = tiktoken.Encoding("export", **encoding._asdict())
    except ValueError as error:
        raise UnsupportedTokenizerError(f"tiktoken rejects it ({str(error):.200})") from None
    texts = _build_probe_texts(encoding)
    for text in texts:
        expected_ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
        if converted.encode(text, allowed_special="all") != expected_ids:
            raise UnsupportedTokenizerError(f"tiktoken gives other ids for {text!r}")
    return len(texts)
