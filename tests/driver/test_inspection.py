"""`distpack inspect --split` and `--records`."""

import csv
import gzip
import json
import re
import shutil

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.jobs import read_rows, run_job
from support.texts import write_jsonl

from distpack.cli import main

RECORDS = [{"id": str(index), "body": f"é {index}", "note": "a\n" * 200} for index in range(12)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tokenizer):
    """An output of `RECORDS` in several formats, with two sources that have the same file name."""
    directory = tmp_path_factory.mktemp("inspection")
    for name in ("data/nested", "text", "other"):
        (directory / name).mkdir(parents=True)
    lines = "\n\n".join(map(json.dumps, RECORDS)).encode()
    (directory / "data/a.jsonl").write_bytes(lines)
    (directory / "data/nested/a.jsonl.gz").write_bytes(gzip.compress(lines))
    (directory / "data/b.json").write_text(json.dumps({"rows": RECORDS}, indent=1))
    parquet.write_table(pa.Table.from_pylist(RECORDS), directory / "data/c.parquet", 5)
    with (directory / "data/d.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(RECORDS[0]), *(record.values() for record in RECORDS)])
    write_jsonl(directory / "other/a.jsonl", [{"text": "other"}])
    (directory / "text/e.txt").write_text("first\nsecond\n")
    sources = [
        {"name": "data", "path": directory / "data", "text_field": "body", "filter": "id != '1'"},
        {"name": "other", "path": directory / "other"},
        {"name": "text", "path": directory / "text", "text_delimiter": r"\n"},
    ]
    settings = {"tokenizer": tokenizer, "seq_len": 64, "validation": 0.3, "keep_fields": "id"}
    run_job("pack", None, directory / "out", sources=sources, **settings)
    return directory


@pytest.fixture
def inspect(directory, capsys):
    def run_inspect(*options, status=0):
        assert main(["inspect", str(directory / "out"), "--rows=99", *map(str, options)]) == status
        return capsys.readouterr()[bool(status)]

    return run_inspect


def parse_records(text):
    pattern = r"^  (\w+): .*, record (\d+), .*\n.*\n.*\n    record: (.*)"
    return re.findall(pattern, text, re.M)


def test_split_selects_rows_and_numbers_them_from_zero(directory, inspect):
    rows = read_rows(directory / "out", "validation")
    text = inspect("--split", "validation")
    expected = [(str(index), str(len(row["input_ids"]))) for index, row in enumerate(rows)]
    assert re.findall(r"^Row (\d+): (\d+) ", text, re.M) == expected
    assert f"    fields: {json.dumps({'id': rows[0]['seq_field_id'][0]})}\n" in text
    assert "its splits: train, validation" in inspect("--split", "test", status=1)


def test_records_are_printed_whole_from_every_format_of_moved_inputs(directory, inspect, tmp_path):
    shutil.copytree(directory / "data", tmp_path / "data", copy_function=shutil.copyfile)
    matches = parse_records(
        inspect("--records", directory / "other", tmp_path / "data", directory / "text")
    )
    expected = {"data": RECORDS, "other": [{"text": "other"}], "text": ["first", "second"]}
    assert len(matches) == 5 * 11 + 1 + 2
    for source, number, record in matches:
        assert json.loads(record) == expected[source][int(number) - 1]


def test_records_of_omitted_sources_are_reported_as_unavailable(directory, inspect):
    matches = parse_records(inspect("--records", directory / "data"))
    unavailable_sources = {source for source, _, record in matches if "unavailable" in record}
    assert unavailable_sources == {"other", "text"}


def test_changed_and_missing_inputs_are_refused(directory, inspect, tmp_path):
    path = tmp_path / "d.csv"
    assert "There is no file at" in inspect("--records", path, status=1)
    path.write_bytes((directory / "data/d.csv").read_bytes().replace(b" 7", b" 8"))
    assert "no unchanged copy" in inspect("--records", path, status=1)
