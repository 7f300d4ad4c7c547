"""What format version 1 wrote must open in every release. Never regenerate `format-1`."""

import os
import shutil
from pathlib import Path

from support.jobs import read_model, reconstruct_documents, run_job

import distpack
from distpack.stages import count, encode

SAVED = Path(__file__).with_name("format-1")


def test_the_output_opens_whole():
    assert distpack.verify(SAVED / "out") == []
    views = list(distpack.Loader(SAVED / "out", 4))
    assert sum((view.kinds > 0).sum() for view in views) == 329


def test_the_cache_is_used_without_reading(tmp_path, monkeypatch):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / "text.jsonl", (0, 0))
    for module in (count, encode):
        monkeypatch.setattr(module, "InputSplitReader", None)
    settings = {"vocab_size": 280, "seq_len": 64, "cache": tmp_path / "cache"}
    run_job("run", tmp_path / "text.jsonl", tmp_path / "again", **settings)
    assert read_model(tmp_path / "again") == read_model(SAVED / "out")
    assert reconstruct_documents(tmp_path / "again") == reconstruct_documents(SAVED / "out")
