"""One data set, written by other libraries in their usual layouts, packs to the same sequences."""

import bz2
import gzip
import lzma
from compression import zstd

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv, dataset, feather, parquet
from support.jobs import load_backend_tokenizer, read_sequences, run_job
from support.texts import generate_documents

from benchmarks.formats import encode_json_lines

TEXTS = [*generate_documents(40, seed=3), '"Quoted," she said.\tTab\nline', "text", "null", "007"]
COLUMNS = {"id": list(range(len(TEXTS))), "group": [index % 3 for index in range(len(TEXTS))]}
COLUMNS["text"] = TEXTS
FRAME, TABLE = pd.DataFrame(COLUMNS), pa.table(COLUMNS)


def build_dataset(columns=COLUMNS):
    from datasets import Dataset

    return Dataset.from_dict(columns)


def save_mapped_dataset(directory):
    from datasets import load_from_disk

    build_dataset().save_to_disk(directory, num_shards=3)
    load_from_disk(directory).map(lambda record: {"id": 0})


def save_dataset_dict(directory):
    from datasets import DatasetDict

    splits = {"train": build_dataset(), "test": build_dataset({"text": ["held out"]})}
    DatasetDict(splits).save_to_disk(directory)


def write_hub_layout(directory):
    build_dataset().to_parquet(directory / "data/train-00000-of-00001.parquet")
    build_dataset({"text": ["a"]}).to_parquet(directory / "data/test-00000-of-00001.parquet")
    (directory / "README.md").write_text("A card.")


def write_partitions_with_metadata(directory):
    parquet.write_to_dataset(TABLE, directory, partition_cols=["group"])
    parquet.write_metadata(TABLE.schema, directory / "_common_metadata")


def write_compressed_arrow(directory, name, open_file):
    with open_file(directory / name, "wb") as file, pa.ipc.new_stream(file, TABLE.schema) as writer:
        writer.write_table(TABLE)


def write_streams(path, compress, padding):
    data = encode_json_lines(TEXTS)
    path.write_bytes(compress(data[:999]) + padding + compress(data[999:]) + padding)


def encode_text_column(data_type):
    return TABLE.set_column(2, "text", TABLE["text"].cast(data_type))


LAYOUTS = {
    "datasets-saved": save_mapped_dataset,
    "datasets-dict": save_dataset_dict,
    "datasets-hub": write_hub_layout,
    "datasets-jsonl": lambda path: build_dataset().to_json(path / "a.jsonl"),
    "datasets-json": lambda path: build_dataset().to_json(path / "a.json", lines=False),
    "datasets-csv": lambda path: build_dataset().to_csv(path / "a.csv"),
    "pandas-jsonl": lambda path: FRAME.to_json(path / "a.jsonl", orient="records", lines=True),
    **{
        f"pandas-{orient}-{indent}": lambda path, orient=orient, indent=indent: FRAME.to_json(
            path / "a.json", orient=orient, indent=indent
        )
        for orient in ("columns", "records", "split", "index", "table")
        for indent in (0, 2)
    },
    **{
        f"pandas-{name}": lambda path, name=name: FRAME.to_csv(path / name)
        for name in ("a.csv", "a.csv.gz", "a.csv.bz2", "a.csv.xz")
    },
    "pandas-tsv": lambda path: FRAME.to_csv(path / "a.tsv", sep="\t", index=False),
    "pandas-one-column": lambda path: FRAME["text"].to_csv(path / "a.tsv", sep="\t", index=False),
    "pandas-parquet": lambda path: FRAME.to_parquet(path / "a.parquet"),
    "pandas-category": lambda path: FRAME.astype("category").to_parquet(path / "a.parquet"),
    "pandas-feather": lambda path: FRAME.to_feather(path / "a.feather"),
    "pyarrow-partitions": write_partitions_with_metadata,
    **{
        f"pyarrow-dataset-{name}": lambda path, name=name: dataset.write_dataset(
            TABLE, path, format=name, partitioning=["group"]
        )
        for name in ("parquet", "ipc", "csv")
    },
    "pyarrow-tsv": lambda path: csv.write_csv(
        TABLE, path / "a.tsv", csv.WriteOptions(delimiter="\t")
    ),
    **{
        f"pyarrow-{data_type}": lambda path, data_type=data_type: feather.write_feather(
            encode_text_column(data_type), path / "a.arrow", compression="zstd"
        )
        for data_type in (pa.binary(), pa.large_string(), pa.string_view())
    },
    "arrow-xz": lambda path: write_compressed_arrow(path, "a.arrow.xz", lzma.open),
    "arrow-gz": lambda path: write_compressed_arrow(path, "a.arrow.gz", gzip.open),
    "gzip": lambda path: write_streams(path / "a.jsonl.gz", gzip.compress, bytes(4)),
    "xz": lambda path: write_streams(path / "a.jsonl.xz", lzma.compress, bytes(40_000)),
    "bz2": lambda path: write_streams(path / "a.jsonl.bz2", bz2.compress, b""),
    "zstd": lambda path: write_streams(path / "a.jsonl.zst", zstd.compress, b""),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_packs_to_the_same_sequences(tmp_path, tokenizer, name):
    (tmp_path / "in").mkdir()
    LAYOUTS[name](tmp_path / "in")
    run_job("pack", tmp_path / "in", tmp_path / "out", tokenizer=tokenizer, seq_len=1 << 15)
    backend_tokenizer = load_backend_tokenizer(tokenizer)
    eos_id = backend_tokenizer.token_to_id("<|endoftext|>")
    expected = [[*backend_tokenizer.encode(text).ids, eos_id] for text in TEXTS if text]
    actual = [sequence["input_ids"] for sequence in read_sequences(tmp_path / "out")]
    assert sorted(actual) == sorted(expected)
