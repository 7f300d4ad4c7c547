import random

import numpy as np
import pytest
from support.jobs import read_model, run_job
from support.texts import generate_documents, write_jsonl

from distpack.kernels.ragged import Ragged
from distpack.runtime.local_runner import LocalRunner
from distpack.stages import word_distribution
from distpack.trainers import word_sample
from distpack.trainers.word_counts import WordCounts
from distpack.trainers.word_partition import WordPartition


def generate_reads(read_count):
    rng = random.Random(0)
    return ["".join(rng.choices("ACGT", k=100)) for _ in range(read_count)]


def test_sample_fits_and_keeps_short_words_and_expected_counts(monkeypatch):
    monkeypatch.setattr(word_sample, "MAX_SAMPLE_CHARACTERS", 100_000)
    counts = dict(zip(generate_reads(6000), [1, 3, 1] * 2000)) | {"é" * 63: 1, "G" * 64: 99}
    words = WordCounts(
        Ragged.from_bytes([word.encode() for word in counts]), np.array(list(counts.values()))
    )
    sampler = word_sample.WordSampler(seed=0)
    sampler.add_words(words)
    partition = WordPartition(0, 1, sampler.select_words(words), len(counts))
    word_sample.weight_sampled_words(partition, sampler.stride)
    sample = dict(zip(map(bytes.decode, partition.words.words.to_bytes()), partition.words.counts))
    assert (sample.pop("é" * 63), sample.pop("G" * 64)) == (1, 99)
    assert 85_000 < sum(map(len, sample)) <= 100_000
    for count, expected_total in ((1, 4000), (3, 6000)):
        total = sum(weight for word, weight in sample.items() if counts[word] == count)
        assert total == pytest.approx(expected_total, rel=0.15)


@pytest.mark.parametrize("max_words", [300, 10**6])
def test_sampled_job_says_so_and_depends_on_the_seed_alone(tmp_path, monkeypatch, max_words):
    monkeypatch.setattr(word_sample, "MAX_SAMPLE_CHARACTERS", 6400)
    monkeypatch.setattr(word_distribution, "MAX_SAMPLE_WORDS", 100)
    inputs = write_jsonl(tmp_path / "in.jsonl", generate_reads(400) + generate_documents(30))
    settings = {"model": "unigram", "vocab_size": 500, "max_words": max_words}
    result = run_job("train", inputs, tmp_path / "one", **settings)
    assert "trained on a sample of 1 in" in result.summary
    run_job("train", inputs, tmp_path / "reseeded", seed=1, **settings)
    assert read_model(tmp_path / "reseeded") != read_model(tmp_path / "one")
    monkeypatch.setattr(word_distribution, "UNIGRAM_WORDS_PER_WORKER", 100)
    monkeypatch.setattr(word_distribution, "_WORDS_PER_BATCH", 100)
    monkeypatch.setattr(LocalRunner, "get_cpu_count", lambda _: 3)
    run_job("train", inputs, tmp_path / "three", **settings)
    assert read_model(tmp_path / "three") == read_model(tmp_path / "one")
