"""Shards that are built from references equal those that are built from shuffled tokens."""

import pytest
from support.jobs import BERT, ROOT, SMOL, run_job

from benchmarks.faults import read_deterministic_files
from distpack.stages.pack import references, stage


@pytest.fixture
def resolved_blocks(monkeypatch):
    """Use references for sequences of any length, and record the blocks that are resolved."""
    blocks, read_tokens = [], references.ReferenceResolver.read_tokens

    def record_and_read_tokens(self, fields):
        blocks.append(fields)
        return read_tokens(self, fields)

    monkeypatch.setattr(references, "MIN_MEAN_SEQUENCE_TOKENS", 0)
    monkeypatch.setattr(references.ReferenceResolver, "read_tokens", record_and_read_tokens)
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 50_000)
    monkeypatch.setattr("distpack.stages.pack.partitions.GROUP_TOKENS", 80_000)
    return blocks


@pytest.mark.parametrize(
    "settings",
    [
        {"validation": 0.1},
        {"strategy": "concat", "separator": "a"},
        {"tokenizer": BERT},
        {"token_budget": 700_000, "max_epochs": 9},
        {"tokenizer": SMOL, "task": "preference", "inputs": ROOT / "jobs/sample/preferences.jsonl"},
    ],
)
def test_references_give_the_same_files(
    tmp_path, corpus, tokenizer, resolved_blocks, monkeypatch, settings
):
    defaults = {"inputs": corpus, "tokenizer": tokenizer, "seq_len": 160, "shard_tokens": 50_000}
    run_job("pack", output=tmp_path / "references", **defaults | settings)
    assert resolved_blocks
    resolved_blocks.clear()
    monkeypatch.setattr(references, "MIN_MEAN_SEQUENCE_TOKENS", 1 << 30)
    run_job("pack", output=tmp_path / "tokens", **defaults | settings)
    assert not resolved_blocks
    expected_files = read_deterministic_files(tmp_path / "tokens")
    assert read_deterministic_files(tmp_path / "references") == expected_files


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_chunk_that_is_damaged_after_the_shuffle_is_rebuilt(
    tmp_path, corpus, tokenizer, resolved_blocks, monkeypatch, caplog, damage
):
    settings = {"tokenizer": tokenizer, "seq_len": 160, "cache": tmp_path / "cache"}
    run_job("pack", corpus, tmp_path / "clean", **settings)
    path, run_write_tasks = min(tmp_path.rglob("*.tokens")), stage.Packer._run_write_tasks
    data = path.read_bytes()

    def damage_and_run_write_tasks(*arguments):
        if path.exists() and damage == "delete":
            path.unlink()
        elif path.exists():
            path.write_bytes(data[:8] if damage == "truncate" else bytes([data[0] ^ 1]) + data[1:])
        return run_write_tasks(*arguments)

    monkeypatch.setattr(stage.Packer, "_run_write_tasks", damage_and_run_write_tasks)
    run_job("pack", corpus, tmp_path / "rebuilt", **settings)
    assert path.name in caplog.text and "Rebuilding it" in caplog.text
    expected_files = read_deterministic_files(tmp_path / "clean")
    assert read_deterministic_files(tmp_path / "rebuilt") == expected_files
