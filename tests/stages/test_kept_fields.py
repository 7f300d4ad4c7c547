"""`--keep-fields`: each sequence must carry the values of the record that it was made from."""

import csv
import gzip
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from datasets import load_dataset
from pyarrow import parquet
from support.chats import build_chat, build_chat_tokenizer
from support.jobs import read_sequences, run_job
from support.texts import write_jsonl

import distpack
from distpack import DistpackError

FIELDS = ["id", "source", "meta.score", "is_good", "note"]


@pytest.fixture(scope="module")
def records(texts):
    return [
        {"id": index, "text": text if index % 7 else "", "source": f"https://é.example/{index}"}
        | {"meta": {"score": index / 4}, "is_good": index % 3 == 0}
        | {"note": "" if index % 5 else None}
        for index, text in enumerate(texts[:120])
    ]


@pytest.fixture(scope="module")
def chat_tokenizer(tmp_path_factory, tokenizer):
    directory = tmp_path_factory.mktemp("chat-tokenizer")
    build_chat_tokenizer(tokenizer, "qwen3", directory)
    return directory


@pytest.fixture
def pack(tmp_path, tokenizer):
    def pack_records(inputs, keep_fields, **settings):
        """Return the sequences. A list of records is first written as JSON Lines."""
        if isinstance(inputs, list):
            inputs = write_jsonl(tmp_path / "records.jsonl", inputs)
        settings = {"tokenizer": tokenizer, "seq_len": 128, "overwrite": True} | settings
        pack_records.result = run_job(
            "pack", inputs, tmp_path / "out", keep_fields=keep_fields, **settings
        )
        assert distpack.verify(tmp_path / "out") == []
        return read_sequences(tmp_path / "out")

    return pack_records


def get_values(sequences, field):
    return [sequence[f"field_{field}"] for sequence in sequences]


def assert_fields_match(sequences, records):
    assert sequences
    for sequence in sequences:
        record = records[sequence["record"]]
        expected = record | {"meta.score": record["meta"]["score"]}
        for field in FIELDS:
            actual = sequence[f"field_{field}"]
            assert (actual, type(actual)) == (expected[field], type(expected[field]))


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "parquet", "arrow"])
def test_every_format_gives_the_record_values_and_the_same_rows(pack, tmp_path, records, suffix):
    path, table = tmp_path / f"input.{suffix}", pa.Table.from_pylist(records)
    if suffix == "parquet":
        parquet.write_table(table, path, row_group_size=25)
    elif suffix == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 25)
    elif suffix == "json":
        path.write_text(json.dumps(records, indent=1))
    else:
        data = write_jsonl(tmp_path / "plain.jsonl", records).read_bytes()
        path.write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    sequences = pack(path, FIELDS, cache=tmp_path / "cache")
    assert_fields_match(sequences, records)
    assert any(sequence["offset"] for sequence in sequences)
    assert pack(path, [], cache=tmp_path / "cache") == [
        {name: value for name, value in sequence.items() if not name.startswith("field_")}
        for sequence in sequences
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "parquet", "validation": 0.2, "filter": ["meta.score > 3"]},
        {"token_budget": 60_000, "max_epochs": 99, "sequence_multiple": 8},
        {"strategy": "concat"},
    ],
)
def test_values_follow_sequences_through_chunks_and_shuffle_passes(
    pack, monkeypatch, records, settings
):
    monkeypatch.setattr("distpack.corpus.files.INPUT_SPLIT_BYTES", 20_000)
    monkeypatch.setattr("distpack.corpus.json_files.BLOCK_BYTES", 2000)
    monkeypatch.setattr("distpack.corpus.reader.BLOCK_BYTES", 2000)
    monkeypatch.setattr("distpack.formats.chunks.CHUNK_DOCUMENTS", 10)
    monkeypatch.setattr("distpack.stages.pack.shuffle.FAN_OUT", 2)
    assert_fields_match(pack(records, FIELDS, shard_tokens=6000, **settings), records)


def test_values_follow_a_shuffle_of_references(pack, monkeypatch, records):
    monkeypatch.setattr("distpack.stages.pack.references.MIN_MEAN_SEQUENCE_TOKENS", 1)
    assert_fields_match(pack(records, FIELDS, shard_tokens=6000), records)


