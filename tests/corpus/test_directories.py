import gzip
import json

import pytest
from support.inputs import list_corpus, write_tree
from support.jobs import run_job

from benchmarks.fuzz import read_texts
from distpack import DistpackError


def write_named_records(directory, names):
    """Write files whose only text is their own name."""
    files = {name: json.dumps({"text": name}) if ".json" in name else name for name in names}
    return write_tree(directory, files)


def test_saved_dataset_is_the_files_that_its_state_lists(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": ["a", "b", "c"]}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda record: {"text": record["text"].upper()})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert read_texts(tmp_path) == read_texts(tmp_path / "*.arrow") == ["a", "b", "c"]
    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DistpackError, match=r"state\.json lists data-00001-of-00002\.arrow"):
        read_texts(tmp_path)


def test_dataset_dict_gives_its_train_split_or_the_requested_one(tmp_path, tokenizer):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": [name]}) for name in ("train", "test", "holdout")}
    DatasetDict(splits).save_to_disk(tmp_path / "in")
    assert read_texts(tmp_path / "in") == ["train"]
    assert read_texts(tmp_path / "in", input_split="holdout") == ["holdout"]
    with pytest.raises(DistpackError, match="no split 'dev'; its splits are: holdout, test, train"):
        read_texts(tmp_path / "in", input_split="dev")
    result = run_job("pack", tmp_path / "in", tmp_path / "out", tokenizer=tokenizer, seq_len=8)
    assert "split 'holdout' (see --input-split): holdout/" in result.summary
    assert "split 'test' (see --input-split): test/" in result.summary


@pytest.mark.parametrize(
    ("read_names", "unread_names"),
    [
        (["train.jsonl"], ["dev.jsonl", "test.jsonl", "my_eval_1.jsonl"]),
        (["en/c4-train.01.json", "en/extra.json"], ["en/c4-validation.01.json", "de/val.json"]),
        (["training/a.jsonl", "training/test.jsonl"], ["test/a.jsonl", "test/train.jsonl"]),
        (["training_data/train.jsonl"], ["training_data/test.jsonl"]),
        (["train_test/extra.json", "train_test/train.json"], ["train_test/test.json"]),
        (["train/de/train.json"], ["train/en/val.json", "test/train.json", "test/test.json"]),
        (["train/train.txt"], ["train/valid.txt", "test/a.txt"]),
        (["trainset.jsonl"], ["TestData.jsonl", "devset.jsonl"]),
        (["a.jsonl", "b.txt"], ["CITATION.md", "README_zh.md", "requirements.txt", "cover.png"]),
        (["authors.txt", "notice.md", "notice.txt"], []),
        (["a.jsonlines"], []),
        (["split=train/a.jsonl"], ["split=test/a.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/unsupervised-00000-of-00001.jsonl"]),
        (["train_sft-00000-of-00001.jsonl"], ["test_sft-00000-of-00001.jsonl"]),
        (["wiki.train.txt"], ["wiki.valid.txt"]),
        (["a/training.md", "b/testing.md"], []),
        (["contest.jsonl", "latest.jsonl", "train.jsonl"], []),
        (["a.jsonl", "test.jsonl", "validation.jsonl"], []),
        (["_year=1/a.jsonl", "a.jsonl"], ["_temporary/0/a.jsonl", "_a.json", ".a.jsonl.crc"]),
        (["a.jsonl"], ["load.py", "a.jsonl._COPYING_", "old/run.json", "old/manifest.json"]),
    ],
)
def test_directory_conventions(tmp_path, read_names, unread_names):
    write_named_records(tmp_path, read_names + unread_names)
    assert read_texts(tmp_path) == read_names
    corpus = list_corpus(tmp_path)
    held_out_names = [name for names in corpus.held_out_names.values() for name in names]
    assert sorted(corpus.skipped_file_names + held_out_names) == sorted(unread_names)


def test_named_file_is_always_read(tmp_path):
    names = ["_a.jsonl", "test.jsonl", "train.jsonl"]
    write_named_records(tmp_path, [*names, "dev.jsonl"])
    assert read_texts([tmp_path / name for name in names]) == names
    assert read_texts([tmp_path, tmp_path / "test.jsonl"]) == ["train.jsonl", "test.jsonl"]
    assert read_texts(tmp_path / "*.jsonl") == ["train.jsonl"]
    assert read_texts(tmp_path, input_split="validation") == ["dev.jsonl"]


