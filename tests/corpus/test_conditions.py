"""`--filter` keeps the records that the same predicate keeps in plain Python, in every format."""

import csv
import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from support.jobs import read_model, reconstruct_documents, run_job
from support.texts import write_jsonl

import distpack
from distpack import DistpackError
from distpack.corpus import tables
from distpack.corpus.conditions import evaluate_condition, parse_condition


def generate_records(count):
    rng = random.Random(0)
    return [
        {
            "text": f"Document {index}" * bool(index % 50),
            "score": rng.choice([None, 0.9, 1, 2.5, 3, 4]),
            "is_valid": rng.random() < 0.8,
            "meta": {"language": rng.choice(["en", "de", "no", None])},
        }
        for index in range(count)
    ]


RECORDS = generate_records(300)


def write_records(path):
    table = pa.Table.from_pylist(RECORDS)
    table = table.set_column(1, "score", table["score"].cast(pa.float32()))
    if path.suffix == ".parquet":
        parquet.write_table(table, path, row_group_size=3)
    elif path.suffix == ".arrow":
        feather.write_feather(table, path)
    elif path.suffix == ".csv":
        rows = table.flatten().drop_columns("score").to_pylist()
        rows = [row | {"score": record["score"]} for row, record in zip(rows, RECORDS)]
        with open(path, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(RECORDS, indent=1))
    else:  # a null field is absent
        write_jsonl(path, [{k: v for k, v in r.items() if v is not None} for r in RECORDS])
    return path


@pytest.fixture
def pack(tmp_path, tokenizer):
    def pack_input(path, conditions, **settings):
        defaults = {"tokenizer": tokenizer, "seq_len": 64, "overwrite": True}
        return run_job("pack", path, tmp_path / "out", filter=conditions, **defaults | settings)

    return pack_input


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "arrow", "csv"])
def test_filter_keeps_the_matching_records_and_their_indices(tmp_path, pack, suffix):
    path = write_records(tmp_path / f"a.{suffix}")
    for conditions, predicate in (
        (
            ["score >= 3", "meta.language in [en, no]"],
            lambda r: (r["score"] or 0) >= 3 and r["meta"]["language"] in ("en", "no"),
        ),
        (["score==0.9", "is_valid = true"], lambda r: r["score"] == 0.9 and r["is_valid"]),
        (["score == null"], lambda r: r["score"] is None),
        (["meta.language != 'en'"], lambda r: r["meta"]["language"] in ("de", "no")),
        (['text > "Document 8"'], lambda r: r["text"] > "Document 8"),
    ):
        ledger = pack(path, conditions, cache=tmp_path / "cache").ledger
        matches = {index: r["text"] for index, r in enumerate(RECORDS) if predicate(r)}
        kept_indices = [index for _, index in reconstruct_documents(tmp_path / "out")]
        assert kept_indices == [index for index, text in matches.items() if text]
        assert ledger.filtered_records == len(RECORDS) - len(matches)
        assert ledger.empty_records == len(matches) - len(kept_indices)
    assert distpack.verify(tmp_path / "out") == []


def test_training_counts_only_the_kept_records(tmp_path):
    kept_path = write_jsonl(tmp_path / "kept.jsonl", [r for r in RECORDS if r["is_valid"]])
    run_job("train", kept_path, tmp_path / "expected", vocab_size=300)
    path = write_records(tmp_path / "a.jsonl")
    sources = [{"name": "a", "path": path, "filter": "is_valid == true"}]
    result = run_job("train", None, tmp_path / "actual", sources=sources, vocab_size=300)
    assert read_model(tmp_path / "actual") == read_model(tmp_path / "expected")
    assert f"{sum(not r['is_valid'] for r in RECORDS)} filtered records" in result.summary


def test_text_of_a_row_group_without_a_match_is_not_read(tmp_path, pack, monkeypatch):
    table = pa.table({"text": [f"Document {n}" for n in range(100)], "score": range(100)})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    row_counts, extract_texts = [], tables.extract_arrow_texts
    monkeypatch.setattr(
        tables, "extract_arrow_texts", lambda a: row_counts.append(len(a)) or extract_texts(a)
    )
    assert pack(tmp_path / "a.parquet", "score >= 85").ledger.documents == 15
    assert sum(row_counts) == 2 * 20  # in the scan stage and in the encode stage


def test_dry_run_estimates_the_filter(tmp_path, pack):
    summary = pack(write_records(tmp_path / "a.jsonl"), "is_valid == true", dry_run=True).summary
    assert f"Filtered out: about {sum(not r['is_valid'] for r in RECORDS)} records" in summary


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scroe > 1", "no field 'scroe'.*'score'.*Correct --filter"),
        ("meta.lang == null", "no field 'meta.lang'"),
        ("meta.language > 3", r"a\.\w+, (line|row) \d+: .* a number, but the field is the string"),
        ("score > 99", "keeps none of the 300 records"),
    ],
)
def test_unusable_filter_is_an_error(tmp_path, pack, suffix, condition, message):
    with pytest.raises(DistpackError, match=message):
        pack(write_records(tmp_path / f"a.{suffix}"), condition)


def test_value_of_another_type_is_a_rejected_record(tmp_path, pack):
    records = [{"text": "a", "n": 1}, {"text": "b", "n": "1"}, {"text": "c", "n": 0}]
    ledger = pack(write_jsonl(tmp_path / "a.jsonl", records), "n == 1", skip_bad=True).ledger
    assert (ledger.documents, ledger.rejected_records, ledger.filtered_records) == (1, 1, 1)
    reject = json.loads((tmp_path / "out/rejects.jsonl").read_text())
    assert (reject["line"], json.loads(reject["record"])) == (2, records[1])


def test_plain_text_has_no_fields_to_filter(tmp_path, pack):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(DistpackError, match="a.txt of source 'default' is plain text"):
        pack(tmp_path / "a.txt", "score > 1")


@pytest.mark.parametrize(
    "text",
    ["score", "a > 1 and b < 2", "a in en", "a in [1, en]", "a > true", "a === 1", "a == f(x, y)"],
)
def test_malformed_condition_is_refused(text):
    with pytest.raises(DistpackError, match="Invalid --filter"):
        parse_condition(text)


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("a >= 2024-01-02", [date(2024, 1, 1), datetime(2024, 1, 2, tzinfo=UTC)], [False, True]),
        ("a == 0.1", [Decimal("0.1"), np.nan], [True, False]),
        ("a not in [1, 2]", [1, 3, float("nan")], [False, True, False]),
        (f"a == {2**63 + 1}", [2**63, 2**63 + 1], [False, True]),
        ("a in ['x, y', 007, null]", ["x, y", "007", None, "x"], [True, True, True, False]),
        ("a != null", [[1], None], [True, False]),
    ],
)
def test_condition_compares_values_exactly(text, column, expected):
    holds, errors = evaluate_condition(parse_condition(text), column)
    assert holds.tolist() == expected and not errors
