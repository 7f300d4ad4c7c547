import json
from collections import Counter
from operator import itemgetter

import datasets
import numpy as np
import pytest
from support.jobs import (
    load_backend_tokenizer,
    read_rows,
    read_sequences,
    reconstruct_documents,
    run_job,
)
from support.texts import generate_documents, write_jsonl

import distpack
from benchmarks.faults import read_deterministic_files
from distpack import DistpackError
from distpack.formats import chunks
from distpack.stages import encode
from distpack.stages.pack import partitions, shuffle

STRATEGIES = ["auto", "optimal", "best-fit", "first-fit", "similar-length", "random", "concat"]


@pytest.fixture(scope="module")
def expected_documents(tokenizer, texts):
    """The token ids of each document, including the EOS token, by (file index, record index)."""
    encodings = load_backend_tokenizer(tokenizer).encode_batch(texts)
    return {divmod(index, 200): encoding.ids + [0] for index, encoding in enumerate(encodings)}


@pytest.fixture
def run_pack(tmp_path, corpus, tokenizer):
    def run_pack(output_name="output", inputs=corpus, **settings):
        settings = {"tokenizer": tokenizer, "seq_len": 256, **settings}
        output_directory = tmp_path / output_name
        return output_directory, run_job("pack", inputs, output_directory, **settings)

    return run_pack


@pytest.fixture
def use_small_partitions(monkeypatch):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 20_000)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 3000)
    monkeypatch.setattr(partitions, "GROUP_TOKENS", 9000)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_token_is_written_once_with_its_origin(
    run_pack, expected_documents, use_small_partitions, strategy
):
    output, result = run_pack(strategy=strategy, shard_tokens=10_000)
    assert reconstruct_documents(output) == expected_documents
    assert distpack.verify(output) == []
    sequences = read_sequences(output)
    for sequence in sequences:
        document = expected_documents[sequence["file"], sequence["record"]]
        assert document[sequence["offset"] :][: sequence["lengths"]] == sequence["input_ids"]
        assert strategy == "concat" or sequence["offset"] % 256 == 0
    row_lengths = [len(row["input_ids"]) for row in read_rows(output)]
    assert max(row_lengths) <= 256
    assert result.stats.avg_efficiency == sum(row_lengths) / (256 * len(row_lengths))
    assert result.stats.total_sequences == len(sequences)
    assert result.manifest.splits["train"].lower_bound <= len(row_lengths)


def test_output_is_invariant_to_shuffle_pass_count(run_pack, use_small_partitions, monkeypatch):
    single_pass, _ = run_pack("single-pass", shard_tokens=4000)
    monkeypatch.setattr(shuffle, "FAN_OUT", 3)
    monkeypatch.setattr(shuffle, "TASK_BYTES", 20_000)
    multi_pass, _ = run_pack("multi-pass", shard_tokens=4000)
    assert read_deterministic_files(multi_pass) == read_deterministic_files(single_pass)


def test_rows_are_shuffled_globally_by_seed(run_pack, use_small_partitions):
    first, second = (run_pack(str(seed), seed=seed, shard_tokens=10_000)[0] for seed in (0, 1))
    rows = read_rows(first)
    assert rows != read_rows(second)
    assert reconstruct_documents(first) == reconstruct_documents(second)
    file_indices = [row["seq_file"][0] for row in rows]
    sequence_counts = [len(row["seq_lengths"]) for row in rows]
    for values in (file_indices, sequence_counts):
        assert abs(np.corrcoef(values, range(len(rows)))[0, 1]) < 0.15


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_load_dataset_returns_current_splits_after_overwrite(run_pack, file_format):
    for seed in (0, 1):
        output, _ = run_pack(
            format=file_format, validation=0.1, seed=seed, overwrite=True, shard_tokens=30_000
        )
        dataset = datasets.load_dataset(str(output))
        expected = {split: read_rows(output, split) for split in ("train", "validation")}
        assert {split: list(rows) for split, rows in dataset.items()} == expected


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_indexed_datasets(run_pack, expected_documents, use_small_partitions):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    output, _ = run_pack(format="megatron", seq_len=None, shard_tokens=40_000)
    blend = [line.split() for line in (output / "blend.txt").read_text().splitlines()]
    assert len(blend) > 1 and sum(float(weight) for weight, _ in blend) == pytest.approx(1)
    shards = [IndexedDataset(str(output / prefix)) for _, prefix in blend]
    documents = [shard[index].tolist() for shard in shards for index in range(len(shard))]
    assert documents == list(expected_documents.values())
    assert shards[0][0].dtype == np.uint16 and distpack.verify(output) == []


