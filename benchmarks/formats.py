"""Serializes texts in each input format, for the reader benchmarks, the fuzzer and the tests."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from distpack.corpus.blocks import zstd


def encode_json_lines(texts: list[str]) -> bytes:
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def _encode_delimited(texts: list[str], delimiter: str) -> bytes:
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue().encode()


def _encode_table(texts: list[str], open_writer: Callable[..., Any]) -> bytes:
    file, table = io.BytesIO(), pa.table({"id": range(len(texts)), "text": texts})
    with open_writer(file, table.schema) as writer:
        for batch in table.to_batches(max(len(texts) // 8, 1)):
            writer.write_batch(batch)
    return file.getvalue()


# By file suffix.
WRITERS: dict[str, Callable[[list[str]], bytes]] = {
    "jsonl": encode_json_lines,
    "jsonl.gz": lambda texts: gzip.compress(encode_json_lines(texts), 1, mtime=0),
    "jsonl.zst": lambda texts: zstd.compress(encode_json_lines(texts)),
    "jsonl.bz2": lambda texts: bz2.compress(encode_json_lines(texts), 1),
    "jsonl.xz": lambda texts: lzma.compress(encode_json_lines(texts), preset=0),
    "json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "csv": lambda texts: _encode_delimited(texts, ","),
    "tsv": lambda texts: _encode_delimited(texts, "\t"),
    "parquet": lambda texts: _encode_table(texts, parquet.ParquetWriter),
    "arrow": lambda texts: _encode_table(texts, pa.ipc.new_stream),
    "feather": lambda texts: _encode_table(texts, pa.ipc.new_file),
}
