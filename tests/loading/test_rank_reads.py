"""One of several ranks reads and verifies only its own rows, through the row index."""

import shutil
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from support.chats import build_chat
from support.jobs import read_rows, run_job
from support.texts import generate_documents, write_jsonl

import distpack
from benchmarks.rank_reads import CountingProxy, measure_rank, upload_output
from distpack import DistpackError, Loader, PackedDataset, storage
from distpack.formats.manifest import ShardInfo
from distpack.formats.row_index import RowIndex, RowIndexWriter
from distpack.stages.pack.row_counts import count_rows


@pytest.fixture(scope="module")
def indexed(tmp_path_factory, packed, tokenizer):
    """Outputs of each task whose shards have a row index, although they are small."""
    directory, texts = tmp_path_factory.mktemp("indexed"), generate_documents(40, seed=4)
    sources = [
        {"name": "main", "path": packed / "main.jsonl"},
        {"name": "old", "path": packed / "replay.jsonl", "replay": True},
    ]
    chats = [{"messages": build_chat(text[:9], text[:40], "b", text[:30])} for text in texts]
    chat_path = write_jsonl(directory / "chats.jsonl", chats)
    text = {"inputs": None, "sources": sources, "tokenizer": tokenizer, "seq_len": 64}
    chat = {"tokenizer": packed / "tokenizer", "seq_len": 200, "overflow": "drop"}
    preference = chat | {"inputs": packed / "preferences.jsonl", "task": "preference"}
    jobs = {
        "text": text,
        "padded": text | {"sequence_multiple": 8},
        "chat": chat | {"inputs": chat_path, "task": "chat"},
        "shared": preference,
        "duplicated": preference | {"layout": "duplicated"},
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("distpack.stages.pack.shards.MIN_INDEXED_SHARD_BYTES", 0)
        monkeypatch.setattr("distpack.stages.pack.shards.BATCH_TOKENS", 600)
        for name, settings in jobs.items():
            run_job("pack", output=directory / name, shard_tokens=2500, validation=0.1, **settings)
    return directory


@pytest.mark.parametrize("name", ["text", "padded", "chat", "shared", "duplicated"])
def test_a_rank_gets_the_same_views_as_from_whole_shards(indexed, name):
    dataset, whole_dataset = PackedDataset(indexed / name), PackedDataset(indexed / name)
    assert dataset.has_row_indexes and distpack.verify(indexed / name) == []
    whole_dataset.has_row_indexes = False
    rows = dataset.read_rows(np.arange(len(dataset)))
    assert [{k: v.tolist() for k, v in rows[i].items()} for i in sorted(rows)] == read_rows(
        indexed / name
    )
    for rank in range(3):
        loaders = (Loader(d, 14, rank=rank, world_size=3) for d in (dataset, whole_dataset))
        for view, expected_view in zip(*loaders, strict=True):
            for port, expected in expected_view.to_dict().items():
                assert np.array_equal(view[port], expected), port
    assert not dataset._open_shards
    assert np.array_equal(view.canary_view().token_ids, expected_view.canary_view().token_ids)


def test_one_of_64_ranks_reads_a_sixteenth_of_the_bytes(tmp_path, corpus, tokenizer, bucket):
    settings = {"seq_len": 8192, "token_budget": 128 * 8192 - 9000, "max_epochs": 99}
    run_job("pack", corpus, tmp_path, tokenizer=tokenizer, **settings)
    uri = bucket.format("rank-reads")
    upload_output(tmp_path, uri)
    with CountingProxy(uri) as proxy:
        single, one_of_64 = (measure_rank(proxy, 128, world_size) for world_size in (1, 64))
        assert single.byte_count > 2 * single.token_count > 2_000_000
        assert 2 * one_of_64.token_count < one_of_64.byte_count <= single.byte_count / 16
        dataset, start_count = PackedDataset(proxy.uri), proxy.byte_count
        rows = dataset.__getitems__([5, -1, 5])
        assert proxy.byte_count - start_count <= single.byte_count / 16
    stored_rows = read_rows(tmp_path)
    assert [row["input_ids"].tolist() for row in rows] == [
        stored_rows[i]["input_ids"] for i in (5, -1, 5)
    ]


@pytest.mark.parametrize("damage", ["tokens", "labels", "record", "summary", "truncated"])
def test_a_rank_rejects_damaged_bytes(indexed, tmp_path, damage):
    output = shutil.copytree(indexed / "chat", tmp_path / "output")
    is_in_index = damage in ("record", "summary")
    path = output / ("index/train-00000.rows" if is_in_index else "data/train-00000.arrow")
    data, row = bytearray(path.read_bytes()), PackedDataset(indexed / "chat")[0]
    offsets = {"record": 0, "summary": -1, "truncated": 0}
    offsets |= {"tokens": data.find(row["input_ids"].tobytes())}
    offsets |= {"labels": data.find(row["labels"].tobytes())}
    data[offsets[damage]] ^= 1
    path.write_bytes(data[:100] if damage == "truncated" else data)
    with pytest.raises(DistpackError, match=r"train-00000\.\w+ is corrupt \(checksum mismatch"):
        Loader(output, 2, rank=0, world_size=2, shuffle=False)[0]
    assert path.name in distpack.verify(output)[0]


def test_a_lost_index_is_rebuilt_and_a_replaced_one_is_deleted(tmp_path, corpus, tokenizer):
    settings = {"tokenizer": tokenizer, "seq_len": 512}
    interruption = patch("distpack.driver.job.summarize_pack", side_effect=KeyboardInterrupt)
    with interruption, pytest.raises(KeyboardInterrupt):  # after the shard's commit
        run_job("pack", corpus, tmp_path, **settings)
    path = tmp_path / "index/train-00000.rows"
    expected = path.read_bytes()
    path.unlink()
    run_job("pack", corpus, tmp_path, **settings)
    assert path.read_bytes() == expected
    run_job("pack", corpus, tmp_path, format="parquet", overwrite=True, **settings)
    assert not path.exists() and distpack.verify(tmp_path) == []


def test_the_index_keeps_columns_of_any_type(tmp_path):
    batch = pa.record_batch(
        {
            "input_ids": pa.array([[1, 2, 3], [4]], pa.list_(pa.uint16())),
            "seq_lengths": pa.array([[2, 1], [1]], pa.list_(pa.int32())),
            "url": [["a", None], ["é"]],
            "seq_source": pa.array([[0, 0], [0]], pa.list_(pa.int32())),
            "rewards": [[[0.5], []], [[1.0, 2.0]]],
        }
    )
    index_writer = RowIndexWriter(batch.schema)
    with (
        storage.open_output(f"{tmp_path}/shard") as output,
        pa.ipc.new_stream(output, batch.schema) as writer,
    ):
        writer.write_batch(batch)
        index_writer.add_batch(batch, output.size, count_rows(batch, ()))
    with storage.open_output(f"{tmp_path}/index") as index_file:
        index_info = index_writer.write_index(index_file, "index")
    shard = ShardInfo("shard", output.size, "", "train", 2, 3, 4, row_index=index_info)
    rows = RowIndex(str(tmp_path), shard).read_rows(np.array([1, 0]))
    assert rows == batch.take([1, 0])
