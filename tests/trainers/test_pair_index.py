"""BPE training whose pairs are indexed in many blocks, on one or several threads."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import distpack
from distpack.stages import word_distribution
from distpack.trainers import pair_index


@pytest.mark.parametrize("workers", [1, 2])
def test_merges_equal_tokenizers(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(pair_index, "MIN_BLOCK_SYMBOLS", 1)
    monkeypatch.setattr(word_distribution, "WORDS_PER_THREAD", 100)
    generator = random.Random(0)
    words = ["".join(generator.choices("aaabc", k=generator.randint(1, 30))) for _ in range(3000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    texts = [" ".join(generator.choices(words, weights, k=100)) for _ in range(200)]
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    settings = {"vocab_size": 4000, "split": "gpt2", "workers": workers, "runner": "local"}
    distpack.train(corpus, tmp_path / "out", quiet=True, **settings)

    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    reference.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=4000, show_progress=False))
    actual = json.loads((tmp_path / "out" / "tokenizer.json").read_text())["model"]["merges"]
    assert len(actual) > 3000
    assert actual == json.loads(reference.to_str())["model"]["merges"][: len(actual)]