def test_sources_of_different_types_share_one_schema(pack, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "id": 1, "score": 2}, {"text": "b"}])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "c", "id": 2**64 - 1, "score": 0.5}])
    with (tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "id"], ["d", "007"]])
    (tmp_path / "d.txt").write_text("e")
    columns = {"text": ["f"], "id": [date(2024, 2, 29)], "score": [Decimal("1.25")]}
    parquet.write_table(pa.table(columns), tmp_path / "e.parquet")
    sources = [{"name": path.stem, "path": path} for path in sorted(tmp_path.glob("?.*"))]
    sequences = pack(None, ["id", "score", "id"], sources=sources, shard_tokens=1, seq_len=2)
    assert get_values(sequences, "id") == ["1", None, str(2**64 - 1), "007", None, "2024-02-29"]
    assert get_values(sequences, "score") == [2.0, None, 0.5, None, None, 1.25]
    rows = load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "datasets")
    assert rows.features["seq_field_score"].feature.dtype == "float64"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"b": 1}, r"line 3: the kept field 'a' is an object.*such as a\.b"),
        ([1, 2], r"line 3: the kept field 'a' has a list.*such as a\.0"),
        ("\ud800", "line 3: the kept field 'a' is not valid UTF-8"),
    ],
)
def test_invalid_value_is_located_or_rejected(pack, tmp_path, value, message):
    path = tmp_path / "input.jsonl"
    records = [{"text": text, "a": a} for text, a in [("", value), ("b", "x"), ("c", value)]]
    path.write_text("\n".join(map(json.dumps, [*records, {"text": "d", "a": "y"}])))
    with pytest.raises(DistpackError, match=message):
        pack(path, ["a"])
    assert get_values(pack(path, ["a"], skip_bad=True), "a") == ["x", "y"]
    assert (pack.result.ledger.rejected_records, pack.result.ledger.empty_records) == (1, 1)


def test_types_without_a_common_type_are_refused(pack, tmp_path):
    records = [{"text": "a", "label": value} for value in (None, True, "false")]
    with pytest.raises(DistpackError, match="line 3: .*'label' has the type string, but .* bool"):
        pack(records, ["label"], skip_bad=True)
    paths = [write_jsonl(tmp_path / f"{index}.jsonl", [records[index]]) for index in (1, 2)]
    sources = [{"name": path.stem, "path": path} for path in paths]
    with pytest.raises(DistpackError, match=r"In 2\.jsonl, .*'label' has the type string"):
        pack(None, ["label"], sources=sources)


def test_invalid_settings_are_refused_before_any_work(pack, tmp_path, records):
    with pytest.raises(DistpackError, match="no field 'url'; .*'meta.score'.*--keep-fields"):
        pack(records, ["id", "url"])
    with pytest.raises(DistpackError, match="megatron stores only token ids"):
        pack(records, ["id"], format="megatron")
    assert not (tmp_path / "out").exists()


def test_every_sample_of_an_unpaired_chat_has_its_label(pack, chat_tokenizer):
    messages = build_chat("a", "<think>\nb\n</think>\n\nc", "d", "e")
    records = [{"messages": messages, "label": False}, {"messages": messages[2:], "label": True}]
    settings = {"task": "chat", "tokenizer": chat_tokenizer}
    with pytest.raises(DistpackError, match="pass --keep-fields label"):
        pack(records, [], **settings)
    assert get_values(pack(records, ["label"], **settings), "label") == [False, False, True]
    assert "Undesirable answers: 1 record" in pack.result.summary


def test_per_answer_values_are_in_the_order_of_the_branches(pack, tmp_path, chat_tokenizer):
    ranked_answers = [{"answer": text, "rank": rank} for text, rank in zip("abc", (3, 1, 2))]
    records = [
        {"prompt": "p", "answers": ranked_answers, "rewards": [0.1, 0.9, None], "id": "x"},
        {"prompt": "p", "answers": ["a", "a"], "rewards": [0, 0], "id": "identical"},
        {"prompt": "p", "chosen": "a", "rejected": "b", "rewards": [1, 0], "id": "y"},
        {"prompt": "p", "answers": ["a", "b"], "id": "z"},
    ]
    settings = {"task": "preference", "tokenizer": chat_tokenizer}
    sequences = pack(records, ["rewards", "answers.rank", "id"], **settings)
    assert get_values(sequences, "rewards") == [[0.9, None, 0.1], [1.0, 0.0], None]
    assert get_values(sequences, "answers.rank") == [[1, 2, 3], None, None]
    assert get_values(sequences, "id") == ["x", "y", "z"]
    assert "nothing read" not in pack.result.summary
    rows = load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "datasets")
    assert [1.0, 0.0] in [rewards for row in rows for rewards in row["seq_field_rewards"]]
    with pytest.raises(DistpackError, match="preference rows"):
        distpack.Collator(attention="mask")(rows[:])
    with pytest.raises(DistpackError, match="line 1: .*has length 1, but the record has 2 answers"):
        pack([records[2] | {"rewards": [1]}], ["rewards"], **settings)


def test_answers_and_scores_are_read_from_a_list_of_objects(pack, chat_tokenizer):
    completions = [{"response": "a", "score": 2.5}, {"response": "b", "score": 7.0}]
    (sequence,) = pack(
        [{"instruction": "p", "completions": completions}],
        ["completions.score"],
        task="preference",
        tokenizer=chat_tokenizer,
        field_map=["answers=completions.response"],
    )
    assert sequence["field_completions.score"] == [2.5, 7.0]
    assert set(sequence["branch_ids"]) == {-1, 0, 1}
