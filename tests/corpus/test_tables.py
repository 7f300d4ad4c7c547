import json

import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from support.inputs import list_corpus

from benchmarks.fuzz import read_texts
from distpack import DistpackError
from distpack.corpus.reader import InputSplitReader, RecordParser, build_text_parser


def read_values(path, fields):
    parser = RecordParser(fields, lambda *values: values)
    return [
        item
        for input_split in list_corpus(path).build_input_splits()
        for batch in InputSplitReader(input_split, parser, skip_bad=False)
        for item in batch.items
    ]


def test_json_extension_type_is_decoded_at_any_depth(tmp_path):
    from datasets import Dataset, Features, Json, List, Value

    call = {"name": "tide", "arguments": {"port": "Brest", "day": None}}
    records = [
        {"messages": [{"role": "user"}, {"calls": [call]}], "turns": [call], "meta": {"a": [1]}},
        {"messages": [{"content": "é/"}], "turns": [{"name": "x"}], "meta": "plain text"},
    ]
    turn = {"name": Value("string"), "arguments": Json()}
    features = Features({"messages": List(Json()), "turns": List(turn), "meta": Json()})
    dataset = Dataset.from_list(records, features=features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    expected = [tuple(record.values()) for record in records]
    for name in ("a.jsonl", "a.parquet", "saved"):
        assert read_values(tmp_path / name, tuple(features)) == expected, name


@pytest.mark.parametrize("data_type", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_binary_column_is_read_as_utf8(tmp_path, data_type):
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"text": pa.array(["é".encode(), None], data_type)}), path)
    assert read_texts(path) == ["é"]
    parquet.write_table(pa.table({"text": pa.array([b"a", b"caf\xe9"], data_type)}), path)
    with pytest.raises(DistpackError, match=r"row 2: .*byte 0xe9"):
        read_texts(path)


def test_map_column_is_read_as_an_object(tmp_path):
    column = pa.array([{"body": "a"}], pa.map_(pa.string(), pa.string()))
    parquet.write_table(pa.table({"post": column}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet", text_field="post.body") == ["a"]


@pytest.mark.parametrize("short_row_count", [1, 10_000])
@pytest.mark.parametrize("stores_schema", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_repeated_dictionary_value_is_decoded_in_bounded_batches(
    tmp_path, stores_schema, is_nested, short_row_count
):
    column = pa.DictionaryArray.from_arrays(
        [0] + [1] * 400 + [0] * short_row_count, ["a", "b" * (1 << 20)]
    )
    table = pa.table({"post": pa.StructArray.from_arrays([column], ["text"])})
    table = table if is_nested else pa.table({"text": column})
    parquet.write_table(table, tmp_path / "a.parquet", store_schema=stores_schema)
    (input_split,) = list_corpus(tmp_path).build_input_splits()
    parser = build_text_parser("post.text" if is_nested else "text")
    initial_bytes, record_count = pa.total_allocated_bytes(), 0
    for batch in InputSplitReader(input_split, parser, skip_bad=False):
        assert pa.total_allocated_bytes() - initial_bytes < 200 << 20
        assert sum(map(len, batch.items)) < 3 << 20
        record_count += len(batch.items)
    assert record_count == 401 + short_row_count


@pytest.mark.parametrize("data_type", [pa.json_(), pa.large_string(), pa.string_view()])
def test_flat_column_of_a_small_row_group_keeps_its_type(tmp_path, data_type):
    column = pa.array(['"a"', None, '"a"'], data_type)
    parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet")
    assert read_texts(tmp_path) == ["a" if data_type == pa.json_() else '"a"'] * 2


def test_dictionary_of_string_views_is_decoded(tmp_path):
    column = pa.DictionaryArray.from_arrays([1, 0, None], pa.array(["a", "b"], pa.string_view()))
    feather.write_feather(pa.table({"text": column}), tmp_path / "a.arrow")
    assert read_texts(tmp_path) == ["b", "a"]
