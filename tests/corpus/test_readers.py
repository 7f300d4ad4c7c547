import gzip
import json

import pyarrow as pa
import pytest
from support.jobs import load_backend_tokenizer, reconstruct_documents, run_job
from support.texts import write_jsonl

from benchmarks.formats import WRITERS, encode_json_lines
from benchmarks.fuzz import fuzz_readers, read_texts
from distpack import DistpackError
from distpack.corpus import json_files
from distpack.corpus.blocks import zstd
from distpack.corpus.files import Corpus
from distpack.driver.job_config import build_job_config

TEXTS = [f'Line {index}, "é"\u2028\t中;\nend' for index in range(300)]
JSON_LINES = encode_json_lines(TEXTS)


def compress_with_long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


VALID_FILES = {
    "bom.jsonl": b"\xef\xbb\xbf" + JSON_LINES,
    "crlf.jsonl": JSON_LINES.replace(b"\n", b"\r\n"),
    "cr.jsonl": JSON_LINES.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + JSON_LINES.replace(b"\n", b"\n \n\n"),
    "unterminated.jsonl": JSON_LINES[:-1],
    "metadata.jsonl": JSON_LINES.replace(b'{"', b'{"score": NaN, "id": [1, "a", {}], "'),
    "lines.json": JSON_LINES,
    "indented.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode(),
    "frames.jsonl.zst": zstd.compress(JSON_LINES[:1000]) + zstd.compress(JSON_LINES[1000:]),
    "long.jsonl.zst": compress_with_long_window(JSON_LINES),
    "UPPER.JSONL.GZ": gzip.compress(JSON_LINES[:1000]) + gzip.compress(JSON_LINES[1000:]),
    "excel.csv": b"\xef\xbb\xbfExport\r\n\r\n"
    + WRITERS["tsv"](TEXTS).replace(b"id\ttext", b"ID\tText"),
    **{f"plain.{suffix}": write(TEXTS) for suffix, write in WRITERS.items()},
}


@pytest.mark.parametrize("name", VALID_FILES)
@pytest.mark.parametrize("input_split_bytes", [None, 1000, 37])
def test_texts_are_invariant_to_file_format_and_input_split_size(tmp_path, name, input_split_bytes):
    (tmp_path / name).write_bytes(VALID_FILES[name])
    assert read_texts(tmp_path / name, input_split_bytes) == TEXTS


INVALID_FILES = {
    "json.jsonl": (JSON_LINES + b'{"text": "a",}\n', "line 301: not valid JSON"),
    "utf8.jsonl": (JSON_LINES + b'{"text": "caf\xe9"}\n', "line 301: byte 0xe9 is not valid UTF-8"),
    "surrogate.jsonl": (JSON_LINES + b'\n{"text": "\\ud83d"}\n', "line 302: .* lone surrogate"),
    "number.jsonl": (JSON_LINES + b'{"text": 5}\n', "line 301: the field 'text' has type int"),
    "field.jsonl": (b'{"body": "a", "meta": {"x": 1}}', "line 1: .* 'body', 'meta', 'meta.x'"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "line 1: .* nested too deeply"),
    "utf16.jsonl": (JSON_LINES.decode().encode("utf-16"), "line 1: .* UTF-16"),
    "lfs.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "cells.csv": (b"id,text\n1,a\n2,b,c\n", "line 3: the row has 3 cells"),
    "latin.csv": (b"text\na\ncaf\xe9\n", "line 3: .* byte 0xe9"),
    **{
        f"truncated.{suffix}": (WRITERS[suffix](TEXTS)[:-8], "truncated or corrupt")
        for suffix in ("jsonl.gz", "jsonl.zst", "jsonl.xz", "jsonl.bz2", "parquet", "arrow")
    },
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_input_error_names_file_and_line(tmp_path, name):
    data, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DistpackError, match=f"{name}.*{message}"):
        read_texts(tmp_path / name, 1000)


def test_oversized_compressed_record_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_BYTES", 1 << 20)
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(b"a" * (1 << 24)) * 10_000)
    with pytest.raises(DistpackError, match="line 1: a record is larger"):
        read_texts(tmp_path / "a.jsonl.zst")


