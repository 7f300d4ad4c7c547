import json

import pytest
from support.jobs import GPT2, SMOL
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from distpack.errors import InvalidRecordError
from distpack.tokenizer.dropped_characters import can_drop_characters
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import load_tokenizer
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch

PRE_TOKENIZERS = {
    "characters": pre_tokenizers.Whitespace(),
    "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "fallback": pre_tokenizers.Sequence(
        [pre_tokenizers.CharDelimiterSplit("|"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    ),
}


def build_tokenizer(pre_tokenizer, **options):
    """Return a BPE that has `å`, which is also the first byte of `好` in a byte-level alphabet."""
    vocab = {token: index for index, token in enumerate(["a", "b", "Ġ", "å", "ab", "<unk>"])}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b")], **options))
    tokenizer.normalizer = normalizers.Replace("x", "")
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def encode_texts(encoder, texts):
    return encoder.encode(TextBatch.from_documents([text.encode() for text in texts])).tolist()


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_dropped_character_is_an_error_but_a_normalized_one_is_not(name):
    encoder = build_encoder(json.loads(build_tokenizer(PRE_TOKENIZERS[name]).to_str()))
    assert (encoder.fallback_reason is not None) == (name == "fallback")
    for _ in range(2):  # the failed word must not be cached
        assert encode_texts(encoder, ["axb"]) == [[4]]
        with pytest.raises(InvalidRecordError, match=r"'好' \(U\+597D\).*--allow-dropped"):
            encode_texts(encoder, ["ab", "ab a好b"])


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_allowed_characters_are_counted_at_every_occurrence(name):
    tokenizer = build_tokenizer(PRE_TOKENIZERS[name])
    encoder = build_encoder(json.loads(tokenizer.to_str()), allow_dropped=True)
    for texts, expected_count in [(["ab"], 0), *[(["a好b a好b", "你好z", "ab"], 5)] * 2]:
        assert encode_texts(encoder, texts) == [tokenizer.encode(text).ids for text in texts]
        assert encoder.dropped_character_count == expected_count


def test_only_incomplete_vocabularies_without_an_unknown_token_are_checked():
    assert not can_drop_characters(json.loads(build_tokenizer(None, unk_token="<unk>").to_str()))
    assert not can_drop_characters(load_tokenizer(GPT2).spec)
    smol = load_tokenizer(SMOL)
    assert can_drop_characters(smol.spec) and smol.backend_tokenizer.encode("\x04").ids == []
