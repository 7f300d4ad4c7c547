"""Runs the two phases in `jobs/` on Ray, and trains a model on them."""

import json
import shutil

import ray
import torch
from support.jobs import ROOT, load_backend_tokenizer, read_rows, read_sequences
from support.models import build_tiny_model

import distpack


def list_records(output, split="train"):
    return {
        (item["source"], item["file"], item["record"])
        for item in read_sequences(output, split)
        if item["offset"] == 0
    }


def read_cache_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("cache/tokens-1/*/*.tokens")}


def test_model_trains_on_both_phases(cluster, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    monkeypatch.chdir(tmp_path)
    first, second = tmp_path / "out/pretrain", tmp_path / "out/anneal"
    with ray.init(cluster.environment["RAY_ADDRESS"], logging_level="ERROR", log_to_driver=False):
        distpack.run(output=first, config="jobs/pretrain.yaml")
        first_times = read_cache_times(tmp_path / "out")
        distpack.pack(output=second, config="jobs/anneal.yaml")

    second_times = read_cache_times(tmp_path / "out")
    assert first_times.items() < second_times.items()
    assert (len(first_times), len(second_times)) == (2, 3)  # only the chats were encoded
    assert not list_records(first) & list_records(second)
    held_out = list_records(second, "validation")
    assert {record for record in held_out if record[0] < 2} == list_records(first, "validation")
    middle_id = load_backend_tokenizer(first).token_to_id("<|fim_middle|>")
    sequences = read_sequences(first) + read_sequences(second)
    assert {item["source"] for item in sequences if middle_id in item["input_ids"]} == {1}
    assert any({0, 2} <= set(row["seq_source"]) for row in read_rows(second))

    model = build_tiny_model()
    optimizer, collator = torch.optim.AdamW(model.parameters(), 3e-3), distpack.Collator(model)
    for output in (first, second):
        assert json.loads((output / "run.json").read_text())["runner"] == "ray"
        assert distpack.verify(output) == []
        view, losses = next(iter(distpack.Loader(output, len(read_rows(output))))), []
        for _ in range(5):
            loss = model(**collator(view)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < losses[0] - 0.2
