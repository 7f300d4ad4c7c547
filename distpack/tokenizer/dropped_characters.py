"""Finds the characters that a tokenizer would drop from a text.

Only BPE without an unknown token drops characters: it skips a symbol that its vocabulary lacks.
Text that a normalizer or pre-tokenizer removes by design never reaches the model, or this check.
"""

import json

import numpy as np
from tokenizers import Tokenizer

from distpack.errors import InvalidRecordError
from distpack.kernels.ragged import Ragged
from distpack.tokenizer.files import BYTE_TOKENS, Json, TokenizerFiles
from distpack.tokenizer.models.bpe import BpeModel
from distpack.tokenizer.pre_tokenization.characters import BYTE_ALPHABET, words_to_code_points
from distpack.tokenizer.pre_tokenization.pipeline import is_byte_level
from distpack.tokenizer.pre_tokenization.text_batch import Spans
from distpack.tokenizer.pre_tokenization.word_table import WordCache

_BYTES_ABSENT_FROM_UTF8 = [0xC0, 0xC1, *range(0xF5, 0x100)]
_PLACEHOLDER_TOKEN = "\0dropped\0"


class DroppedCharacterError(InvalidRecordError):
    def __init__(self, character: str) -> None:
        super().__init__(character)

    def __str__(self) -> str:
        return (
            f"the tokenizer cannot represent {self.args[0]!r} (U+{ord(self.args[0]):04X}) and "
            "would drop it. Use a tokenizer that has this character or an unknown token, or pass "
            "--allow-dropped characters"
        )


def can_drop_characters(spec: Json) -> bool:
    """Return False if the model has a token for every possible text."""
    model = spec["model"]
    if model["type"] != "BPE" or model.get("unk_token") in model["vocab"]:
        return False
    special_tokens = {token["content"] for token in spec["added_tokens"] if token["special"]}

    def has_tokens(tokens: list[str]) -> bool:
        return all(token in model["vocab"] and token not in special_tokens for token in tokens)

    if model.get("byte_fallback") and has_tokens(list(BYTE_TOKENS)):
        return False
    return not is_byte_level(spec) or not has_tokens(
        [
            prefix + chr(code_point) + suffix
            for code_point in np.delete(BYTE_ALPHABET, _BYTES_ABSENT_FROM_UTF8)
            for prefix in {"", model.get("continuing_subword_prefix") or ""}
            for suffix in {"", model.get("end_of_word_suffix") or ""}
        ]
    )


def get_check_key(tokenizer: TokenizerFiles) -> tuple[str, ...]:
    """Return the values that distinguish a fingerprint from one of an unchecked, older encoding."""
    return ("checked for dropped characters",) if can_drop_characters(tokenizer.spec) else ()


class WordChecker:
    """Checks each distinct word once. Occurrences are counted only after a word has failed."""

    def __init__(self, model: BpeModel, byte_level: bool, allow_dropped: bool) -> None:
        self._model, self._byte_level, self._allow_dropped = model, byte_level, allow_dropped
        self._dropped_cache: WordCache | None = None

    def _find_dropped_characters(self, words: Ragged) -> Ragged:
        symbols = words_to_code_points(words, self._byte_level)
        is_dropped = self._model.find_dropped_symbols(symbols)
        if self._byte_level:
            symbols = words_to_code_points(words, byte_level=False)
            character_starts = np.flatnonzero(words.flat & 0xC0 != 0x80)
            is_dropped = np.logical_or.reduceat(is_dropped, character_starts)
        positions = np.flatnonzero(is_dropped)
        return Ragged(symbols.values[positions], np.searchsorted(positions, symbols.offsets))

    def check_new_words(self, words: Ragged, symbols: Ragged) -> None:
        """Check the misses of the word cache. `symbols` is `words` as the model reads them."""
        if self._dropped_cache or not self._model.find_dropped_symbols(symbols).any():
            return
        if not self._allow_dropped:
            raise DroppedCharacterError(chr(self._find_dropped_characters(words).values[0]))
        self._dropped_cache = WordCache(self._find_dropped_characters, np.int32)

    def count_dropped_characters(self, words: Spans) -> int:
        if self._dropped_cache is None:
            return 0
        word_ids = self._dropped_cache.look_up_words(words)
        offsets = self._dropped_cache.results.offsets
        return int((offsets[word_ids + 1] - offsets[word_ids]).sum())


class TextChecker:
    """Checks whole texts with `tokenizers`, by giving the model an unknown token to emit."""

    def __init__(self, spec: Json, allow_dropped: bool) -> None:
        vocab = {token: index for index, token in enumerate(spec["model"]["vocab"])}
        self._placeholder_id = vocab[_PLACEHOLDER_TOKEN] = len(vocab)
        overrides = {"merges": [], "unk_token": _PLACEHOLDER_TOKEN, "fuse_unk": False}
        model = {**spec["model"], **overrides, "vocab": vocab}
        self._tokenizer = Tokenizer.from_str(json.dumps({**spec, "model": model}))
        self._tokenizer.encode_special_tokens = True
        self._allow_dropped = allow_dropped

    def count_dropped_characters(self, text: str) -> int:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        positions = {
            end - 1
            for token_id, (_, end) in zip(encoding.ids, encoding.offsets)
            if token_id == self._placeholder_id
        }
        if positions and not self._allow_dropped:
            raise DroppedCharacterError(text[min(positions)])
        return len(positions)
