"""`distpack export`. tiktoken reads the files, and `tokenizers` gives the expected ids."""

import json

import pytest
import tiktoken
from support.jobs import BERT, GPT2, SMOL, load_backend_tokenizer, run_job
from support.texts import generate_edge_case_documents
from tiktoken.load import load_tiktoken_bpe
from tokenizers import Tokenizer

from distpack.cli import main
from distpack.tokenizer.files import load_tokenizer


def export_tokenizer(tokenizer, directory):
    return main(["export", str(tokenizer), "--format", "tiktoken", "-o", str(directory)])


@pytest.fixture(autouse=True)
def reduce_probe(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("distpack.tokenizer.tiktoken_format._PROBE_TOKEN_COUNT", 500)


def assert_equal_ids(directory, reference, texts):
    settings = json.loads((directory / "tiktoken.json").read_bytes())
    encoding = tiktoken.Encoding(
        "exported",
        pat_str=settings["pat_str"],
        mergeable_ranks=load_tiktoken_bpe(str(directory / "tokenizer.tiktoken")),
        special_tokens=settings["special_tokens"],
    )
    assert encoding.n_vocab == reference.get_vocab_size()
    reference.encode_special_tokens = False
    for text in texts[:30] + generate_edge_case_documents(200):
        ids = encoding.encode(text, allowed_special="all")
        assert ids == reference.encode(text).ids and encoding.decode(ids) == text
    return encoding


def test_gpt2_has_the_ids_of_its_tiktoken_encoding(tmp_path, texts, capsys):
    assert export_tokenizer(GPT2, tmp_path) == 0
    assert "tiktoken gives this tokenizer's ids" in capsys.readouterr().out
    encoding = assert_equal_ids(tmp_path, Tokenizer.from_pretrained(GPT2), texts)
    assert encoding.encode("hello world") == [31373, 995] and encoding.eot_token == 50256


@pytest.mark.parametrize(
    "settings",
    [
        {"max_digits": 1, "reserved_tokens": 11},
        {"split_pattern": r" ?\w+|\d"},
        {"split_pattern": r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"},
    ],
)
def test_trained_tokenizer_keeps_its_ids(tmp_path, corpus, texts, settings):
    run_job("train", corpus / "0.jsonl", tmp_path / "a", vocab_size=900, **settings)
    assert export_tokenizer(tmp_path / "a", tmp_path / "b") == 0
    assert_equal_ids(tmp_path / "b", load_backend_tokenizer(tmp_path / "a"), texts)
    reloaded = load_tokenizer(str(tmp_path / "b"))
    assert_equal_ids(tmp_path / "b", reloaded.backend_tokenizer, texts)
    assert reloaded.config["eos_token"] == "<|endoftext|>"


def test_export_without_tiktoken_says_that_it_is_unchecked(
    tmp_path, tokenizer, capsys, monkeypatch
):
    monkeypatch.setattr("distpack.driver.export.find_spec", lambda _: None)
    assert export_tokenizer(tokenizer, tmp_path) == 0
    assert "not checked" in capsys.readouterr().out


def test_check_detects_a_wrong_conversion(tmp_path, tokenizer, capsys, monkeypatch):
    monkeypatch.setattr("distpack.tokenizer.tiktoken_format._convert_split", lambda _: r"\S+|\s")
    assert export_tokenizer(tokenizer, tmp_path / "out") == 1
    assert "gives other ids" in capsys.readouterr().err and not (tmp_path / "out").exists()


def set_pattern(pattern):
    return lambda spec: spec["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": pattern})


def add_token(content, **flags):
    return lambda spec: spec["added_tokens"].append(
        {**spec["added_tokens"][0], "id": 600, "content": content, **flags}
    )


def remove_null_byte(spec):
    spec["model"]["vocab"]["aqz"] = spec["model"]["vocab"].pop("Ā")


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (BERT, "WordPiece, not BPE"),
        (SMOL, "(Digits, ByteLevel) is not a single pattern"),
        (lambda spec: spec.update(normalizer={"type": "NFC"}), "normalizes text (NFC)"),
        (lambda spec: spec.update(pre_tokenizer=None), "characters, not bytes"),
        (lambda spec: spec["model"]["merges"].reverse(), "not in merge order"),
        (lambda spec: spec["model"]["merges"].pop(), "do not produce its token"),
        (remove_null_byte, "no token for some bytes"),
        (set_pattern(r"^\S+|\s"), "may interpret differently"),
        (set_pattern(r"\d{1,3}+|\D"), "may interpret differently"),
        (set_pattern(r"\s|(?:a|b?)c*"), "empty string"),
        (add_token("<x>", special=False), "is not special"),
        (add_token("<x>", lstrip=True), "sets lstrip"),
        (add_token("<|endoftext|>x"), "starts with '<|endoftext|>'"),
    ],
)
def test_inexpressible_tokenizer_is_refused_without_tiktoken(
    tmp_path, tokenizer, capsys, monkeypatch, edit, expected_message
):
    monkeypatch.setattr("distpack.driver.export.find_spec", lambda _: None)
    if callable(edit):
        edit(spec := json.loads((tokenizer / "tokenizer.json").read_bytes()))
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert export_tokenizer(tmp_path if callable(edit) else edit, tmp_path / "out") == 1
    assert expected_message in capsys.readouterr().err and not (tmp_path / "out").exists()
