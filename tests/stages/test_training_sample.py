import json
import re

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.jobs import run_job
from support.texts import write_jsonl

TEXTS = [f"document {index} " + "word " * 20 for index in range(10_000)]


def train_sources(inputs, output, **settings):
    return run_job("train", inputs, output, vocab_size=270, **settings).manifest.training.sources


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["one-group", "many-groups", "array"])
def test_sample_has_the_requested_fraction_of_the_records(tmp_path, layout, seed):
    path = tmp_path / ("a.json" if layout == "array" else "a.parquet")
    if layout == "array":
        path.write_text(json.dumps([{"text": text} for text in TEXTS]))
    else:
        row_group_size = 300 if layout == "many-groups" else None
        parquet.write_table(pa.table({"text": TEXTS}), path, row_group_size, compression="none")
    settings = {"train_sample": path.stat().st_size // 10, "seed": seed}
    (source,) = train_sources(path, tmp_path / "out", **settings)
    assert source.documents == pytest.approx(1000, rel=0.15)


def test_sample_is_divided_by_weight(tmp_path):
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", TEXTS[:count]), "weight": 1}
        for name, count in (("large", 10_000), ("small", 800), ("tiny", 10))
    ]
    large, small, tiny = train_sources(
        None, tmp_path / "out", sources=sources, train_sample=120_000
    )
    assert tiny.documents == 10
    assert small.documents == pytest.approx(460, rel=0.15)
    assert large.documents == pytest.approx(460, rel=0.15)


def test_bytes_per_token_is_measured_on_text_that_was_not_trained_on(tmp_path):
    (tmp_path / "in").mkdir()
    train_path = write_jsonl(tmp_path / "in/train.jsonl", TEXTS[:2000])
    write_jsonl(tmp_path / "in/test.jsonl", ["ZQXJ"])
    (source,) = train_sources(tmp_path / "in", tmp_path / "held-out")
    assert (source.evaluated_on, source.bytes_per_token) == ("held-out", 1)
    (source,) = train_sources(train_path, tmp_path / "unsampled", train_sample=50_000)
    assert source.evaluated_on == "unsampled"
    sources = [
        {"name": "all text", "path": train_path},
        {"name": "no text", "path": write_jsonl(tmp_path / "empty.jsonl", [""])},
    ]
    summary = run_job("train", None, tmp_path / "out", sources=sources, vocab_size=270).summary
    assert re.search(r"all text: .* bytes per token on training text", summary)
    assert "no text: 0 documents, 1 empty\n" in summary