@pytest.mark.parametrize("input_format", [None, "text"])
def test_source_tree_keeps_tests_and_underscore_names(tmp_path, input_format):
    names = ["Makefile", "pkg/__init__.py", "pkg/_impl/a.c", "pkg/train.py", "test/test_a.py"]
    write_named_records(tmp_path, [*names, ".git/HEAD", "pkg/__pycache__/a.pyc"])
    write_tree(tmp_path, {"tsconfig.json": "{}"})
    assert read_texts(tmp_path, input_format=input_format) == [*names, "{}"]


@pytest.mark.parametrize("input_format", [None, "text"])
def test_images_and_lock_files_do_not_outweigh_a_source_tree(tmp_path, input_format):
    write_tree(tmp_path, {"a.py": "a", "logo.png": b"\x89PNG" * 99, "uv.lock": "lock" * 99})
    expected = ["a", "lock" * 99] if input_format else ["a"]
    assert read_texts(tmp_path, input_format=input_format) == expected


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl.gz", gzip.compress(b'{"text": "a"}')), ("a.csv", "text\na")]
)
def test_copy_in_another_format_is_an_error(tmp_path, name, content):
    write_tree(tmp_path, {"a.jsonl": '{"text": "a"}', name: content})
    with pytest.raises(DistpackError, match=r"copies of the same data.*\*\*/\*\.(jsonl|csv)'"):
        read_texts(tmp_path)
    assert read_texts(tmp_path / "**/*.jsonl") == ["a"]
    assert read_texts([tmp_path / "a.jsonl", tmp_path / name]) == ["a", "a"]


def test_records_are_not_taken_for_plain_text(tmp_path):
    write_tree(tmp_path, {"a.jl": '{"text": "a"}', "b.jl": "x = 1", "c.txt": '{"body": "c"}'})
    with pytest.raises(DistpackError, match="JSON Lines or Julia"):
        read_texts(tmp_path / "a.jl")
    assert read_texts(tmp_path / "a.jl", input_format="json") == ["a"]
    assert read_texts(tmp_path / "b.jl") == ["x = 1"]
    with pytest.raises(DistpackError, match=r"selects 'body'.*c\.txt.*--input-format"):
        read_texts(tmp_path / "c.txt", text_field="body")


def test_archive_must_be_extracted(tmp_path):
    with pytest.raises(DistpackError, match=r"Extract a\.tar\.gz first"):
        read_texts(write_tree(tmp_path, {"a.tar.gz": "a"}))


def test_large_script_does_not_turn_splits_into_a_source_tree(tmp_path):
    write_tree(write_named_records(tmp_path, ["train.json", "test.json"]), {"load.py": "#" * 99})
    with pytest.raises(DistpackError, match=r"unknown format \(\.py\)"):
        read_texts(tmp_path)
    assert read_texts(tmp_path / "*.json") == ["train.json"]


def test_mostly_unknown_directory_is_an_error(tmp_path):
    write_tree(tmp_path, {"a.txt": "a", "b.dat": "b" * 9})
    with pytest.raises(DistpackError, match=r"90% .*\(\.dat\).*--input-format text.*\*\*/\*\.txt"):
        read_texts(tmp_path)
    assert read_texts(tmp_path / "**/*.txt") == ["a"]


def test_delta_table_with_removed_files_is_an_error(tmp_path):
    write_tree(tmp_path, {"a.txt": "a", "_delta_log/0.json": '{"add": {}}'})
    assert read_texts(tmp_path) == ["a"]
    write_tree(tmp_path, {"_delta_log/1.json": '{"remove": {}}'})
    with pytest.raises(DistpackError, match="Delta Lake"):
        read_texts(tmp_path)


def test_summary_names_every_skipped_directory(tmp_path, tokenizer):
    directories = [f"_part{index}" for index in range(12)]
    names = ["a.jsonl", *(f"{directory}/{name}.txt" for directory in directories for name in "ab")]
    source = write_named_records(tmp_path / "in", names)
    summary = run_job("pack", source, tmp_path / "out", tokenizer=tokenizer, seq_len=8).summary
    assert all(f"{directory}/ (2 files)" in summary for directory in directories)
