import random
from itertools import count

import numpy as np
import pytest
import xxhash
from support import curation

from distpack.curation import grouping, minhash
from distpack.curation.components import contract_edges
from distpack.curation.ngram_index import build_ngram_index, match_texts
from distpack.curation.words import WINDOW_WORDS, split_words
from distpack.kernels.text_array import TextArray


def build_texts(texts):
    return TextArray.from_texts([text.encode() for text in texts])


def are_linked(left_texts, right_texts, threshold=0.75):
    """Return, for each pair, whether it shares a band and passes verification."""
    texts = [text for pair in zip(left_texts, right_texts) for text in pair]
    indices, sketches = minhash.compute_sketches(build_texts(texts))
    assert len(indices) == len(texts)
    keys = minhash.compute_band_keys(sketches, minhash.Banding.from_threshold(threshold))
    order = np.arange(len(texts))
    roots = minhash.connect_similar_rows(
        sketches, order, np.arange(0, len(texts) + 1, 2), threshold
    )
    return (keys[::2] == keys[1::2]).any(axis=1) & (roots[::2] == roots[1::2])


@pytest.mark.parametrize(
    ("left", "right", "is_equal"),
    [
        ("Café, STRAßE: ﬁn_de\u00adr", "cafe\u0301 strasse fin der", True),
        ("ＡＢＣ１ 한국어", "abc1 \u1112\u1161\u11ab국어", True),
        ("x漢字y。🙂z", "x 漢 字 y 🙂 z", True),
        ("sum 12", "sum 13", False),
        ("ab c", "a bc", False),
        ("कम", "काम", False),
    ],
)
def test_words_are_normalized(left, right, is_equal):
    left_words, right_words = split_words(build_texts([left, right])).tolist()
    assert (left_words == right_words) == is_equal


def test_content_hashes_are_xxh3_128():
    texts = [b"", b"a", b"text" * 100]
    hashes = grouping.hash_contents(TextArray.from_texts(texts)).tolist()
    assert [high << 64 | low for low, high in hashes] == list(map(xxhash.xxh3_128_intdigest, texts))


@pytest.mark.parametrize("shingle_count", [38, 570])
def test_recall_and_false_removals_of_planted_pairs(shingle_count):
    numbers = map(str, count())
    documents = [[next(numbers) for _ in range(2 * shingle_count)] for _ in range(500)]

    def measure(similarity, threshold=0.75):
        shift = round(shingle_count * (1 - similarity) / (1 + similarity))
        left, right = (
            [" ".join(words[start:][: shingle_count + 4]) for words in documents]
            for start in (0, shift)
        )
        return are_linked(left, right, threshold).mean()

    assert measure(0.9) >= 0.99 and measure(0.5) == 0
    assert measure(0.5, threshold=0.4) >= 0.95 and measure(0.8, threshold=0.9) <= 0.01


@pytest.mark.parametrize("first_letter", [0x4E00, 0x3041, 0xE01, 0x1780])
def test_near_duplicates_in_scripts_without_spaces(first_letter):
    generator, letters = random.Random(0), [chr(first_letter + offset) for offset in range(33)]
    text, other = ("".join(generator.choices(letters, k=900)) for _ in range(2))
    edited = other[:7] + text[:400] + text[403:]
    assert are_linked([text, text], [edited, text[:450] + other[:450]]).tolist() == [True, False]


def test_sketch_covers_every_window_of_a_large_document():
    words = [str(number) for number in range(60)]
    texts = [
        " ".join(["x"] * length + words) for length in range(WINDOW_WORDS - 70, WINDOW_WORDS + 5)
    ]
    _, sketches = minhash.compute_sketches(build_texts([" ".join(["x"] * 5 + words), *texts]))
    assert (sketches == sketches[0]).all()


@pytest.mark.parametrize("ngram_length", [1, 5, 13])
def test_matches_equal_brute_force(ngram_length):
    generator = random.Random(ngram_length)
    references = [[f"r{i}x{k}" for k in range(size)] for i, size in enumerate((30, 12, 8, 7, 4))]
    references.append(references[0][:15])
    texts = []
    for padding in [*range(WINDOW_WORDS - 14, WINDOW_WORDS + 2), *[0, 1, 20] * 30]:
        words = generator.choice(references)[generator.randrange(2) :][: generator.randrange(6, 16)]
        texts.append(" ".join(["p"] * padding + words + ["s"] * generator.randrange(2)) + " .")
    words = split_words(build_texts(map(" ".join, references)))
    index = build_ngram_index(words, np.arange(len(references)), ngram_length)
    entries, hit_counts = match_texts(index, build_texts(texts), len(references))
    expected = [
        curation.find_references(text, dict(enumerate(references)), ngram_length) for text in texts
    ]
    actual = np.searchsorted(words.offsets, entries, "right") - 1
    assert actual.tolist() == [min(matches, default=-1) for matches in expected]
    assert hit_counts.tolist() == [sum(i in matches for matches in expected) for i in range(6)]


@pytest.mark.parametrize("shape", ["path", "shuffled path", "star", "random"])
def test_components_converge_in_few_rounds_with_bounded_tasks(shape):
    generator, node_count, range_size = np.random.default_rng(0), 2000, 50
    nodes = generator.permutation(node_count) if shape == "shuffled path" else np.arange(node_count)
    edges = np.column_stack([nodes[1:], nodes[:-1] * (shape != "star")])
    if shape == "random":
        edges = generator.integers(node_count, size=(1200, 2))
    components = {node: {node} for node in range(node_count)}
    for left, right in edges.tolist():
        smaller, larger = sorted((components[left], components[right]), key=len)
        larger |= smaller
        components.update(dict.fromkeys(smaller, larger))
    edges, history = np.sort(edges)[:, ::-1].astype(np.uint64), []
    while history[-2:] != [False, False]:
        inputs = [edges[edges[:, 0] // range_size == i] for i in range(node_count // range_size)]
        assert len(history) < 25 and (shape != "star" or max(map(len, inputs)) < 2 * range_size)
        outputs, flags = zip(
            *(
                contract_edges(rows, range(i * range_size, (i + 1) * range_size))
                for i, rows in enumerate(inputs)
            )
        )
        edges = np.concatenate(outputs)
        history.append(any(flags))
    minima = {
        id(members): min(members) for members in {id(m): m for m in components.values()}.values()
    }
    expected = {(node, minima[id(members)]) for node, members in components.items()}
    assert {(a, b) for a, b in edges.tolist() if a > b} == {(a, b) for a, b in expected if a != b}


def test_large_bucket_becomes_small_groups_that_share_its_first_document():
    ids = np.arange(7, 20_007, dtype=np.uint64)
    rows = np.concatenate([np.column_stack([ids * 0 + key, ids]) for key in (11, 12)])
    members, group_keys = np.unique(grouping.build_candidate_groups(rows), axis=0).T
    sizes = np.unique_counts(group_keys).counts
    assert set(members) == set(ids) and sizes.max() <= 258
    assert np.count_nonzero(members == 7) == len(sizes) == 79
