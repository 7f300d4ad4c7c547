"""Measures a trained vocabulary at smaller sizes, and finds its longest and rarest tokens.

A smaller vocabulary omits the last learned tokens. BPE merges in order, so undoing the last merges
in the encoded sample gives the smaller vocabulary's token count without encoding again. For the
other models, only the distinct words that had an omitted token are encoded again.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from distpack.formats.vocabulary_report import TokenEntry, VocabularyReport
from distpack.runtime.worker_group import WorkerGroup
from distpack.tokenizer.files import BYTE_TOKENS, Json, TokenizerFiles, get_vocab
from distpack.tokenizer.pre_tokenization.pipeline import build_partial_tokenizer, is_byte_level
from distpack.tokenizer.token_bytes import decode_byte_level_token

_VOCABULARY_FRACTIONS = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_LISTED_TOKEN_COUNT = 10


class EvaluationSample(NamedTuple):
    source_name: str
    texts: list[str]
    encodings: list[list[int]]


def _count_worker_tokens(worker: Any) -> np.ndarray | None:
    return worker.count_tokens() if hasattr(worker, "count_tokens") else None


def sum_token_counts(workers: WorkerGroup[Any], count_scale: int = 1) -> np.ndarray | None:
    """Return each token's count in the training text, if the workers hold it as tokens.

    `count_scale` is the factor by which the workers' counts exceed the true ones.
    """
    counts = [item for item in workers.query_all(_count_worker_tokens) if item is not None]
    return np.sum(counts, axis=0) // count_scale if counts else None


def _map_tokens_to_pairs(model: Json, base_model: Json | None) -> dict[str, list[str]]:
    """Return the pair that produces each token that training added, in merge order."""
    prefix = model.get("continuing_subword_prefix") or ""
    merges = model["merges"][len(base_model["merges"]) if base_model else 0 :]
    pairs: dict[str, list[str]] = {}
    for pair in merges:
        pairs.setdefault(pair[0] + pair[1].removeprefix(prefix), pair)
    return pairs


def _list_learned_tokens(spec: Json) -> list[str]:
    """Return the tokens that a model without merges could omit, most useful first."""
    model = spec["model"]
    if model["type"] == "Unigram":
        tokens = [piece for piece, _ in sorted(model["vocab"], key=lambda entry: -entry[1])]
    else:
        tokens = sorted(model["vocab"], key=model["vocab"].get)
    required_tokens = {*BYTE_TOKENS, *(token["content"] for token in spec["added_tokens"])}
    prefix = model.get("continuing_subword_prefix", "")
    min_length = 1 if model["type"] == "WordLevel" else 2
    return [
        token
        for token in tokens
        if token not in required_tokens and len(token.removeprefix(prefix)) >= min_length
    ]


def _count_tokens_with_fewer_merges(
    sample: EvaluationSample,
    vocab: dict[str, int],
    pairs: dict[str, list[str]],
    kept_counts: list[int],
) -> list[int]:
    """Return the sample's token count with the first `kept_count` merges, for each of them."""
    ids = list(chain.from_iterable(sample.encodings))
    counts, token_counts = np.bincount(ids, minlength=max(vocab.values()) + 1).tolist(), [len(ids)]
    for token, pair in reversed(pairs.items()):
        if count := counts[vocab[token]]:
            counts[vocab[pair[0]]] += count
            counts[vocab[pair[1]]] += count
        token_counts.append(token_counts[-1] + count)
    return [token_counts[len(pairs) - kept_count] for kept_count in kept_counts]


def _count_words(tokenizer: TokenizerFiles, texts: list[str]) -> Counter[str]:
    normalizer = tokenizer.backend_tokenizer.normalizer
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    normalized_texts = map(normalizer.normalize_str, texts) if normalizer else texts
    if pre_tokenizer is None:
        return Counter(normalized_texts)
    return Counter(
        word for text in normalized_texts for word, _ in pre_tokenizer.pre_tokenize_str(text)
    )


def _build_smaller_model(model: Json, omitted_tokens: set[str]) -> Any:
    if model["type"] == "Unigram":
        vocab = [entry for entry in model["vocab"] if entry[0] not in omitted_tokens]
        unknown_id = model["unk_id"] and vocab.index(model["vocab"][model["unk_id"]])
        model = {**model, "vocab": vocab, "unk_id": unknown_id}
    else:
        tokens = model["vocab"].keys() - omitted_tokens
        model = {**model, "vocab": {token: model["vocab"][token] for token in tokens}}
    return build_partial_tokenizer(model=model).model


