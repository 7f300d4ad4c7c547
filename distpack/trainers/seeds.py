"""Finds the frequent substrings that Unigram training starts from.

A candidate occurs at least twice, and is not always followed by the same character (unless it has
the maximum piece length). Its score is its frequency times its length. Positions are sorted by MSD
radix sort, and each bucket corresponds to one substring.
"""

from typing import NamedTuple

import numpy as np

from distpack.kernels.intrinsics import ix, prefetch
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import Ragged, lengths_to_offsets
from distpack.kernels.spans import copy_spans, gather_spans
from distpack.tokenizer.pre_tokenization.character_sets import CODE_POINT_COUNT
from distpack.tokenizer.pre_tokenization.characters import words_to_code_points
from distpack.trainers.word_counts import WordCounts, argsort_by_rank

MAX_SEED_WORDS = 1_000_000
_MAX_SEED_CHARACTERS = 24_000_000
_END_OF_WORD = CODE_POINT_COUNT  # follows each word


class _SearchState(NamedTuple):
    text: np.ndarray
    counts: np.ndarray  # per word
    order: np.ndarray  # `word_id << 32 | position`, grouped by the substring that starts there
    sort_buffer: np.ndarray
    bucket_sizes: np.ndarray  # per character, for sorting one bucket
    bucket_weights: np.ndarray
    seen_characters: np.ndarray
    stack: np.ndarray  # pending buckets: (start, end, length, frequency)


@inlined
def _push_children(
    state: _SearchState, start: int, end: int, length: int, stack_size: int
) -> tuple[int, int]:
    """Sort a bucket by its next character, and push the child buckets that may be candidates.

    Return the new `stack_size` and the number of distinct successors, which exceeds 1 if the
    substring ends a word.
    """
    text, order, bucket_sizes = state.text, state.order, state.bucket_sizes
    bucket_count = 0
    for i in range(start, end):
        prefetch_entry = order[ix(min(i + 16, end - 1))]
        prefetch(text, (prefetch_entry & 0xFFFFFFFF) + length)
        prefetch(state.counts, prefetch_entry >> 32)
        entry = state.sort_buffer[ix(i - start)] = order[ix(i)]
        character = ix(text[ix((entry & 0xFFFFFFFF) + length)])
        state.seen_characters[ix(bucket_count)] = character
        bucket_count += bucket_sizes[character] == 0
        bucket_sizes[character] += 1
        state.bucket_weights[character] += state.counts[ix(entry >> 32)]
    bucket_start = start
    for bucket_index in range(bucket_count):
        character = ix(state.seen_characters[bucket_index])
        bucket_size, frequency = bucket_sizes[character], state.bucket_weights[character]
        if character != _END_OF_WORD and frequency >= 2:
            state.stack[stack_size, 0] = bucket_start
            state.stack[stack_size, 1] = bucket_start + bucket_size
            state.stack[stack_size, 2], state.stack[stack_size, 3] = length + 1, frequency
            stack_size += 1
        bucket_sizes[character] = bucket_start
        bucket_start += bucket_size
    for i in range(end - start):
        character = ix(text[ix((state.sort_buffer[i] & 0xFFFFFFFF) + length)])
        order[ix(bucket_sizes[character])] = state.sort_buffer[i]
        bucket_sizes[character] += 1
    for bucket_index in range(bucket_count):
        bucket_sizes[state.seen_characters[bucket_index]] = 0
        state.bucket_weights[state.seen_characters[bucket_index]] = 0
    return stack_size, bucket_count + (state.seen_characters[0] == _END_OF_WORD)


@kernel
def _collect_candidates(
    state: _SearchState,
    stack_size: int,
    max_length: int,
    min_score: int,
    candidates: np.ndarray,
    candidate_count: int,
) -> tuple[int, int]:
    """Append (score, position, length) rows until the stack is empty or `candidates` is full.

    Return the new `stack_size` and `candidate_count`.
    """
    while stack_size and candidate_count < len(candidates):
        stack_size -= 1
        start, end = state.stack[stack_size, 0], state.stack[stack_size, 1]
        length, frequency = state.stack[stack_size, 2], state.stack[stack_size, 3]
        if length and frequency * max_length < min_score:
            continue
        position, successor_count = state.order[start] & 0xFFFFFFFF, 2
        if end - start == 1:
            while length < max_length and state.text[position + length] != _END_OF_WORD:
                length += 1
        elif length < max_length:
            stack_size, successor_count = _push_children(state, start, end, length, stack_size)
        if successor_count > 1 and length > 1 and frequency * length >= min_score:
            candidates[candidate_count, 0] = frequency * length
            candidates[candidate_count, 1], candidates[candidate_count, 2] = position, length
            candidate_count += 1
    return stack_size, candidate_count


def _select_top_candidates(text: np.ndarray, candidates: np.ndarray, max_count: int) -> np.ndarray:
    if len(candidates) > max_count:
        min_score = np.partition(candidates[:, 0], -max_count)[-max_count]
        candidates = candidates[candidates[:, 0] >= min_score]
    pieces = gather_spans(text, candidates[:, 1], candidates[:, 2])
    piece_bytes = Ragged(pieces.flat.astype(">i4").view(np.uint8), 4 * pieces.offsets)
    return candidates[argsort_by_rank(candidates[:, 0].copy(), piece_bytes)[:max_count]]


def find_seeds(top_words: WordCounts, max_length: int, max_count: int) -> tuple[Ragged, np.ndarray]:
    """Return the top `max_count` candidates by score and then by text, and their frequencies."""
    words = words_to_code_points(top_words.words, byte_level=False)
    lengths = np.diff(np.minimum(words.offsets, _MAX_SEED_CHARACTERS))
    word_offsets = lengths_to_offsets(lengths + 1)
    text = np.full(word_offsets[-1], _END_OF_WORD, np.int32)
    copy_spans(words.values, words.offsets[:-1], lengths, text, word_offsets)
    del words
    order = np.arange(len(text))
    order |= np.repeat(np.arange(len(lengths)) << 32, lengths + 1)
    bucket_sizes, bucket_weights, seen_characters = np.zeros((3, _END_OF_WORD + 2), np.int64)
    stack = np.empty((len(text) + 1, 4), np.int64)
    stack[0] = 0, len(text), 0, 0
    counts = top_words.counts.copy()
    state = _SearchState(
        text,
        counts,
        order,
        np.empty_like(order),
        bucket_sizes,
        bucket_weights,
        seen_characters,
        stack,
    )
    candidates = np.empty((3 * max_count, 3), np.int64)
    stack_size, candidate_count, min_score = int(len(text) > 0), 0, 1
    while stack_size:
        stack_size, candidate_count = _collect_candidates(
            state, stack_size, max_length, min_score, candidates, candidate_count
        )
        if candidate_count == len(candidates):
            min_score = int(np.partition(candidates[:, 0], -max_count)[-max_count])
            top_candidates = candidates[candidates[:, 0] >= min_score]
            if len(top_candidates) > 2 * max_count:
                top_candidates = _select_top_candidates(text, top_candidates, max_count)
            candidate_count = len(top_candidates)
            candidates[:candidate_count] = top_candidates
    top_candidates = _select_top_candidates(text, candidates[:candidate_count], max_count)
    scores = top_candidates[:, 0]
    positions = top_candidates[:, 1]
    piece_lengths = top_candidates[:, 2]
    return gather_spans(text, positions, piece_lengths), scores // piece_lengths
