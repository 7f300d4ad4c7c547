"""Tests the windowed encoding of long words and documents, and the limits on their size."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import distpack
from distpack.errors import InvalidRecordError
from distpack.tokenizer import limits
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.models import bpe
from distpack.tokenizer.pre_tokenization import text_batch
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch
from distpack.trainers import bpe as bpe_trainer
from distpack.trainers import unigram as unigram_trainer

pytestmark = pytest.mark.filterwarnings("ignore:The corpus is too small")


def encode_texts(tokenizer, texts):
    batch = TextBatch.from_documents([text.encode() for text in texts])
    return build_encoder(json.loads(tokenizer.to_str())).encode(batch).tolist()


def assert_matches_tokenizers(tokenizer, texts):
    assert encode_texts(tokenizer, texts) == [tokenizer.encode(text).ids for text in texts]


@pytest.mark.parametrize("window_symbols", [2, 9, 40, 300])
def test_bpe_windows_match_tokenizers_for_any_merge_order(monkeypatch, window_symbols):
    monkeypatch.setattr(bpe, "WINDOW_SYMBOLS", window_symbols)
    generator = random.Random(window_symbols)
    for trial in range(60):
        tokens, merges = ["a", "b"], {}
        for _ in range(25):
            left, right = generator.choices(tokens, k=2)
            merges[left, right] = None
            tokens = list(dict.fromkeys([*tokens, left + right]))
        merges = generator.sample(list(merges), len(merges)) if trial % 2 else list(merges)
        tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(99))), merges))
        texts = ["".join(generator.choices(tokens, k=300)) for _ in range(3)]
        assert_matches_tokenizers(tokenizer, [*texts, "a" * 1001, "ab" * 500])


def test_bpe_window_grows_if_the_last_character_changes_every_token(monkeypatch):
    """Pairs merge from right to left, so the parity of the length determines the first token."""
    monkeypatch.setattr(bpe, "WINDOW_SYMBOLS", 16)
    characters = [chr(0x4E00 + index) for index in range(200)]
    merges = list(zip(characters, characters[1:]))[::-1]
    vocab = dict(zip([*characters, *map("".join, merges)], range(999)))
    text = "".join(characters)
    assert_matches_tokenizers(Tokenizer(models.BPE(vocab, merges)), [text, text[:-1]])


def test_words_and_gaps_may_span_several_windows(monkeypatch):
    monkeypatch.setattr(text_batch, "WINDOW_BYTES", 1000)
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFKD()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    trainer = trainers.UnigramTrainer(vocab_size=30, unk_token="<unk>", special_tokens=["<unk>"])
    tokenizer.train_from_iterator(["abé aab ﬃé bbaé"] * 9, trainer)
    word = "".join(random.Random(0).choices("abé", k=9000))
    assert_matches_tokenizers(tokenizer, [f"{word}{' ' * 9000}a {word}", "\ufdfa" * 3000, word])


@pytest.mark.parametrize(
    ("limit_name", "pre_tokenizer"),
    [
        ("MAX_WORD_BYTES", pre_tokenizers.Whitespace()),
        ("MAX_FALLBACK_TEXT_BYTES", pre_tokenizers.UnicodeScripts()),
    ],
)
def test_text_over_a_limit_is_refused(monkeypatch, limit_name, pre_tokenizer):
    monkeypatch.setattr(limits, limit_name, 1000)
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.pre_tokenizer = pre_tokenizer
    assert encode_texts(tokenizer, ["a" * 1000]) == [[0] * 1000]
    with pytest.raises(InvalidRecordError, match="1,001 .* 1,000"):
        encode_texts(tokenizer, ["a" * 1001])


def train_vocabulary(trainer_class, text, **options):
    trainer = trainer_class(vocab_size=300, show_progress=False, **options)
    trainer.feed([text], str.split)
    return Tokenizer(trainer.train()[0]).get_vocab()


def test_token_length_is_limited_by_default():
    text = "b " + "a" * 20_000
    assert max(map(len, train_vocabulary(distpack.BpeTrainer, text))) < 4096
    assert train_vocabulary(distpack.WordLevelTrainer, text).keys() == {"b"}
    assert "a" * 20_000 in train_vocabulary(distpack.BpeTrainer, text, max_token_length=30_000)


@pytest.mark.parametrize("trainer_class", [distpack.BpeTrainer, distpack.UnigramTrainer])
def test_sample_of_a_long_word_covers_its_whole_length(monkeypatch, trainer_class):
    monkeypatch.setattr(bpe_trainer, "MAX_BPE_WORD_BYTES", 20_000)
    monkeypatch.setattr(unigram_trainer, "MAX_UNIGRAM_WORD_BYTES", 20_000)
    vocab = train_vocabulary(trainer_class, "的一" * 10_000 + "是不" * 10_000)
    assert any("的一" in token for token in vocab) and any("是不" in token for token in vocab)


@pytest.mark.parametrize("max_word_bytes", [20_000, 60_000])
def test_unigram_on_dna_is_near_the_entropy_bound(monkeypatch, max_word_bytes):
    """Beside the byte tokens and their characters, 255 pieces remain: about 4 bases each."""
    monkeypatch.setattr(unigram_trainer, "MAX_UNIGRAM_WORD_BYTES", max_word_bytes)
    word, validation_word = ("".join(random.Random(i).choices("ACGT", k=60_000)) for i in (0, 1))
    trainer = distpack.UnigramTrainer(vocab_size=530, show_progress=False)
    trainer.feed([word], str.split)
    token_count = len(Tokenizer(trainer.train()[0]).encode(validation_word).ids)
    assert len(validation_word) / token_count > 3.5
