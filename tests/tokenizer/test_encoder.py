import json

import pytest
from support.jobs import (
    BERT,
    GPT2,
    SMOL,
    T5,
    load_backend_tokenizer,
    read_sequences,
    reconstruct_documents,
    run_job,
)
from support.texts import generate_documents, generate_edge_case_documents, write_jsonl
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from distpack import DistpackError, PackedDataset
from distpack.tokenizer.encoder import build_encoder
from distpack.tokenizer.files import BYTE_TOKENS, TokenizerFiles, get_unknown_token, load_tokenizer
from distpack.tokenizer.pre_tokenization import text_batch
from distpack.tokenizer.pre_tokenization.patterns import SPLIT_PATTERNS
from distpack.tokenizer.pre_tokenization.text_batch import TextBatch

HUB_TOKENIZERS = [GPT2, SMOL, BERT, T5, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
HUB_TOKENIZERS.append("google-bert/bert-base-multilingual-cased")
SAMPLE_TEXTS = generate_documents(150, seed=7) + generate_edge_case_documents(3000)
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def build_byte_level_bpe(patterns, normalizer=None, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(generate_documents(200), trainer)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def build_sentencepiece_bpe(legacy):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved_tokens = ["<unk>", "</s>", *BYTE_TOKENS]
    tokenizer.train_from_iterator(
        generate_documents(200), trainers.BpeTrainer(vocab_size=900, special_tokens=reserved_tokens)
    )
    spec = json.loads(tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps({**spec, "added_tokens": spec["added_tokens"][:2]}))
    tokenizer.pre_tokenizer = (
        None if legacy else pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    )
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def build_word_level_tokenizer(pre_tokenizer):
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.WordLevelTrainer(vocab_size=500, special_tokens=["<unk>", "</s>"])
    tokenizer.train_from_iterator(generate_documents(200), trainer)
    return tokenizer


def build_bpe_with_added_tokens():
    tokenizer = build_byte_level_bpe([SPLIT_PATTERNS["qwen2"]], normalizers.NFC())
    tokenizer.add_tokens(["  ", "é1", AddedToken("##", lstrip=True, rstrip=True, normalized=False)])
    return tokenizer


TOKENIZER_BUILDERS = {
    "llama3": lambda: build_byte_level_bpe([SPLIT_PATTERNS["cl100k"]], ignore_merges=True),
    "qwen": lambda: build_byte_level_bpe([SPLIT_PATTERNS["qwen2"]], normalizers.NFC()),
    "deepseek": lambda: build_byte_level_bpe(DEEPSEEK_PATTERNS),
    "o200k": lambda: build_byte_level_bpe([SPLIT_PATTERNS["o200k"]]),
    "added tokens": build_bpe_with_added_tokens,
    "llama2": lambda: build_sentencepiece_bpe(legacy=True),
    "mistral": lambda: build_sentencepiece_bpe(legacy=False),
    "word level": lambda: build_word_level_tokenizer(pre_tokenizers.Whitespace()),
    "fallback": lambda: build_word_level_tokenizer(pre_tokenizers.UnicodeScripts()),
}


@pytest.mark.parametrize("name", [*HUB_TOKENIZERS, *TOKENIZER_BUILDERS])
def test_ids_match_tokenizers_and_exclude_special_tokens(name, monkeypatch):
    if name in TOKENIZER_BUILDERS:
        files = TokenizerFiles.from_backend(TOKENIZER_BUILDERS[name](), {})
    else:
        files = load_tokenizer(name)
    encoder, reference_tokenizer = (
        build_encoder(files.spec, allow_dropped=True),
        files.backend_tokenizer,
    )
    assert (encoder.fallback_reason is not None) == (name == "fallback")
    reference_tokenizer.encode_special_tokens = True
    special_ids = {token["id"] for token in files.spec["added_tokens"] if token["special"]}
    special_ids.discard(
        reference_tokenizer.token_to_id(get_unknown_token(files.spec["model"]) or "")
    )
    expected = [
        encoding.ids
        for encoding in reference_tokenizer.encode_batch(SAMPLE_TEXTS, add_special_tokens=False)
    ]
    # A cold cache, a warm cache, and windows that end inside words and characters.
    for window_bytes in (text_batch.WINDOW_BYTES, text_batch.WINDOW_BYTES, 500):
        monkeypatch.setattr(text_batch, "WINDOW_BYTES", window_bytes)
        batch = TextBatch.from_documents([text.encode() for text in SAMPLE_TEXTS])
        actual = encoder.encode(batch).tolist()
        assert special_ids.isdisjoint(token for ids in actual for token in ids)
        # Skip texts that `tokenizers` encodes with a special token: distpack differs by design.
        comparable_cases = [
            case for case in zip(SAMPLE_TEXTS, actual, expected) if special_ids.isdisjoint(case[2])
        ]
        assert len(comparable_cases) > len(SAMPLE_TEXTS) / 2
        assert [
            text
            for text, actual_ids, expected_ids in comparable_cases
            if actual_ids != expected_ids
        ] == []


def test_truncation_padding_and_dropout_are_disabled(tmp_path, tokenizer, corpus, texts):
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    expected = [encoding.ids + [0] for encoding in backend_tokenizer.encode_batch(texts)]
    backend_tokenizer.enable_truncation(8)
    backend_tokenizer.enable_padding(length=64)
    backend_tokenizer.model.dropout = 0.5
    backend_tokenizer.save(str(tmp_path / "saved.json"))
    settings = {"tokenizer": tmp_path / "saved.json", "seq_len": 64}
    with pytest.raises(DistpackError, match="--eos"):
        run_job("pack", corpus, tmp_path / "out", **settings)
    run_job("pack", corpus, tmp_path / "out", eos="<|endoftext|>", **settings)
    assert list(reconstruct_documents(tmp_path / "out").values()) == expected


def test_each_sequence_of_a_long_bert_document_has_boundary_tokens(tmp_path):
    text = "a long walk by the river " * 9
    run_job(
        "pack",
        write_jsonl(tmp_path / "a.jsonl", [text]),
        tmp_path / "o",
        tokenizer=BERT,
        seq_len=16,
    )
    sequences = [sequence["input_ids"] for sequence in read_sequences(tmp_path / "o")]
    assert {(ids[0], ids[-1]) for ids in sequences} == {(101, 102)}
    expected_ids = load_backend_tokenizer(tmp_path / "o").encode(text, add_special_tokens=False).ids
    assert [token for ids in sequences for token in ids[1:-1]] == expected_ids


@pytest.mark.parametrize(
    ("name", "expected_dtype"), [(GPT2, "uint16"), (HUB_TOKENIZERS[5], "int32")]
)
def test_ids_use_the_smallest_dtype(tmp_path, corpus, name, expected_dtype):
    run_job("pack", corpus / "0.jsonl", tmp_path, tokenizer=name, seq_len=128)
    assert PackedDataset(tmp_path)[0]["input_ids"].dtype == expected_dtype


def test_summary_reports_the_fallback_encoder(tmp_path, corpus):
    TOKENIZER_BUILDERS["fallback"]().save(str(tmp_path / "t.json"))
    settings = {"tokenizer": tmp_path / "t.json", "seq_len": 64, "eos": "</s>"}
    assert (
        "slower fallback encoder" in run_job("pack", corpus, tmp_path / "out", **settings).summary
    )
