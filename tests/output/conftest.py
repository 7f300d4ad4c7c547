import pytest
from support.jobs import run_job


@pytest.fixture
def run_pack(tmp_path, corpus, tokenizer):
    def run_pack_job(name="out", inputs=corpus, **settings):
        settings = {"tokenizer": tokenizer, "seq_len": 128, "shard_tokens": 30_000, **settings}
        return run_job("pack", inputs, tmp_path / name, **settings)

    return run_pack_job
