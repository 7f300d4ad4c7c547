import io

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.jobs import run_job

from benchmarks.faults import read_deterministic_files
from benchmarks.formats import WRITERS
from distpack.corpus import thread_budget
from distpack.corpus.files import Corpus
from distpack.corpus.thread_budget import ThreadBudget
from distpack.driver.job_config import build_job_config
from distpack.runtime import task_threads


@pytest.fixture(autouse=True)
def simulate_large_input_on_four_cpus(monkeypatch):
    monkeypatch.setattr(thread_budget, "_MIN_STORED_BYTES_PER_THREAD", 100)
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setattr("distpack.runtime.resources._read_cgroup_limit", lambda _: [])
    for module in ("reader", "json_files", "tables"):
        monkeypatch.setattr(f"distpack.corpus.{module}.BLOCK_BYTES", 4096)


def encode_row_group(texts):
    parquet.write_table(pa.table({"text": texts}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "serialize", "cpu_count", "total_factor", "expected_counts"),
    [
        ("jsonl.gz", WRITERS["jsonl.gz"], 4, 1, [4]),
        ("jsonl.gz", WRITERS["jsonl.gz"], 4, 2, [2]),
        ("jsonl.gz", WRITERS["jsonl.gz"], 4, 10, [1]),
        ("jsonl.gz", WRITERS["jsonl.gz"], 1, 1, [1]),
        ("jsonl.gz", WRITERS["jsonl.gz"], 100, 1, [4]),
        ("jsonl", WRITERS["jsonl"], 4, 1, [1, 1, 1]),
        ("parquet", WRITERS["parquet"], 4, 1, [1, 1, 1]),
        ("parquet", encode_row_group, 4, 1, [1, 4, 1]),
    ],
)
def test_only_indivisible_input_gets_threads(
    tmp_path, texts, suffix, serialize, cpu_count, total_factor, expected_counts
):
    size = (tmp_path / f"a.{suffix}").write_bytes(serialize(texts))
    job = build_job_config("train", {"inputs": tmp_path, "output": "unused", "vocab_size": 1})
    budget = ThreadBudget(cpu_count, size * total_factor)
    input_splits = Corpus(job).build_input_splits(size // 3)
    assert list(map(budget.choose_thread_count, input_splits)) == expected_counts


@pytest.mark.parametrize(
    ("suffix", "serialize"), [("jsonl.zst", WRITERS["jsonl.zst"]), ("parquet", encode_row_group)]
)
def test_output_is_independent_of_thread_count(tmp_path, monkeypatch, texts, suffix, serialize):
    pool_sizes, create_pool = [], task_threads.ThreadPoolExecutor

    def record_pool_size(thread_count, name):
        pool_sizes.append(thread_count)
        return create_pool(thread_count, name)

    monkeypatch.setattr(task_threads, "ThreadPoolExecutor", record_pool_size)
    source = tmp_path / f"a.{suffix}"
    source.write_bytes(serialize(texts))
    settings = {"vocab_size": 500, "seq_len": 64, "validation": 0.1}
    for workers in (1, 4):
        run_job("run", source, tmp_path / str(workers), workers=workers, **settings)
    assert pool_sizes == [4, 4]  # counting and encoding
    assert read_deterministic_files(tmp_path / "4") == read_deterministic_files(tmp_path / "1")
