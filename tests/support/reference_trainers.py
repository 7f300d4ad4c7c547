"""Naive reference BPE, which recounts all pairs before each merge."""

from collections import Counter


def train_reference_bpe(
    word_counts, vocab_size, special_tokens=(), prefix="", suffix="", limit_alphabet=None
):
    character_counts = Counter()
    for word, count in word_counts.items():
        for character in word:
            character_counts[character] += count
    ranked_characters = sorted(
        character_counts, key=lambda character: (-character_counts[character], character)
    )
    alphabet = set(ranked_characters[:limit_alphabet])

    def list_occurrences(word):
        return [
            (character, position > 0, position == len(word) - 1)
            for position, character in enumerate(word)
            if character in alphabet
        ]

    def add_affixes(character, continues_word, ends_word):
        return prefix * continues_word + character + suffix * ends_word

    occurrences = sorted(
        {
            (character, ends_word, continues_word)
            for word in word_counts
            for character, continues_word, ends_word in list_occurrences(word)
        }
    )
    affixed_tokens = [
        add_affixes(character, continues_word, ends_word)
        for character, ends_word, continues_word in occurrences
    ]
    tokens = list(dict.fromkeys([*special_tokens, *sorted(alphabet), *affixed_tokens]))
    words = [
        ([add_affixes(*occurrence) for occurrence in list_occurrences(word)], count)
        for word, count in word_counts.items()
    ]
    merges = []
    while len(tokens) < vocab_size:
        pair_counts = Counter()
        for symbols, count in words:
            for pair in zip(symbols, symbols[1:]):
                pair_counts[pair] += count
        token_ids = {token: token_id for token_id, token in enumerate(tokens)}
        best_pair = min(
            pair_counts,
            key=lambda pair: (-pair_counts[pair], token_ids[pair[0]], token_ids[pair[1]]),
            default=None,
        )
        if best_pair is None:
            break
        token = best_pair[0] + best_pair[1].removeprefix(prefix)
        if token not in token_ids:
            tokens.append(token)
        if list(best_pair) not in merges:
            merges.append(list(best_pair))
        for symbols, _ in words:
            _merge_pair(symbols, best_pair, token)
    return {token: token_id for token_id, token in enumerate(tokens)}, merges


def _merge_pair(symbols, pair, token):
    position = 0
    while position < len(symbols) - 1:
        if (symbols[position], symbols[position + 1]) == pair:
            symbols[position : position + 2] = [token]
        position += 1


def train_reference_superwords(phrase_counts, model, vocab_size, max_token_length=4096):
    """Return the merges of SuperBPE's second stage, and the number of pairs that it skipped."""
    token_ids, merges, skipped_pairs = dict(model["vocab"]), [], set()
    phrases = [(list(phrase), count) for phrase, count in phrase_counts.items()]
    for pair in model["merges"]:
        for symbols, _ in phrases:
            if pair[0] in symbols:
                _merge_pair(symbols, tuple(pair), "".join(pair))
    while len(token_ids) < vocab_size:
        pair_counts = Counter()
        for symbols, count in phrases:
            for pair in zip(symbols, symbols[1:]):
                pair_counts[pair] += count
        for pair in sorted(
            pair_counts, key=lambda pair: (-pair_counts[pair], *map(token_ids.get, pair))
        ):
            token = "".join(pair)
            words = [word for word in token.split("Ġ") if word]
            is_short = len(words) <= 4 and len(token) < max_token_length
            if is_short and ":Ġ" not in token and token not in token_ids:
                break
            skipped_pairs.add(pair)
        else:
            break
        token_ids[token] = len(token_ids)
        merges.append(list(pair))
        for symbols, _ in phrases:
            _merge_pair(symbols, pair, token)
    return merges, len(skipped_pairs)
