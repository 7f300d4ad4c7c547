"""Reference files in the forms in which benchmarks are published and saved."""

import csv
import io
import json
import textwrap

import pytest
from pyarrow import parquet
from support.jobs import run_job
from support.texts import write_jsonl

from distpack.errors import DistpackError

# No part between commas or line breaks has 8 words.
TEXTS = [
    'Ada has "twelve" red apples, gives five to Bo,\nsells three more, and eats one of them',
    "A train leaves at noon, stops twice,\nwaits, speeds up, and arrives ninety minutes later",
    "The tank holds forty litres, leaks two each hour,\nand nobody refills it before Monday",
]
LINES = [text.replace("\n", " ") for text in TEXTS]


def format_table(delimiter):
    rows = [[index, text, "B"] for index, text in enumerate(TEXTS[:2])]
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    return stream.getvalue()


REFERENCE_FILES = {
    "comma.csv": (format_table(","), [0, 1]),
    "semicolon.csv": (format_table(";"), [0, 1]),
    "column.csv": (f"question\n{LINES[0]}\n{LINES[1]}\n", [1, 2]),
    "quoted.tsv": (format_table("\t"), [0, 1]),
    "literal.tsv": (f'0\t"{LINES[0]}\n1\t{LINES[1]}\n', [0, 1]),
    "wrapped.txt": ("\n".join(textwrap.fill(line, 24) for line in LINES[:2]), [0, 4]),
    "strings.json": (json.dumps(TEXTS[:2]), [0, 1]),
    "strings.jsonl": (f"{json.dumps(TEXTS[0])}\n{json.dumps([7, TEXTS[1]])}\n", [0, 1]),
    "keys.json": (json.dumps([{"scores": {text: 1}} for text in TEXTS[:2]]), [0, 1]),
}


@pytest.fixture
def decontaminate(tokenizer, tmp_path):
    def run_pack(name, content):
        write_jsonl(tmp_path / "in.jsonl", TEXTS)
        (tmp_path / name).write_bytes(content)
        settings = {"tokenizer": tokenizer, "seq_len": 256, "decontaminate": tmp_path / name}
        return run_job("pack", tmp_path / "in.jsonl", tmp_path / "out", **settings)

    return run_pack


@pytest.mark.parametrize("name", REFERENCE_FILES)
def test_reference_is_found_and_located(decontaminate, tmp_path, name):
    content, expected_indices = REFERENCE_FILES[name]
    report = decontaminate(name, content.encode()).manifest.curation
    removed = parquet.read_table(tmp_path / "out" / "removed.parquet").to_pydict()
    assert (removed["record"], removed["reference_record"]) == ([0, 1], expected_indices)
    assert sorted(match.record for match in report.frequent_matches) == expected_indices


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.csv", b"caf\xe9,1\n", "latin.csv.*UTF-8"),
        ("empty.csv", b"", "can match nothing"),
        ("all.json", json.dumps(TEXTS).encode(), "left: --decontaminate removes 3[^-]*$"),
    ],
)
def test_unusable_reference_is_refused(decontaminate, name, content, message):
    with pytest.raises(DistpackError, match=message):
        decontaminate(name, content)
