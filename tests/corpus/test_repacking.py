import json
import shutil

import pytest
from support.inputs import list_corpus
from support.jobs import read_sequences, run_job
from support.texts import write_jsonl
from tokenizers import Tokenizer

import distpack
from distpack import DistpackError


def list_sequences(output, split):
    sequences = read_sequences(output, split)
    return sorted((sequence["input_ids"], sequence["labels"]) for sequence in sequences)


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_repacked_output_keeps_splits_labels_and_sequences(tmp_path, tokenizer, file_format):
    records = [
        {"input_ids": [1, index, *[3] * (index % 9)], "labels": [-100, index, *[3] * (index % 9)]}
        for index in range(4, 200)
    ]
    source, first = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "first"
    settings = {"seq_len": 32, "validation": 0.2, "format": file_format, "shard_tokens": 300}
    run_job("pack", source, first, tokenizer=tokenizer, **settings)
    copy = shutil.copytree(first / "data", tmp_path / "copy")
    for index, directory in enumerate([first, first / "data", copy]):
        output = tmp_path / f"out-{index}"
        run_job("pack", directory, output, tokenizer=first, seq_len=100)
        assert distpack.verify(output) == []
        for split in ("train", "validation"):
            assert list_sequences(output, split) == list_sequences(first, split) != []
    run_job("pack", first, tmp_path / "one", tokenizer=first, seq_len=99, input_split="validation")
    assert list_sequences(tmp_path / "one", "train") == list_sequences(first, "validation")
    assert not list_corpus(first, input_split="train").validation_file_indices


def test_repacking_requires_the_same_ids(tmp_path, tokenizer):
    first, path = tmp_path / "first", tmp_path / "tokenizer.json"
    run_job("pack", write_jsonl(tmp_path / "a.jsonl", ["a"]), first, tokenizer=tokenizer, seq_len=8)
    extended = Tokenizer.from_file(str(first / "tokenizer.json"))
    extended.add_special_tokens(["<new>"])
    extended.save(str(path))
    settings = {"tokenizer": path, "seq_len": 16, "eos": "<new>"}
    run_job("pack", first, tmp_path / "extended", **settings)
    spec = json.loads(path.read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(spec))
    for source in (first, first / "data", first / "data/train-00000.arrow"):
        with pytest.raises(DistpackError, match="is 'a', and that of --tokenizer is 'b'"):
            run_job("pack", source, tmp_path / "swapped", **settings)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"seq_lengths": [1, 1]}, "sum to"), ({"seq_lengths": [3], "branch_ids": []}, "preference")],
)
def test_row_that_cannot_be_unpacked_is_an_error(tmp_path, tokenizer, row, message):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3], **row}))
    with pytest.raises(DistpackError, match=f"line 1: .*{message}"):
        run_job(
            "pack",
            tmp_path / "a.jsonl",
            tmp_path / "out",
            tokenizer=tokenizer,
            seq_len=8,
            task="tokens",
        )