def test_duplicate_documents_are_assigned_to_one_split(run_pack, tmp_path, texts):
    output, _ = run_pack(inputs=write_jsonl(tmp_path / "twice.jsonl", texts * 2), validation=0.2)
    train, validation = (
        set(map(tuple, reconstruct_documents(output, split).values()))
        for split in ("train", "validation")
    )
    assert train.isdisjoint(validation) and 0.15 < len(validation) / 600 < 0.25


def test_weights_are_token_fractions_and_repeats_are_in_distinct_rows(
    run_pack, tmp_path, corpus, use_small_partitions
):
    small_path = write_jsonl(
        tmp_path / "small.jsonl", generate_documents(150, seed=5, mean_words=20)
    )
    sources = [
        {"name": "large", "path": corpus, "weight": 3},
        {"name": "small", "path": small_path, "weight": 1},
    ]
    output, result = run_pack(inputs=None, sources=sources, token_budget=80_000)
    sequences, token_counts = read_sequences(output), Counter()
    for sequence in sequences:
        token_counts[sequence["source"]] += sequence["lengths"]
    assert abs(token_counts[1] / token_counts.total() - 0.25) < 0.005
    assert abs(token_counts.total() - 80_000) < 400
    large, small = result.manifest.sources
    assert large.epochs < 1 < small.epochs and small.packed_tokens == token_counts[1]
    get_key = itemgetter("row", "file", "record", "offset")
    assert len(set(map(get_key, sequences))) == len(sequences)
    assert distpack.verify(output) == []
    with pytest.raises(DistpackError, match="repeats source 'large'.*--max-epochs"):
        run_pack("large-budget", None, sources=sources, token_budget="1M")


def test_overflow_and_max_sequences_are_applied_and_counted(run_pack, expected_documents):
    long_count = sum(len(ids) > 256 for ids in expected_documents.values())
    with pytest.raises(DistpackError, match=f"too small for {long_count} of 600 documents"):
        run_pack(overflow="error")

    output, result = run_pack(overflow="drop", max_sequences=2)
    expected = {key: ids for key, ids in expected_documents.items() if len(ids) <= 256}
    assert reconstruct_documents(output) == expected
    assert result.stats.unpacked_sequences == long_count
    assert f"{long_count} long documents" in result.summary
    assert max(len(row["seq_lengths"]) for row in read_rows(output)) == 2

    output, result = run_pack("truncated", overflow="truncate")
    expected = {key: ids[:256] for key, ids in expected_documents.items()}
    assert reconstruct_documents(output) == expected
    assert result.ledger.truncated_documents == long_count


def test_token_cache_is_reused_with_different_packing_settings(run_pack, tmp_path, monkeypatch):
    settings = {"seq_len": 100, "seed": 3, "format": "parquet"}
    uncached, _ = run_pack("uncached", **settings)
    run_pack("first", cache=tmp_path / "cache")
    monkeypatch.setattr(encode, "InputSplitReader", None)
    cached, _ = run_pack("cached", cache=tmp_path / "cache", **settings)
    assert read_deterministic_files(cached) == read_deterministic_files(uncached)


def test_tokenized_input_preserves_ids_and_labels(run_pack, tmp_path):
    records = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {"input_ids": [8, 9]}]
    output, _ = run_pack(inputs=write_jsonl(tmp_path / "ids.jsonl", records))
    actual = list(map(itemgetter("input_ids", "labels"), read_sequences(output)))
    assert actual == [([5, 6, 7], [-100, 6, 7]), ([8, 9], [8, 9])]
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [70_000]}))
    with pytest.raises(DistpackError, match="line 1: input_ids has an id outside"):
        run_pack("invalid", tmp_path / "ids.jsonl")
