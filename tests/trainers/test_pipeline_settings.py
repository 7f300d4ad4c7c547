"""--split-pattern, --max-digits and --reserved-tokens."""

import json
import re

import pytest
from support.jobs import load_backend_tokenizer, read_model, reconstruct_documents, run_job
from support.texts import write_jsonl
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from distpack import DistpackError
from distpack.config import TrainingConfig
from distpack.tokenizer.pre_tokenization.pipeline import build_partial_tokenizer
from distpack.trainers.blueprint import build_blueprint


def split_words(text, **settings):
    spec = build_blueprint(TrainingConfig(vocab_size=300, **settings)).spec
    pre_tokenizer = build_partial_tokenizer(pre_tokenizer=spec["pre_tokenizer"]).pre_tokenizer
    return [text[start:end] for _, (start, end) in pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize(
    ("settings", "expected_words"),
    [
        ({"max_digits": 1}, ["हिन्दी", " ", "1", "2", "3", "4", "5"]),
        ({"max_digits": 4}, ["हिन्दी", " ", "1234", "5"]),
        ({"max_digits": 2, "split": "o200k"}, ["हिन्दी", " ", "12", "34", "5"]),
        ({"max_digits": 2, "split": "qwen2"}, ["ह", "िन", "्द", "ी", " ", "12", "34", "5"]),
        ({"max_digits": 3, "split": "gpt2"}, [*"हिन्दी", " 123", "45"]),
        ({"max_digits": 3, "split_pattern": r"\s+"}, ["हिन्दी", " ", "123", "45"]),
        ({"max_digits": 3, "model": "wordpiece"}, ["हिन्दी", "123", "45"]),
    ],
)
def test_max_digits_changes_only_the_split_of_numbers(settings, expected_words):
    assert split_words("हिन्दी 12345", **settings) == expected_words


@pytest.mark.parametrize("model", ["bpe", "wordpiece", "wordlevel", "unigram"])
def test_every_model_limits_digits_and_reserves_tokens(tmp_path, texts, model):
    source, output = write_jsonl(tmp_path / "a.jsonl", texts[:100]), tmp_path / "out"
    settings = {"model": model, "vocab_size": 500, "max_digits": 2, "reserved_tokens": 3}
    run_job("run", source, output, seq_len=4096, **settings)
    tokenizer = load_backend_tokenizer(output)
    reserved_tokens = [f"<|reserved_special_token_{index}|>" for index in range(3)]
    added_tokens = sorted(tokenizer.get_added_tokens_decoder().items())
    assert [token.content for _, token in added_tokens if token.special][-3:] == reserved_tokens
    assert [token_id for token_id, _ in added_tokens] == list(range(len(added_tokens)))
    assert tokenizer.get_vocab_size() == 500
    assert {len(digits) for digits in re.findall("[0-9]+", " ".join(tokenizer.get_vocab()))} == {
        1,
        2,
    }
    for (_, record), ids in reconstruct_documents(output).items():
        expected_ids = tokenizer.encode(texts[record]).ids
        assert ids[: len(expected_ids)] == expected_ids


# The first pattern leaves gaps, and the kernels do not support the lookbehind of the second.
@pytest.mark.parametrize("pattern", [r" ?[\p{L}\p{M}]+|\d", r"(?<=\s)\S+"])
def test_split_pattern_gives_the_merges_of_tokenizers(tmp_path, texts, pattern):
    source = write_jsonl(tmp_path / "a.jsonl", texts[:100])
    run_job("train", source, tmp_path / "out", vocab_size=600, split_pattern=pattern)
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    reference.train_from_iterator(texts[:100], trainer)
    expected_merges = json.loads(reference.to_str())["model"]["merges"]
    assert read_model(tmp_path / "out")["merges"] == expected_merges


def test_pattern_that_does_not_split_a_special_token_never_produces_it(tmp_path):
    text = "<|endoftext|> <|reserved_special_token_0|> " * 9
    source, output = write_jsonl(tmp_path / "a.jsonl", [text]), tmp_path / "out"
    run_job("train", source, output, vocab_size=400, split_pattern=r"\S+", reserved_tokens=1)
    tokenizer = load_backend_tokenizer(output)
    ids = tokenizer.encode(text).ids
    assert min(ids) > 1 and tokenizer.decode(ids) == text


def test_reserved_tokens_extend_a_tokenizer_without_changing_its_ids(tmp_path, corpus):
    run_job("train", corpus, tmp_path / "a", vocab_size=300, reserved_tokens=1)
    settings = {"extend": tmp_path / "a", "reserved_tokens": 2}
    run_job("train", corpus, tmp_path / "b", vocab_size=310, **settings)
    base_vocab, vocab = (load_backend_tokenizer(tmp_path / name).get_vocab() for name in "ab")
    assert base_vocab.items() < vocab.items() and len(vocab) == 310
    assert [vocab[f"<|reserved_special_token_{index}|>"] for index in range(3)] == [1, 300, 301]
    with pytest.raises(DistpackError, match="at least 302"):
        build_blueprint(
            TrainingConfig(vocab_size=301, extend=str(tmp_path / "a"), reserved_tokens=2)
        )


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"split_pattern": "(a"}, "not a valid regular expression"),
        ({"split_pattern": "a", "split": "gpt2"}, "--split-pattern and --split each"),
        ({"split_pattern": "a", "model": "unigram"}, "only to byte-level BPE"),
        ({"split_pattern": "a", "special_tokens": ("b",)}, "could also produce"),
        ({"max_digits": 1, "like": "unused"}, "--max-digits and --like each"),
        ({"reserved_tokens": 44}, "at least 301"),
    ],
)
def test_invalid_settings_are_refused(settings, expected_message):
    with pytest.raises(DistpackError, match=expected_message):
        build_blueprint(TrainingConfig(vocab_size=300, **settings))
