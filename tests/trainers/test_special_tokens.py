import pytest
from support.jobs import run_job
from transformers import AutoTokenizer


@pytest.mark.parametrize(
    ("model", "special_tokens", "expected_eos"),
    [
        ("bpe", ["<pad>"], "<|endoftext|>"),
        ("bpe", ["<|user|>", "<|assistant|>"], "<|endoftext|>"),
        ("bpe", ["<pad>", "<eos>"], "<eos>"),
        ("wordpiece", ["[PAD]"], "[SEP]"),
        ("wordlevel", ["[PAD]"], "[EOS]"),
        ("unigram", ["<|user|>"], "</s>"),
    ],
)
def test_special_tokens_always_include_an_eos(
    tmp_path, corpus, model, special_tokens, expected_eos
):
    settings = {"model": model, "special_tokens": special_tokens, "vocab_size": 700}
    run_job("train", corpus / "0.jsonl", tmp_path, **settings)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.eos_token == expected_eos
    assert len(tokenizer) <= 700 and set(special_tokens) <= tokenizer.get_vocab().keys()
