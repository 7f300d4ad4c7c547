import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from distpack import DistpackError
from distpack.corpus import json_files
from distpack.corpus.files import Corpus
from distpack.corpus.flat_text import extract_arrow_texts
from distpack.corpus.json_kernels import unescape_strings
from distpack.corpus.reader import InputSplitReader, build_text_parser
from distpack.driver.job_config import build_job_config
from distpack.kernels.text_array import TextArray

VALID_FRAGMENTS = [
    *(b"\\" + bytes([byte]) for byte in b'"\\/bfnrt'),
    *(text.encode() for text in ("a", "u", "null", "}{", "é", "中", "😀", "\x7f", "x" * 31)),
    *(b"\\u" + digits for digits in b"0000 007F 0080 07ff 0800 D7FF e000 FFFF 0022 005c".split()),
    b"\\ud800\\udc00",
    b"\\uDBFF\\uDFFF",
]
SURROGATE_FRAGMENTS = [b"\\ud800", b"\\udbff", b"\\udc00", b"\\uDFFF", b"\\\\udc00", b"xudc00"]
INVALID_FRAGMENTS = [
    *(b"\\", b'"', b"\\x", b"\\u12", b"\\u12g4", b"\n", b"\t", b"\0", b"}\n{", b"\xff", b"\x80"),
    *(b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", *SURROGATE_FRAGMENTS),
]


def extract_json_texts(data, field):
    block = json_files._parse_flat_text(data, 0, (field,))
    return block and block.columns[0]


def generate_json_string(rng, rare_fragments):
    fragments = rng.choices(VALID_FRAGMENTS, k=rng.choice([0, 1, 3, 40]))
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        fragments.insert(rng.randint(0, len(fragments)), rng.choice(rare_fragments))
    return b'"' + b"".join(fragments) + b'"'


def test_unescaping_equals_json_module():
    rng = random.Random(0)
    for _ in range(5000):
        values = [generate_json_string(rng, SURROGATE_FRAGMENTS) for _ in range(2)]
        try:
            expected = [json.loads(value).encode() for value in values]
        except UnicodeEncodeError:
            assert unescape_strings(values) is None
        else:
            assert list(unescape_strings(values)) == expected


def test_every_code_point_is_unescaped():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    assert list(unescape_strings([json.dumps(text).encode(), b"null"])) == [text.encode(), b""]


def test_lines_are_extracted_exactly_if_json_module_accepts_them():
    rng = random.Random(1)
    for _ in range(10_000):
        lines = [b'{"text": %s}' % generate_json_string(rng, INVALID_FRAGMENTS) for _ in range(2)]
        data = rng.choice([b"\n", b"\r\n"]).join(lines) + rng.choice([b"", b"\n"])
        try:
            expected = [json.loads(line.decode())["text"].encode() for line in data.splitlines()]
        except ValueError:
            assert extract_json_texts(data, "text") is None
        else:
            assert list(extract_json_texts(data, "text")) == expected


@pytest.mark.parametrize(
    "data",
    [
        b'{"text": "a"}{"text": "b"}\n',
        b'{"text": "a"} {"text": "b", "x":\n{}}\n',
        b'{"text": "a"} {"text": "b", "x": {}\n}\n',
        b'{"text": "a"} {"text": "b", "x": "}\n{"}\n',
        b'{"text": "a"}\n\n{"text": "b"}\n',
        b'{"text": "\xff", "text": "a"}\n',
        b'{"text": ["a"]}\n',
        b'{"text": 1}\n',
        b'{"body": "a"}\n',
    ],
)
def test_irregular_lines_are_not_extracted(data):
    assert extract_json_texts(data, "text") is None


@pytest.mark.parametrize(
    "data_type",
    [pa.string(), pa.large_binary(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())],
)
def test_sliced_arrow_column_with_nulls_is_extracted(data_type):
    texts = [None if index % 5 == 0 else "é" * (index % 9) for index in range(40)]
    array = pa.array(texts, data_type)
    for start in range(20):
        expected = [(text or "").encode() for text in texts[start : 2 * start + 1]]
        assert list(extract_arrow_texts(array[start : 2 * start + 1])) == expected


def test_arrow_null_with_non_empty_range_is_empty():
    buffers = [pa.py_buffer(b"\x01"), *pa.array(["a", "b"]).buffers()[1:]]
    assert list(extract_arrow_texts(pa.Array.from_buffers(pa.string(), 2, buffers))) == [b"a", b""]


def test_character_split_between_arrow_values_is_not_extracted():
    assert extract_arrow_texts(pa.array([b"\xc3", b"\xa9"])) is None


def test_hashes_equal_xxhash():
    texts = [random.Random(size).randbytes(size) for size in [*range(300), 1024, 1025, 100_000]]
    expected = list(map(xxhash.xxh3_64_intdigest, texts))
    assert TextArray.from_texts(texts).hash_texts().tolist() == expected


def test_flat_and_per_record_blocks_form_one_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": "b"}\n')
    (tmp_path / "b.jsonl").write_text('\n{"text": ""}\n{"text": "c", "score": NaN}\n')
    job = build_job_config("train", {"inputs": tmp_path, "output": "unused", "vocab_size": 1})
    [input_split] = Corpus(job).build_input_splits()
    reader = InputSplitReader(input_split, build_text_parser("text"), skip_bad=False)
    [batch] = reader
    assert isinstance(batch.items, TextArray)
    assert list(batch.items) == [b"a", b"b", b"c"]
    assert np.array(batch[1:]).tolist() == [[0, 0, 1], [0, 2, 1]]
    assert (reader.read_stats.line_counts, reader.read_stats.empty_count) == ([3, 3], 2)


def test_truncated_file_reports_the_same_line_as_the_per_record_path(tmp_path, monkeypatch):
    monkeypatch.setattr("distpack.corpus.json_files.BLOCK_BYTES", 50_000)
    data = gzip.compress(b'{"text": "%s"}\n' % (b"a" * 400) * 5000, 0)
    job = build_job_config("train", {"inputs": tmp_path, "output": "unused", "vocab_size": 1})
    for size in range(1_000_000, len(data), 130_000):
        (tmp_path / "a.jsonl.gz").write_bytes(data[:size])
        [input_split] = Corpus(job).build_input_splits()
        messages = set()
        for is_text in (False, True):
            parser = build_text_parser("text")._replace(is_text=is_text)
            with pytest.raises(DistpackError, match=r"line \d{4}: .* truncated") as error:
                list(InputSplitReader(input_split, parser, skip_bad=False))
            messages.add(str(error.value))
        assert len(messages) == 1
