"""A flipped bit in any file that a job reads back never reaches its output."""

import random
import shutil

import pyarrow as pa
import pytest
from support.jobs import run_job
from support.texts import write_jsonl

import distpack
from benchmarks.faults import read_deterministic_files
from distpack import DistpackError, storage
from distpack.errors import CorruptFileError
from distpack.formats.partitioned_file import read_partitions, write_partitions
from distpack.output.directory import OutputDirectory
from distpack.runtime.recovery import run_rebuilding_corrupt_files

SETTINGS = {"vocab_size": 300, "seq_len": 64, "shard_tokens": 2000, "skip_bad": True}


def flip_bit(path, bit_index):
    data = bytearray(path.read_bytes())
    data[bit_index // 8] ^= 1 << bit_index % 8
    path.write_bytes(data)


@pytest.fixture(scope="module")
def stopped_job(tmp_path_factory, texts):
    """Return a directory with an input, its clean output, and an output stopped at its end."""
    directory = tmp_path_factory.mktemp("stopped_job")
    write_jsonl(directory / "in.jsonl", texts[:30])
    with (directory / "in.jsonl").open("a") as file:
        file.write("{invalid\n")
    run_job("run", directory / "in.jsonl", directory / "clean", **SETTINGS)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputDirectory, "add_files", interrupt)
        run_job("run", directory / "in.jsonl", directory / "stopped", **SETTINGS)
    return directory


@pytest.mark.parametrize(
    ("corrupt_pattern", "deleted_patterns"),
    [
        ("counts-*/*/*.arrows", ["tokenizer-*.json"]),
        ("counts-*/*/*.json", ["tokenizer-*.json"]),
        ("tokenizer-*.json", []),
        ("tokens-*/*/*.tokens", ["scatter-*/*.json", "data/*"]),
        ("tokens-*/*/*.json", ["scatter-*/*.json", "data/*"]),
        ("tokens-*/*/*.rejects", []),
        ("scatter-*/*.arrows", ["data/*"]),
        ("scatter-*/*.json", ["data/*"]),
        ("data/train-00001.arrow", []),
        ("shards/train-00001.arrow.json", []),
    ],
)
def test_corrupt_file_is_rebuilt(stopped_job, tmp_path, corrupt_pattern, deleted_patterns):
    rng, expected_files = random.Random(0), read_deterministic_files(stopped_job / "clean")
    for index, fraction in enumerate((rng.random(), 0.3, 0.7, 0.995)):
        output = shutil.copytree(stopped_job / "stopped", tmp_path / str(index))
        for path in [path for pattern in deleted_patterns for path in output.rglob(pattern)]:
            path.unlink()
        corrupt_paths = list(output.rglob(corrupt_pattern))
        assert corrupt_paths
        for path in corrupt_paths:
            flip_bit(path, int(fraction * path.stat().st_size) * 8)
        run_job("run", stopped_job / "in.jsonl", output, **SETTINGS)
        assert read_deterministic_files(output) == expected_files


def test_verified_partition_is_unaffected_by_later_corruption(tmp_path):
    batch = pa.record_batch({"value": list(range(1000))})
    name, offsets = write_partitions(str(tmp_path), [batch])
    batches = read_partitions(str(tmp_path), name, offsets)
    with (tmp_path / name).open("r+b") as file:
        file.write(bytes(offsets[-1]))
    assert batches == [batch]


def test_directory_that_keeps_corrupting_files_stops_the_job(tmp_path):
    def read_corrupt_file():
        storage.write_bytes(str(tmp_path / "cache/file"), b"")
        raise CorruptFileError(str(tmp_path / "cache/file"), "checksum mismatch")

    with pytest.raises(DistpackError, match="keeps corrupting"):
        run_rebuilding_corrupt_files(read_corrupt_file)


@pytest.mark.parametrize("file_format", ["arrow", "parquet"])
def test_loader_refuses_a_corrupt_shard(stopped_job, tmp_path, file_format):
    run_job("run", stopped_job / "in.jsonl", tmp_path, **SETTINGS, format=file_format)
    path = tmp_path / f"data/train-00000.{file_format}"
    flip_bit(path, path.stat().st_size // 3 * 8)
    with pytest.raises(DistpackError, match=f"{path.name} is corrupt .checksum mismatch"):
        [view.token_ids for view in distpack.Loader(tmp_path, 4)]


def test_loader_refuses_a_corrupt_manifest(stopped_job, tmp_path):
    path = shutil.copytree(stopped_job / "clean", tmp_path / "out") / "manifest.json"
    path.write_text(path.read_text().replace('"seq_len": 64', '"seq_len": 65'))
    with pytest.raises(DistpackError, match="manifest.json is corrupt"):
        distpack.PackedDataset(tmp_path / "out")
