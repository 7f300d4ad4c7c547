"""Compares `load_tokenizer` with `AutoTokenizer`, on the source files and on the saved ones."""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from support.jobs import BERT, GPT2, T5, read_sequences, run_job
from support.texts import generate_documents, write_jsonl
from support.tokenizer_classes import TABLE_PATH, read_default_roles
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from distpack import DistpackError
from distpack.tokenizer import conversion
from distpack.tokenizer.files import load_tokenizer
from distpack.tokenizer.pre_tokenization.characters import BYTE_ALPHABET

ROBERTA = "FacebookAI/roberta-base"
TEXTS = [*generate_documents(10, seed=3), "Hello World, it's 1234567  o'clock!\n\n naïve 好"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def write_files(directory, files):
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(directory)


def read_hub_files(repo_id, *names):
    return {name: Path(hf_hub_download(repo_id, name)).read_bytes() for name in names}


def assert_matches_auto_tokenizer(name, output_directory, texts=TEXTS):
    expected, files = AutoTokenizer.from_pretrained(name), load_tokenizer(name)
    saved = AutoTokenizer.from_pretrained(write_files(output_directory, files.serialize_files()))
    assert files.special_tokens_map == saved.special_tokens_map == expected.special_tokens_map
    assert set(saved.all_special_ids) == set(expected.all_special_ids)
    assert saved.chat_template == expected.chat_template
    assert files.backend_tokenizer.get_vocab() == expected.get_vocab()
    ids = [encoding.ids for encoding in files.backend_tokenizer.encode_batch(texts)]
    assert ids == saved(texts)["input_ids"] == expected(texts)["input_ids"]
    assert load_tokenizer(str(output_directory)).config == files.config


@pytest.fixture
def directory(tmp_path, tokenizer):
    """A directory that has only a tokenizer.json, with 600 tokens."""
    (tmp_path / "source").mkdir()
    return Path(shutil.copy(tokenizer / "tokenizer.json", tmp_path / "source")).parent


def build_config(**settings):
    return {"tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **settings}}


NAMED_TEMPLATES = [{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}]
METADATA_CASES = {
    "added_tokens_decoder": build_config(
        added_tokens_decoder={
            "601": {"content": "<b>", "special": False, "lstrip": True, "normalized": False},
            "600": {"content": "<a>", "special": True},
        }
    ),
    "added_tokens.json": build_config(pad_token="<a>")
    | {"added_tokens.json": {"<a>": 601, "<b>": 600}},
    "undeclared roles": build_config(
        pad_token="<a>", bos_token="<b>", additional_special_tokens=["<c>"], add_bos_token=True
    ),
    "custom roles": build_config(image_token="<a>", extra_special_tokens={"audio_token": "<b>"}),
    "special_tokens_map.json": build_config(eos_token="<|endoftext|>")
    | {"special_tokens_map.json": {"pad_token": {"content": "<a>", "rstrip": True}}},
    "named templates": build_config(chat_template=NAMED_TEMPLATES),
    "template file": build_config(chat_template="old") | {"chat_template.jinja": TEMPLATE},
    "template directory": build_config(chat_template=NAMED_TEMPLATES)
    | {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": "tools"},
}


@pytest.mark.parametrize("case", METADATA_CASES)
def test_metadata_matches_auto_tokenizer(tmp_path, directory, case):
    name = write_files(directory, METADATA_CASES[case])
    assert_matches_auto_tokenizer(name, tmp_path / "out", ["x <a> y  <b> z<c>"])


@pytest.mark.parametrize("name", [BERT, ROBERTA, GPT2, T5])
def test_class_default_roles_match_auto_tokenizer(tmp_path, name):
    assert_matches_auto_tokenizer(name, tmp_path, ["Hello World, it's 1234567 o'clock!"])


def test_class_defaults_table_matches_transformers():
    roles_by_class = json.loads(TABLE_PATH.read_text())["roles_by_class"]
    assert roles_by_class == {name: read_default_roles(name) for name in roles_by_class}


@pytest.mark.parametrize("file_name", ["chat_template.json", "processor_config.json"])
def test_processor_template_is_used_if_the_tokenizer_has_none(directory, file_name):
    name = write_files(directory, {file_name: {"chat_template": TEMPLATE}})
    assert load_tokenizer(name).config["chat_template"] == TEMPLATE


def test_stop_tokens_are_saved_with_the_output(tmp_path, directory, corpus):
    files = {
        "generation_config.json": {"eos_token_id": [7, 5, -1]},
        "config.json": {"eos_token_id": 0, "text_config": {"eos_token_id": [5, 9]}},
    }
    name = write_files(directory, files)
    run_job("pack", corpus / "0.jsonl", tmp_path / "out", tokenizer=name, seq_len=64)
    assert load_tokenizer(str(tmp_path / "out")).stop_token_ids == (7, 5, 0, 9)


def test_config_file_selects_its_directory(directory):
    name = write_files(directory, build_config(pad_token="<a>") | {"a.json": {"text": "a"}})
    assert load_tokenizer(f"{name}/tokenizer_config.json") == load_tokenizer(name)
    with pytest.raises(DistpackError, match=r"a\.json' is not a tokenizer file"):
        load_tokenizer(f"{name}/a.json")


def test_single_character_role_remains_encodable(directory):
    files = load_tokenizer(write_files(directory, build_config(pad_token="!")))
    assert [token["content"] for token in files.spec["added_tokens"]] == ["<|endoftext|>"]


def test_tokenizer_json_loads_without_transformers():
    code = (
        "import sys; from distpack.tokenizer.files import load_tokenizer; "
        f"load_tokenizer({BERT!r}); sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("repo_id", "file_names"),
    [
        (BERT, ["vocab.txt"]),
        (ROBERTA, ["vocab.json", "merges.txt"]),
        (T5, ["spiece.model"]),
    ],
)
def test_converted_directory_matches_auto_tokenizer(tmp_path, repo_id, file_names):
    files = read_hub_files(repo_id, "config.json", "tokenizer_config.json", *file_names)
    assert_matches_auto_tokenizer(write_files(tmp_path / "source", files), tmp_path / "out")


@pytest.mark.parametrize(
    ("repo_id", "file_names"),
    [
        (BERT, ["vocab.txt"]),
        ("google-bert/bert-base-multilingual-cased", ["vocab.txt"]),
        (GPT2, ["vocab.json", "merges.txt"]),
    ],
)
def test_vocabulary_without_config_matches_its_tokenizer_json(tmp_path, repo_id, file_names):
    write_files(tmp_path, read_hub_files(repo_id, *file_names))
    actual = load_tokenizer(str(tmp_path / file_names[0])).backend_tokenizer
    expected = Tokenizer.from_file(hf_hub_download(repo_id, "tokenizer.json"))
    assert [actual.encode(text).ids for text in TEXTS] == [
        expected.encode(text).ids for text in TEXTS
    ]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_sentencepiece_model_matches_sentencepiece(tmp_path, model_type):
    texts = [" ".join(text.split()) for text in generate_documents(100)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=str(tmp_path / "m"),
        model_type=model_type,
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
    )
    files = load_tokenizer(str(tmp_path / "m.model"))
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    encodings = files.backend_tokenizer.encode_batch(texts[:20], add_special_tokens=False)
    assert [encoding.ids for encoding in encodings] == processor.encode(texts[:20])
    assert files.get_boundary_tokens(None).suffix_ids == (processor.eos_id(),)
    (tmp_path / "m.model").rename(tmp_path / "sentencepiece.bpe.model")
    for class_files in ({}, build_config()):
        with pytest.raises(DistpackError, match="depend on the model's own class"):
            load_tokenizer(write_files(tmp_path, class_files))
    name = write_files(tmp_path, build_config(tokenizer_class="XLMRobertaTokenizer"))
    assert_matches_auto_tokenizer(name, tmp_path / "out")


@pytest.fixture(scope="module")
def gpt2_ranks():
    bytes_by_character = dict(zip(map(chr, BYTE_ALPHABET), range(256)))
    vocab = json.loads(read_hub_files(GPT2, "vocab.json")["vocab.json"])
    del vocab["<|endoftext|>"]
    return {bytes(map(bytes_by_character.get, token)): rank for token, rank in vocab.items()}


def encode_with_tiktoken(ranks):
    encoding = tiktoken.Encoding("", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    return list(map(encoding.encode, TEXTS))


def test_tiktoken_file_matches_tiktoken(tmp_path, gpt2_ranks):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in gpt2_ranks.items()]
    files = load_tokenizer(write_files(tmp_path, {"r50k_base.tiktoken": b"".join(lines)}))
    ids = [encoding.ids for encoding in files.backend_tokenizer.encode_batch(TEXTS)]
    assert ids == encode_with_tiktoken(gpt2_ranks)
    assert files.get_boundary_tokens(None).suffix_ids == (50256,)


def test_tekken_file_matches_tiktoken(tmp_path, gpt2_ranks):
    ranks = {token: rank for token, rank in gpt2_ranks.items() if rank < 2000}
    tekken = {
        "config": {
            "pattern": r50k_pat_str,
            "default_vocab_size": 2100,
            "default_num_special_tokens": 100,
            "version": "v7",
        },
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(["<unk>", "<s>", "</s>"])
        ],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for token, rank in ranks.items()
        ],
    }
    files = load_tokenizer(write_files(tmp_path, {"tekken.json": tekken}))
    encodings = files.backend_tokenizer.encode_batch(TEXTS, add_special_tokens=False)
    ranks_by_text = [[token_id - 100 for token_id in encoding.ids] for encoding in encodings]
    assert ranks_by_text == encode_with_tiktoken(ranks)
    assert files.get_boundary_tokens(None).suffix_ids == (2,)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"notes.txt": "a"}, "no tokenizer.json"),
        ({"vocab.json": {"a": 0}}, "no merges.txt"),
        ({"vocab.json": {"a": 0}, "merges.txt": ""}, "not byte-level"),
        ({"a.model": "a", "b.model": "b"}, "a.model, b.model"),
        ({"tokenizer.model": "corrupt"}, "Cannot convert"),
        (
            {"vocab.txt": "a\nb\n", **build_config(tokenizer_class="GPT2Tokenizer")},
            "Cannot convert",
        ),
        ({"tokenizer.json": "{"}, "tokenizer.json"),
        ({"tokenizer_config.json": "[1]"}, "tokenizer_config.json"),
    ],
)
def test_invalid_files_are_reported(tmp_path, files, expected_message):
    with pytest.raises(DistpackError, match=expected_message):
        load_tokenizer(write_files(tmp_path, files))