def test_corrupt_files_raise_only_errors_that_name_the_file():
    assert set(fuzz_readers(1500, seed=0)) == {"read", "refused"}


def test_arrow_batch_with_oversized_body_length_is_rejected(tmp_path):
    data = WRITERS["arrow"](TEXTS)
    size = list(pa.ipc.MessageReader.open_stream(data))[1].body.size.to_bytes(8, "little")
    (tmp_path / "a.arrow").write_bytes(data.replace(size, (1 << 55).to_bytes(8, "little"), 1))
    with pytest.raises(DistpackError, match=r"a\.arrow.*corrupt"):
        read_texts(tmp_path / "a.arrow")


def test_skip_bad_writes_and_counts_rejected_records(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 2000)
    (tmp_path / "a.jsonl").write_bytes(
        JSON_LINES + b'oops\n{"text": null}\n{"text": ""}\n\n{"text": 1}\n'
    )
    settings = {"tokenizer": tokenizer, "seq_len": 64, "skip_bad": True}
    ledger = run_job("pack", tmp_path / "a.jsonl", tmp_path / "out", **settings).ledger
    assert (ledger.records, ledger.empty_records, ledger.rejected_records) == (304, 2, 2)
    rejects = map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines())
    actual = [(reject["line"], reject["record"]) for reject in rejects]
    assert actual == [(301, "oops"), (305, '{"text": 1}')]


def test_directories_globs_nested_fields_and_skipped_files(tmp_path, tokenizer):
    (tmp_path / "in/sub").mkdir(parents=True)
    write_jsonl(tmp_path / "in/sub/a.jsonl", [{"doc": {"body": "nested"}}])
    (tmp_path / "in/b.txt").write_bytes(b"\xef\xbb\xbfone\r\ndocument")
    (tmp_path / "in/notes.docx").write_bytes(b"PK")
    assert read_texts(tmp_path / "in/**/*.jsonl", text_field="doc.body") == ["nested"]
    settings = {"tokenizer": tokenizer, "seq_len": 64, "text_field": "doc.body"}
    assert "notes.docx" in run_job("pack", tmp_path / "in", tmp_path / "out", **settings).summary
    decoded = load_backend_tokenizer(tokenizer).decode_batch(
        list(reconstruct_documents(tmp_path / "out").values())
    )
    assert decoded == ["one\ndocument", "nested"]


@pytest.mark.parametrize(
    ("pattern", "expected_names", "expected_skipped_names"),
    [
        ("*.jsonl", ["a1.jsonl"], [".hidden.jsonl"]),
        ("?", ["a/b.jsonl", "a/c/d.jsonl"], ["a/.cache/e.jsonl"]),
        ("*/*.jsonl", ["a/b.jsonl"], []),
        ("**/[de].jsonl", ["a/c/d.jsonl"], ["a/.cache/e.jsonl"]),
        ("a/**", ["b.jsonl", "c/d.jsonl"], [".cache/e.jsonl"]),
        ("a[!_]*", ["a1.jsonl"], []),
    ],
)
def test_glob_includes_matching_directories_and_reports_hidden_files(
    tmp_path, pattern, expected_names, expected_skipped_names
):
    for name in ("a1.jsonl", ".hidden.jsonl", "a/b.jsonl", "a/c/d.jsonl", "a/.cache/e.jsonl"):
        path = tmp_path / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(JSON_LINES)
    settings = {"inputs": tmp_path / "in" / pattern, "output": tmp_path / "out", "vocab_size": 1}
    corpus = Corpus(build_job_config("train", settings))
    assert [file.name for file in corpus.files] == expected_names
    assert corpus.skipped_file_names == expected_skipped_names


def test_64_mb_document_is_packed(tmp_path, tokenizer):
    line = "sixty-four bytes of one very long document, line after line...\n\t"
    source = write_jsonl(tmp_path / "a.jsonl", [line * (1 << 20)])
    ledger = run_job("pack", source, tmp_path / "out", tokenizer=tokenizer, seq_len=8192).ledger
    encode = load_backend_tokenizer(tokenizer).encode
    first_line_token_count = len(encode(line).ids)
    tokens_per_line = len(encode(line * 2).ids) - first_line_token_count
    assert ledger.packed_tokens == first_line_token_count + tokens_per_line * ((1 << 20) - 1) + 1
