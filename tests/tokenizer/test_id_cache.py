"""The word cache that the encoders of one process share, against `tokenizers`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from distpack.tokenizer import id_cache
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.models.bpe import BpeModel
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch


@cache
def generate_texts(seed: int, text_count: int) -> list[str]:
    """Return words on both sides of the limits of a key, a value and a lane."""
    generator = random.Random(seed)
    lengths = [2, *range(7, 18)] * 4 + [*range(60, 65)]
    words = [
        "".join(generator.choices("abcd", k=length))
        for length in generator.choices(lengths, k=100 * text_count)
    ]
    return [" ".join(words[index::text_count]) for index in range(text_count)]


def train_tokenizer(pre_tokenizer, vocab_size: int = 400) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False)
    tokenizer.train_from_iterator(generate_texts(0, 20), trainer)
    return tokenizer


def encode_texts(encoder, texts: list[str]) -> list[list[int]]:
    return encoder.encode(TextBatch.from_documents([text.encode() for text in texts])).tolist()


@pytest.mark.parametrize("max_words", [id_cache.MAX_WORDS, 3000])
@pytest.mark.parametrize("model", ["BPE", "Unigram"])
def test_threads_get_exact_ids_while_the_cache_grows_or_is_cleared(monkeypatch, model, max_words):
    monkeypatch.setattr(id_cache, "MAX_WORDS", max_words)
    tokenizer = train_tokenizer(pre_tokenizers.Whitespace())
    if model == "Unigram":
        pieces = sorted(tokenizer.get_vocab())
        scores = [-random.Random(piece).uniform(2, 9) for piece in pieces]
        tokenizer.model = models.Unigram(list(zip(pieces, scores)))
    texts = generate_texts(1, 600)
    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    encoders = [build_encoder(json.loads(tokenizer.to_str())) for _ in range(4)]

    def encode_all(encoder) -> list[list[int]]:
        batches = (texts[start : start + 20] for start in range(0, len(texts), 20))
        return [ids for batch in batches for ids in encode_texts(encoder, batch)]

    with ThreadPoolExecutor(len(encoders)) as pool:
        assert all(ids == expected for ids in pool.map(encode_all, encoders))


def test_only_encoders_of_the_same_tokenizer_share_words(monkeypatch):
    tokenizer, other = (train_tokenizer(pre_tokenizers.Whitespace(), size) for size in (400, 50))
    encoders = [build_encoder(json.loads(item.to_str())) for item in (tokenizer, tokenizer, other)]
    texts = generate_texts(2, 5)
    expected = encode_texts(encoders[0], texts)
    assert encode_texts(encoders[2], texts) == [item.ids for item in other.encode_batch(texts)]
    monkeypatch.delattr(BpeModel, "__call__")
    assert encode_texts(encoders[1], texts) == expected


def test_each_encoder_counts_the_characters_that_it_drops():
    spec = json.loads(train_tokenizer(pre_tokenizers.Whitespace()).to_str())
    for encoder in [build_encoder(spec, allow_dropped=True) for _ in range(2)]:
        encode_texts(encoder, ["abxx cd abxx"])
        assert encoder.dropped_character_count == 4
