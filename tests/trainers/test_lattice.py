import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distpack.kernels.ragged import Ragged
from distpack.trainers.lattice import Lattice


def iter_segmentations(word, pieces):
    if not word:
        yield []
    for piece_id, piece in enumerate(pieces):
        if word.startswith(piece):
            for suffix_ids in iter_segmentations(word[len(piece) :], pieces):
                yield [piece_id, *suffix_ids]


@given(
    st.dictionaries(st.text("abé", min_size=1, max_size=7), st.integers(1, 1000), min_size=1),
    st.sets(st.text("abé", min_size=2, max_size=4), max_size=12),
    st.randoms(),
)
def test_expected_counts_equal_sum_over_all_segmentations(counts, multi_character_pieces, rng):
    pieces = [*"abé", *sorted(multi_character_pieces)]
    scores = np.array([-rng.uniform(0.5, 12) for _ in pieces])
    expected = np.zeros(len(pieces))
    for word, count in counts.items():
        paths = list(iter_segmentations(word, pieces))
        probabilities = [math.exp(scores[path].sum()) for path in paths]
        for path, probability in zip(paths, probabilities):
            np.add.at(expected, path, count * probability / sum(probabilities))
    words, weights = Ragged.from_strings(list(counts)), np.array(list(counts.values()))
    lattice = Lattice(words, weights, Ragged.from_strings(pieces))
    actual = lattice.compute_expected_counts(np.exp(scores), 2.0**24) / 2**24
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("long_piece_length", [5, 255])
def test_long_word_whose_probability_underflows_has_exact_counts(long_piece_length):
    """The reference is the forward-backward algorithm on log probabilities."""
    word = "".join(random.Random(0).choices("abc", k=3000))
    pieces = [*"abc", "ab", "bca", word[1000 : 1000 + long_piece_length]]
    scores = np.array([-9, -11, -20, -14, -25, -30.0])
    edges = [
        (start, start + len(piece), piece_id)
        for start in range(len(word))
        for piece_id, piece in enumerate(pieces)
        if word.startswith(piece, start)
    ]
    forward, backward = np.full((2, len(word) + 1), -np.inf)
    forward[0] = backward[-1] = 0
    for start, end, piece_id in edges:
        forward[end] = np.logaddexp(forward[end], forward[start] + scores[piece_id])
    expected = np.zeros(len(pieces))
    for start, end, piece_id in reversed(edges):
        backward[start] = np.logaddexp(backward[start], backward[end] + scores[piece_id])
        expected[piece_id] += np.exp(
            forward[start] + scores[piece_id] + backward[end] - forward[-1]
        )
    lattice = Lattice(Ragged.from_strings([word]), np.array([1]), Ragged.from_strings(pieces))
    actual = lattice.compute_expected_counts(np.exp(scores), 2.0**24) / 2**24
    np.testing.assert_allclose(actual, expected, atol=1e-3)