def test_missing_converter_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "find_spec", lambda name: None)
    with pytest.raises(DistpackError, match=r"transformers.*distpack\[convert\]"):
        load_tokenizer(write_files(tmp_path, {"vocab.txt": "a\n"}))


@pytest.mark.parametrize("roles", [{}, {"bos_token": "<s>", "eos_token": "</s>"}])
def test_causal_tokenizer_adds_bos_and_eos_once_per_document(tmp_path, directory, texts, roles):
    backend_tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    backend_tokenizer.add_special_tokens(["<s>", "</s>"])
    backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 600), ("</s>", 601)]
    )
    files = {"tokenizer.json": backend_tokenizer.to_str(), **build_config(**roles)}
    text = " ".join(texts[:5])
    source = write_jsonl(tmp_path / "a.jsonl", [text])
    run_job("pack", source, tmp_path / "out", tokenizer=write_files(directory, files), seq_len=16)
    sequences = [sequence["input_ids"] for sequence in read_sequences(tmp_path / "out")]
    assert len(sequences) > 2
    assert sum(sequences, []) == backend_tokenizer.encode(text).ids


@pytest.mark.parametrize("repo_id", [BERT, ROBERTA])
def test_lone_encoder_tokenizer_wraps_each_sequence(tmp_path, repo_id):
    files = load_tokenizer(write_files(tmp_path, read_hub_files(repo_id, "tokenizer.json")))
    assert files.get_boundary_tokens(None).wraps_each_sequence
