"""Sources of one job with different tasks, formats and amounts."""

import json
from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.jobs import ROOT, SMOL, load_backend_tokenizer, read_rows, read_sequences, run_job
from support.texts import write_jsonl

import distpack
from distpack.stages.pack import references

CHATS = ROOT / "jobs/sample/chats.jsonl"


def select_source(output, source_index):
    return [
        (item["record"], item["input_ids"], item.get("labels"))
        for item in read_sequences(output)
        if item["source"] == source_index
    ]


@pytest.mark.parametrize("min_reference_tokens", [0, 10**6])
def test_chats_text_and_tokens_share_rows(tmp_path, monkeypatch, texts, min_reference_tokens):
    monkeypatch.setattr(references, "MIN_MEAN_SEQUENCE_TOKENS", min_reference_tokens)
    write_jsonl(tmp_path / "text.jsonl", texts[:40])
    record = {"input_ids": [7, 8, 9], "labels": [-100, 8, 9]}
    (tmp_path / "ids.jsonl").write_text(json.dumps(record))
    settings = {"tokenizer": SMOL, "seq_len": 256, "separator": "<|endoftext|>"}
    sources = [
        {"name": "text", "path": tmp_path / "text.jsonl", "replay": True},
        {"name": "chat", "path": CHATS, "task": "chat"},
        {"name": "ids", "path": tmp_path / "ids.jsonl"},
    ]
    output = tmp_path / "mix"
    result = run_job("pack", None, output, sources=sources, train_turns="last", **settings)
    run_job("pack", CHATS, tmp_path / "chat", task="chat", train_turns="last", **settings)

    backend, ids_by_record = load_backend_tokenizer(output), {}
    for record_index, ids, labels in select_source(output, 0):
        assert labels == [token_id or -100 for token_id in ids]  # the separator has id 0
        ids_by_record.setdefault(record_index, []).extend(ids)
    assert ids_by_record == {
        index: [*backend.encode(text).ids, 2, 0] for index, text in enumerate(texts[:40]) if text
    }
    assert select_source(output, 1) == select_source(tmp_path / "chat", 0)
    assert select_source(output, 2) == [(0, [7, 8, 9, 0], [-100, 8, 9, -100])]
    assert any({0, 1} <= set(row["seq_source"]) for row in read_rows(output))
    assert distpack.verify(output) == []
    token_count = sum(len(ids) for _, ids, _ in select_source(output, 1))
    assert f" {token_count:,} tokens, 1.00 epochs" in result.summary


def test_each_source_has_its_format_delimiter_and_overflow(tmp_path, tokenizer):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/a.py").write_text("x = 1\ny = 2\n")
    (tmp_path / "lines.dat").write_text("one\n" + "long " * 200 + "\nthree\n")
    parquet.write_table(pa.table({"text": ["word " * 200]}), tmp_path / "web.parquet")
    lines = {"input_format": "text", "text_delimiter": r"\n", "overflow": "drop"}
    sources = [
        {"name": "code", "path": tmp_path / "tree", "input_format": "text"},
        {"name": "lines", "path": tmp_path / "lines.dat", **lines},
        {"name": "web", "path": tmp_path / "web.parquet"},
    ]
    output = tmp_path / "out"
    run_job("pack", None, output, sources=sources, tokenizer=tokenizer, seq_len=32)
    decode = load_backend_tokenizer(output).decode
    code, lines, web = ([decode(ids) for _, ids, _ in select_source(output, i)] for i in range(3))
    assert (code, lines, "".join(web)) == (["x = 1\ny = 2\n"], ["one", "three"], "word " * 200)


def test_each_source_has_its_field_map(tmp_path):
    sources = []
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"q": "Why?", "a": "Aa", "b": "Bb"}))
        field_map = {"prompt": "q", "completion": name}
        sources.append({"name": name, "path": tmp_path / f"{name}.jsonl", "field_map": field_map})
    output = tmp_path / "out"
    run_job("pack", None, output, sources=sources, tokenizer=SMOL, seq_len=64, task="chat")
    decode = load_backend_tokenizer(output).decode
    labels = [item["labels"] for item in read_sequences(output)]
    assert [decode([label for label in row if label >= 0]) for row in labels] == ["Aa", "Bb"]


def test_epochs_are_exact_and_weights_share_the_rest_of_the_budget(tmp_path, corpus, tokenizer):
    write_jsonl(tmp_path / "small.jsonl", ["one", "two"])
    sources = [
        {"name": "absent", "path": tmp_path / "absent", "weight": 0},
        {"name": "small", "path": tmp_path / "small.jsonl", "epochs": 3},
        {"name": "a", "path": corpus / "0.jsonl", "weight": 3},
        {"name": "b", "path": corpus / "1.jsonl", "weight": 1},
    ]
    output = tmp_path / "out"
    settings = {"tokenizer": tokenizer, "seq_len": 64, "token_budget": 4000}
    small, a, b = run_job("pack", None, output, sources=sources, **settings).manifest.sources
    assert Counter(record for record, _, _ in select_source(output, 0)) == {0: 3, 1: 3}
    remaining_count = 4000 - small.packed_tokens
    assert a.packed_tokens == pytest.approx(remaining_count * 0.75, abs=1)
    assert b.packed_tokens == pytest.approx(remaining_count * 0.25, abs=1)


@pytest.mark.parametrize(
    ("first", "second", "settings", "message"),
    [
        ({"weight": 1, "epochs": 1}, {"weight": 1}, {}, "'a' has a weight and epochs"),
        ({"weight": 0}, {"weight": 0}, {}, "Every source has weight 0"),
        ({"weight": 1}, {}, {}, "'b' has no weight"),
        ({"epochs": 1}, {"epochs": 2}, {"token_budget": 9}, "Omit --token-budget"),
        ({"epochs": 5}, {}, {}, "Pass --max-epochs 5"),
        ({"task": "preference"}, {}, {}, "cannot share rows with the task text"),
        ({"task": "chat", "overflow": "split"}, {}, {}, "Source 'a': A chat record is never split"),
        ({}, {"task": "chat"}, {"strategy": "concat"}, "Source 'b': A chat record is never split"),
        ({}, {"task": "chat"}, {"format": "megatron"}, "Source 'b': --format megatron"),
        ({"field_map": "prompt=q"}, {"task": "chat"}, {}, "Source 'a': --field-map"),
        ({"text_delimiter": "x"}, {}, {}, "source 'a' has none"),
    ],
)
def test_invalid_combinations_write_nothing(
    tmp_path, corpus, tokenizer, first, second, settings, message
):
    sources = [{"name": "a", "path": corpus, **first}, {"name": "b", "path": corpus, **second}]
    output = tmp_path / "out"
    with pytest.raises(distpack.DistpackError, match=message):
        run_job("pack", None, output, sources=sources, tokenizer=tokenizer, seq_len=64, **settings)
    assert not output.exists()


def test_megatron_validation_blend_follows_the_weights(tmp_path, corpus, tokenizer):
    sources = [
        {"name": "a", "path": corpus / "0.jsonl", "weight": 9},
        {"name": "b", "path": corpus / "1.jsonl", "weight": 1},
    ]
    settings = {"tokenizer": tokenizer, "format": "megatron", "validation": 0.2}
    run_job("pack", None, tmp_path, sources=sources, **settings)
    lines = (tmp_path / "blend-validation.txt").read_text().splitlines()
    assert [float(line.split()[0]) for line in lines] == [0.9, 0.1]