def _iter_token_counts_with_fewer_tokens(
    samples: list[EvaluationSample],
    tokenizer: TokenizerFiles,
    learned_tokens: list[str],
    kept_counts: list[int],
) -> Iterator[list[int]]:
    """Yield the samples' token counts for each of `kept_counts`, last first."""
    word_counts = [_count_words(tokenizer, sample.texts) for sample in samples]
    token_counts = [sum(map(len, sample.encodings)) for sample in samples]
    model = tokenizer.backend_tokenizer.model
    tokens_by_word = {
        word: [token.value for token in model.tokenize(word)] for word in set().union(*word_counts)
    }
    for kept_count in reversed(kept_counts):
        if omitted_tokens := set(learned_tokens[kept_count:]):
            model = _build_smaller_model(tokenizer.spec["model"], omitted_tokens)
        increases = {}
        for word, tokens in tokens_by_word.items():
            if not omitted_tokens.isdisjoint(tokens):
                tokens_by_word[word] = [token.value for token in model.tokenize(word)]
                increases[word] = len(tokens_by_word[word]) - len(tokens)
        token_counts = [
            token_count
            + sum(counts[word] * increases[word] for word in counts if word in increases)
            for token_count, counts in zip(token_counts, word_counts)
        ]
        yield token_counts


def build_vocabulary_report(
    tokenizer: TokenizerFiles,
    base_model: Json | None,
    samples: list[EvaluationSample],
    training_counts: np.ndarray | None,
) -> VocabularyReport:
    """`base_model` is the model that was extended. `training_counts` is indexed by token id."""
    model, vocab = tokenizer.spec["model"], get_vocab(tokenizer.spec["model"])
    pairs = _map_tokens_to_pairs(model, base_model) if model["type"] == "BPE" else None
    learned_tokens = _list_learned_tokens(tokenizer.spec) if pairs is None else list(pairs)
    samples = [sample for sample in samples if any(sample.encodings)]

    vocab_size = tokenizer.backend_tokenizer.get_vocab_size()
    min_vocab_size = vocab_size - len(learned_tokens)
    # Fractions of the whole vocabulary are rounder numbers, but few exceed a large alphabet.
    base_size = min_vocab_size if base_model or 2 * min_vocab_size > vocab_size else 0
    vocab_sizes = sorted(
        {
            max(base_size + round(fraction * (vocab_size - base_size)), min_vocab_size)
            for fraction in _VOCABULARY_FRACTIONS
        }
    )
    kept_counts = [size - min_vocab_size for size in vocab_sizes]
    curves: list[Any] = []
    if pairs:
        curves = [_count_tokens_with_fewer_merges(s, vocab, pairs, kept_counts) for s in samples]
    elif learned_tokens and model["type"] != "WordLevel":  # which has one token for each word
        rows = _iter_token_counts_with_fewer_tokens(samples, tokenizer, learned_tokens, kept_counts)
        curves = [column[::-1] for column in zip(*rows)]
    bytes_per_token = {}
    for sample, token_counts in zip(samples, curves):
        text_bytes = sum(len(text.encode()) for text in sample.texts)
        bytes_per_token[sample.source_name] = [text_bytes / count for count in token_counts]

    rarest_tokens, unused_token_count, counts = learned_tokens[::-1], None, None
    if training_counts is not None and len(training_counts) >= vocab_size:
        counts = training_counts
        rarest_counts = counts[[vocab[token] for token in rarest_tokens]]
        order = np.argsort(rarest_counts, kind="stable")[:_LISTED_TOKEN_COUNT]
        rarest_tokens = [rarest_tokens[index] for index in order]
        unused_token_count = int((rarest_counts == 0).sum())
    byte_level = is_byte_level(tokenizer.spec)

    def build_entry(token: str) -> TokenEntry:
        text = token
        if byte_level:
            text = decode_byte_level_token(token).decode(errors="backslashreplace")
        count = None if counts is None else int(counts[vocab[token]])
        return TokenEntry(vocab[token], text, len(token), count)

    return VocabularyReport(
        vocab_sizes,
        bytes_per_token,
        "Bytes" if byte_level else "Characters",
        list(map(build_entry, heapq.nlargest(_LISTED_TOKEN_COUNT, learned_tokens, key=len))),
        list(map(build_entry, rarest_tokens[:_LISTED_TOKEN_COUNT])),
        unused_token_count,
    )
