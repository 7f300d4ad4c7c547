"""A finished output survives a failed overwrite, and a job that has lost its lease."""

import errno
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from support.jobs import run_job

import distpack
from benchmarks.faults import read_deterministic_files
from distpack import DistpackError, storage
from distpack.output import lease


class SimulatedKill(BaseException):
    pass


def read_published_files(directory):
    files = read_deterministic_files(directory)
    return {path: data for path, data in files.items() if not path.startswith(".distpack")}


def patch_moves(monkeypatch, before_move):
    """Call `before_move(index, source, destination)` between each lease check and its move."""
    move_file, indices = storage.move_file, count()

    def intercept_move(source, destination):
        before_move(next(indices), source, destination)
        move_file(source, destination)

    monkeypatch.setattr(storage, "move_file", intercept_move)


@pytest.fixture
def pack_small(run_pack, corpus):
    def pack_one_file(name="out", **settings):
        return run_pack(name, corpus / "0.jsonl", workers=1, **settings)

    return pack_one_file


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, ""), KeyboardInterrupt(), SimulatedKill()])
def test_overwrite_that_fails_at_any_move_leaves_a_complete_output(
    pack_small, tmp_path, monkeypatch, error
):
    pack_small("old", shard_tokens=10_000)
    pack_small("new", seed=1)
    old_files, new_files = (read_deterministic_files(tmp_path / name) for name in ("old", "new"))
    output, outcomes = tmp_path / "out", set()
    for failing_index in count(0, 2):
        shutil.copytree(tmp_path / "old", output)

        def fail_once(index, _, destination, failing_index=failing_index):
            # A rename within a disk needs no space, so only staged files fail for lack of it.
            needs_space = "/.distpack/" in destination and "/trash/" not in destination
            if index == failing_index and (needs_space or not isinstance(error, OSError)):
                with storage.convert_os_errors(destination, "write"):
                    raise error

        with monkeypatch.context() as patch:
            patch_moves(patch, fail_once)
            try:
                pack_small(seed=1, overwrite=True)
                break
            except DistpackError, KeyboardInterrupt, SimulatedKill:
                actual_files = read_published_files(output)
        outcomes.add("old" if actual_files == old_files else "new")
        if actual_files != old_files and not isinstance(error, SimulatedKill):
            assert actual_files == new_files
        # Once the new output is committed, finishing it needs no --overwrite.
        pack_small(seed=1, overwrite=actual_files == old_files)
        assert read_deterministic_files(output) == new_files
        shutil.rmtree(output)
    assert outcomes == ({"old"} if isinstance(error, OSError) else {"old", "new"})


def test_overwrite_without_room_for_both_outputs_is_refused(pack_small, tmp_path, monkeypatch):
    shard_bytes = sum(shard.size for shard in pack_small().manifest.shards)
    old_files = read_deterministic_files(tmp_path / "out")
    monkeypatch.setattr(storage, "get_free_bytes", lambda _: shard_bytes // 2)
    with pytest.raises(DistpackError, match="too full for both outputs"):
        pack_small(seed=1, overwrite=True, scratch=tmp_path / "scratch")
    assert read_published_files(tmp_path / "out") == old_files


def test_overwrite_in_object_storage(bucket, corpus, tokenizer):
    output, settings = bucket.format("replaced"), {"tokenizer": tokenizer, "seq_len": 128}
    run_job("pack", corpus, output, **settings, shard_tokens=50_000)
    manifest = run_job("pack", corpus, output, **settings, overwrite=True).manifest
    assert distpack.verify(output) == []
    assert len(storage.list_files(output)) == len(manifest.list_files()) + 3


def test_edited_card_is_kept(pack_small, tmp_path):
    pack_small()
    card = tmp_path / "out/README.md"
    card.write_text(edited_text := card.read_text() + "Licensed under CC-BY.\n")
    assert "already finished" in pack_small().summary
    assert distpack.verify(tmp_path / "out") == []
    pack_small(overwrite=True)
    assert card.read_text() == edited_text
    pack_small(overwrite=True, seed=1)
    (backup,) = card.parent.glob("README.edited-*.md")
    assert backup.read_text() == edited_text != card.read_text()


def test_megatron_prefix_changes_exactly_when_the_content_does(pack_small, tmp_path):
    prefixes, contents = [], []
    for settings in ({}, {"min_length": 100}, {"seed": 1}):
        pack_small(format="megatron", shard_tokens=None, overwrite=True, **settings)
        prefixes.append((tmp_path / "out/blend.txt").read_text().split()[1])
        contents.append(np.fromfile(tmp_path / f"out/{prefixes[-1]}.bin", np.uint16).tolist())
        assert len(list(tmp_path.glob("out/data/*"))) == 2
    assert contents[0] == contents[2] != contents[1]
    assert prefixes[0] == prefixes[2] != prefixes[1]


def test_output_contains_no_absolute_path(pack_small, tmp_path, corpus):
    pack_small()
    assert json.loads((tmp_path / "out/run.json").read_text())["inputs"][0][0] == "0.jsonl"
    for path in filter(lambda path: path.is_file(), tmp_path.glob("out/**/*")):
        assert str(corpus.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("replaces_output", [False, True])
def test_job_that_is_suspended_after_any_lease_check_changes_nothing(
    pack_small, tmp_path, monkeypatch, replaces_output
):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 1000)
    pack_small("old", shard_tokens=10_000, seed=2)
    pack_small("successor", seed=1)
    for suspension_index in count(0, 2):
        suspended, resumed = threading.Event(), threading.Event()
        if replaces_output:
            shutil.copytree(tmp_path / "old", tmp_path / "out")

        def suspend(index, *_, state=(suspension_index, suspended, resumed)):
            if index == state[0]:
                state[1].set()
                state[2].wait()

        with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
            patch_moves(patch, suspend)
            first_job = pool.submit(pack_small, overwrite=True)
            while not (suspended.wait(0.01) or first_job.done()):
                pass
            if not suspended.is_set():
                break
            try:
                pack_small(seed=1, overwrite=True)
            finally:
                resumed.set()
            with pytest.raises(DistpackError, match="took over"):
                first_job.result()
        expected_files = read_deterministic_files(tmp_path / "successor")
        assert read_deterministic_files(tmp_path / "out") == expected_files
        shutil.rmtree(tmp_path / "out")
    assert first_job.result() and suspension_index > 8
