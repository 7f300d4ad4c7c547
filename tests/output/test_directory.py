"""Tests overwrite protection, resumption and verification of an output directory."""

import errno
import json
import shutil
import time

import pytest
from support.texts import write_jsonl

from benchmarks.faults import read_deterministic_files
from distpack import DistpackError, storage, verify
from distpack.output import lease
from distpack.output.directory import OutputDirectory
from distpack.stages import encode


def test_finished_output_is_replaced_only_with_overwrite(run_pack, tmp_path):
    run_pack()
    (tmp_path / "out/data/notes.txt").write_text("user data")
    original_files = read_deterministic_files(tmp_path / "out")
    assert "already finished" in run_pack().summary
    with pytest.raises(DistpackError, match="--overwrite"):
        run_pack(seed=1)
    assert read_deterministic_files(tmp_path / "out") == original_files
    run_pack(overwrite=True, format="parquet")
    run_pack("fresh", format="parquet")
    assert read_deterministic_files(tmp_path / "out") == {
        **read_deterministic_files(tmp_path / "fresh"),
        "data/notes.txt": b"user data",
    }


def test_unmanaged_file_is_not_overwritten(run_pack, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("user data")
    with pytest.raises(DistpackError, match="did not write"):
        run_pack(overwrite=True)
    assert read_deterministic_files(tmp_path / "out") == {"README.md": b"user data"}


def test_output_inside_input_directory_is_not_read(run_pack, tmp_path, corpus):
    shutil.copytree(corpus, tmp_path / "in")
    run_pack("in/out", tmp_path / "in")
    assert run_pack("in/out", tmp_path / "in", seed=1, overwrite=True).ledger.records == 600
    assert run_pack("in/other", tmp_path / "in").ledger.records == 600


def test_lease_rejects_concurrent_job(run_pack, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    leased_directory = OutputDirectory(str(tmp_path / "out"), "key", None, False)
    with leased_directory, pytest.raises(DistpackError, match="Another job"):
        run_pack()


def test_lease_writes_no_file_twice_within_a_second(tmp_path, monkeypatch):
    write_times = []  # GCS rejects more than one write per second to an object
    with OutputDirectory(str(tmp_path), "key", None, False):
        start_time = time.monotonic()
        monkeypatch.setattr(storage, "write_json", lambda *_: write_times.append(time.monotonic()))
        while not write_times:
            time.sleep(0.05)
    assert write_times[0] - start_time > 1.1


def test_fingerprint_ignores_moves_and_detects_edits(run_pack, tmp_path, corpus):
    shutil.copytree(corpus, tmp_path / "in")
    run_pack(inputs=tmp_path / "in", cache=tmp_path / "cache")
    for name in ("in", "out"):
        (tmp_path / name).rename(tmp_path / f"moved-{name}")
    assert "already finished" in run_pack("moved-out", tmp_path / "moved-in").summary
    write_jsonl(tmp_path / "moved-in/1.jsonl", ["changed"])
    assert run_pack(inputs=tmp_path / "moved-in", cache=tmp_path / "cache").ledger.records == 401


@pytest.mark.parametrize("write_count", [3, 25, 45, 60, 75])
def test_job_reports_full_disk_and_resumes(run_pack, tmp_path, monkeypatch, write_count):
    original_write, remaining_writes = storage.OutputStream.write, iter(range(write_count))

    def write_until_disk_full(self, data):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_write(self, data)

    with monkeypatch.context() as patch, pytest.raises(DistpackError, match="disk is full"):
        patch.setattr(storage.OutputStream, "write", write_until_disk_full)
        run_pack()
    run_pack("clean")
    if write_count > 3:
        monkeypatch.setattr(encode, "InputSplitReader", None)
    run_pack()
    assert read_deterministic_files(tmp_path / "out") == read_deterministic_files(
        tmp_path / "clean"
    )


def flip_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (flip_middle_bit, "checksum"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "bytes instead of"),
        (lambda path: shutil.copy(path, path.with_stem("train-9")), "not in the manifest"),
    ],
)
def test_verify_detects_corruption(run_pack, tmp_path, corrupt_file, message):
    run_pack()
    assert verify(tmp_path / "out") == []
    corrupt_file(tmp_path / "out/data/train-00001.arrow")
    (problem,) = verify(tmp_path / "out")
    assert message in problem


def test_newer_format_version_is_rejected(run_pack, tmp_path):
    run_pack()
    (tmp_path / "out/manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(DistpackError, match="Upgrade distpack"):
        verify(tmp_path / "out")
