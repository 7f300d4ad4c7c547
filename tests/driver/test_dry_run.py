import re

import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from support.jobs import run_job

from benchmarks.formats import WRITERS
from distpack.driver import input_sample


def test_dry_run_estimates_the_tokens_and_writes_nothing(tmp_path, corpus, tokenizer):
    settings = {"tokenizer": tokenizer, "seq_len": 128}
    summary = run_job("pack", corpus, tmp_path / "out", dry_run=True, **settings).summary
    assert not (tmp_path / "out").exists() and "First record" in summary
    token_count = run_job("pack", corpus, tmp_path / "out", **settings).ledger.packed_tokens
    assert f"Tokens to write: about {token_count:,}" in summary


def test_dry_run_trains_a_tokenizer_on_the_sample(tmp_path, corpus):
    result = run_job("run", corpus, tmp_path, vocab_size=500, seq_len=64, dry_run=True)
    assert "Rows: about" in result.summary


@pytest.mark.parametrize("suffix", [*WRITERS, "one-group.parquet", "one-batch.arrow", "txt"])
def test_estimate_from_a_partial_sample_is_within_20_percent(
    tmp_path, tokenizer, texts, monkeypatch, suffix
):
    monkeypatch.setattr(input_sample, "_MIN_INPUT_SPLIT_BYTES", 20_000)
    monkeypatch.setattr(input_sample, "_MAX_READ_BYTES", 1_000_000)
    monkeypatch.setattr(input_sample, "_MAX_KEPT_BYTES", 500_000)
    texts = [f"{index} {text}" for index, text in enumerate(texts * 6)]
    path, settings = tmp_path / f"a.{suffix}", {"tokenizer": tokenizer, "seq_len": 128}
    if suffix in WRITERS:
        path.write_bytes(WRITERS[suffix](texts))
    elif suffix == "txt":
        path.write_text("<|stop|>".join(texts))
        settings["text_delimiter"] = "<|stop|>"
    else:
        write_table = parquet.write_table if "parquet" in suffix else feather.write_feather
        write_table(pa.table({"text": texts}), path)
    summary = run_job("pack", path, tmp_path / "out", dry_run=True, **settings).summary
    estimate = int(re.search(r"Documents: about ([\d,]+)", summary)[1].replace(",", ""))
    assert estimate == pytest.approx(len(texts), rel=0.2)
