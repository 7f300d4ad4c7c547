import bz2
import csv
import gzip
import io
import json
import lzma
import random
from compression import zstd

import pytest
from support.inputs import write_tree

from benchmarks.formats import encode_json_lines
from benchmarks.fuzz import read_texts
from distpack import DistpackError
from distpack.corpus import csv_files, json_files, text_files

COMPRESSORS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}


def read_file(directory, name, content, **settings):
    return read_texts(write_tree(directory, {name: content}) / name, **settings)


@pytest.mark.parametrize("block_bytes", [4, 5, 7, 1 << 18])
@pytest.mark.parametrize(
    ("delimiter", "content", "expected"),
    [
        (r"\n", "\ufeffa b\r\n\r\n é\n \nc", ["a b", " é", "c"]),
        (r"\n\n", "a\r\nb\r\n\r\n\r\nc\n\n\n\nd\n", ["a\nb", "c", "d"]),
        (r"\n", "a\rb\r", ["a", "b"]),
        ("\n\n", "a\nb\n\nc", ["a\nb", "c"]),
        ("<|stop|>", "A cat.\n<|stop|>\nA dog.\n<|stop|>\n", ["A cat.", "A dog."]),
        (r"\\n", r"a\nb", ["a", "b"]),
    ],
)
def test_text_delimiter(tmp_path, monkeypatch, block_bytes, delimiter, content, expected):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", block_bytes)
    assert read_file(tmp_path, "a.txt", content, text_delimiter=delimiter) == expected


def test_text_delimiter_errors(tmp_path):
    with pytest.raises(DistpackError, match="line 5: byte 0xe9"):
        read_file(tmp_path, "a.txt", b"a\n\n\nb\ncaf\xe9\n", text_delimiter=r"\n\n")
    with pytest.raises(DistpackError, match="--text-delimiter divides text files"):
        read_file(tmp_path, "a.jsonl", '{"text": "a"}', text_delimiter=r"\n")


@pytest.mark.parametrize("unit", ["one paragraph\nof text\n\n", "a line\n", "word ", "中"])
@pytest.mark.parametrize("suffix", ["txt", "txt.gz"])
def test_text_file_above_the_record_limit_is_divided(tmp_path, monkeypatch, unit, suffix):
    monkeypatch.setattr(text_files, "MAX_RECORD_BYTES", 5000)
    monkeypatch.setattr(text_files, "SECTION_BYTES", 1000)
    data = (unit * 2000).encode()
    texts = read_file(tmp_path, f"a.{suffix}", data if suffix == "txt" else gzip.compress(data))
    assert "".join(texts) == unit * 2000
    assert all(500 <= len(text.encode()) <= 1000 for text in texts[:-1]) and len(texts) > 5
    assert all(text.strip().endswith(unit.strip()) for text in texts)


@pytest.mark.parametrize("input_split_bytes", [None, 200_000])
def test_skip_bad_skips_an_oversized_line(tmp_path, monkeypatch, input_split_bytes):
    for module in (json_files, text_files):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 300_000)
    texts = ["a", "x" * 1_000_000, "b"]
    settings = {"skip_bad": True, "input_split_bytes": input_split_bytes}
    assert read_file(tmp_path, "a.jsonl", encode_json_lines(texts), **settings) == ["a", "b"]
    settings["text_delimiter"] = r"\n"
    assert read_file(tmp_path, "a.txt", "\n".join(texts), **settings) == ["a", "b"]


@pytest.mark.parametrize(("suffix", "dialect"), [("csv", "excel"), ("tsv", "excel-tab")])
def test_skip_bad_skips_exactly_the_oversized_rows(tmp_path, monkeypatch, suffix, dialect):
    monkeypatch.setattr(csv_files, "MAX_RECORD_BYTES", 60)
    rng, stream, expected = random.Random(0), io.StringIO(), []
    writer = csv.writer(stream, dialect)
    writer.writerow(["text", "id"])
    for index in range(1000):
        is_oversized = rng.random() < 0.5
        alphabet = rng.choice(["x", 'x",\t', 'x",\t\n', 'xxx"\n']) if index > 9 else "x"
        length = rng.randrange(60, 200) if is_oversized else 9
        text = "a" + "".join(rng.choices(alphabet, k=length))
        writer.writerow([text, index])
        expected += [] if is_oversized else [text]
    assert read_file(tmp_path, f"a.{suffix}", stream.getvalue(), skip_bad=True) == expected


def test_oversized_csv_row_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "MAX_RECORD_BYTES", 60)
    content = 'text\na\n"' + "line\n" * 50
    with pytest.raises(DistpackError, match=r"line 3: a record is larger.*--skip-bad"):
        read_file(tmp_path, "a.csv", content + '"\n')
    with pytest.raises(DistpackError, match="line 3: a quoted cell is malformed"):
        read_file(tmp_path, "a.csv", content, skip_bad=True)
    with pytest.raises(DistpackError, match="line 54: a quoted cell is malformed"):
        read_file(tmp_path, "a.csv", content + '"\n"a"b\n', skip_bad=True)
    with pytest.raises(DistpackError, match="line 1: a record is larger"):
        read_file(tmp_path, "a.csv", "x" * 99, skip_bad=True)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_corrupt_start_of_a_later_stream_is_an_error(tmp_path, suffix):
    stream = COMPRESSORS[suffix].compress(encode_json_lines(["a"]))
    with pytest.raises(DistpackError, match="truncated or corrupt"):
        read_file(tmp_path, f"a.jsonl.{suffix}", stream + b"?" + stream[1:])


@pytest.mark.parametrize(
    "content",
    ["id,body\n1,a\n2,text\n3,b\n", ",body\n0,Text\n1,b\n", "body\ntext\nb\n", 'a,b\n1,"\ntext\n"'],
)
def test_csv_data_row_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(DistpackError, match="line 1: there is no field 'text'"):
        read_file(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    "content", ['id, "text"\n1, a\n2, "b, c"\n', 'sep=,\n# Exported\ntext\na\n"b, c"\n']
)
def test_csv_with_spaces_after_delimiters_or_with_a_preamble(tmp_path, content):
    assert read_file(tmp_path, "a.csv", content) == ["a", "b, c"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"It was late.', "We left.", 'Nobody saw us."', "End"],
        ["a", '"Hi," she said.', '"Whole."'],
        ['5" of rain', '"Whole."'],
    ],
)
def test_quotes_in_unquoted_tsv_are_text(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_file(tmp_path, "a.tsv", content) == texts


@pytest.mark.parametrize("indent", [None, 1])
def test_records_under_a_wrapping_key(tmp_path, indent):
    value = {"version": 1, "data": [{"text": "a"}, {"text": "b"}]}
    for text_field in ("text", "data.text"):
        content = json.dumps(value, indent=indent) + "\n"
        assert read_file(tmp_path, "a.json", content, text_field=text_field) == ["a", "b"]
    content = json.dumps(value | {"test": [{"text": 5}]}, indent=indent)
    with pytest.raises(DistpackError, match=r"no field 'text'.*'data\.text', 'test\.text'"):
        read_file(tmp_path, "a.json", content)
    with pytest.raises(DistpackError, match=r"item 1: the field 'test\.text' has type int"):
        read_file(tmp_path, "a.json", content, text_field="test.text")
