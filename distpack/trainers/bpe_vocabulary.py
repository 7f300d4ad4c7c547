"""The tokens and merges of a BPE model in training, and those that it starts with."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distpack.tokenizer.files import Json
from distpack.tokenizer.pre_tokenization.characters import CONTINUES_WORD, ENDS_WORD
from distpack.trainers.errors import SpecialTokenCollisionError, VocabSizeError
from distpack.trainers.long_words import DEFAULT_MAX_TOKEN_LENGTH
from distpack.trainers.options import BpeOptions, ModelContext


@dataclass
class Vocabulary:
    """The tokens and merges so far.

    No merge may produce one of `reserved_tokens`. Such a pair is an error if `raise_on_collision`
    is set, and is otherwise excluded from the ranking, as is a token that fails `token_filter`.
    """

    token_ids: dict[str, int]
    prefix: str
    reserved_tokens: set[str]
    raise_on_collision: bool
    extends_base_model: bool
    token_filter: Callable[[str], bool] | None = None
    merges: list[tuple[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = [""] * (max(self.token_ids.values(), default=-1) + 1)
        for token, token_id in self.token_ids.items():
            self.tokens[token_id] = token
        self._merged_pairs: set[tuple[int, int]] = set()

    def add_token(self, token: str) -> int:
        """Return the id of `token`, appending it if it is new."""
        if token not in self.token_ids:
            self.token_ids[token] = len(self.tokens)
            self.tokens.append(token)
        return self.token_ids[token]

    def add_merge(self, left: int, right: int) -> int | None:
        """Record a merge and return the id of its token, or return None if it is excluded."""
        token = self.tokens[left] + self.tokens[right].removeprefix(self.prefix)
        if token in self.reserved_tokens:
            if self.raise_on_collision:
                raise SpecialTokenCollisionError(token)
            return None
        if self.extends_base_model and token in self.token_ids:
            return None
        if self.token_filter and not self.token_filter(token):
            return None
        if (left, right) not in self._merged_pairs:
            self._merged_pairs.add((left, right))
            self.merges.append((self.tokens[left], self.tokens[right]))
        return self.add_token(token)

    def build_model(self, initial_model: Json) -> Json:
        """Return the `model` object of `tokenizer.json`."""
        merges = [*initial_model["merges"], *self.merges]
        return {**initial_model, "vocab": self.token_ids, "merges": merges}


class InitialState(NamedTuple):
    """What a worker needs to convert its words to ids and index their pairs."""

    model: Json
    reserved_ids: list[int]
    token_lengths: np.ndarray  # has `vocab_size` items
    max_token_length: int


def _add_alphabet(
    vocabulary: Vocabulary,
    options: BpeOptions,
    character_keys: list[int],
    character_counts: Counter[str],
) -> None:
    weights = {**character_counts, **dict.fromkeys(options.initial_alphabet, float("inf"))}
    ranked_characters = sorted(weights, key=lambda character: (-weights[character], character))
    alphabet = set(ranked_characters[: options.limit_alphabet])
    affixed_tokens = [
        vocabulary.prefix * bool(key & CONTINUES_WORD)
        + chr(key >> 2)
        + (options.end_of_word_suffix or "") * bool(key & ENDS_WORD)
        for key in character_keys
        if chr(key >> 2) in alphabet
    ]
    for token in [*sorted(alphabet), *affixed_tokens]:
        if token in vocabulary.reserved_tokens and vocabulary.raise_on_collision:
            raise SpecialTokenCollisionError(token)
        vocabulary.add_token(token)


def _add_missing_characters(
    vocabulary: Vocabulary, vocab_size: int, character_counts: Counter[str]
) -> None:
    """Add the most frequent characters that the base model lacks, in up to half of the free ids."""
    missing_characters = sorted(
        character_counts.keys() - vocabulary.token_ids.keys(),
        key=lambda character: (-character_counts[character], character),
    )
    for character in missing_characters[: max(vocab_size - len(vocabulary.tokens), 0) // 2]:
        vocabulary.add_token(character)


def build_vocabulary(
    options: BpeOptions,
    context: ModelContext,
    character_keys: list[int],
    character_counts: Counter[str],
) -> tuple[Vocabulary, InitialState]:
    """Return the vocabulary before the first merge, for words with these characters."""
    model: Json = context.base_model or {
        "type": "BPE",
        "continuing_subword_prefix": options.continuing_subword_prefix,
        "end_of_word_suffix": options.end_of_word_suffix,
        "vocab": {},
        "merges": [],
    }
    reserved_tokens = [token.content for token in options.special_tokens] + context.byte_tokens
    prefix = model["continuing_subword_prefix"] or ""
    vocabulary = Vocabulary(
        token_ids=dict(model["vocab"]),
        prefix=prefix,
        reserved_tokens=set(reserved_tokens),
        raise_on_collision=context.has_user_special_tokens,
        extends_base_model=bool(context.base_model),
    )
    reserved_ids = [vocabulary.add_token(token) for token in reserved_tokens]
    if not context.base_model:
        _add_alphabet(vocabulary, options, character_keys, character_counts)
    elif not prefix and not model["end_of_word_suffix"]:
        _add_missing_characters(vocabulary, options.vocab_size, character_counts)
    if len(vocabulary.tokens) > options.vocab_size:
        raise VocabSizeError(options.vocab_size, len(vocabulary.tokens))

    token_lengths = np.ones(options.vocab_size, np.int64)
    if context.base_model:
        token_lengths[: len(vocabulary.tokens)] = list(map(len, vocabulary.tokens))
    initial_model = {**model, "vocab": dict(vocabulary.token_ids)}
    max_token_length = options.max_token_length or DEFAULT_MAX_TOKEN_LENGTH
    return vocabulary, InitialState(initial_model, reserved_ids, token_lengths, max_token_length)
